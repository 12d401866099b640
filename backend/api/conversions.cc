#include "backend/api/conversions.h"

#include <ostream>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "allocator/memory.h"
#include "base/failure.h"

namespace shoal::v1 {
namespace {

// Whether `values` are numbered from 0 to `count` - 1, so that none is left out.
constexpr bool NumberedInOrder(int count, auto... values) {
  int next = 0;
  return ((static_cast<int>(values) == next++) && ...) && next == count;
}

// Asserts that both enumerations give the `count` names that follow the same numbers.
#define SHOAL_ASSERT_SAME_VALUES(Public, Core, count, ...) \
  static_assert([] {                                       \
    using enum Public;                                     \
    return NumberedInOrder(count, __VA_ARGS__);            \
  }());                                                    \
  static_assert([] {                                       \
    using enum Core;                                       \
    return NumberedInOrder(count, __VA_ARGS__);            \
  }())

// The enumerations are converted by number, so a new value goes last in both, and here.
SHOAL_ASSERT_SAME_VALUES(DType, shoal::DType, kDTypeCount, kBytes, kBool, kInt8, kUint8, kInt16,
                         kUint16, kInt32, kUint32, kInt64, kUint64, kFloat8E4M3Fn, kFloat8E4M3Fnuz,
                         kFloat8E5M2, kFloat8E5M2Fnuz, kFloat16, kBFloat16, kFloat32, kFloat64,
                         kComplex32, kComplex64, kComplex128);
SHOAL_ASSERT_SAME_VALUES(ReduceOp, shoal::ReduceOp, kReduceOpCount, kSum, kAvg, kProduct, kMin,
                         kMax, kBitAnd, kBitOr, kBitXor, kPremulSum);
SHOAL_ASSERT_SAME_VALUES(Operation, shoal::Operation, kOperationCount, kAllReduce, kReduce,
                         kReduceScatter, kBroadcast, kAllGather, kGather, kScatter, kAllToAll,
                         kBarrier, kSend, kReceive);
SHOAL_ASSERT_SAME_VALUES(Failure::Kind, shoal::Failure::Kind, 6, kDied, kLeft, kTimeout,
                         kDisagreement, kAborted, kInterrupted);
SHOAL_ASSERT_SAME_VALUES(StatusCode, absl::StatusCode, 17, kOk, kCancelled, kUnknown,
                         kInvalidArgument, kDeadlineExceeded, kNotFound, kAlreadyExists,
                         kPermissionDenied, kResourceExhausted, kFailedPrecondition, kAborted,
                         kOutOfRange, kUnimplemented, kInternal, kUnavailable, kDataLoss,
                         kUnauthenticated);
SHOAL_ASSERT_SAME_VALUES(BarrierMonitor, shoal::BarrierMonitor, 2, kEveryRank, kRankZero);
SHOAL_ASSERT_SAME_VALUES(Memory::Kind, shoal::Memory::Kind, 3, kHost, kPinned, kGpu);
#undef SHOAL_ASSERT_SAME_VALUES

static_assert(kAnySource == shoal::kAnySource && kNoGpu == shoal::kNoGpu);

template <typename View, typename List>
shoal::Parts CoreParts(const BasicParts<View>& parts, List& list) {
  if (!parts.list) return ToCore(parts.whole);
  for (const View& buffer : *parts.list) list.push_back(ToCore(buffer));
  return absl::MakeConstSpan(list);
}

absl::StatusOr<std::optional<std::string>> CoreValue(StatusOr<std::optional<std::string>> found) {
  if (!found.ok()) return Access::Core(found.status());
  return *std::move(found);
}

}  // namespace

Status::Status(StatusCode code, std::string_view message)
    : Status(Access::Wrap(absl::Status(static_cast<absl::StatusCode>(code), ToCore(message)))) {}

StatusCode Status::code() const {
  return ok() ? StatusCode::kOk : static_cast<StatusCode>(error_->core.code());
}

std::string_view Status::message() const {
  if (ok()) return {};
  const absl::string_view text = error_->core.message();
  return {text.data(), text.size()};
}

std::string Status::ToString() const {
  if (ok()) return "OK";
  return absl::StrCat(absl::StatusCodeToString(error_->core.code()), ": ", error_->core.message());
}

void Status::ThrowIfError() const {
  if (!ok()) throw std::runtime_error(ToString());
}

std::ostream& operator<<(std::ostream& stream, const Status& status) {
  return stream << status.ToString();
}

std::optional<Failure> Failure::Of(const Status& status) {
  const std::optional<shoal::Failure> core = shoal::Failure::Of(Access::Core(status));
  if (!core) return std::nullopt;
  return Failure{static_cast<Kind>(core->kind), core->ranks, core->call, core->text};
}

size_t SizeOf(DType dtype) { return shoal::SizeOf(static_cast<shoal::DType>(dtype)); }

const char* NameOf(DType dtype) { return shoal::NameOf(static_cast<shoal::DType>(dtype)); }

const char* NameOf(ReduceOp op) { return shoal::NameOf(static_cast<shoal::ReduceOp>(op)); }

const char* NameOf(Operation operation) {
  return shoal::NameOf(static_cast<shoal::Operation>(operation));
}

const char* NameOf(Failure::Kind kind) {
  return shoal::NameOf(static_cast<shoal::Failure::Kind>(kind));
}

std::vector<Traffic> ToPublic(const std::vector<shoal::Traffic>& traffic) {
  std::vector<Traffic> rows;
  for (const shoal::Traffic& row : traffic) {
    rows.push_back(
        {static_cast<Operation>(row.operation), shoal::NameOf(row.route), row.calls, row.bytes});
  }
  return rows;
}

shoal::GroupOptions ToCore(const GroupOptions& options) {
  shoal::GroupOptions core;
  core.timeout = options.timeout;
  core.global_ranks = options.global_ranks;
  if (options.network != nullptr) core.network = options.network->connect;
  return core;
}

CoreCollective::CoreCollective(const Collective& collective)
    : executor_(collective.executor),
      core_{.operation = static_cast<shoal::Operation>(collective.operation),
            .input = CoreParts(collective.input, inputs_),
            .output = CoreParts(collective.output, outputs_),
            .reduction = {static_cast<shoal::ReduceOp>(collective.reduction.op),
                          collective.reduction.factor},
            .root = collective.root,
            .timeout = collective.timeout} {}

absl::Status CoreStore::Set(const std::string& key, const std::string& value) {
  return Access::Core(store_.Set(key, value));
}

absl::StatusOr<std::optional<std::string>> CoreStore::Find(const std::string& key) {
  return CoreValue(store_.Find(key));
}

absl::Status CoreStore::SetWithin(const std::string& key, const std::string& value,
                                  Duration timeout) {
  return Access::Core(store_.SetWithin(key, value, timeout));
}

absl::StatusOr<std::optional<std::string>> CoreStore::FindWithin(const std::string& key,
                                                                 Duration timeout) {
  return CoreValue(store_.FindWithin(key, timeout));
}

}  // namespace shoal::v1
