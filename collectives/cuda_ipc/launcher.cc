#include "collectives/cuda_ipc/launcher.h"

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

// A round in which an error is a reason to do without the kernel, and no failure of the group.
absl::StatusOr<std::vector<std::string>> Canvass(Rendezvous& rendezvous,
                                                 const absl::StatusOr<std::string>& own,
                                                 std::string& refusal) {
  SHOAL_ASSIGN_OR_RETURN(std::vector<std::string> answers,
                         rendezvous.AllGather(Encode(own.status().message(), own.value_or(""))));
  for (int rank = 0; rank < rendezvous.size() && refusal.empty(); ++rank) {
    std::string error;
    if (!Decode(std::string(answers[rank]), error, answers[rank])) error = "a damaged message";
    if (!error.empty()) refusal = absl::StrCat(rendezvous.names()[rank], ": ", error);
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

Launcher::Launcher(const Rendezvous& rendezvous, Stream stream)
    : names_(rendezvous.names()), stream_(std::move(stream)), segments_(rendezvous.size()) {
  next_.rank = rendezvous.rank();
  next_.size = rendezvous.size();
}

absl::StatusOr<std::unique_ptr<Launcher>> Launcher::Create(Rendezvous& rendezvous,
                                                           const Stream& stream,
                                                           std::string& refusal) {
  std::unique_ptr<Launcher> self(new Launcher(rendezvous, stream));
  SHOAL_ASSIGN_OR_RETURN(const std::vector<std::string> offers,
                         Canvass(rendezvous, self->Prepare(), refusal));
  if (!refusal.empty()) return nullptr;
  absl::StatusOr<std::string> attached = "";
  if (absl::Status status = self->Attach(offers, Deadline::After(rendezvous.timeout()));
      !status.ok()) {
    attached = std::move(status);
  }
  SHOAL_RETURN_IF_ERROR(Canvass(rendezvous, attached, refusal).status());
  if (!refusal.empty()) return nullptr;
  return self;
}

absl::StatusOr<std::string> Launcher::Prepare() {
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

absl::Status Launcher::Attach(const std::vector<std::string>& offers, Deadline deadline) {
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
      SHOAL_RETURN_IF_ERROR(Annotate("opening the GPU memory of " + names_[rank], open()));
    }
    next_.ranks[rank] = reinterpret_cast<RankMemory*>(segments_[rank]->data());
  }
  return absl::OkStatus();
}

Launcher::~Launcher() {
  if (module_ != nullptr) SHOAL_CUDA(*gpu_, cuModuleUnload, module_).IgnoreError();
}

absl::Status Launcher::Launch(const Call& call) {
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

absl::Status Launcher::failure() const {
  std::vector<int> late;
  for (int rank = 0; rank < next_.size; ++rank) {
    if (std::atomic_ref(report().late[rank]).load() != 0) late.push_back(rank);
  }
  if (late.empty()) return absl::OkStatus();
  return Failure{.kind = Failure::Kind::kTimeout,
                 .ranks = names_.Global(late),
                 .text = absl::StrCat("timed out waiting for the GPU of ", names_.List(late))}
      .ToStatus();
}

void Launcher::Abort() { std::atomic_ref(report().abort).store(1); }

}  // namespace shoal::cuda_ipc
