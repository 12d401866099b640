#ifndef SHOAL_RENDEZVOUS_THREADED_STORE_H_
#define SHOAL_RENDEZVOUS_THREADED_STORE_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "rendezvous/store.h"

namespace shoal {

// Gives a timeout and Ctrl-C to a store whose calls can block for good, as a TCP client's do when
// the server is stopped. The calls run in order on a thread, which the caller can stop waiting for.
// The thread lasts only while the store is in use. Thread-safe.
class ThreadedStore final : public Store {
 public:
  // `timeout` is that of Set and Find. A call that was given up keeps `store` until it returns.
  ThreadedStore(std::unique_ptr<Store> store, Duration timeout);
  ThreadedStore(const ThreadedStore&) = delete;
  ThreadedStore& operator=(const ThreadedStore&) = delete;
  ~ThreadedStore() override;

  absl::Status Set(const std::string& key, const std::string& value) override;
  absl::StatusOr<std::optional<std::string>> Find(const std::string& key) override;
  absl::Status SetWithin(const std::string& key, const std::string& value,
                         Duration timeout) override;
  absl::StatusOr<std::optional<std::string>> FindWithin(const std::string& key,
                                                        Duration timeout) override;

 private:
  using Answer = absl::StatusOr<std::optional<std::string>>;
  struct Request;
  struct Queue;

  Answer Call(std::function<Answer(Store&)> call, Duration timeout);

  const std::shared_ptr<Queue> queue_;
  const Duration timeout_;
  std::thread thread_;  // Guarded by the queue's mutex.
};

}  // namespace shoal

#endif  // SHOAL_RENDEZVOUS_THREADED_STORE_H_
