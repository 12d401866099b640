#include "backend/torch/shared_tensor.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <array>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "allocator/allocator.h"
#include "backend/torch/cuda_streams.h"
#include "stream/copy.h"

namespace shoal::torch_adapter {
namespace {

void (*before_sharing)() = nullptr;

// What a DataPtr of Shoal's owns.
struct Holding {
  BlockRef block;
  c10::DataPtr former;  // Memory from before a move that something may still point into.
};

c10::DataPtr Hold(BlockRef block, size_t offset = 0) {
  std::byte* const data = block->data + offset;
  const c10::Device device = DeviceOf(block->gpu);
  return {data, new Holding{std::move(block)},
          [](void* holding) { delete static_cast<Holding*>(holding); }, device};
}

class BlockAllocator final : public c10::Allocator {
 public:
  explicit BlockAllocator(Memory::Kind kind) : kind_(kind) {}

  c10::DataPtr allocate(size_t bytes) override {
    const Memory memory = {kind_,
                           kind_ == Memory::Kind::kHost ? kNoGpu : TorchCuda().getDevice().index()};
    const c10::Device device = DeviceOf(kind_ == Memory::Kind::kGpu ? memory.gpu : kNoGpu);
    if (bytes == 0) return {nullptr, device};
    const FollowTorchStream guard(device);
    absl::StatusOr<BlockRef> block = Allocate(bytes, memory);
    if (device.is_cuda() && absl::IsResourceExhausted(block.status())) {
      c10::getDeviceAllocator(c10::kCUDA)->emptyCache();
      block = Allocate(bytes, memory);
    }
    TORCH_CHECK_WITH(OutOfMemoryError, !absl::IsResourceExhausted(block.status()),
                     block.status().message());
    TORCH_CHECK(block.ok(), block.status().message());
    // Torch protects only its own pinned memory from reuse under a copy that does not block.
    if (kind_ == Memory::Kind::kPinned) {
      RecordStream((*block)->data, CurrentTorchStream(DeviceOf(memory.gpu)));
    }
    return Hold(*std::move(block));
  }

  void copy_data(void* destination, const void* source, size_t bytes) const override {
    const Stream stream =
        kind_ == Memory::Kind::kGpu ? CurrentTorchStream(TorchCuda().getDevice()) : Stream();
    absl::Status status = Copy(destination, source, bytes, stream);
    // The caller may free the source at once.
    if (status.ok()) status = stream.Record().Synchronize(Deadline::Never());
    TORCH_CHECK(status.ok(), status.message());
  }

 private:
  const Memory::Kind kind_;
};

// Never destroyed. Thread-safe.
c10::Allocator* SharedAllocator(Memory::Kind kind) {
  using enum Memory::Kind;
  static const std::array kAllocators = {new BlockAllocator(kHost), new BlockAllocator(kPinned),
                                         new BlockAllocator(kGpu)};
  return kAllocators.at(static_cast<size_t>(kind));
}

// A tensor's elements, with no claim on them.
class Elements {
 public:
  Elements(const at::Tensor& tensor, const void* data)
      : data_(const_cast<void*>(data)),
        sizes_(tensor.sizes().vec()),
        strides_(tensor.strides().vec()),
        dtype_(tensor.scalar_type()),
        conjugated_(tensor.is_conj()),
        negated_(tensor.is_neg()) {}

  at::Tensor Borrow() const {
    at::Tensor tensor = at::from_blob(data_, sizes_, strides_, at::device(c10::kCPU).dtype(dtype_));
    tensor._set_conj(conjugated_);
    tensor._set_neg(negated_);
    return tensor;
  }

 private:
  void* data_;
  std::vector<int64_t> sizes_;
  std::vector<int64_t> strides_;
  c10::ScalarType dtype_;
  bool conjugated_;
  bool negated_;
};

}  // namespace

void SetBeforeSharing(void (*prepare)()) { before_sharing = prepare; }

at::Tensor EmptyShared(c10::IntArrayRef sizes, c10::ScalarType dtype, Memory::Kind kind) {
  TORCH_CHECK_TYPE(!c10::isQIntType(dtype), "Shoal does not make quantized tensors");
  if (before_sharing != nullptr) before_sharing();
  const auto key = kind == Memory::Kind::kGpu ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  return at::detail::empty_generic(sizes, SharedAllocator(kind), c10::DispatchKeySet(key), dtype,
                                   std::nullopt);
}

bool IsShared(const c10::Storage& storage) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  if (impl.device_type() != c10::kCPU && impl.device_type() != c10::kCUDA) return false;
  // Unchecked, because the storage of a fake or wrapper tensor throws when asked for its data.
  const auto* data = static_cast<const std::byte*>(impl._mutable_data_ptr_no_checks().get());
  if (data == nullptr) return dynamic_cast<BlockAllocator*>(impl.allocator()) != nullptr;
  const BlockRef block = FindBlock(data);
  return block != nullptr && impl.nbytes() <= block->size - (data - block->data);
}

void MoveToShared(const c10::Storage& storage, bool pinned, bool still_read) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  const size_t bytes = impl.nbytes();
  TORCH_CHECK_TYPE(bytes == 0 || impl.data() != nullptr, "this tensor has no data to share");
  const c10::DeviceGuard on_its_device(impl.device());
  using enum Memory::Kind;
  c10::Allocator* const allocator = SharedAllocator(impl.device().is_cuda() ? kGpu
                                                    : pinned                ? kPinned
                                                                            : kHost);
  c10::DataPtr moved = allocator->allocate(bytes);
  auto* holding = static_cast<Holding*>(moved.get_context());
  allocator->copy_data(moved.get(), impl.data(), bytes);
  c10::DataPtr former = impl.set_data_ptr(std::move(moved));
  // Tensor.numpy() leaves this mark, and its array would otherwise point into freed memory.
  const bool lent_out = !impl.resizable() && impl.allocator() != nullptr;
  if ((lent_out || still_read) && holding != nullptr) holding->former = std::move(former);
  impl.set_allocator(allocator);
}

c10::Storage StorageOver(BlockRef block, size_t offset, size_t bytes) {
  TORCH_CHECK(offset <= block->size && bytes <= block->size - offset,
              "a shared storage does not fit in its memory: the message is damaged");
  const auto kind = block->gpu == kNoGpu ? Memory::Kind::kHost : Memory::Kind::kGpu;
  return {c10::Storage::use_byte_size_t(), bytes, Hold(std::move(block), offset),
          SharedAllocator(kind),
          /*resizable=*/false};
}

Task CopyTask(const at::Tensor& destination, const at::Tensor& source) {
  at::assert_no_internal_overlap(destination);
  at::assert_no_partial_overlap(destination, source);
  if (!destination.is_inference()) destination.unsafeGetTensorImpl()->bump_version();
  return [to = Elements(destination, destination.mutable_data_ptr()),
          from = Elements(source, source.const_data_ptr())] {
    try {
      to.Borrow().copy_(from.Borrow());
      return absl::OkStatus();
    } catch (const std::exception& error) {
      return absl::UnknownError(absl::StrCat("a copy on this stream failed: ", error.what()));
    }
  };
}

}  // namespace shoal::torch_adapter
