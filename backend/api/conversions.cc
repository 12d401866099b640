#include "backend/api/conversions.h"

#include <ostream>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "base/failure.h"

namespace shoal::v1 {
namespace {

// The enumerations are converted by number, so a new value goes last in both.
constexpr bool SameNumber(auto own, auto core) {
  return static_cast<int>(own) == static_cast<int>(core);
}

static_assert(SameNumber(DType::kComplex128, kDTypeCount - 1));
static_assert(SameNumber(ReduceOp::kPremulSum, kReduceOpCount - 1));
static_assert(SameNumber(Operation::kReceive, kOperationCount - 1));
static_assert(SameNumber(Failure::Kind::kInterrupted, shoal::Failure::Kind::kInterrupted));
static_assert(SameNumber(StatusCode::kUnauthenticated, absl::StatusCode::kUnauthenticated));
static_assert(SameNumber(BarrierMonitor::kRankZero, shoal::BarrierMonitor::kRankZero));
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
