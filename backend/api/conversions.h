// Between the types of include/shoal, which are in shoal::v1, and the core's types of the same
// names, which are in shoal. The former use only the standard library and hide their state, so a
// program needs no Abseil, and keeps working when the core changes.
//
// The sources of this folder get the public headers through this one alone.

#ifndef SHOAL_BACKEND_API_CONVERSIONS_H_
#define SHOAL_BACKEND_API_CONVERSIONS_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "backend/process_group.h"
#include "collectives/executor.h"
#include "stream/stream.h"

#define SHOAL_API_NAMESPACE shoal::v1
#include "shoal/cuda_group.h"
#include "shoal/memory.h"
#include "shoal/process_group.h"

namespace shoal::v1 {

struct Network {
  shoal::NetworkFactory connect;
};

struct Status::Impl {
  absl::Status core;
};
struct Work::Impl {
  shoal::Work core;
};
struct Event::Impl {
  shoal::Event core;
};
struct Stream::Impl {
  shoal::Stream core;
};

// The friend of the public classes that are handles to a value of the core's.
struct Access {
  static Status Wrap(absl::Status core) {
    Status status;
    if (!core.ok()) status.error_ = Share<Status::Impl>(std::move(core));
    return status;
  }
  static Work Wrap(shoal::Work core) { return Handle<Work>(std::move(core)); }
  static Event Wrap(shoal::Event core) { return Handle<Event>(std::move(core)); }
  static Stream Wrap(shoal::Stream core) { return Handle<Stream>(std::move(core)); }

  static absl::Status Core(const Status& status) { return CoreOrDefault(status.error_); }
  static shoal::Event Core(const Event& event) { return CoreOrDefault(event.impl_); }
  static shoal::Stream Core(const Stream& stream) { return CoreOrDefault(stream.impl_); }

 private:
  template <typename Impl, typename T>
  static std::shared_ptr<const Impl> Share(T core) {
    return std::make_shared<const Impl>(Impl{std::move(core)});
  }

  template <typename Public, typename T>
  static Public Handle(T core) {
    Public handle;
    handle.impl_ = Share<typename Public::Impl>(std::move(core));
    return handle;
  }

  template <typename Impl>
  static decltype(Impl::core) CoreOrDefault(const std::shared_ptr<const Impl>& impl) {
    return impl == nullptr ? decltype(Impl::core)() : impl->core;
  }
};

// The error of `result`, or what `convert` makes of its value.
template <typename T, typename Convert>
StatusOr<std::invoke_result_t<Convert, T>> ToPublic(absl::StatusOr<T> result, Convert convert) {
  if (!result.ok()) return Access::Wrap(result.status());
  return convert(*std::move(result));
}

template <typename T>
StatusOr<T> ToPublic(absl::StatusOr<T> result) {
  return ToPublic(std::move(result), [](T value) { return value; });
}

std::vector<Traffic> ToPublic(const std::vector<shoal::Traffic>& traffic);

// Debian's Abseil has a string_view of its own.
inline absl::string_view ToCore(std::string_view text) { return {text.data(), text.size()}; }

inline shoal::Buffer ToCore(ConstBuffer buffer) {
  return {buffer.data, buffer.count, static_cast<shoal::DType>(buffer.dtype)};
}

shoal::GroupOptions ToCore(const GroupOptions& options);

// The core's form of a collective, with the lists of buffers that it points to.
class CoreCollective final : private shoal::Executor {
 public:
  explicit CoreCollective(const Collective& collective);
  CoreCollective(const CoreCollective&) = delete;
  CoreCollective& operator=(const CoreCollective&) = delete;

  const shoal::Collective& get() const { return core_; }

  // The same, for a call that ends while this object lives.
  const shoal::Collective& WithExecutor() {
    if (executor_ != nullptr) core_.executor = this;
    return core_;
  }

 private:
  int Concurrency(int cores) const override { return executor_->Concurrency(cores); }
  void ParallelFor(int count, absl::FunctionRef<void(int)> task) override {
    executor_->ParallelFor(count, task);
  }

  v1::Executor* const executor_;
  absl::InlinedVector<shoal::Buffer, 16> inputs_;
  absl::InlinedVector<shoal::Buffer, 16> outputs_;
  shoal::Collective core_;
};

// A program's store, as the core sees it.
class CoreStore final : public shoal::Store {
 public:
  explicit CoreStore(v1::Store& store) : store_(store) {}

  absl::Status Set(const std::string& key, const std::string& value) override;
  absl::StatusOr<std::optional<std::string>> Find(const std::string& key) override;
  absl::Status SetWithin(const std::string& key, const std::string& value,
                         Duration timeout) override;
  absl::StatusOr<std::optional<std::string>> FindWithin(const std::string& key,
                                                        Duration timeout) override;

 private:
  v1::Store& store_;
};

}  // namespace shoal::v1

#endif  // SHOAL_BACKEND_API_CONVERSIONS_H_
