// Implements shoal/store.h.

#include "backend/api/conversions.h"
#include "rendezvous/file_store.h"

namespace shoal::v1 {

static_assert(FileStore::kMaxKeyBytes == shoal::FileStore::kMaxKeyBytes);
static_assert(FileStore::kMaxValueBytes == shoal::FileStore::kMaxValueBytes);

struct FileStore::Impl {
  std::unique_ptr<shoal::FileStore> core;
};

StatusOr<std::unique_ptr<FileStore>> FileStore::Open(const std::string& path, int world_size,
                                                     Duration lock_timeout) {
  return ToPublic(shoal::FileStore::Open(path, world_size, lock_timeout), [](auto core) {
    return std::unique_ptr<FileStore>(new FileStore(std::make_unique<Impl>(Impl{std::move(core)})));
  });
}

FileStore::FileStore(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

FileStore::~FileStore() = default;

Status FileStore::Set(const std::string& key, const std::string& value) {
  return Access::Wrap(impl_->core->Set(key, value));
}

StatusOr<std::optional<std::string>> FileStore::Find(const std::string& key) {
  return ToPublic(impl_->core->Find(key));
}

Status FileStore::SetWithin(const std::string& key, const std::string& value, Duration timeout) {
  return Access::Wrap(impl_->core->SetWithin(key, value, timeout));
}

StatusOr<std::optional<std::string>> FileStore::FindWithin(const std::string& key,
                                                           Duration timeout) {
  return ToPublic(impl_->core->FindWithin(key, timeout));
}

StatusOr<std::string> FileStore::Get(const std::string& key, Duration timeout) {
  return ToPublic(impl_->core->Get(key, Deadline::After(timeout)));
}

Status FileStore::Wait(const std::vector<std::string>& keys, Duration timeout) {
  return Access::Wrap(impl_->core->Wait(keys, Deadline::After(timeout)));
}

StatusOr<int64_t> FileStore::Add(const std::string& key, int64_t amount) {
  return ToPublic(impl_->core->Add(key, amount));
}

StatusOr<std::string> FileStore::CompareSet(const std::string& key, const std::string& expected,
                                            const std::string& desired) {
  return ToPublic(impl_->core->CompareSet(key, expected, desired));
}

Status FileStore::Append(const std::string& key, const std::string& value) {
  return Access::Wrap(impl_->core->Append(key, value));
}

StatusOr<bool> FileStore::Delete(const std::string& key) {
  return ToPublic(impl_->core->Delete(key));
}

StatusOr<std::vector<std::string>> FileStore::Keys() { return ToPublic(impl_->core->Keys()); }

const std::string& FileStore::path() const { return impl_->core->path(); }

int FileStore::world_size() const { return impl_->core->world_size(); }

}  // namespace shoal::v1
