#include "rendezvous/file_store.h"

#include <algorithm>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "rendezvous/store_file.h"
#include "rendezvous/store_format.h"
#include "rendezvous/store_session.h"

namespace shoal {
namespace {

using store_format::Change;
using store_format::Table;

// For a message, which stays short and printable whatever the bytes are.
std::string Quote(const std::string& bytes) {
  constexpr size_t kShown = 120;
  return absl::StrCat("\"", absl::CHexEscape(bytes.substr(0, kShown)),
                      bytes.size() > kShown ? "...\"" : "\"");
}

absl::Status WithPath(const std::string& path, const absl::Status& status) {
  return status.ok() ? status : Annotate(absl::StrCat("FileStore at ", path), status);
}

absl::Status CheckSizes(const std::string& key, size_t value_bytes = 0) {
  if (key.size() > FileStore::kMaxKeyBytes) {
    return absl::InvalidArgumentError(absl::StrCat("the key ", Quote(key), " has ", key.size(),
                                                   " bytes, and the limit is ",
                                                   FileStore::kMaxKeyBytes));
  }
  if (value_bytes > FileStore::kMaxValueBytes) {
    return absl::InvalidArgumentError(absl::StrCat("the value of ", Quote(key), " would have ",
                                                   value_bytes, " bytes, and the limit is ",
                                                   FileStore::kMaxValueBytes));
  }
  return absl::OkStatus();
}

absl::Status CheckAllSet(const Table& table, const std::vector<std::string>& keys) {
  constexpr size_t kNamed = 8;
  std::string names;
  size_t missing = 0;
  for (const std::string& key : keys) {
    if (table.Find(key) != nullptr || ++missing > kNamed) continue;
    absl::StrAppend(&names, missing > 1 ? ", " : "", Quote(key));
  }
  if (missing == 0) return absl::OkStatus();
  if (missing > kNamed) absl::StrAppend(&names, " and ", missing - kNamed, " more");
  return absl::DeadlineExceededError(absl::StrCat("timed out waiting for ", names));
}

}  // namespace

absl::StatusOr<std::unique_ptr<FileStore>> FileStore::Open(const std::string& path, int world_size,
                                                           Duration lock_timeout) {
  auto session = StoreSession::Open(path, std::max(world_size, 0), lock_timeout);
  SHOAL_RETURN_IF_ERROR(WithPath(path, session.status()));
  return std::unique_ptr<FileStore>(new FileStore(path, world_size, *std::move(session)));
}

FileStore::FileStore(std::string path, int world_size, std::unique_ptr<StoreSession> session)
    : path_(std::move(path)), world_size_(world_size), session_(session.release()) {}

FileStore::~FileStore() {
  const StoreSession* const session = session_.load();
  if (!session->inherited()) delete session;
}

StoreSession& FileStore::session() {
  StoreSession* seen = session_.load();
  if (!seen->inherited()) return *seen;
  std::unique_ptr<StoreSession> made = seen->ForChild();
  return session_.compare_exchange_strong(seen, made.get()) ? *made.release() : *seen;
}

absl::Status FileStore::Set(const std::string& key, const std::string& value) {
  return SetWithin(key, value, kForever);
}

absl::StatusOr<std::optional<std::string>> FileStore::Find(const std::string& key) {
  return FindWithin(key, kForever);
}

absl::Status FileStore::SetWithin(const std::string& key, const std::string& value,
                                  Duration timeout) {
  SHOAL_RETURN_IF_ERROR(WithPath(path_, CheckSizes(key, value.size())));
  const auto set = [&](StoreFile& file) { return file.Write(Change::kSet, key, value); };
  return WithPath(path_, session().Update(set, timeout));
}

absl::StatusOr<std::optional<std::string>> FileStore::FindWithin(const std::string& key,
                                                                 Duration timeout) {
  SHOAL_RETURN_IF_ERROR(WithPath(path_, CheckSizes(key)));
  std::optional<std::string> value;
  const auto find = [&](const Table& table) {
    if (const std::string* found = table.Find(key)) value = *found;
  };
  SHOAL_RETURN_IF_ERROR(WithPath(path_, session().Read(find, timeout)));
  return value;
}

absl::StatusOr<std::string> FileStore::Get(const std::string& key, Deadline deadline) {
  SHOAL_RETURN_IF_ERROR(WithPath(path_, CheckSizes(key)));
  std::string value;
  const auto get = [&](const Table& table) {
    if (const std::string* found = table.Find(key)) value = *found;
    return CheckAllSet(table, {key});
  };
  SHOAL_RETURN_IF_ERROR(WithPath(path_, session().Await(deadline, get)));
  return value;
}

absl::Status FileStore::Wait(const std::vector<std::string>& keys, Deadline deadline) {
  for (const std::string& key : keys) SHOAL_RETURN_IF_ERROR(WithPath(path_, CheckSizes(key)));
  const auto check = [&](const Table& table) { return CheckAllSet(table, keys); };
  return WithPath(path_, session().Await(deadline, check));
}

absl::StatusOr<int64_t> FileStore::Add(const std::string& key, int64_t amount) {
  SHOAL_RETURN_IF_ERROR(WithPath(path_, CheckSizes(key)));
  int64_t sum = 0;
  const auto add = [&](StoreFile& file) {
    const std::string* const text = file.table().Find(key);
    int64_t before = 0;
    if (text != nullptr && !text->empty() && !absl::SimpleAtoi(*text, &before)) {
      return absl::InvalidArgumentError(absl::StrCat("can't add to ", Quote(key), ": its value ",
                                                     Quote(*text), " is not a 64-bit integer"));
    }
    if (__builtin_add_overflow(before, amount, &sum)) {
      return absl::OutOfRangeError(absl::StrCat("adding ", amount, " to ", Quote(key),
                                                ", which is ", before, ", overflows 64 bits"));
    }
    // Adding zero is how torch polls a counter.
    const std::string after = absl::StrCat(sum);
    if (text != nullptr && *text == after) return absl::OkStatus();
    return file.Write(Change::kSet, key, after);
  };
  SHOAL_RETURN_IF_ERROR(WithPath(path_, session().Update(add)));
  return sum;
}

absl::StatusOr<std::string> FileStore::CompareSet(const std::string& key,
                                                  const std::string& expected,
                                                  const std::string& desired) {
  SHOAL_RETURN_IF_ERROR(WithPath(path_, CheckSizes(key, desired.size())));
  std::string result;
  const auto compare_set = [&](StoreFile& file) {
    const std::string* const current = file.table().Find(key);
    if (current != nullptr ? *current == expected : expected.empty()) {
      result = desired;
      return file.Write(Change::kSet, key, desired);
    }
    result = current != nullptr ? *current : expected;
    return absl::OkStatus();
  };
  SHOAL_RETURN_IF_ERROR(WithPath(path_, session().Update(compare_set)));
  return result;
}

absl::Status FileStore::Append(const std::string& key, const std::string& value) {
  const auto append = [&](StoreFile& file) {
    const std::string* const current = file.table().Find(key);
    SHOAL_RETURN_IF_ERROR(
        CheckSizes(key, value.size() + (current != nullptr ? current->size() : 0)));
    return file.Write(Change::kAppend, key, value);
  };
  return WithPath(path_, session().Update(append));
}

absl::StatusOr<bool> FileStore::Delete(const std::string& key) {
  SHOAL_RETURN_IF_ERROR(WithPath(path_, CheckSizes(key)));
  bool was_set = false;
  const auto remove = [&](StoreFile& file) {
    was_set = file.table().Find(key) != nullptr;
    return was_set ? file.Write(Change::kDelete, key, "") : absl::OkStatus();
  };
  SHOAL_RETURN_IF_ERROR(WithPath(path_, session().Update(remove)));
  return was_set;
}

absl::StatusOr<std::vector<std::string>> FileStore::Keys() {
  std::vector<std::string> keys;
  const auto list = [&](const Table& table) {
    for (const auto& [key, value] : table.entries()) keys.push_back(key);
  };
  SHOAL_RETURN_IF_ERROR(WithPath(path_, session().Read(list)));
  return keys;
}

}  // namespace shoal
