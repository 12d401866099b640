// Shoal's C++ API as a contender.   usage: shoal_speed private|shared RANKS FOLDER

#include <string>

#include "allocator/allocator.h"
#include "backend/process_group.h"
#include "benchmarks/contender.h"
#include "benchmarks/forked_ranks.h"
#include "rendezvous/file_store.h"

namespace shoal::benchmarks {
namespace {

void Check(const absl::Status& status) {
  if (!status.ok()) Require(false, status.ToString().c_str());
}

struct Shoal {
  int rank() const { return group.rank(); }
  int size() const { return group.size(); }

  std::shared_ptr<float> Allocate(size_t count) const {
    if (!shared) return HeapFloats(count);
    const absl::StatusOr<BlockRef> block = shoal::Allocate(count * sizeof(float));
    Check(block.status());
    return {*block, reinterpret_cast<float*>((*block)->data)};
  }

  void Run(Op op, Floats input, Floats output) {
    switch (op) {
      case Op::kAllReduce:
        return Check(group.Run(AllReduce(output)));
      case Op::kAllGather:
        return Check(group.Run(AllGather(input, output)));
      case Op::kReduceScatter:
        return Check(group.Run(ReduceScatter(input, output)));
      case Op::kReduce:
        return Check(group.Run(Reduce(output, 0)));
      case Op::kScatter:
        return Check(group.Run(Scatter(input, output, 0)));
      case Op::kAllToAll:
        return Check(group.Run(AllToAll(input, output)));
      case Op::kBroadcast:
        return Check(group.Run(Broadcast(output, 0)));
      case Op::kGather:
        return Check(group.Run(Gather(input, output, 0)));
      case Op::kRoundTrip:
        if (rank() > 1) return;
        if (rank() == 0) Check(group.Send(input, 1).Wait());
        Check(group.Receive(output, 1 - rank()).Wait());
        if (rank() == 1) Check(group.Send(input, 0).Wait());
        return;
      case Op::kBarrier:
        return Check(group.Run(Barrier()));
    }
  }

  double Max(double value) {
    Check(group.Run(AllReduce({&value, 1}, ReduceOp::kMax)));
    return value;
  }

  ProcessGroup& group;
  bool shared;
};

int Main(std::span<char*> arguments) {
  Require(arguments.size() == 4, "usage: shoal_speed private|shared RANKS FOLDER");
  const int size = std::stoi(arguments[2]);
  const std::string folder = arguments[3];
  return ForkRanks(size, [&](int rank) {
    const auto store = FileStore::Open(folder + "/store", size);
    Check(store.status());
    const auto group = ProcessGroup::Create(**store, rank, size);
    Check(group.status());
    Shoal contender = {**group, std::string(arguments[1]) == "shared"};
    Measurement(contender).Serve(folder);
  });
}

}  // namespace
}  // namespace shoal::benchmarks

int main(int argc, char** argv) { return shoal::benchmarks::Main({argv, argv + argc}); }
