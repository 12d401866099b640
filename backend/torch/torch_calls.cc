// Torch's calls, as Shoal's collectives and messages.

#include <ATen/record_function.h>

#include <algorithm>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "backend/engine.h"
#include "backend/torch/callback_order.h"
#include "backend/torch/cuda_streams.h"
#include "backend/torch/errors.h"
#include "backend/torch/gloo_forms.h"
#include "backend/torch/operands.h"
#include "backend/torch/sparse.h"
#include "backend/torch/timeouts.h"
#include "backend/torch/torch_backend.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "stream/stream.h"

namespace shoal::torch_adapter {
namespace {

using at::TensorList;
using c10d::OpType;
using enum Access;

ReduceOp OpOf(const c10d::ReduceOp& op) {
  static_assert(c10d::ReduceOp::AVG == static_cast<int>(ReduceOp::kAvg) &&
                    c10d::ReduceOp::MAX == static_cast<int>(ReduceOp::kMax) &&
                    c10d::ReduceOp::PREMUL_SUM == static_cast<int>(ReduceOp::kPremulSum),
                "the two enums are in the same order");
  return static_cast<ReduceOp>(op.op_);
}

// The GPU that a call is on, or else the CPU.
c10::Device DeviceOfCall(TensorList inputs, TensorList outputs) {
  if (!outputs.empty() && outputs[0].is_cuda()) return outputs[0].device();
  return !inputs.empty() && inputs[0].is_cuda() ? inputs[0].device() : c10::Device(c10::kCPU);
}

// A call's name in the profiler.
std::string TitleOf(const std::string& backend, const GpuCalls::Call& call) {
  if (call.type == OpType::RECVANYSOURCE) return backend + ":recvAnySource";
  if (call.type == OpType::RECV) return backend + ":recv";
  return backend + (call.type == OpType::_ALLREDUCE_SPARSE ? ":sparse_" : ":") +
         NameOf(call.operation);
}

template <typename Body>
absl::Status AsStatus(Body body) {
  try {
    return body();
  } catch (const std::exception&) {
    return CaughtError(absl::StatusCode::kInternal);
  }
}

template <typename Body>
absl::Status RunAsGloo(const Body& body, Operands& operands, TensorList inputs,
                       TensorList outputs) {
  const std::vector<at::Tensor> copies =
      CopyOverlappingInputs(inputs, outputs, !operands.rehearsing());
  return body(operands, copies.empty() ? inputs : copies, outputs);
}

// A root that is out of range stays so.
int RootOf(int64_t root) { return static_cast<int>(std::clamp<int64_t>(root, INT_MIN, INT_MAX)); }

TorchBackend::Tensors Flatten(const TorchBackend::TensorLists& lists) {
  TorchBackend::Tensors flat;
  for (const auto& list : lists) flat.insert(flat.end(), list.begin(), list.end());
  return flat;
}

// Runs `call(i)` for each of `tensors`. The sizes and dtypes of `outputs` must be the
// same on all ranks. All is checked and compared with the first call, so a refusal or a
// disagreement leaves every tensor unchanged.
template <typename MakeCall>
absl::Status Coalesce(Operands& operands, TensorList tensors, TensorList outputs, bool paired,
                      MakeCall call) {
  if (!paired) operands.Refuse("the inputs and the outputs differ in number");
  if (!paired || tensors.empty()) return operands.Run(Barrier());
  if (tensors.size() > 1 && !operands.rehearsing()) {
    operands.Rehearse([&] {
      for (size_t i = 0; i < tensors.size(); ++i) call(i).IgnoreError();
    });
    for (const at::Tensor& tensor : outputs) {
      operands.Require(tensor.numel());
      operands.Require(static_cast<int64_t>(tensor.scalar_type()));
    }
  }
  for (size_t i = 0; i < tensors.size(); ++i) SHOAL_RETURN_IF_ERROR(call(i));
  return absl::OkStatus();
}

}  // namespace

Reduction TorchBackend::ReductionOf(const c10d::ReduceOp& op, TensorList outputs) const {
  Reduction reduction(OpOf(op));
  if (op.op_ != c10d::ReduceOp::PREMUL_SUM || !op.supplement_) return reduction;
  if (DeviceOfCall({}, outputs).is_cuda() && ConnectedNccl()) return reduction;
  const auto& premul = static_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
  reduction.factor =
      premul.tensor_factor.defined() ? premul.tensor_factor.item<double>() : premul.double_factor;
  return reduction;
}

uint64_t TorchBackend::CountCall() {
  RestartWaitLimit();
  return issued_.fetch_add(1, std::memory_order_relaxed) + 1;
}

template <typename CallOptions, typename Forward, typename Body>
WorkPtr TorchBackend::Issue(Operation operation, OpType type, const CallOptions& options,
                            TensorList inputs, TensorList outputs, Forward forward, Body body,
                            SplitSizes rows) {
  const c10::Device device = DeviceOfCall(inputs, outputs);
  // Gloo raises for bad arguments at once, and its peers never hear of the call.
  if (as_gloo_ && type != OpType::_ALLREDUCE_SPARSE) {
    const auto never_run = [](const Collective&) { return absl::OkStatus(); };
    Operands operands(never_run, rank_, size_, {}, device);
    operands.Rehearse([&] { RunAsGloo(body, operands, inputs, outputs).IgnoreError(); });
    ThrowIfGroupError(Annotate(NameOf(operation), operands.refusal()));
  }
  const uint64_t number = CountCall();
  // NCCL's backend records the calls that it is given.
  const FlightLog::Ticket ticket =
      device.is_cpu()
          ? flight_log_.Add(*this, operation, type, number, options_->timeout, inputs, outputs)
          : 0;
  ExtendReservationsTo(*group_);
  auto batch = [rank = rank_, size = size_, as_gloo = as_gloo_, ticket,
                timeout = TimeoutIfSet(options.timeout), body = std::move(body)](
                   ProcessGroup::Runner runner, TensorList in, TensorList out, c10::Device on) {
    absl::Status status = AsStatus([&] {
      Operands operands(runner, rank, size, timeout, on);
      return as_gloo ? RunAsGloo(body, operands, in, out) : body(operands, in, out);
    });
    if (status.ok()) FlightLog::Complete(ticket);
    return status;
  };
  // The profiler needs a Work from the start.
  if (!options.asyncOp && device.is_cpu() && !at::hasCallbacks()) [[likely]] {
    ThrowIfGroupError(group_->RunBatch(
        [&](ProcessGroup::Runner runner) { return batch(runner, inputs, outputs, device); }));
    // Gloo always gives a Work. Torch needs one of a barrier, for its registry of Works, and for
    // its flight recorder to see the call end.
    if (!as_gloo_ && type != OpType::BARRIER && !flight_log_.kept_by_torch() &&
        !c10d::allow_inflight_collective_as_graph_input()) {
      return nullptr;
    }
    return TorchWork::Start(origin_, type, nullptr, {.result = outputs.vec()},
                            [](const HeldTensors&) { return Work::Finished(absl::OkStatus()); });
  }
  const bool copies = as_gloo_ && options.asyncOp && operation == Operation::kReduceScatter;
  if (copies) AwaitCurrentStream(operation);
  const Tensors copied = copies ? CopyInputs(inputs) : Tensors();
  GpuCalls::Call call = {type, operation, device, copies ? copied : inputs, outputs};
  call.asynchronous = options.asyncOp;
  call.rows = rows;
  if constexpr (requires { options.rootRank; }) call.root = RootOf(options.rootRank);
  if constexpr (requires { options.reduceOp; }) call.op = OpOf(options.reduceOp);
  return IssueSlowly(call, options.asyncOp, forward, std::move(batch));
}

// Gloo gathers into one tensor by way of a list, and its result is that list.
TorchBackend::Tensors TorchBackend::ResultOf(OpType type, TensorList outputs) const {
  if (!as_gloo_ || type != OpType::_ALLGATHER_BASE || outputs[0].dim() == 0) return outputs.vec();
  return outputs[0].chunk(size_);
}

WorkPtr TorchBackend::IssueSlowly(const GpuCalls::Call& call, bool asynchronous,
                                  absl::FunctionRef<WorkPtr(c10d::Backend&)> forward, Batch batch) {
  const c10::Device device = call.device;
  if (device.is_cuda()) {
    const auto on_gpu = [&](ProcessGroup::Runner run) {
      return batch(run, call.inputs, call.outputs, device);
    };
    if (std::optional<WorkPtr> issued = gpu_->Issue(call, forward, on_gpu)) return *issued;
    batch = [stage = gpu_->own().Stage(call), body = std::move(batch)](
                ProcessGroup::Runner host, TensorList in, TensorList out, c10::Device on) {
      return AsStatus([&] {
        return stage(host, [&](ProcessGroup::Runner run) { return body(run, in, out, on); });
      });
    };
  }
  const auto start = [&](const HeldTensors& held) {
    const auto run = [batch = std::move(batch), &held, device](ProcessGroup::Runner runner) {
      return batch(runner, held.inputs, held.outputs, device);
    };
    return asynchronous ? group_->StartBatch(run) : Work::Finished(group_->RunBatch(run));
  };
  WorkPtr work = TorchWork::Start(
      origin_, call.type, TitleOf(getBackendName(), call).c_str(),
      {Snapshot(call.inputs), Snapshot(call.outputs), ResultOf(call.type, call.outputs)}, start);
  if (asynchronous) return Track(std::move(work));
  work->wait();
  return work;
}

WorkPtr TorchBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (tensors.size() == 1 && tensors[0].is_sparse()) return allreduce_sparse(tensors, options);
  return Issue(
      Operation::kAllReduce, OpType::ALLREDUCE, options, {}, tensors,
      [&](Backend& nccl) { return nccl.allreduce(tensors, options); },
      [op = ReductionOf(options.reduceOp, tensors), several = as_gloo_ && tensors.size() > 1](
          Operands& o, TensorList, TensorList out) {
        if (several) return AllReduceSeveral(o, out, op);
        return o.Run(AllReduce(o.UseOne(out, kReadWrite), op));
      });
}

WorkPtr TorchBackend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (tensors.size() != 1 || !tensors[0].is_sparse()) return allreduce(tensors, options);
  // The result replaces the last two, and must not be what releases them.
  const Tensors as_issued = {tensors[0].variable_data(), tensors[0]._indices(),
                             tensors[0]._values()};
  std::optional<c10::Stream> user;
  if (tensors[0].is_cuda()) user = TorchCuda().getStream(tensors[0].device());
  return Issue(
      Operation::kAllReduce, OpType::_ALLREDUCE_SPARSE, options, as_issued, tensors,
      [&](Backend& nccl) { return nccl.allreduce_sparse(tensors, options); },
      [op = OpOf(options.reduceOp), version = VersionOf(tensors[0]), user](
          Operands& o, TensorList in, TensorList out) {
        return SparseAllReduce(
            o, op, [&] { return WasReassigned(out[0], in[0], version) ? in[0] : out[0]; }, user);
      });
}

WorkPtr TorchBackend::allreduce_coalesced(Tensors& tensors,
                                          const c10d::AllreduceCoalescedOptions& options) {
  return Issue(
      Operation::kAllReduce, OpType::ALLREDUCE_COALESCED, options, {}, tensors,
      [&](Backend& nccl) { return nccl.allreduce_coalesced(tensors, options); },
      [op = ReductionOf(options.reduceOp, tensors)](Operands& o, TensorList, TensorList out) {
        return Coalesce(o, out, out, true,
                        [&](size_t i) { return o.Run(AllReduce(o.Use(out[i], kReadWrite), op)); });
      });
}

WorkPtr TorchBackend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return Issue(
      Operation::kReduce, OpType::REDUCE, options, {}, tensors,
      [&](Backend& nccl) { return nccl.reduce(tensors, options); },
      [op = ReductionOf(options.reduceOp, tensors), root = RootOf(options.rootRank)](
          Operands& o, TensorList, TensorList out) {
        return o.Run(Reduce(o.UseOne(out, o.rank() == root ? kReadWrite : kRead), root, op));
      });
}

WorkPtr TorchBackend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return Issue(
      Operation::kBroadcast, OpType::BROADCAST, options, {}, tensors,
      [&](Backend& nccl) { return nccl.broadcast(tensors, options); },
      [root = RootOf(options.rootRank), several = as_gloo_ && tensors.size() > 1,
       root_tensor = options.rootTensor](Operands& o, TensorList, TensorList out) {
        if (several) return BroadcastSeveral(o, out, root, root_tensor);
        return o.Run(Broadcast(o.UseOne(out, o.rank() == root ? kRead : kWrite), root));
      });
}

WorkPtr TorchBackend::allgather(TensorLists& outputs, Tensors& inputs,
                                const c10d::AllgatherOptions& options) {
  return Issue(
      Operation::kAllGather, OpType::ALLGATHER, options, inputs, Flatten(outputs),
      [&](Backend& nccl) { return nccl.allgather(outputs, inputs, options); },
      [several = as_gloo_ && inputs.size() > 1](Operands& o, TensorList in, TensorList out) {
        if (several) return AllGatherSeveral(o, in, out);
        return o.Run(AllGather(o.UseOne(in, kRead), o.UseEach(out, kWrite)));
      });
}

WorkPtr TorchBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::AllgatherOptions& options) {
  return Issue(
      Operation::kAllGather, OpType::_ALLGATHER_BASE, options, input, output,
      [&](Backend& nccl) { return nccl._allgather_base(output, input, options); },
      [](Operands& o, TensorList in, TensorList out) {
        return o.Run(AllGather(o.Use(in[0], kRead), o.Use(out[0], kWrite)));
      });
}

WorkPtr TorchBackend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) {
  // A list for each rank, with a tensor for each input.
  const bool paired = std::ranges::all_of(
      outputs, [&](const Tensors& list) { return list.size() == inputs.size(); });
  return Issue(
      Operation::kAllGather, OpType::ALLGATHER_COALESCED, options, inputs, Flatten(outputs),
      [&](Backend& nccl) { return nccl.allgather_coalesced(outputs, inputs, options); },
      [paired](Operands& o, TensorList in, TensorList out) {
        return Coalesce(o, in, out, paired, [&](size_t i) {
          std::vector<Buffer> parts;
          for (size_t at = i; at < out.size(); at += in.size()) {
            parts.push_back(o.Use(out[at], kWrite));
          }
          return o.Run(AllGather(o.Use(in[i], kRead), o.Keep(std::move(parts))));
        });
      });
}

WorkPtr TorchBackend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                      const c10d::AllgatherOptions& options) {
  return Issue(
      Operation::kAllGather, OpType::COALESCED, options, inputs, outputs,
      [&](Backend& nccl) { return nccl.allgather_into_tensor_coalesced(outputs, inputs, options); },
      [](Operands& o, TensorList in, TensorList out) {
        return Coalesce(o, in, out, in.size() == out.size(), [&](size_t i) {
          return o.Run(AllGather(o.Use(in[i], kRead), o.Use(out[i], kWrite)));
        });
      });
}

WorkPtr TorchBackend::gather(TensorLists& outputs, Tensors& inputs,
                             const c10d::GatherOptions& options) {
  return Issue(
      Operation::kGather, OpType::GATHER, options, inputs, Flatten(outputs),
      [&](Backend& nccl) { return nccl.gather(outputs, inputs, options); },
      [root = RootOf(options.rootRank)](Operands& o, TensorList in, TensorList out) {
        const Parts parts = o.rank() == root ? o.UseEach(out, kWrite) : Parts();
        return o.Run(Gather(o.UseOne(in, kRead), parts, root));
      });
}

#if SHOAL_TORCH_FROM(14)
WorkPtr TorchBackend::gather_single(at::Tensor& output, at::Tensor& input,
                                    const c10d::GatherOptions& options) {
  return Issue(
      Operation::kGather, OpType::GATHER, options, input, output,
      [&](Backend& nccl) { return nccl.gather_single(output, input, options); },
      [root = RootOf(options.rootRank)](Operands& o, TensorList in, TensorList out) {
        const Buffer whole = o.rank() == root ? o.Use(out[0], kWrite) : Buffer();
        return o.Run(Gather(o.Use(in[0], kRead), whole, root));
      });
}
#endif

WorkPtr TorchBackend::scatter(Tensors& outputs, TensorLists& inputs,
                              const c10d::ScatterOptions& options) {
  return Issue(
      Operation::kScatter, OpType::SCATTER, options, Flatten(inputs), outputs,
      [&](Backend& nccl) { return nccl.scatter(outputs, inputs, options); },
      [root = RootOf(options.rootRank)](Operands& o, TensorList in, TensorList out) {
        const Parts parts = o.rank() == root ? o.UseEach(in, kRead) : Parts();
        return o.Run(Scatter(parts, o.UseOne(out, kWrite), root));
      });
}

WorkPtr TorchBackend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                     const c10d::ReduceScatterOptions& options) {
  return Issue(
      Operation::kReduceScatter, OpType::REDUCE_SCATTER, options, Flatten(inputs), outputs,
      [&](Backend& nccl) { return nccl.reduce_scatter(outputs, inputs, options); },
      [op = ReductionOf(options.reduceOp, outputs)](Operands& o, TensorList in, TensorList out) {
        return o.Run(ReduceScatter(o.UseEach(in, kRead), o.UseOne(out, kWrite), op));
      });
}

WorkPtr TorchBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                           const c10d::ReduceScatterOptions& options) {
  return Issue(
      Operation::kReduceScatter, OpType::_REDUCE_SCATTER_BASE, options, input, output,
      [&](Backend& nccl) { return nccl._reduce_scatter_base(output, input, options); },
      [op = ReductionOf(options.reduceOp, output)](Operands& o, TensorList in, TensorList out) {
        return o.Run(ReduceScatter(o.Use(in[0], kRead), o.Use(out[0], kWrite), op));
      });
}

WorkPtr TorchBackend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                      const c10d::ReduceScatterOptions& options) {
  return Issue(
      Operation::kReduceScatter, OpType::COALESCED, options, inputs, outputs,
      [&](Backend& nccl) { return nccl.reduce_scatter_tensor_coalesced(outputs, inputs, options); },
      [op = ReductionOf(options.reduceOp, outputs)](Operands& o, TensorList in, TensorList out) {
        return Coalesce(o, in, out, in.size() == out.size(), [&](size_t i) {
          return o.Run(ReduceScatter(o.Use(in[i], kRead), o.Use(out[i], kWrite), op));
        });
      });
}

WorkPtr TorchBackend::alltoall(Tensors& outputs, Tensors& inputs,
                               const c10d::AllToAllOptions& options) {
  return Issue(
      Operation::kAllToAll, OpType::ALLTOALL, options, inputs, outputs,
      [&](Backend& nccl) { return nccl.alltoall(outputs, inputs, options); },
      [](Operands& o, TensorList in, TensorList out) {
        return o.Run(AllToAll(o.UseEach(in, kRead), o.UseEach(out, kWrite)));
      });
}

WorkPtr TorchBackend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                    std::vector<int64_t>& output_rows,
                                    std::vector<int64_t>& input_rows,
                                    const c10d::AllToAllOptions& options) {
  return Issue(
      Operation::kAllToAll, OpType::ALLTOALL_BASE, options, input, output,
      [&](Backend& nccl) {
        return nccl.alltoall_base(output, input, output_rows, input_rows, options);
      },
      [input_rows, output_rows, as_gloo = as_gloo_](Operands& o, TensorList in, TensorList out) {
        if (as_gloo && input_rows.empty() && output_rows.empty()) {  // Gloo ignores the shapes.
          return o.Run(AllToAll(o.Use(in[0], kRead), o.Use(out[0], kWrite)));
        }
        return o.Run(
            AllToAll(o.UseRows(in[0], input_rows, kRead), o.UseRows(out[0], output_rows, kWrite)));
      },
      {input_rows, output_rows});
}

void TorchBackend::AwaitCallbacksOfCollectives() {
  // A callback or a signal handler could be holding up what it would wait for.
  if (InCallback() || InInterruptCheck() || stamp_.inherited()) return;
  absl::Cleanup interrupted = [&] { group_->engine().Abort(absl::CancelledError("interrupted")); };
  origin_->of_collectives->Wait(Deadline::Never());
  std::move(interrupted).Cancel();
}

// The group waits for it too, but only after the caller has copied a tensor.
void TorchBackend::AwaitCurrentStream(Operation operation) {
  const std::optional<Event> earlier = stamp_.inherited() ? std::nullopt : PendingWork();
  if (!earlier) return;
  ThrowIfGroupError(
      Annotate(NameOf(operation), group_->engine().AwaitEvent(*earlier, group_->timeout())));
}

// The host's comes first, since it can name a rank that is dead or late.
WorkPtr TorchBackend::barrier(const c10d::BarrierOptions& options) {
  if (as_gloo_ && !options.asyncOp) AwaitCallbacksOfCollectives();
  WorkPtr on_host;
  const auto meet = [&](const Event& earlier) {
    on_host = Issue(
        Operation::kBarrier, OpType::BARRIER, options, {}, {}, [](Backend&) { return WorkPtr(); },
        [earlier, group = group_.get()](Operands& o, TensorList, TensorList) {
          if (!earlier.Query()) {
            SHOAL_RETURN_IF_ERROR(group->engine().AwaitEvent(earlier, group->timeout()));
          }
          return o.Run(Barrier());
        });
  };
  WorkPtr on_nccl;
  if (stamp_.inherited()) {
    meet({});
  } else {
    on_nccl = gpu_->Barrier(options, meet);
  }
  return JoinedWork::Of(origin_, {std::move(on_host), std::move(on_nccl)});
}

WorkPtr TorchBackend::Post(OpType type, Tensors& tensors, int peer, int tag) {
  CountCall();
  const bool sending = type == OpType::SEND;
  const Operation operation = sending ? Operation::kSend : Operation::kReceive;
  const auto refuse = [&](const auto&... words) {
    ThrowIfGroupError(absl::InvalidArgumentError(c10::str(NameOf(operation), ": ", words...)));
  };
  if (tensors.size() != 1) refuse("a message is one tensor");
  if (type != OpType::RECVANYSOURCE && (peer < 0 || peer >= size_)) {
    refuse("a group of ", size_, " has no rank ", peer);
  }
  const c10::Device device = DeviceOfCall({}, tensors);
  const GpuCalls::Call call = {type, operation, device, {}, tensors, {}, peer};
  if (device.is_cuda()) {
    if (type == OpType::RECVANYSOURCE) refuse("a CUDA tensor needs a source");
    if (std::optional<WorkPtr> issued = gpu_->Post(call, tag)) return *issued;
  }
  if (tensors[0].layout() == at::kStrided && NeedsCopy(tensors[0])) AwaitCurrentStream(operation);
  // What a shorter message leaves of the buffer keeps its values.
  const Access access = sending ? kRead : as_gloo_ ? kReadWrite : kWrite;
  absl::StatusOr<DenseTensor> message = DenseTensor::Of(tensors[0], access, device);
  if (!message.ok()) refuse(message.status().message());
  if (device.is_cuda()) gpu_->own().Stage(call, *message, access);
  WorkPtr work = TorchWork::Start(
      origin_, type, TitleOf(getBackendName(), call).c_str(),
      {{}, Snapshot(tensors), tensors, *std::move(message)}, [&](const HeldTensors& held) {
        const Buffer& buffer = held.message->buffer();
        return sending ? group_->Send(buffer, peer, tag)
                       : group_->ReceiveWith(buffer, peer, tag, {.allow_shorter = as_gloo_});
      });
  if (!CurrentStream().is_default()) RethrowInterrupt();  // From waiting for it.
  return Track(std::move(work));
}

WorkPtr TorchBackend::send(Tensors& tensors, int destination, int tag) {
  return Post(OpType::SEND, tensors, destination, tag);
}

WorkPtr TorchBackend::recv(Tensors& tensors, int source, int tag) {
  return Post(OpType::RECV, tensors, source, tag);
}

WorkPtr TorchBackend::recvAnysource(Tensors& tensors, int tag) {
  return Post(OpType::RECVANYSOURCE, tensors, kAnySource, tag);
}

}  // namespace shoal::torch_adapter
