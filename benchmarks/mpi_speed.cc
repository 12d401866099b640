// Any MPI as a contender.   usage: mpirun -n RANKS mpi_speed FOLDER

#include <mpi.h>

#include "benchmarks/contender.h"

namespace shoal::benchmarks {
namespace {

struct Mpi {
  Mpi() {
    MPI_Comm_rank(MPI_COMM_WORLD, &own_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  }

  int rank() const { return own_rank; }
  int size() const { return ranks; }

  static std::shared_ptr<float> Allocate(size_t count) { return HeapFloats(count); }

  void Run(Op op, Floats input, Floats output) const {
    float* const in = input.data();
    float* const out = output.data();
    const int given = static_cast<int>(input.size());
    const int taken = static_cast<int>(output.size());
    MPI_Comm world = MPI_COMM_WORLD;
    switch (op) {
      case Op::kAllReduce:
        MPI_Allreduce(MPI_IN_PLACE, out, taken, MPI_FLOAT, MPI_SUM, world);
        break;
      case Op::kAllGather:
        MPI_Allgather(in, given, MPI_FLOAT, out, given, MPI_FLOAT, world);
        break;
      case Op::kReduceScatter:
        MPI_Reduce_scatter_block(in, out, taken, MPI_FLOAT, MPI_SUM, world);
        break;
      case Op::kReduce:
        MPI_Reduce(own_rank == 0 ? MPI_IN_PLACE : in, out, taken, MPI_FLOAT, MPI_SUM, 0, world);
        break;
      case Op::kScatter:
        MPI_Scatter(in, taken, MPI_FLOAT, out, taken, MPI_FLOAT, 0, world);
        break;
      case Op::kAllToAll:
        MPI_Alltoall(in, given / ranks, MPI_FLOAT, out, given / ranks, MPI_FLOAT, world);
        break;
      case Op::kBroadcast:
        MPI_Bcast(out, taken, MPI_FLOAT, 0, world);
        break;
      case Op::kGather:
        MPI_Gather(in, given, MPI_FLOAT, out, given, MPI_FLOAT, 0, world);
        break;
      case Op::kRoundTrip:
        if (own_rank > 1) break;
        if (own_rank == 0) MPI_Send(in, given, MPI_FLOAT, 1, 0, world);
        MPI_Recv(out, taken, MPI_FLOAT, 1 - own_rank, 0, world, MPI_STATUS_IGNORE);
        if (own_rank == 1) MPI_Send(in, given, MPI_FLOAT, 0, 0, world);
        break;
      case Op::kBarrier:
        MPI_Barrier(world);
        break;
    }
  }

  static double Max(double value) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return value;
  }

  int own_rank = 0;
  int ranks = 0;
};

}  // namespace
}  // namespace shoal::benchmarks

int main(int argc, char** argv) {
  shoal::benchmarks::Require(argc == 2, "usage: mpirun -n RANKS mpi_speed FOLDER");
  MPI_Init(&argc, &argv);
  shoal::benchmarks::Mpi contender;
  shoal::benchmarks::Measurement(contender).Serve(argv[1]);
  MPI_Finalize();
}
