#include "cuda/gpu.h"

#include <atomic>
#include <map>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "base/library.h"
#include "base/status.h"

namespace shoal::cuda {
namespace {

// What is known once the driver has started.
struct Gpus {
  std::mutex mutex;
  Driver driver = {};
  int count = -1;
  std::map<int, const Gpu*> made;
};

absl::Status ForkedError() {
  return absl::FailedPreconditionError(
      "CUDA can't be used in a process forked from one that has used it. Spawn the process");
}

absl::Status ToStatus(const Driver& driver, const char* name, int code) {
  if (code == 0) return absl::OkStatus();
  if (code == kNotReady) return absl::DeadlineExceededError("");
  const char* text = nullptr;
  if (driver.cuGetErrorString(code, &text) != 0) text = "unknown error";
  return {code == kOutOfMemory ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInternal,
          absl::StrCat(name, ": ", text, " (CUDA error ", code, ")")};
}

#define SHOAL_CHECKED(function, ...) \
  SHOAL_RETURN_IF_ERROR(ToStatus(gpus.driver, #function, gpus.driver.function(__VA_ARGS__)))

// These need the lock.
absl::Status Start(Gpus& gpus) {
  static constinit std::atomic<const Gpus*> started{nullptr};
  if (const Gpus* first = started.load()) return first == &gpus ? absl::OkStatus() : ForkedError();
  const absl::Status status = [&] {
    Library library("libcuda.so.1");
#define SHOAL_BIND(name, ...) library.Bind(#name, gpus.driver.name);
    SHOAL_CUDA_FUNCTIONS(SHOAL_BIND)
#undef SHOAL_BIND
    SHOAL_RETURN_IF_ERROR(library.status());
    SHOAL_CHECKED(cuInit, 0);
    SHOAL_CHECKED(cuDeviceGetCount, &gpus.count);
    return absl::OkStatus();
  }();
  if (!status.ok()) {
    return absl::UnavailableError(absl::StrCat("the CUDA driver can't start: ", status.message()));
  }
  started.store(&gpus);
  return absl::OkStatus();
}

absl::Status Identify(Gpus& gpus, int index, int& device, Uuid& uuid) {
  SHOAL_CHECKED(cuDeviceGet, &device, index);
  SHOAL_CHECKED(cuDeviceGetUuid_v2, &uuid, device);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int> Gpu::Count() {
  auto& gpus = PerProcess<Gpus>();
  const std::lock_guard lock(gpus.mutex);
  SHOAL_RETURN_IF_ERROR(Start(gpus));
  return gpus.count;
}

absl::StatusOr<const Gpu*> Gpu::Get(int index) {
  auto& gpus = PerProcess<Gpus>();
  const std::lock_guard lock(gpus.mutex);
  if (const auto known = gpus.made.find(index); known != gpus.made.end()) return known->second;
  SHOAL_RETURN_IF_ERROR(Start(gpus));
  if (index < 0 || index >= gpus.count) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no GPU ", index, ": this process sees ", gpus.count));
  }
  int device = 0;
  Uuid uuid = {};
  CUctx_st* context = nullptr;
  SHOAL_RETURN_IF_ERROR(Identify(gpus, index, device, uuid));
  SHOAL_CHECKED(cuDevicePrimaryCtxRetain, &context, device);
  return gpus.made[index] = new Gpu(index, uuid, context);
}

absl::StatusOr<const Gpu*> Gpu::Find(const Uuid& uuid) {
  SHOAL_ASSIGN_OR_RETURN(const int count, Count());
  for (int index = 0; index < count; ++index) {
    int device = 0;
    Uuid found = {};
    SHOAL_RETURN_IF_ERROR(Identify(PerProcess<Gpus>(), index, device, found));
    if (found == uuid) return Get(index);
  }
  return absl::FailedPreconditionError(
      "its GPU is hidden from this process. See CUDA_VISIBLE_DEVICES");
}

absl::Status Gpu::Within(absl::FunctionRef<absl::Status()> body) const {
  if (inherited()) return ForkedError();
  const Gpus& gpus = PerProcess<Gpus>();
  SHOAL_CHECKED(cuCtxPushCurrent_v2, context_);
  int mode = kCaptureModeRelaxed;
  gpus.driver.cuThreadExchangeStreamCaptureMode(&mode);
  absl::Status status = body();
  gpus.driver.cuThreadExchangeStreamCaptureMode(&mode);
  CUctx_st* popped = nullptr;
  gpus.driver.cuCtxPopCurrent_v2(&popped);
  return status;
}

absl::Status Gpu::Call(const char* name, absl::FunctionRef<int(const Driver&)> call) const {
  return Within([&] {
    const Driver& driver = PerProcess<Gpus>().driver;
    return ToStatus(driver, name, call(driver));
  });
}

}  // namespace shoal::cuda
