#include "backend/torch/shared_tensor.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/from_blob.h>

#include <cstring>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "allocator/allocator.h"

namespace shoal::torch_adapter {
namespace {

// What a DataPtr of Shoal's owns.
struct Holding {
  BlockRef block;
  c10::DataPtr former;  // Memory from before a move that something may still point into.
};

c10::DataPtr Hold(BlockRef block, size_t offset = 0) {
  std::byte* const data = block->data + offset;
  return {data, new Holding{std::move(block)},
          [](void* holding) { delete static_cast<Holding*>(holding); }, c10::kCPU};
}

class BlockAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, c10::kCPU};
    absl::StatusOr<BlockRef> block = Allocate(bytes);
    TORCH_CHECK_WITH(OutOfMemoryError, !absl::IsResourceExhausted(block.status()),
                     block.status().message());
    TORCH_CHECK(block.ok(), block.status().message());
    return Hold(*std::move(block));
  }

  void copy_data(void* destination, const void* source, size_t bytes) const override {
    default_copy_data(destination, source, bytes);
  }
};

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

c10::Allocator* SharedAllocator() {
  static auto* const allocator = new BlockAllocator;
  return allocator;
}

at::Tensor EmptyShared(c10::IntArrayRef sizes, c10::ScalarType dtype) {
  TORCH_CHECK_TYPE(!c10::isQIntType(dtype), "Shoal does not make quantized tensors");
  return at::detail::empty_generic(sizes, SharedAllocator(),
                                   c10::DispatchKeySet(c10::DispatchKey::CPU), dtype, std::nullopt);
}

bool IsShared(const c10::Storage& storage) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  if (impl.device_type() != c10::kCPU) return false;
  // Unchecked, because the storage of a fake or wrapper tensor throws when asked for its data.
  const auto* data = static_cast<const std::byte*>(impl._mutable_data_ptr_no_checks().get());
  if (data == nullptr) return impl.allocator() == SharedAllocator();
  const BlockRef block = FindBlock(data);
  return block != nullptr && impl.nbytes() <= block->size - (data - block->data);
}

void MoveToShared(const c10::Storage& storage) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  const size_t bytes = impl.nbytes();
  TORCH_CHECK_TYPE(bytes == 0 || impl.data() != nullptr, "this tensor has no data to share");
  c10::DataPtr moved = SharedAllocator()->allocate(bytes);
  auto* holding = static_cast<Holding*>(moved.get_context());
  if (bytes != 0) std::memcpy(moved.get(), impl.data(), bytes);
  c10::DataPtr former = impl.set_data_ptr(std::move(moved));
  // Tensor.numpy() leaves this mark, and its array would otherwise point into freed memory.
  const bool lent_out = !impl.resizable() && impl.allocator() != nullptr;
  if (lent_out && holding != nullptr) holding->former = std::move(former);
  impl.set_allocator(SharedAllocator());
}

c10::Storage StorageOver(BlockRef block, size_t offset, size_t bytes) {
  TORCH_CHECK(offset <= block->size && bytes <= block->size - offset,
              "a shared storage does not fit in its memory: the message is damaged");
  return {c10::Storage::use_byte_size_t(), bytes, Hold(std::move(block), offset), SharedAllocator(),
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
