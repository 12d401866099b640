#include "backend/torch/intra_op_threads.h"

#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

#include <cstdint>
#include <fstream>
#include <sstream>
#include <string>

#include "base/fork.h"
#include "base/settings.h"

namespace shoal::torch_adapter {
namespace {

// GNU OpenMP hangs in a forked child if the parent has used its threads. The fork may have come
// before this module was loaded, so the kernel is asked.
struct ForkedWithoutExec {
  ForkedWithoutExec() {
    constexpr unsigned kForkNoExec = 0x40;  // PF_FORKNOEXEC.
    std::string line;
    std::getline(std::ifstream("/proc/self/stat"), line, '\0');
    std::istringstream fields(line.substr(line.rfind(')') + 1));
    std::string skipped;
    for (int field = 3; field < 9; ++field) fields >> skipped;
    unsigned flags = 0;
    perhaps = !(fields >> flags) || (flags & kForkNoExec) != 0;
  }

  bool perhaps;
};

class IntraOpExecutor final : public Executor {
 public:
  // OpenMP wakes all of its threads however few tasks there are, so it is all or nothing.
  int Concurrency(int cores) const override {
    const int threads = at::get_num_threads();
    if (threads == 1 || threads > cores || at::in_parallel_region()) return 1;
    const absl::StatusOr<Settings>& settings = Settings::OfThisProcess();
    const bool asked_for = settings.ok() && settings->threads > 0;
    return asked_for || !PerProcess<ForkedWithoutExec>().perhaps ? threads : 1;
  }

  // at::parallel_for is a template, which would need this module to link an OpenMP of its own.
  void ParallelFor(int count, absl::FunctionRef<void(int)> task) override {
    const auto run = [](int64_t begin, int64_t end, void* context) {
      for (int64_t i = begin; i < end; ++i) {
        (*static_cast<absl::FunctionRef<void(int)>*>(context))(static_cast<int>(i));
      }
    };
    const AOTITorchError error = torch_parallel_for(0, count, 1, run, &task);
    TORCH_CHECK(error == AOTI_TORCH_SUCCESS, "torch's intra-op threads failed");
  }
};

}  // namespace

Executor& IntraOpThreads() {
  static auto* const executor = new IntraOpExecutor;
  return *executor;
}

}  // namespace shoal::torch_adapter
