// Calls on device memory, made on copies of it in pinned host memory. The copies come from the
// allocator, which keeps its pinned memory for the next call.

#ifndef SHOAL_BACKEND_CUDA_STAGING_H_
#define SHOAL_BACKEND_CUDA_STAGING_H_

#include <cstddef>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "allocator/block.h"
#include "backend/engine.h"
#include "collectives/device_communicator.h"
#include "stream/stream.h"

namespace shoal {

// Host memory that stands in for a message's buffer. Its copies are queued on `stream`, and it may
// be dropped at any time.
class PinnedCopy {
 public:
  static absl::StatusOr<PinnedCopy> For(const Buffer& device, const Stream& stream);

  Buffer host() const { return {block_->data, device_.count, device_.dtype}; }
  absl::Status Download() const;
  absl::Status Upload() const;

 private:
  PinnedCopy(const Buffer& device, Stream stream, BlockRef block)
      : device_(device), stream_(std::move(stream)), block_(std::move(block)) {}

  Buffer device_;
  Stream stream_;
  BlockRef block_;
};

// Runs each call on the host, and returns when its outputs are back on the GPU. A collective goes
// in chunks: while the ranks work on one, the GPU takes back the one before and sends the next.
class StagedCommunicator final : public DeviceCommunicator {
 public:
  // Of a chunk's inputs, and of its outputs. Starting a copy takes some 10 microseconds, and PCIe
  // moves this much in about 100. An estimate: it has not been measured.
  static constexpr size_t kChunkBytes = size_t{2} << 20;

  // `host` must outlive this.
  StagedCommunicator(Engine& host, Stream stream) : host_(host), stream_(std::move(stream)) {}

  absl::Status Queue(const AgreedCall& agreed, Communicator& host) override;
  absl::Status Exchange(absl::Span<const Message> sends,
                        absl::Span<const Message> receives) override;

  // Makes it one ordinary call on the host, for which peers may pass host memory. It needs no
  // agreement beforehand, but pinned memory for all of its data.
  absl::Status RunWhole(const Call& call, Communicator& host);

 private:
  absl::Status RunChunks(const Call& call, Communicator& host, size_t chunk_bytes, size_t chunks);

  Engine& host_;
  const Stream stream_;
};

}  // namespace shoal

#endif  // SHOAL_BACKEND_CUDA_STAGING_H_
