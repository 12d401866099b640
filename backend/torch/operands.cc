#include "backend/torch/operands.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <functional>
#include <string>
#include <utility>

#include "allocator/allocator.h"
#include "backend/torch/cuda_streams.h"
#include "backend/torch/errors.h"
#include "backend/torch/intra_op_threads.h"
#include "base/status.h"
#include "collectives/call.h"
#include "collectives/signature.h"

namespace shoal::torch_adapter {

DType DTypeOf(at::ScalarType type) {
  using enum at::ScalarType;
  // clang-format off
  switch (type) {
    case Bool: return DType::kBool;
    case Char: return DType::kInt8;
    case Byte: return DType::kUint8;
    case Short: return DType::kInt16;
    case UInt16: return DType::kUint16;
    case Int: return DType::kInt32;
    case UInt32: return DType::kUint32;
    case Long: return DType::kInt64;
    case UInt64: return DType::kUint64;
    case Float8_e4m3fn: return DType::kFloat8E4M3Fn;
    case Float8_e4m3fnuz: return DType::kFloat8E4M3Fnuz;
    case Float8_e5m2: return DType::kFloat8E5M2;
    case Float8_e5m2fnuz: return DType::kFloat8E5M2Fnuz;
    case Half: return DType::kFloat16;
    case BFloat16: return DType::kBFloat16;
    case Float: return DType::kFloat32;
    case Double: return DType::kFloat64;
    case ComplexHalf: return DType::kComplex32;
    case ComplexFloat: return DType::kComplex64;
    case ComplexDouble: return DType::kComplex128;
    default: return DType::kBytes;
  }
  // clang-format on
}

namespace {

Buffer BufferAt(const void* data, const at::Tensor& like) {
  const DType dtype = DTypeOf(like.scalar_type());
  return {data, dtype == DType::kBytes ? like.nbytes() : like.numel(), dtype};
}

absl::Status CheckUsable(const at::Tensor& tensor, Access access, c10::Device device) {
  const auto invalid = [](const auto&... words) {
    return absl::InvalidArgumentError(c10::str(words...));
  };
  if (!tensor.defined()) return invalid("a tensor is undefined");
  if (device.is_cpu() ? !tensor.is_cpu() : tensor.device() != device) {
    return invalid("a tensor is on ", tensor.device(), ", not on ", device);
  }
  if (tensor.layout() != at::kStrided || tensor.is_nested()) {
    return invalid("a tensor is not dense. Only all_reduce takes sparse COO tensors");
  }
  if (tensor.numel() > 0 && (!tensor.has_storage() || tensor.storage().data() == nullptr)) {
    return invalid("a tensor has no memory behind it");
  }
  const size_t needed =
      tensor.is_contiguous()
          ? (tensor.storage_offset() + tensor.numel()) * tensor.itemsize()
          : at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                             tensor.storage_offset());
  if (tensor.numel() > 0 && needed > tensor.storage().nbytes()) {
    return invalid("a tensor's storage has been resized, and is too small for it");
  }
  if (access == Access::kRead || tensor.is_contiguous()) return absl::OkStatus();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) == 0) {
      return invalid("an output is expanded, so its elements share memory. Pass a clone of it");
    }
  }
  return absl::OkStatus();
}

// A plain tensor over the same elements, to which neither autograd nor inference mode applies.
at::Tensor Alias(const at::Tensor& tensor, const void* data) {
  at::ScalarType type = tensor.scalar_type();
  // Not every dtype has a copy kernel, and integers keep the bits of NaNs.
  if (!tensor.is_conj() && !tensor.is_neg()) {
    for (const at::ScalarType plain : {at::kByte, at::kShort, at::kInt, at::kLong}) {
      if (c10::elementSize(plain) == tensor.itemsize()) type = plain;
    }
  }
  at::Tensor alias = at::for_blob(const_cast<void*>(data), tensor.sizes())
                         .strides(tensor.strides())
                         .options(at::device(tensor.device()).dtype(type))
                         .target_device(tensor.device())
                         .make_tensor();
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

}  // namespace

std::vector<at::Tensor> Snapshot(at::TensorList tensors) {
  std::vector<at::Tensor> snapshots = tensors.vec();
  for (at::Tensor& tensor : snapshots) {
    if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested() ||
        !tensor.has_storage()) {
      continue;
    }
    // `detach` would run the Python code of a subclass or a dispatch mode.
    at::Tensor plain = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(tensor.storage()),
        c10::DispatchKeySet(c10::computeDispatchKey(c10::kByte, at::kStrided, tensor.device())),
        tensor.dtype());
    plain.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                       tensor.storage_offset());
    plain._set_conj(tensor.is_conj());
    plain._set_neg(tensor.is_neg());
    tensor = std::move(plain);
  }
  return snapshots;
}

bool NeedsCopy(const at::Tensor& tensor) {
  return !tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg();
}

absl::StatusOr<DenseTensor> DenseTensor::Of(const at::Tensor& tensor, Access access,
                                            c10::Device device, bool fill) {
  SHOAL_RETURN_IF_ERROR(CheckUsable(tensor, access, device));
  const void* data = access == Access::kRead ? tensor.const_data_ptr() : tensor.mutable_data_ptr();
  DenseTensor dense;
  if (NeedsCopy(tensor)) {
    at::Tensor alias = Alias(tensor, data);
    dense.copy_ = at::empty(alias.sizes(), alias.options());
    if (fill && access != Access::kWrite) dense.copy_.copy_(alias);
    if (access != Access::kRead) dense.destination_ = std::move(alias);
    data = dense.copy_.const_data_ptr();
  }
  dense.buffer_ = BufferAt(data, tensor);
  return dense;
}

bool DenseTensor::writes_back_to_shared_memory() const {
  return destination_.defined() && destination_.is_cpu() &&
         FindBlock(destination_.const_data_ptr()) != nullptr;
}

void DenseTensor::WriteBack() const {
  if (store_back_ != nullptr) store_back_();
  if (!destination_.defined()) return;
  const c10::InferenceMode as_when_made(destination_.is_inference());
  destination_.copy_(copy_);
  if (store_back_ != nullptr) TorchCuda().getStream(destination_.device()).synchronize();
}

Buffer Operands::Use(const at::Tensor& tensor, Access access) {
  absl::StatusOr<DenseTensor> dense = DenseTensor::Of(tensor, access, device_, !rehearsing_);
  if (!dense.ok()) {
    refusal_.Update(dense.status());
    return {};
  }
  return dense->is_copy() ? copies_.emplace_back(*std::move(dense)).buffer() : dense->buffer();
}

Buffer Operands::UseOne(at::TensorList tensors, Access access) {
  if (tensors.size() == 1) return Use(tensors[0], access);
  Refuse(c10::str("it takes one tensor, not ", tensors.size()));
  return {};
}

Parts Operands::UseEach(at::TensorList tensors, Access access) {
  std::vector<Buffer> list;
  list.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) list.push_back(Use(tensor, access));
  return Keep(std::move(list));
}

Parts Operands::UseRows(const at::Tensor& tensor, at::IntArrayRef rows, Access access) {
  Buffer rest = Use(tensor, access);
  if (!refusal_.ok()) return {};
  const int64_t total = tensor.dim() == 0 ? 1 : tensor.size(0);
  if (rows.empty()) {
    if (total % size_ != 0) Refuse(c10::str(total, " rows do not divide among ", size_, " ranks"));
    return rest;
  }
  const size_t row_count = total == 0 ? 0 : rest.count / total;
  std::vector<Buffer> list;
  int64_t rows_left = total;
  for (const int64_t count : rows) {
    if (count < 0 || count > rows_left) break;
    rows_left -= count;
    rest.data += list.emplace_back(rest.data, count * row_count, rest.dtype).bytes();
  }
  if (list.size() != rows.size() || rows_left != 0) {
    Refuse(c10::str("the split sizes ", rows, " do not add up to the tensor's ", total, " rows"));
  }
  return Keep(std::move(list));
}

void Operands::Refuse(const std::string& reason) {
  refusal_.Update(absl::InvalidArgumentError(reason));
}

void Operands::Require(int64_t value) { context_ = MixBits(context_ + value + 1) + 1; }

absl::Status Operands::Run(Collective collective) {
  collective.timeout = timeout_;
  collective.context = context_;
  collective.refusal = refusal_;
  collective.executor = &IntraOpThreads();
  if (rehearsing_) [[unlikely]] {
    refusal_.Update(Call(collective, rank_, size_, kForever).refusal());
  } else {
    SHOAL_RETURN_IF_ERROR(copies_.empty() ? runner_(collective) : RunWithCopies(collective));
  }
  copies_.clear();
  lists_.clear();
  return absl::OkStatus();
}

absl::Status Operands::RunWithCopies(Collective& collective) {
  absl::Status written;
  const std::function<void()> write_back = [&] {
    try {
      for (const DenseTensor& copy : copies_) copy.WriteBack();
    } catch (const std::exception&) {
      written = CaughtError(absl::StatusCode::kInternal);
    }
  };
  if (std::ranges::any_of(copies_, &DenseTensor::writes_back_to_shared_memory)) {
    collective.copy_out = &write_back;
  }
  SHOAL_RETURN_IF_ERROR(runner_(collective));
  if (std::exchange(collective.copy_out, nullptr) == nullptr) write_back();
  return written;
}

void Operands::Rehearse(absl::FunctionRef<void()> calls) {
  const bool outer = std::exchange(rehearsing_, true);
  calls();
  rehearsing_ = outer;
}

}  // namespace shoal::torch_adapter
