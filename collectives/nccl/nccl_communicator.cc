#include "collectives/nccl/nccl_communicator.h"

#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "allocator/allocator.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "collectives/nccl/connection.h"
#include "stream/copy.h"

namespace shoal::nccl {
namespace {

std::optional<Type> TypeOf(DType dtype) {
  // clang-format off
  switch (dtype) {
    case DType::kInt8: return kInt8;
    case DType::kUint8: return kUint8;
    case DType::kInt32: return kInt32;
    case DType::kUint32: return kUint32;
    case DType::kInt64: return kInt64;
    case DType::kUint64: return kUint64;
    case DType::kFloat16: return kFloat16;
    case DType::kFloat32: return kFloat32;
    case DType::kFloat64: return kFloat64;
    case DType::kBFloat16: return kBFloat16;
    default: return std::nullopt;
  }
  // clang-format on
}

std::optional<Op> OpOf(ReduceOp op, Type type) {
  // clang-format off
  switch (op) {
    case ReduceOp::kSum: return kSum;
    case ReduceOp::kProduct: return kProduct;
    case ReduceOp::kMax: return kMax;
    case ReduceOp::kMin: return kMin;
    // NCCL's mean of integers divides a sum that has wrapped.
    case ReduceOp::kAvg: return type >= kFloat16 ? std::optional(kAvg) : std::nullopt;
    default: return std::nullopt;
  }
  // clang-format on
}

bool Failed(int code) { return code != 0 && code != kInProgress; }

int Reduce(const Functions& nccl, ncclComm* comm, const Call& call, bool listed,
           CUstream_st* stream) {
  const Type type = TypeOf(call.dtype()).value();
  const Op op = OpOf(call.collective().reduction.op, type).value();
  const size_t count = call.longest() / SizeOf(call.dtype());
  std::byte* const output = call.OutputFrom(0).data();
  if (call.traits().reduces_to_all()) {
    return nccl.ncclAllReduce(call.InputFor(0).data(), output, count, type, op, comm, stream);
  }
  if (call.traits().input_per_rank && !listed) {
    return nccl.ncclReduceScatter(call.InputFor(0).data(), output, count, type, op, comm, stream);
  }
  for (int root = 0; root < call.size(); ++root) {
    const Bytes part = call.InputFor(root);
    if (part.empty()) continue;
    const int code =
        nccl.ncclReduce(part.data(), root == call.rank() ? output : nullptr,
                        part.size() / SizeOf(call.dtype()), type, op, root, comm, stream);
    if (Failed(code)) return code;
  }
  return 0;
}

absl::Status QueueMessages(Connection& connection, absl::Span<const Message> sends,
                           absl::Span<const Message> receives, const Stream& stream,
                           Connection::Check check) {
  const auto calls = [&](const Functions& nccl, ncclComm* comm) {
    const auto post = [&](auto function, absl::Span<const Message> messages) {
      for (const auto& [buffer, peer] : messages) {
        if (buffer.count == 0) continue;
        const int code =
            function(buffer.data, buffer.bytes(), kUint8, peer, comm, stream.cuda_handle());
        if (Failed(code)) return code;
      }
      return 0;
    };
    const int code = post(nccl.ncclSend, sends);
    return code != 0 ? code : post(nccl.ncclRecv, receives);
  };
  return connection.Queue(calls, check);
}

absl::Status QueueByPairs(Connection& connection, const Call& call, const Stream& stream,
                          Connection::Check check) {
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int peer = 0; peer < call.size(); ++peer) {
    const Bytes input = call.InputFor(peer);
    const Bytes output = call.OutputFrom(peer);
    if (peer != call.rank()) {
      sends.push_back({input, peer});
      receives.push_back({output, peer});
    } else if (!input.empty() && !output.empty() && input.data() != output.data()) {
      SHOAL_RETURN_IF_ERROR(Copy(output.data(), input.data(), input.size(), stream));
    }
  }
  return QueueMessages(connection, sends, receives, stream, check);
}

absl::Status QueueBarrier(Connection& connection, const Stream& stream, Connection::Check check) {
  SHOAL_ASSIGN_OR_RETURN(const BlockRef byte, Allocate(1, Memory::OnGpu(stream.gpu())));
  RecordStream(byte->data, stream);
  const auto reduce = [&](const Functions& nccl, ncclComm* comm) {
    return nccl.ncclAllReduce(byte->data, byte->data, 1, kUint8, kMax, comm, stream.cuda_handle());
  };
  return connection.Queue(reduce, check);
}

// Parts that come in a list take a call of NCCL's for each.
absl::Status QueueCollective(Connection& connection, const Call& call, bool listed,
                             const Stream& stream, Connection::Check check) {
  CUstream_st* const handle = stream.cuda_handle();
  const int own = call.rank();
  switch (call.collective().operation) {
    using enum Operation;
    case kAllReduce:
    case kReduce:
    case kReduceScatter:
    case kBroadcast:
      break;
    case kAllGather:
      if (!listed) break;
      [[fallthrough]];
    case kGather:
    case kScatter:
    case kAllToAll:
    case kSend:
    case kReceive:
      return QueueByPairs(connection, call, stream, check);
    case kBarrier:
      return QueueBarrier(connection, stream, check);
  }
  if (call.longest() == 0) return absl::OkStatus();  // Which it then is on every rank.
  const auto calls = [&](const Functions& nccl, ncclComm* comm) {
    if (call.traits().reduces) return Reduce(nccl, comm, call, listed, handle);
    if (call.traits().gathers_to_all()) {
      return nccl.ncclAllGather(call.InputFor(own).data(), call.OutputFrom(0).data(),
                                call.longest(), kUint8, comm, handle);
    }
    const int root = call.collective().root;
    std::byte* const output = call.OutputFrom(root).data();
    return nccl.ncclBroadcast(own == root ? call.InputFor(own).data() : output, output,
                              call.longest(), kUint8, root, comm, handle);
  };
  return connection.Queue(calls, check);
}

// For a wait on NCCL, which connects to a peer when a call first needs it.
auto CheckOf(const GroupContext& group, absl::Span<const int> peers, Duration timeout) {
  return [&group, peers, timeout, since = Clock::now()] {
    SHOAL_RETURN_IF_ERROR(group.failure());
    const Duration waited = Clock::now() - since;
    if (waited > timeout) return absl::DeadlineExceededError("timed out while NCCL connected");
    if (waited > std::chrono::milliseconds(500)) {  // Sooner, a peer may just have finished first.
      for (const int peer : peers) SHOAL_RETURN_IF_ERROR(group.CheckPresence(peer));
    }
    return CheckInterrupt();
  };
}

class NcclCommunicator final : public DeviceCommunicator {
 public:
  NcclCommunicator(const GroupContext& group, Stream stream)
      : group_(group), stream_(std::move(stream)), everyone_(group.size()) {
    std::iota(everyone_.begin(), everyone_.end(), 0);
  }

  absl::Status Connect(Communicator& host) {
    SHOAL_ASSIGN_OR_RETURN(const cuda::Gpu* gpu, cuda::Gpu::Get(stream_.gpu()));
    const auto share = [&](UniqueId& id) {
      const Collective broadcast = Broadcast(id, 0);
      return host.Run(Call(broadcast, group_.rank(), group_.size(), group_.timeout())).status();
    };
    SHOAL_ASSIGN_OR_RETURN(connection_,
                           Connection::Create(group_.rank(), group_.size(), *gpu, share,
                                              CheckOf(group_, everyone_, group_.timeout())));
    return absl::OkStatus();
  }

  absl::Status Queue(const AgreedCall& agreed, Communicator& /*host*/) override {
    return QueueCollective(*connection_, agreed.call, agreed.listed, stream_,
                           CheckOf(group_, everyone_, agreed.call.timeout()));
  }

  absl::Status Exchange(absl::Span<const Message> sends,
                        absl::Span<const Message> receives) override {
    std::vector<int> peers;
    for (const absl::Span<const Message> messages : {sends, receives}) {
      for (const Message& message : messages) peers.push_back(message.peer);
    }
    return QueueMessages(*connection_, sends, receives, stream_,
                         CheckOf(group_, peers, group_.timeout()));
  }

  absl::Status failure() override { return connection_->failure(); }
  void Abort() override { connection_->Abort(); }

 private:
  const GroupContext& group_;
  const Stream stream_;
  std::vector<int> everyone_;
  std::unique_ptr<Connection> connection_;
};

}  // namespace

bool CanReduce(const Call& call) {
  const std::optional<Type> type = TypeOf(call.dtype());
  return type && OpOf(call.collective().reduction.op, *type);
}

bool Tangled(const Call& call) {
  if (call.traits().uniform()) return false;
  const int own = call.rank();
  for (int to = 0; to < call.size(); ++to) {
    if (to != own && !call.traits().input_per_rank) continue;
    for (int from = 0; from < call.size(); ++from) {
      if ((from != own && !call.traits().output_per_rank) || (to == own && from == own)) continue;
      if (Overlap(call.InputFor(to), call.OutputFrom(from))) return true;
    }
  }
  return false;
}

absl::StatusOr<std::unique_ptr<DeviceCommunicator>> Connect(GroupContext& group, Communicator& host,
                                                            const Stream& stream) {
  auto communicator = std::make_unique<NcclCommunicator>(group, stream);
  SHOAL_RETURN_IF_ERROR(communicator->Connect(host));
  return communicator;
}

}  // namespace shoal::nccl
