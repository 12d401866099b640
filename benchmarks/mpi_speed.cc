// Times any MPI.   usage: mpirun -n RANKS mpi_speed BYTES...

#include <mpi.h>

#include "benchmarks/timing.h"

namespace shoal::benchmarks {
namespace {

struct Mpi {
  static int rank() {
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    return rank;
  }

  static int size() {
    int size = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    return size;
  }

  static std::shared_ptr<float> Allocate(size_t count) { return HeapFloats(count); }

  static void AllReduce(Floats values) {
    MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
  }

  static void AllGather(Floats own, Floats all) {
    const int count = static_cast<int>(own.size());
    MPI_Allgather(own.data(), count, MPI_FLOAT, all.data(), count, MPI_FLOAT, MPI_COMM_WORLD);
  }

  static double Max(double value) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return value;
  }
};

}  // namespace
}  // namespace shoal::benchmarks

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  shoal::benchmarks::Mpi contender;
  shoal::benchmarks::Measure(contender, {argv + 1, argv + argc});
  MPI_Finalize();
}
