#include "backend/cuda/staging.h"

#include <algorithm>
#include <array>
#include <vector>

#include "allocator/allocator.h"
#include "base/status.h"
#include "stream/copy.h"

namespace shoal {
namespace {

constexpr size_t kChunkUnit = 4096;  // A whole number of elements of any dtype.

// The block is recorded, so a failure may drop it while the stream is still copying.
absl::StatusOr<BlockRef> AllocatePinned(size_t bytes, const Stream& stream) {
  const StreamGuard guard(stream);
  SHOAL_ASSIGN_OR_RETURN(BlockRef block, Allocate(bytes, Memory::Pinned(stream.gpu())));
  RecordStream(block->data, stream);
  return block;
}

// The input or the output of a call, cut into chunks. Chunk n is the same range of every part, so
// parts that begin together may overlap, as in a call on the host. Chunks take two places in
// pinned memory by turns.
class ChunkedParts {
 public:
  ChunkedParts(const Call& call, bool input, size_t chunk_bytes)
      : dtype_(call.dtype()),
        chunk_bytes_(chunk_bytes),
        per_rank_(input ? call.traits().input_per_rank : call.traits().output_per_rank) {
    if (input ? !call.Sends(call.rank()) : !call.Receives(call.rank())) return;
    const Buffer& whole = (input ? call.collective().input : call.collective().output).whole;
    for (int peer = 0; peer < (per_rank_ ? call.size() : 1); ++peer) {
      const Bytes part = !per_rank_ ? Bytes(whole.data, whole.bytes())
                         : input    ? call.InputFor(peer)
                                    : call.OutputFrom(peer);
      parts_.push_back({part, place_bytes_});
      place_bytes_ += std::min(part.size(), chunk_bytes);
    }
    // A broadcast's root, or a gather in place, has its own part already.
    if (!input && !call.traits().reduces && call.Sends(call.rank())) {
      Part& own = parts_[per_rank_ ? call.rank() : 0];
      own.copied = own.device.data() != call.InputFor(call.rank()).data();
    }
  }

  absl::Status Allocate(size_t chunks, const Stream& stream) {
    if (place_bytes_ == 0) return absl::OkStatus();
    SHOAL_ASSIGN_OR_RETURN(block_,
                           AllocatePinned(std::min<size_t>(chunks, 2) * place_bytes_, stream));
    return absl::OkStatus();
  }

  absl::Status Move(size_t chunk, bool to_host, const Stream& stream) const {
    for (const Part& part : parts_) {
      const Buffer host = OnHost(part, chunk);
      if (host.count == 0 || !part.copied) continue;
      std::byte* const device = part.device.data() + chunk * chunk_bytes_;
      SHOAL_RETURN_IF_ERROR(to_host ? Copy(host.data, device, host.bytes(), stream)
                                    : Copy(device, host.data, host.bytes(), stream));
    }
    return absl::OkStatus();
  }

  // Valid until the next call of this.
  Parts OnHost(size_t chunk) {
    list_.clear();
    for (const Part& part : parts_) list_.push_back(OnHost(part, chunk));
    if (list_.empty()) return {};
    return per_rank_ ? Parts(list_) : Parts(list_[0]);
  }

 private:
  struct Part {
    Bytes device;
    size_t offset;  // Within a place.
    bool copied = true;
  };

  Buffer OnHost(const Part& part, size_t chunk) const {
    const size_t begin = chunk * chunk_bytes_;
    if (begin >= part.device.size()) return {nullptr, 0, dtype_};
    return {block_->data + chunk % 2 * place_bytes_ + part.offset,
            std::min(chunk_bytes_, part.device.size() - begin) / SizeOf(dtype_), dtype_};
  }

  const DType dtype_;
  const size_t chunk_bytes_;
  const bool per_rank_;
  std::vector<Part> parts_;
  size_t place_bytes_ = 0;
  BlockRef block_;
  std::vector<Buffer> list_;
};

}  // namespace

absl::StatusOr<PinnedCopy> PinnedCopy::For(const Buffer& device, const Stream& stream) {
  SHOAL_ASSIGN_OR_RETURN(BlockRef block, AllocatePinned(device.bytes(), stream));
  return PinnedCopy(device, stream, std::move(block));
}

absl::Status PinnedCopy::Download() const {
  return Copy(block_->data, device_.data, device_.bytes(), stream_);
}

absl::Status PinnedCopy::Upload() const {
  return Copy(device_.data, block_->data, device_.bytes(), stream_);
}

absl::Status StagedCommunicator::Queue(const AgreedCall& agreed, Communicator& host) {
  const Call& call = agreed.call;
  const size_t parts = call.traits().uniform() ? 1 : call.size();
  const size_t chunk_bytes = std::max<size_t>(kChunkBytes / parts / kChunkUnit, 1) * kChunkUnit;
  const size_t chunks = std::max<size_t>((agreed.longest + chunk_bytes - 1) / chunk_bytes, 1);
  return RunChunks(call, host, chunk_bytes, chunks);
}

absl::Status StagedCommunicator::RunWhole(const Call& call, Communicator& host) {
  if (!call.refusal().ok()) return host.Run(call).status();  // Which touches no buffer.
  return RunChunks(call, host, /*chunk_bytes=*/SIZE_MAX, /*chunks=*/1);
}

absl::Status StagedCommunicator::RunChunks(const Call& call, Communicator& host, size_t chunk_bytes,
                                           size_t chunks) {
  ChunkedParts input(call, /*input=*/true, chunk_bytes);
  ChunkedParts separate_output(call, /*input=*/false, chunk_bytes);
  const Collective& whole = call.collective();
  const bool in_place =
      whole.operation == Operation::kAllReduce && whole.input.whole.data == whole.output.whole.data;
  ChunkedParts& output = in_place ? input : separate_output;
  SHOAL_RETURN_IF_ERROR(input.Allocate(chunks, stream_));
  if (!in_place) SHOAL_RETURN_IF_ERROR(output.Allocate(chunks, stream_));

  // The stream runs the download of chunk n + 2 after the upload of chunk n, so one event says that
  // both of their places are ready.
  std::array<Event, 2> ready;
  const auto download = [&](size_t chunk) {
    if (chunk >= chunks) return absl::OkStatus();
    SHOAL_RETURN_IF_ERROR(input.Move(chunk, /*to_host=*/true, stream_));
    ready[chunk % 2] = stream_.Record();
    return absl::OkStatus();
  };
  SHOAL_RETURN_IF_ERROR(download(0));
  SHOAL_RETURN_IF_ERROR(download(1));
  for (size_t chunk = 0; chunk < chunks; ++chunk) {
    SHOAL_RETURN_IF_ERROR(host_.AwaitEvent(ready[chunk % 2], call.timeout()));
    Collective piece = {whole.operation, input.OnHost(chunk), output.OnHost(chunk), whole.reduction,
                        whole.root};
    piece.context = whole.context;
    SHOAL_RETURN_IF_ERROR(host.Run(Call(piece, call.rank(), call.size(), call.timeout())).status());
    SHOAL_RETURN_IF_ERROR(output.Move(chunk, /*to_host=*/false, stream_));
    SHOAL_RETURN_IF_ERROR(download(chunk + 2));
  }
  return host_.AwaitEvent(stream_.Record(), call.timeout());
}

absl::Status StagedCommunicator::Exchange(absl::Span<const Message> sends,
                                          absl::Span<const Message> receives) {
  std::vector<PinnedCopy> copies;
  for (const absl::Span<const Message> messages : {sends, receives}) {
    for (const Message& message : messages) {
      SHOAL_ASSIGN_OR_RETURN(PinnedCopy copy, PinnedCopy::For(message.buffer, stream_));
      if (copies.size() < sends.size()) SHOAL_RETURN_IF_ERROR(copy.Download());
      copies.push_back(std::move(copy));
    }
  }
  const Duration timeout = host_.context().timeout();
  SHOAL_RETURN_IF_ERROR(host_.AwaitEvent(stream_.Record(), timeout));
  std::vector<Work> works;
  const auto post = [&](Operation operation, int peer) {
    works.push_back(host_.Post(operation, copies[works.size()].host(), peer, /*tag=*/0));
  };
  for (const Message& send : sends) post(Operation::kSend, send.peer);
  for (const Message& receive : receives) post(Operation::kReceive, receive.peer);
  absl::Status status;
  for (const Work& work : works) status.Update(work.Wait());
  SHOAL_RETURN_IF_ERROR(status);
  for (size_t i = sends.size(); i < copies.size(); ++i) SHOAL_RETURN_IF_ERROR(copies[i].Upload());
  return host_.AwaitEvent(stream_.Record(), timeout);
}

}  // namespace shoal
