#include "backend/torch/stores.h"

#include <algorithm>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include "absl/strings/match.h"
#include "backend/torch/errors.h"
#include "backend/torch/successor_store.h"
#include "base/deadline.h"
#include "base/status.h"
#include "rendezvous/threaded_store.h"

namespace shoal::torch_adapter {
namespace {

std::vector<uint8_t> ToBytes(const std::string& text) { return {text.begin(), text.end()}; }
std::string ToText(const std::vector<uint8_t>& bytes) { return {bytes.begin(), bytes.end()}; }

absl::Status StoreFailure() {
  return Annotate("the store failed", CaughtError(absl::StatusCode::kUnavailable));
}

template <typename T>
T ValueOrThrow(absl::StatusOr<T> result) {
  ThrowIfStoreError(result.status());
  return *std::move(result);
}

Duration StoreTimeout(std::chrono::milliseconds timeout) {
  return timeout == c10d::Store::kNoTimeout ? kForever : ToDuration(timeout);
}

Deadline DeadlineOf(std::chrono::milliseconds timeout) {
  return Deadline::After(StoreTimeout(timeout));
}

// Calls a torch store on the caller's thread.
class DirectStore final : public Store {
 public:
  explicit DirectStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  absl::Status Set(const std::string& key, const std::string& value) override {
    try {
      store_->set(key, ToBytes(value));
      return absl::OkStatus();
    } catch (const std::exception&) {
      return StoreFailure();
    }
  }

  absl::StatusOr<std::optional<std::string>> Find(const std::string& key) override {
    try {
      if (!Has(key)) return std::nullopt;
      return ToText(store_->get(key));
    } catch (const std::exception&) {
      return StoreFailure();
    }
  }

 private:
  // A store written in Python for Gloo may lack `check`, but must have `wait`.
  bool Has(const std::string& key) {
    try {
      if (has_check_) return store_->check({key});
      store_->wait({key}, std::chrono::milliseconds(1));
      return true;
    } catch (const std::exception& error) {
      if (absl::IsCancelled(CaughtError(absl::StatusCode::kUnknown))) throw;
      const bool not_implemented = absl::StrContains(error.what(), "pure virtual");
      if (has_check_ != not_implemented) throw;
      return std::exchange(has_check_, false) && Has(key);
    }
  }

  const c10::intrusive_ptr<c10d::Store> store_;
  bool has_check_ = true;
};

// The stores that a stopped process can block, and that any thread may call. A store of the user's
// may need its caller's thread, as one on SQLite does.
bool NeedsThread(const c10::intrusive_ptr<c10d::Store>& given) {
  const c10::intrusive_ptr<c10d::Store> store = WithoutPrefixes(given);
  return IsTcpStore(*store) || dynamic_cast<c10d::FileStore*>(store.get()) != nullptr ||
         dynamic_cast<TorchFileStore*>(store.get()) != nullptr;
}

}  // namespace

StoreFromTorch::StoreFromTorch(const c10::intrusive_ptr<c10d::Store>& store)
    : store_(std::make_unique<DirectStore>(store)) {
  if (!NeedsThread(store)) return;
  store_ = std::make_unique<ThreadedStore>(std::move(store_), StoreTimeout(store->getTimeout()));
}

c10::intrusive_ptr<TorchFileStore> TorchFileStore::Open(const std::string& path, int world_size) {
  return c10::make_intrusive<TorchFileStore>(ValueOrThrow(FileStore::Open(path, world_size)),
                                             kDefaultTimeout);
}

// So that `timedelta.max` does not read back as a negative timeout.
void TorchFileStore::setTimeout(const std::chrono::milliseconds& timeout) {
  timeout_ = std::chrono::floor<std::chrono::milliseconds>(ToDuration(timeout));
}

c10::intrusive_ptr<c10d::Store> TorchFileStore::clone() {
  return c10::make_intrusive<TorchFileStore>(file_, timeout_);
}

void TorchFileStore::set(const std::string& key, const Bytes& value) {
  ThrowIfStoreError(file_->Set(key, ToText(value)));
}

TorchFileStore::Bytes TorchFileStore::compareSet(const std::string& key, const Bytes& expected,
                                                 const Bytes& desired) {
  return ToBytes(ValueOrThrow(file_->CompareSet(key, ToText(expected), ToText(desired))));
}

TorchFileStore::Bytes TorchFileStore::get(const std::string& key) {
  return ToBytes(ValueOrThrow(file_->Get(key, DeadlineOf(timeout_))));
}

int64_t TorchFileStore::add(const std::string& key, int64_t value) {
  return ValueOrThrow(file_->Add(key, value));
}

void TorchFileStore::append(const std::string& key, const Bytes& value) {
  ThrowIfStoreError(file_->Append(key, ToText(value)));
}

bool TorchFileStore::deleteKey(const std::string& key) { return ValueOrThrow(file_->Delete(key)); }

bool TorchFileStore::check(const std::vector<std::string>& keys) {
  return std::ranges::all_of(
      keys, [this](const std::string& key) { return ValueOrThrow(file_->Find(key)).has_value(); });
}

int64_t TorchFileStore::getNumKeys() { return std::ssize(listKeys()); }

std::vector<std::string> TorchFileStore::listKeys() { return ValueOrThrow(file_->Keys()); }

void TorchFileStore::wait(const std::vector<std::string>& keys) { wait(keys, timeout_); }

void TorchFileStore::wait(const std::vector<std::string>& keys,
                          const std::chrono::milliseconds& timeout) {
  ThrowIfStoreError(file_->Wait(keys, DeadlineOf(timeout)));
}

}  // namespace shoal::torch_adapter
