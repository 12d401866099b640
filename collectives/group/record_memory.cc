#include "collectives/group/record_memory.h"

#include <sys/resource.h>

#include <atomic>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/fork.h"
#include "base/status.h"
#include "collectives/dtype.h"
#include "collectives/operation.h"
#include "collectives/reduction.h"
#include "collectives/route.h"
#include "collectives/signature.h"

namespace shoal {
namespace {

// A record's descriptor serves only `shoal status`, and must not cost a program with hundreds of
// groups the ones that it needs. So records keep this fraction of `ulimit -n` at most.
constexpr rlim_t kDescriptorsForEachRecord = 16;

struct KeptDescriptors {
  std::atomic<rlim_t> count{0};
};

bool MayKeepDescriptor() {
  rlimit limit = {};
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
         PerProcess<KeptDescriptors>().count < limit.rlim_cur / kDescriptorsForEachRecord;
}

template <typename Item>
std::string JsonList(int count, Item item) {
  std::string list = "[";
  for (int i = 0; i < count; ++i) absl::StrAppend(&list, i == 0 ? "" : ",", item(i));
  return list + "]";
}

template <typename Enum>
std::string JsonNames(int count) {
  return JsonList(count, [](int i) { return absl::StrCat("\"", NameOf(Enum(i)), "\""); });
}

}  // namespace

RecordMemory::~RecordMemory() {
  if (memory_ != nullptr) --PerProcess<KeptDescriptors>().count;
}

std::string RecordMemory::Json() const {
  const auto machine = [&](int i) {
    return absl::StrCat(
        R"({"name_hex":")", absl::BytesToHexString(machines_.empty() ? "" : machines_[i]),
        R"(","ranks":[)", absl::StrJoin(topology_.ranks(i), ","), R"(],"global_ranks":[)",
        absl::StrJoin(names_.Global(topology_.ranks(i)), ","), "]}");
  };
  // The id is the same on all machines, and does not give the token away.
  return absl::StrCat(R"({"id":)", MixBits(run_.high) ^ run_.low, R"(,"home":)", topology_.home(),
                      R"(,"machines":)", JsonList(topology_.machines(), machine),
                      R"(,"operations":)", JsonNames<Operation>(kOperationCount), R"(,"dtypes":)",
                      JsonNames<DType>(kDTypeCount), R"(,"dtype_bytes":)",
                      JsonList(kDTypeCount, [](int i) { return SizeOf(static_cast<DType>(i)); }),
                      R"(,"ops":)", JsonNames<ReduceOp>(kReduceOpCount), R"(,"routes":)",
                      JsonNames<Route>(kRouteNames.size()), "}");
}

absl::StatusOr<std::shared_ptr<ipc::SharedMemory>> RecordMemory::Create() const {
  const std::string json = Json();
  const size_t json_offset = OffsetOf(topology_.neighbours().size());
  const size_t forwarded_offset = (json_offset + json.size() + 4095) / 4096 * 4096;
  const size_t size =
      forwarded_offset + topology_.neighbours().size() * sizeof(record::ForwardedRing);
  SHOAL_ASSIGN_OR_RETURN(std::shared_ptr<ipc::SharedMemory> memory,
                         ipc::SharedMemory::Create("shoal-record", size));
  SHOAL_RETURN_IF_ERROR(memory->Reserve(0, forwarded_offset));
  json.copy(reinterpret_cast<char*>(memory->data() + json_offset), json.size());
  auto& header = *reinterpret_cast<record::Header*>(memory->data());
  header.region_bytes = region_bytes_;
  header.json_offset = json_offset;
  header.json_bytes = json.size();
  header.forwarded_offset = forwarded_offset;
  std::atomic_ref(header.format).store(record::kFormat, std::memory_order_release);
  return memory;
}

absl::Status RecordMemory::Hold(std::shared_ptr<ipc::SharedMemory> memory) {
  if (memory->size() < OffsetOf(topology_.neighbours().size())) {
    return absl::DataLossError(names_[topology_.neighbours()[0]] +
                               " made a record of another size");
  }
  const int index = topology_.IndexOf(topology_.rank());
  if (!MayKeepDescriptor()) {
    SHOAL_ASSIGN_OR_RETURN(mapping_, Mapping::Create(memory->fd(), memory->size()));
    base_ = mapping_.data();
    return ReserveRing(*memory, index);  // Which can't be done later.
  }
  ++PerProcess<KeptDescriptors>().count;
  memory_ = std::move(memory);
  base_ = memory_->data();
  // The lock tells a reader that this rank lives, and its pid in the reader's namespace.
  if (memory_->TakeLivenessLock(index).ok()) region(index).flags |= record::kLocked;
  return absl::OkStatus();
}

void RecordMemory::HoldAlone() {
  if (MayKeepDescriptor()) {
    if (const auto memory = Create(); memory.ok() && Hold(*memory).ok()) return;
  }
  heap_ = std::vector<record::Header>((OffsetOf(1) + sizeof(record::ForwardedRing)) /
                                      sizeof(record::Header));
  base_ = reinterpret_cast<std::byte*>(heap_.data());
  header().forwarded_offset = OffsetOf(1);
}

absl::Status RecordMemory::ReserveForwarded(int index) const {
  return memory_ != nullptr ? ReserveRing(*memory_, index) : absl::OkStatus();
}

absl::Status RecordMemory::ReserveRing(const ipc::SharedMemory& memory, int index) const {
  constexpr size_t kBytes = sizeof(record::ForwardedRing);
  return memory.Reserve(header().forwarded_offset + index * kBytes, kBytes);
}

}  // namespace shoal
