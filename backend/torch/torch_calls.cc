// Torch's calls, as Shoal's collectives and messages.

#include <ATen/record_function.h>

#include <algorithm>
#include <utility>

#include "backend/torch/errors.h"
#include "backend/torch/operands.h"
#include "backend/torch/sparse.h"
#include "backend/torch/torch_backend.h"
#include "base/status.h"

namespace shoal::torch_adapter {
namespace {

using at::TensorList;
using c10d::OpType;
using enum Access;

Reduction ReductionOf(const c10d::ReduceOp& op) {
  static_assert(c10d::ReduceOp::AVG == static_cast<int>(ReduceOp::kAvg) &&
                    c10d::ReduceOp::MAX == static_cast<int>(ReduceOp::kMax) &&
                    c10d::ReduceOp::PREMUL_SUM == static_cast<int>(ReduceOp::kPremulSum),
                "the two enums are in the same order");
  Reduction reduction(static_cast<ReduceOp>(op.op_));
  if (op.op_ == c10d::ReduceOp::PREMUL_SUM && op.supplement_) {
    const auto& premul = static_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
    reduction.factor =
        premul.tensor_factor.defined() ? premul.tensor_factor.item<double>() : premul.double_factor;
  }
  return reduction;
}

// A root that is out of range stays so.
int RootOf(int64_t root) { return static_cast<int>(std::clamp<int64_t>(root, INT_MIN, INT_MAX)); }

TorchBackend::Tensors Flatten(const TorchBackend::TensorLists& lists) {
  TorchBackend::Tensors flat;
  for (const auto& list : lists) flat.insert(flat.end(), list.begin(), list.end());
  return flat;
}

// Runs `call(i)` for each of `tensors`, whose sizes and dtypes must be the same on all ranks. They
// are compared with the first call, so a disagreement leaves every tensor unchanged.
template <typename MakeCall>
absl::Status Coalesce(Operands& operands, TensorList tensors, bool paired, MakeCall call) {
  if (!paired) operands.Refuse("the inputs and the outputs differ in number");
  if (!paired || tensors.empty()) return operands.Run(Barrier());
  if (tensors.size() > 1) {
    for (const at::Tensor& tensor : tensors) {
      operands.Require(tensor.numel());
      operands.Require(static_cast<int64_t>(tensor.scalar_type()));
    }
  }
  for (size_t i = 0; i < tensors.size(); ++i) SHOAL_RETURN_IF_ERROR(call(i));
  return absl::OkStatus();
}

}  // namespace

template <typename CallOptions, typename Body>
WorkPtr TorchBackend::Issue(OpType type, const char* title, const CallOptions& options,
                            TensorList inputs, TensorList outputs, Body body) {
  std::optional<Duration> timeout;
  if (options.timeout > kNoTimeout) timeout = ToDuration(options.timeout);
  auto batch = [rank = rank_, size = size_, timeout, body = std::move(body)](
                   ProcessGroup::Runner runner, TensorList in, TensorList out) {
    try {
      Operands operands(runner, rank, size, timeout);
      return body(operands, in, out);
    } catch (const std::exception&) {
      return CaughtError(absl::StatusCode::kInternal);
    }
  };
  // Torch's barrier needs a Work, and so does the profiler.
  if (!options.asyncOp && type != OpType::BARRIER && !at::hasCallbacks()) [[likely]] {
    ThrowIfGroupError(group_->RunBatch(
        [&](ProcessGroup::Runner runner) { return batch(runner, inputs, outputs); }));
    return nullptr;
  }
  WorkPtr work =
      StartWork(rank_, type, title, {inputs.vec(), outputs.vec()}, [&](const HeldTensors& held) {
        const auto run = [batch = std::move(batch), &held](ProcessGroup::Runner runner) {
          return batch(runner, held.inputs, held.outputs);
        };
        return options.asyncOp ? group_->StartBatch(run) : Work::Finished(group_->RunBatch(run));
      });
  if (options.asyncOp) return Track(std::move(work));
  work->wait();
  return work;
}

WorkPtr TorchBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (tensors.size() == 1 && tensors[0].is_sparse()) return allreduce_sparse(tensors, options);
  return Issue(OpType::ALLREDUCE, "shoal:all_reduce", options, {}, tensors,
               [op = ReductionOf(options.reduceOp)](Operands& o, TensorList, TensorList out) {
                 return o.Run(AllReduce(o.UseOne(out, kReadWrite), op));
               });
}

WorkPtr TorchBackend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (tensors.size() != 1 || !tensors[0].is_sparse()) return allreduce(tensors, options);
  // The result replaces these, and must not be what releases them.
  const Tensors replaced = {tensors[0]._indices(), tensors[0]._values()};
  return Issue(OpType::_ALLREDUCE_SPARSE, "shoal:sparse_all_reduce", options, replaced, tensors,
               [op = ReductionOf(options.reduceOp).op](Operands& o, TensorList, TensorList out) {
                 return SparseAllReduce(o, out[0], op);
               });
}

WorkPtr TorchBackend::allreduce_coalesced(Tensors& tensors,
                                          const c10d::AllreduceCoalescedOptions& options) {
  return Issue(OpType::ALLREDUCE_COALESCED, "shoal:all_reduce", options, {}, tensors,
               [op = ReductionOf(options.reduceOp)](Operands& o, TensorList, TensorList out) {
                 return Coalesce(o, out, true, [&](size_t i) {
                   return o.Run(AllReduce(o.Use(out[i], kReadWrite), op));
                 });
               });
}

WorkPtr TorchBackend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return Issue(
      OpType::REDUCE, "shoal:reduce", options, {}, tensors,
      [op = ReductionOf(options.reduceOp), root = RootOf(options.rootRank)](Operands& o, TensorList,
                                                                            TensorList out) {
        return o.Run(Reduce(o.UseOne(out, o.rank() == root ? kReadWrite : kRead), root, op));
      });
}

WorkPtr TorchBackend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return Issue(OpType::BROADCAST, "shoal:broadcast", options, {}, tensors,
               [root = RootOf(options.rootRank)](Operands& o, TensorList, TensorList out) {
                 return o.Run(Broadcast(o.UseOne(out, o.rank() == root ? kRead : kWrite), root));
               });
}

WorkPtr TorchBackend::allgather(TensorLists& outputs, Tensors& inputs,
                                const c10d::AllgatherOptions& options) {
  return Issue(OpType::ALLGATHER, "shoal:all_gather", options, inputs, Flatten(outputs),
               [](Operands& o, TensorList in, TensorList out) {
                 return o.Run(AllGather(o.UseOne(in, kRead), o.UseEach(out, kWrite)));
               });
}

WorkPtr TorchBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::AllgatherOptions& options) {
  return Issue(OpType::_ALLGATHER_BASE, "shoal:all_gather", options, input, output,
               [](Operands& o, TensorList in, TensorList out) {
                 return o.Run(AllGather(o.Use(in[0], kRead), o.Use(out[0], kWrite)));
               });
}

WorkPtr TorchBackend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) {
  // A list for each rank, with a tensor for each input.
  const bool paired = std::ranges::all_of(
      outputs, [&](const Tensors& list) { return list.size() == inputs.size(); });
  return Issue(OpType::ALLGATHER_COALESCED, "shoal:all_gather", options, inputs, Flatten(outputs),
               [paired](Operands& o, TensorList in, TensorList out) {
                 return Coalesce(o, in, paired, [&](size_t i) {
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
  return Issue(OpType::COALESCED, "shoal:all_gather", options, inputs, outputs,
               [](Operands& o, TensorList in, TensorList out) {
                 return Coalesce(o, in, in.size() == out.size(), [&](size_t i) {
                   return o.Run(AllGather(o.Use(in[i], kRead), o.Use(out[i], kWrite)));
                 });
               });
}

WorkPtr TorchBackend::gather(TensorLists& outputs, Tensors& inputs,
                             const c10d::GatherOptions& options) {
  return Issue(OpType::GATHER, "shoal:gather", options, inputs, Flatten(outputs),
               [root = RootOf(options.rootRank)](Operands& o, TensorList in, TensorList out) {
                 const Parts parts = o.rank() == root ? o.UseEach(out, kWrite) : Parts();
                 return o.Run(Gather(o.UseOne(in, kRead), parts, root));
               });
}

#if SHOAL_TORCH_HAS_GATHER_SINGLE
WorkPtr TorchBackend::gather_single(at::Tensor& output, at::Tensor& input,
                                    const c10d::GatherOptions& options) {
  return Issue(OpType::GATHER, "shoal:gather", options, input, output,
               [root = RootOf(options.rootRank)](Operands& o, TensorList in, TensorList out) {
                 const Buffer whole = o.rank() == root ? o.Use(out[0], kWrite) : Buffer();
                 return o.Run(Gather(o.Use(in[0], kRead), whole, root));
               });
}
#endif

WorkPtr TorchBackend::scatter(Tensors& outputs, TensorLists& inputs,
                              const c10d::ScatterOptions& options) {
  return Issue(OpType::SCATTER, "shoal:scatter", options, Flatten(inputs), outputs,
               [root = RootOf(options.rootRank)](Operands& o, TensorList in, TensorList out) {
                 const Parts parts = o.rank() == root ? o.UseEach(in, kRead) : Parts();
                 return o.Run(Scatter(parts, o.UseOne(out, kWrite), root));
               });
}

WorkPtr TorchBackend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                     const c10d::ReduceScatterOptions& options) {
  return Issue(OpType::REDUCE_SCATTER, "shoal:reduce_scatter", options, Flatten(inputs), outputs,
               [op = ReductionOf(options.reduceOp)](Operands& o, TensorList in, TensorList out) {
                 return o.Run(ReduceScatter(o.UseEach(in, kRead), o.UseOne(out, kWrite), op));
               });
}

WorkPtr TorchBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                           const c10d::ReduceScatterOptions& options) {
  return Issue(OpType::_REDUCE_SCATTER_BASE, "shoal:reduce_scatter", options, input, output,
               [op = ReductionOf(options.reduceOp)](Operands& o, TensorList in, TensorList out) {
                 return o.Run(ReduceScatter(o.Use(in[0], kRead), o.Use(out[0], kWrite), op));
               });
}

WorkPtr TorchBackend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                      const c10d::ReduceScatterOptions& options) {
  return Issue(OpType::COALESCED, "shoal:reduce_scatter", options, inputs, outputs,
               [op = ReductionOf(options.reduceOp)](Operands& o, TensorList in, TensorList out) {
                 return Coalesce(o, in, in.size() == out.size(), [&](size_t i) {
                   return o.Run(ReduceScatter(o.Use(in[i], kRead), o.Use(out[i], kWrite), op));
                 });
               });
}

WorkPtr TorchBackend::alltoall(Tensors& outputs, Tensors& inputs,
                               const c10d::AllToAllOptions& options) {
  return Issue(OpType::ALLTOALL, "shoal:all_to_all", options, inputs, outputs,
               [](Operands& o, TensorList in, TensorList out) {
                 return o.Run(AllToAll(o.UseEach(in, kRead), o.UseEach(out, kWrite)));
               });
}

WorkPtr TorchBackend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                    std::vector<int64_t>& output_rows,
                                    std::vector<int64_t>& input_rows,
                                    const c10d::AllToAllOptions& options) {
  return Issue(OpType::ALLTOALL_BASE, "shoal:all_to_all", options, input, output,
               [input_rows, output_rows](Operands& o, TensorList in, TensorList out) {
                 return o.Run(AllToAll(o.UseRows(in[0], input_rows, kRead),
                                       o.UseRows(out[0], output_rows, kWrite)));
               });
}

WorkPtr TorchBackend::barrier(const c10d::BarrierOptions& options) {
  return Issue(OpType::BARRIER, "shoal:barrier", options, {}, {},
               [](Operands& o, TensorList, TensorList) { return o.Run(Barrier()); });
}

WorkPtr TorchBackend::Post(OpType type, const char* title, const Tensors& tensors, int peer,
                           int tag) {
  const bool sending = type == OpType::SEND;
  absl::StatusOr<DenseTensor> message = absl::InvalidArgumentError("a message is one tensor");
  if (tensors.size() == 1) message = DenseTensor::Of(tensors[0], sending ? kRead : kWrite);
  if (type != OpType::RECVANYSOURCE && (peer < 0 || peer >= size_)) {
    message = absl::InvalidArgumentError(c10::str("a group of ", size_, " has no rank ", peer));
  }
  ThrowIfGroupError(Annotate(sending ? "send" : "recv", message.status()));
  WorkPtr work = StartWork(
      rank_, type, title, {{}, tensors, *std::move(message)}, [&](const HeldTensors& held) {
        const Buffer& buffer = held.message->buffer();
        return sending ? group_->Send(buffer, peer, tag) : group_->Receive(buffer, peer, tag);
      });
  if (work->exception()) RethrowInterrupt();  // From waiting for the current stream.
  return Track(std::move(work));
}

WorkPtr TorchBackend::send(Tensors& tensors, int destination, int tag) {
  return Post(OpType::SEND, "shoal:send", tensors, destination, tag);
}

WorkPtr TorchBackend::recv(Tensors& tensors, int source, int tag) {
  return Post(OpType::RECV, "shoal:recv", tensors, source, tag);
}

WorkPtr TorchBackend::recvAnysource(Tensors& tensors, int tag) {
  return Post(OpType::RECVANYSOURCE, "shoal:recvAnySource", tensors, kAnySource, tag);
}

}  // namespace shoal::torch_adapter
