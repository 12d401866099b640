// How the ranks of one communicator of the NCCL double reach each other, and what they compute.

#ifndef SHOAL_TESTS_CUDA_DOUBLE_WIRE_H_
#define SHOAL_TESTS_CUDA_DOUBLE_WIRE_H_

#include <atomic>
#include <cstddef>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace shoal::cuda_double {

// A message is a file in a folder. Those of one kind arrive in order. A wait for a peer, dead or
// alive, ends only with its message or an abort. Thread-safe.
class Wire {
 public:
  enum Kind : char {
    kSetup = 's',
    kCollective = 'c',
    kMessage = 'm',
    kSender = 'f',
    kReceiver = 't'
  };

  Wire(std::string folder, int rank, int size);

  // Gives the message's file.
  std::string Put(Kind kind, int peer, const std::string& data);
  std::optional<std::string> Take(Kind kind, int peer);
  // Every rank's value, or fewer after an abort.
  std::vector<std::string> Exchange(const std::string& own);

  // False after an abort.
  bool Await(const std::function<bool()>& ready) const;
  void Leave();

  const std::string folder;
  const int rank;
  const int size;
  std::atomic<bool> aborted = false;

 private:
  std::string NextFile(Kind kind, int from, int to, bool taking);

  std::mutex mutex_;
  std::map<std::pair<std::string, bool>, int> counts_;
};

// One of NCCL's calls, by the name that NCCL logs. `peer` is also a root.
struct NcclCall {
  std::string name;
  const void* input;
  void* output;
  size_t count;
  int type;
  int op = 0;
  int peer = 0;
  std::function<double()> factor;  // Of a sum whose inputs are multiplied first.

  bool is_message() const { return name == "Send" || name == "Recv"; }
};

size_t SizeOfType(int type);
double ReadScalar(int type, const void* data);

// Runs the calls of one group together, as one kernel of NCCL's does. Calls that differ between
// ranks in name or size never end. NCCL leaves that undefined, and a hang is the usual outcome.
void RunNcclCalls(Wire& wire, std::span<const NcclCall> calls);

}  // namespace shoal::cuda_double

#endif  // SHOAL_TESTS_CUDA_DOUBLE_WIRE_H_
