// Tensors and storages over the allocator's blocks. Failures are thrown as c10::Error.

#ifndef SHOAL_BACKEND_TORCH_SHARED_TENSOR_H_
#define SHOAL_BACKEND_TORCH_SHARED_TENSOR_H_

#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

#include <cstddef>

#include "allocator/block.h"
#include "allocator/memory.h"
#include "stream/stream.h"

namespace shoal::torch_adapter {

// Sets what EmptyShared calls first, on its own thread, to prepare the process for such tensors.
// Call it before any other thread uses this file.
void SetBeforeSharing(void (*prepare)());

// An uninitialized tensor, whose storage stays in shared memory when it is resized. For other kinds
// than the host's, torch must have started CUDA, and the GPU is its current one.
at::Tensor EmptyShared(c10::IntArrayRef sizes, c10::ScalarType dtype,
                       Memory::Kind kind = Memory::Kind::kHost);

// Whether the storage lies in a block, whoever made it. One that came back from NumPy may.
bool IsShared(const c10::Storage& storage);

// Moves the contents of a storage into a block on its device. Nothing else may be using the
// storage, but for the earlier work of the current stream. With `still_read`, its old memory is
// kept for readers that have its address.
void MoveToShared(const c10::Storage& storage, bool pinned, bool still_read);

// A storage that holds `block`, over `bytes` at `offset` in it. It can't be resized, since that
// would part it from its peers without a word.
c10::Storage StorageOver(BlockRef block, size_t offset, size_t bytes);

// The work of `destination.copy_(source)` for dense CPU tensors of one shape, outside autograd. It
// holds neither tensor, so that a stream's thread never has to release one.
Task CopyTask(const at::Tensor& destination, const at::Tensor& source);

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_SHARED_TENSOR_H_
