#include "collectives/cuda_ipc/ipc_communicator.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "allocator/allocator.h"
#include "base/failure.h"
#include "base/status.h"
#include "base/wire.h"
#include "collectives/cuda_ipc/image.h"
#include "collectives/cuda_ipc/self_check.h"
#include "ipc/shared_memory.h"

namespace shoal::cuda_ipc {
namespace {

using allocator::Segment;

// One step reads every peer's whole input. Past this many bytes in all, a second meeting should
// cost less. An estimate: it has not been measured.
constexpr size_t kOneStepBytes = 512 << 10;

std::optional<Format> FormatOf(DType dtype) {
  if (dtype == DType::kFloat32) return Format::kFloat32;
  if (dtype == DType::kFloat16) return Format::kFloat16;
  if (dtype == DType::kBFloat16) return Format::kBFloat16;
  return std::nullopt;
}

// Gathers every rank's answer. An error among them is a reason to do without the kernel, and no
// failure of the group: the first goes to `refusal`.
absl::StatusOr<std::vector<std::string>> Canvass(const GroupContext& group, Communicator& host,
                                                 const absl::StatusOr<std::string>& own,
                                                 std::string& refusal) {
  constexpr size_t kAnswerBytes = 1024;
  std::string sent = Encode(own.status().message().substr(0, kAnswerBytes / 2), own.value_or(""));
  sent.resize(kAnswerBytes);
  std::string all(kAnswerBytes * group.size(), 0);
  const Collective gather = AllGather(sent, all);
  SHOAL_RETURN_IF_ERROR(
      host.Run(Call(gather, group.rank(), group.size(), group.timeout())).status());
  std::vector<std::string> answers(group.size());
  for (int rank = 0; rank < group.size() && refusal.empty(); ++rank) {
    absl::string_view answer(&all[rank * kAnswerBytes], kAnswerBytes);
    std::string error;
    if (!DecodePrefix(answer, error, answers[rank])) error = "a damaged message";
    if (!error.empty()) refusal = absl::StrCat(group.names()[rank], ": ", error);
  }
  return answers;
}

}  // namespace

bool Suits(Operation operation, DType dtype, ReduceOp op, size_t bytes) {
  if (bytes == 0 || bytes > kSlotBytes) return false;
  const OperationTraits& traits = TraitsOf(operation);
  return traits.gathers_to_all() || (traits.reduces_to_all() && FormatOf(dtype) &&
                                     (op == ReduceOp::kSum || op == ReduceOp::kAvg));
}

IpcCommunicator::IpcCommunicator(const GroupContext& group, Stream stream)
    : group_(group), stream_(std::move(stream)), segments_(group.size()) {
  next_.rank = group.rank();
  next_.size = group.size();
  offer_ = Prepare();
}

absl::StatusOr<std::string> IpcCommunicator::Connect(Communicator& host) {
  std::string refusal;
  const auto report = [&](const absl::Status& status) {
    return Canvass(group_, host, status.ok() ? absl::StatusOr<std::string>("") : status, refusal)
        .status();
  };
  SHOAL_ASSIGN_OR_RETURN(const std::vector<std::string> offers,
                         Canvass(group_, host, offer_, refusal));
  if (refusal.empty()) SHOAL_RETURN_IF_ERROR(report(Attach(offers)));
  if (refusal.empty()) {
    const auto launch = [&](const Call& call) { return Launch(call); };
    const absl::Status checked = SelfCheck(launch, next_.rank, next_.size, stream_);
    const absl::Status late = failure();  // Which also gives wrong values.
    SHOAL_RETURN_IF_ERROR(report(Annotate("the self-check failed", late.ok() ? checked : late)));
  }
  return refusal;
}

absl::StatusOr<std::string> IpcCommunicator::Prepare() {
  if (next_.size > kMaxRanks) {
    return absl::OutOfRangeError(absl::StrCat("the kernel takes ", kMaxRanks, " ranks at most"));
  }
  if (Image() == nullptr) return absl::UnimplementedError("Shoal was built without nvcc");
  SHOAL_ASSIGN_OR_RETURN(gpu_, cuda::Gpu::Get(stream_.gpu()));
  SHOAL_RETURN_IF_ERROR(SHOAL_CUDA(*gpu_, cuModuleLoadData, &module_, Image()));
  SHOAL_RETURN_IF_ERROR(SHOAL_CUDA(*gpu_, cuModuleGetFunction, &function_, module_, kKernelName));

  SHOAL_ASSIGN_OR_RETURN(report_, Allocate(sizeof(Report), Memory::Pinned(stream_.gpu())));
  RecordStream(report_->data, stream_);
  new (report_->data) Report{};
  cuda::Address address = 0;
  SHOAL_RETURN_IF_ERROR(
      SHOAL_CUDA(*gpu_, cuMemHostGetDevicePointer_v2, &address, report_->data, 0));
  next_.report = reinterpret_cast<Report*>(cuda::PointerTo(address));

  Segment::ReleaseRetired();  // Those of earlier groups.
  std::shared_ptr<Segment>& own = segments_[next_.rank];
  SHOAL_ASSIGN_OR_RETURN(own, Segment::Create(sizeof(RankMemory), Memory::OnGpu(stream_.gpu())));
  SHOAL_RETURN_IF_ERROR(SHOAL_CUDA(*gpu_, cuMemsetD8Async, cuda::AddressOf(own->data()), 0,
                                   sizeof(RankMemory), stream_.cuda_handle()));
  SHOAL_RETURN_IF_ERROR(stream_.Record().Synchronize(Deadline::Never()));
  SHOAL_ASSIGN_OR_RETURN(const ipc::FdHandle handle, own->Handle());
  return Encode(own->id(), handle);
}

absl::Status IpcCommunicator::Attach(const std::vector<std::string>& offers) {
  const Deadline deadline = Deadline::After(group_.timeout());
  for (int rank = 0; rank < next_.size; ++rank) {
    const auto open = [&]() -> absl::Status {
      Token id;
      ipc::FdHandle handle;
      if (!Decode(offers[rank], id, handle)) return absl::DataLossError("a damaged message");
      SHOAL_ASSIGN_OR_RETURN(auto memory, ipc::SharedMemory::Attach(id, handle, deadline));
      SHOAL_ASSIGN_OR_RETURN(segments_[rank], Segment::Open(std::move(memory), stream_.gpu()));
      return absl::OkStatus();
    };
    if (rank != next_.rank) {
      SHOAL_RETURN_IF_ERROR(Annotate("opening the GPU memory of " + group_.names()[rank], open()));
    }
    next_.ranks[rank] = reinterpret_cast<RankMemory*>(segments_[rank]->data());
  }
  return absl::OkStatus();
}

IpcCommunicator::~IpcCommunicator() {
  if (module_ != nullptr) SHOAL_CUDA(*gpu_, cuModuleUnload, module_).IgnoreError();
}

absl::Status IpcCommunicator::Launch(const Call& call) {
  const auto bytes = [](Bytes part) { return reinterpret_cast<unsigned char*>(part.data()); };
  ++next_.call;
  next_.bytes = call.longest();
  next_.input = bytes(call.InputFor(call.rank()));
  for (int rank = 0; rank < call.size(); ++rank) next_.outputs[rank] = bytes(call.OutputFrom(rank));
  next_.timeout_ns = std::max(call.timeout(), Duration::zero()).count();
  next_.algorithm = Algorithm::kGather;
  size_t share = next_.bytes;
  if (call.traits().reduces) {
    // With two ranks, two steps read as much as one.
    const bool once = call.size() <= 2 || next_.bytes * call.size() <= kOneStepBytes;
    next_.algorithm = once ? Algorithm::kOneStep : Algorithm::kTwoStep;
    next_.format = FormatOf(call.dtype()).value();
    next_.average = call.collective().reduction.op == ReduceOp::kAvg;
    if (!once) share /= call.size();
  }
  constexpr size_t kBlockBytes = kThreadsPerBlock * sizeof(Pack);
  const auto blocks = std::min<unsigned>((share + kBlockBytes - 1) / kBlockBytes, kMaxBlocks);
  void* parameter = &next_;
  return SHOAL_CUDA(*gpu_, cuLaunchKernel, function_, blocks, 1, 1, kThreadsPerBlock, 1, 1, 0,
                    stream_.cuda_handle(), &parameter, nullptr);
}

absl::Status IpcCommunicator::failure() {
  std::vector<int> late;
  for (int rank = 0; rank < next_.size; ++rank) {
    if (std::atomic_ref(report().late[rank]).load() != 0) late.push_back(rank);
  }
  if (late.empty()) return absl::OkStatus();
  return Failure{
      .kind = Failure::Kind::kTimeout,
      .ranks = group_.names().Global(late),
      .text = absl::StrCat("timed out waiting for the GPU of ", group_.names().List(late))}
      .ToStatus();
}

void IpcCommunicator::Abort() { std::atomic_ref(report().abort).store(1); }

}  // namespace shoal::cuda_ipc
