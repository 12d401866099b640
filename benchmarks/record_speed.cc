// What the call record adds to a call: its writes alone, in a loop, with no peer.

#include <algorithm>
#include <cstdio>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "benchmarks/timing.h"
#include "collectives/group/call_record.h"

namespace shoal {
namespace {

// The median of 21 rounds.
template <typename Body>
void Time(const char* what, Body body) {
  constexpr int kCalls = 200'000;
  std::vector<double> rounds(21);
  for (double& nanoseconds : rounds) {
    nanoseconds =
        1000 * benchmarks::MeanMicroseconds([](double time) { return time; }, kCalls, body);
  }
  std::ranges::sort(rounds);
  std::printf("%-24s %5.1f ns\n", what, rounds[rounds.size() / 2]);
}

void Run() {
  const Topology topology({{0}}, 0);
  const RankNames names(1);
  auto memory =
      std::make_unique<RecordMemory>(topology, names, Token(), std::vector<std::string>());
  memory->HoldAlone();
  CallRecord record(topology);
  record.Open(std::move(memory));

  std::vector<float> small(2);
  std::vector<float> large(1 << 20);
  for (std::vector<float>* values : {&small, &large}) {
    const Collective collective = AllReduce(*values);
    const Call call(collective, 0, 1, kForever);
    Time(values == &small ? "small collective" : "large collective", [&] {
      record.Begin(call);
      record.End(Route::kStaged);
    });
  }
  const Signature send = SignatureOfMessage(Operation::kSend, small, 0, 0);
  Time("small send", [&] { record.AddSentMessage(send); });
  Time("other message", [&] { record.EndMessage(record.BeginMessage(send), 0, true); });
  Time("forwarded call", [&] { record.AppendForwarded({send}); });
}

}  // namespace
}  // namespace shoal

int main() { shoal::Run(); }
