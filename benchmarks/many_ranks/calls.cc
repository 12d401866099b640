// One rank of a large group, for count.py: `calls STORE RANK SIZE REPEATS`.
//
// Rank 0 makes each call after its peers have, so that it does all of the call's work and no
// waiting. It prints the name of each call that it has passed to Counted.

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "allocator/allocator.h"
#include "backend/process_group.h"
#include "rendezvous/file_store.h"

// Callgrind counts what happens in here.
extern "C" [[gnu::noinline]] void Counted(const std::function<void()>& call) {
  call();
  asm volatile("");  // Or the call would be a jump.
}

namespace shoal {
namespace {

void Check(const absl::Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "%s\n", status.ToString().c_str());
  std::exit(1);
}

// Empties the simulated cache, so that each line that a call touches is one miss.
void Evict() {
  static std::vector<char> memory(size_t{8} << 20);
  for (size_t i = 0; i < memory.size(); i += 64) static_cast<volatile char&>(memory[i]) = 1;
}

void MakeCalls(ProcessGroup& group, int repeats) {
  const int rank = group.rank();
  const int size = group.size();
  std::vector<double> in(size);
  std::vector<double> out(size);
  std::vector<Buffer> inputs;
  std::vector<Buffer> outputs;
  for (int peer = 0; peer < size; ++peer) {
    inputs.emplace_back(&in[peer], 1);
    outputs.emplace_back(&out[peer], 1);
  }
  const BlockRef block = Allocate(sizeof(double)).value();
  const Buffer shared(reinterpret_cast<double*>(block->data), 1);
  const auto exchange = [&](int peers) {
    std::vector<Work> works;
    for (int turn = 1; turn <= peers; ++turn) {
      works.push_back(group.Send(inputs[turn], (rank + turn) % size));
      works.push_back(group.Receive(outputs[turn], (rank + size - turn) % size));
    }
    for (const Work& work : works) Check(work.Wait());
  };

  const std::vector<std::pair<const char*, std::function<void()>>> calls = {
      {"`barrier`", [&] { Check(group.Run(Barrier())); }},
      {"`all_reduce`", [&] { Check(group.Run(AllReduce(inputs[0]))); }},
      {"`all_reduce` of shared tensors", [&] { Check(group.Run(AllReduce(shared))); }},
      {"`all_to_all` of lists", [&] { Check(group.Run(AllToAll(inputs, outputs))); }},
      {"a send and a receive", [&] { exchange(1); }},
      {"a send and a receive for each peer", [&] { exchange(size - 1); }}};
  for (const auto& [name, call] : calls) {
    call();
    for (int repeat = 0; repeat < repeats; ++repeat) {
      Check(group.Run(Barrier()));
      if (rank != 0) {
        call();
        continue;
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(20 + 2 * size));
      Evict();
      Counted(call);
      std::puts(name);
    }
  }
  Check(group.Run(Barrier()));
}

}  // namespace
}  // namespace shoal

int main(int argc, char** argv) {
  if (argc != 5) return 2;
  const int size = std::stoi(argv[3]);
  const auto store = shoal::FileStore::Open(argv[1], size);
  shoal::Check(store.status());
  const auto group = shoal::ProcessGroup::Create(**store, std::stoi(argv[2]), size);
  shoal::Check(group.status());
  if (const int repeats = std::stoi(argv[4]); repeats > 0) shoal::MakeCalls(**group, repeats);
}
