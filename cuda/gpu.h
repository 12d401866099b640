#ifndef SHOAL_CUDA_GPU_H_
#define SHOAL_CUDA_GPU_H_

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/fork.h"
#include "cuda/driver.h"

// Calls a function of the driver for a Gpu, and gives its result as a status.
#define SHOAL_CUDA(gpu, function, ...) \
  (gpu).Call(#function,                \
             [&](const ::shoal::cuda::Driver& driver) { return driver.function(__VA_ARGS__); })

namespace shoal::cuda {

// One GPU, through its primary context, which is the one that CUDA's runtime and torch use. Nothing
// touches CUDA before the first of these is asked for. Thread-safe, and never destroyed.
class Gpu {
 public:
  // By CUDA's numbering in this process. Unavailable where there is no driver or no GPU.
  static absl::StatusOr<const Gpu*> Get(int index);
  static absl::StatusOr<const Gpu*> Find(const Uuid& uuid);
  static absl::StatusOr<int> Count();

  int index() const { return index_; }
  const Uuid& uuid() const { return uuid_; }

  // True in a child forked since this was made, where every call fails.
  bool inherited() const { return stamp_.inherited(); }

  // Runs `body` with this GPU current, and then restores what was. So no call can make a context
  // on another GPU, or spoil a graph that another thread is capturing.
  absl::Status Within(absl::FunctionRef<absl::Status()> body) const;

  // For SHOAL_CUDA. Out of memory is ResourceExhausted, and "not ready" is DeadlineExceeded.
  absl::Status Call(const char* name, absl::FunctionRef<int(const Driver&)> call) const;

 private:
  Gpu(int index, const Uuid& uuid, CUctx_st* context)
      : index_(index), uuid_(uuid), context_(context) {}

  const int index_;
  const Uuid uuid_;
  CUctx_st* const context_;
  const ProcessStamp stamp_;
};

}  // namespace shoal::cuda

#endif  // SHOAL_CUDA_GPU_H_
