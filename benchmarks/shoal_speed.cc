// Times Shoal's C++ API.   usage: shoal_speed private|shared RANKS BYTES...

#include <filesystem>
#include <string>

#include "allocator/allocator.h"
#include "backend/process_group.h"
#include "benchmarks/forked_ranks.h"
#include "benchmarks/timing.h"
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

  void AllReduce(Floats values) { Check(group.Run(shoal::AllReduce(values))); }
  void AllGather(Floats own, Floats all) { Check(group.Run(shoal::AllGather(own, all))); }

  double Max(double value) {
    Check(group.Run(shoal::AllReduce({&value, 1}, ReduceOp::kMax)));
    return value;
  }

  ProcessGroup& group;
  bool shared;
};

int Main(std::span<char*> arguments) {
  Require(arguments.size() > 3, "usage: shoal_speed private|shared RANKS BYTES...");
  const int size = std::stoi(arguments[2]);
  const std::string path =
      std::filesystem::temp_directory_path() / ("shoal-speed-" + std::to_string(getpid()));
  return ForkRanks(size, [&](int rank) {
    const auto store = FileStore::Open(path, size);
    Check(store.status());
    const auto group = ProcessGroup::Create(**store, rank, size);
    Check(group.status());
    Shoal contender = {**group, std::string(arguments[1]) == "shared"};
    Measure(contender, arguments.subspan(3));
  });
}

}  // namespace
}  // namespace shoal::benchmarks

int main(int argc, char** argv) { return shoal::benchmarks::Main({argv, argv + argc}); }
