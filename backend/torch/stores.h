// Torch's stores as Shoal's, and Shoal's FileStore as torch's.

#ifndef SHOAL_BACKEND_TORCH_STORES_H_
#define SHOAL_BACKEND_TORCH_STORES_H_

#include <memory>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <utility>
#include <vector>

#include "rendezvous/file_store.h"
#include "rendezvous/store.h"

namespace shoal::torch_adapter {

// Whatever the store throws becomes Unavailable. Set and Find have the store's own timeout.
class StoreFromTorch final : public Store {
 public:
  explicit StoreFromTorch(const c10::intrusive_ptr<c10d::Store>& store);

  absl::Status Set(const std::string& key, const std::string& value) override {
    return store_->Set(key, value);
  }
  absl::StatusOr<std::optional<std::string>> Find(const std::string& key) override {
    return store_->Find(key);
  }
  absl::Status SetWithin(const std::string& key, const std::string& value,
                         Duration timeout) override {
    return store_->SetWithin(key, value, timeout);
  }
  absl::StatusOr<std::optional<std::string>> FindWithin(const std::string& key,
                                                        Duration timeout) override {
    return store_->FindWithin(key, timeout);
  }

 private:
  std::unique_ptr<Store> store_;
};

// `shoal.FileStore`. Errors are DistStoreError.
class TorchFileStore final : public c10d::Store {
 public:
  using Bytes = std::vector<uint8_t>;

  static c10::intrusive_ptr<TorchFileStore> Open(const std::string& path, int world_size);
  TorchFileStore(std::shared_ptr<FileStore> file, std::chrono::milliseconds timeout)
      : Store(timeout), file_(std::move(file)) {}

  const std::string& path() const { return file_->path(); }

  void setTimeout(const std::chrono::milliseconds& timeout) override;
  c10::intrusive_ptr<c10d::Store> clone() override;
  void set(const std::string& key, const Bytes& value) override;
  Bytes compareSet(const std::string& key, const Bytes& expected, const Bytes& desired) override;
  Bytes get(const std::string& key) override;
  int64_t add(const std::string& key, int64_t value) override;
  void append(const std::string& key, const Bytes& value) override;
  bool deleteKey(const std::string& key) override;
  bool check(const std::vector<std::string>& keys) override;
  int64_t getNumKeys() override;
  std::vector<std::string> listKeys() override;
  void wait(const std::vector<std::string>& keys) override;
  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& timeout) override;

 private:
  // Shared with clones, which the file does not count as users.
  const std::shared_ptr<FileStore> file_;
};

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_STORES_H_
