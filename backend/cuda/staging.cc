#include "backend/cuda/staging.h"

#include <vector>

#include "allocator/allocator.h"
#include "base/status.h"
#include "stream/copy.h"

namespace shoal {
namespace {

// Pinned copies of some buffers. They are recorded, so a failure may drop them at any time.
class HostCopies {
 public:
  explicit HostCopies(const Stream& stream) : stream_(stream) {}

  absl::Status Add(const Buffer& buffer, bool filled) {
    SHOAL_ASSIGN_OR_RETURN(const BlockRef block,
                           Allocate(buffer.bytes(), Memory::Pinned(stream_.gpu())));
    RecordStream(block->data, stream_);
    blocks_.push_back(block);
    originals_.push_back(buffer);
    copies_.emplace_back(block->data, buffer.count, buffer.dtype);
    return filled ? Copy(block->data, buffer.data, buffer.bytes(), stream_) : absl::OkStatus();
  }

  absl::Status StoreBack() const {
    for (size_t i = 0; i < copies_.size(); ++i) {
      SHOAL_RETURN_IF_ERROR(Copy(originals_[i].data, copies_[i].data, copies_[i].bytes(), stream_));
    }
    return absl::OkStatus();
  }

  const Buffer& operator[](size_t i) const { return copies_[i]; }

  // The copies, in the form of the parts that they were made from.
  Parts Like(const Parts& parts) const {
    if (copies_.empty()) return {};
    return parts.listed ? Parts(copies_) : Parts(copies_[0]);
  }

 private:
  const Stream& stream_;
  std::vector<BlockRef> blocks_;
  std::vector<Buffer> originals_;
  std::vector<Buffer> copies_;
};

absl::Status Drain(const Stream& stream, Duration timeout) {
  return stream.Record().Synchronize(Deadline::After(timeout));
}

}  // namespace

absl::Status RunStaged(ProcessGroup& host, const Call& call, const Stream& stream) {
  Collective staged = call.collective();
  HostCopies inputs(stream);
  HostCopies outputs(stream);
  if (call.Sends(call.rank())) {
    for (const Buffer& part : staged.input.buffers()) SHOAL_RETURN_IF_ERROR(inputs.Add(part, true));
  }
  if (call.Receives(call.rank())) {
    for (const Buffer& part : staged.output.buffers()) {
      SHOAL_RETURN_IF_ERROR(outputs.Add(part, false));
    }
  }
  staged.input = inputs.Like(staged.input);
  staged.output = outputs.Like(staged.output);
  SHOAL_RETURN_IF_ERROR(Drain(stream, call.timeout()));
  SHOAL_RETURN_IF_ERROR(host.Run(staged));
  SHOAL_RETURN_IF_ERROR(outputs.StoreBack());
  return Drain(stream, call.timeout());
}

absl::Status RunStaged(ProcessGroup& host, absl::Span<const Message> sends,
                       absl::Span<const Message> receives, const Stream& stream) {
  HostCopies inputs(stream);
  HostCopies outputs(stream);
  for (const Message& send : sends) SHOAL_RETURN_IF_ERROR(inputs.Add(send.buffer, true));
  for (const Message& receive : receives) SHOAL_RETURN_IF_ERROR(outputs.Add(receive.buffer, false));
  SHOAL_RETURN_IF_ERROR(Drain(stream, host.timeout()));
  std::vector<Work> works;
  for (size_t i = 0; i < sends.size(); ++i) works.push_back(host.Send(inputs[i], sends[i].peer));
  for (size_t i = 0; i < receives.size(); ++i) {
    works.push_back(host.Receive(outputs[i], receives[i].peer));
  }
  absl::Status status;
  for (const Work& work : works) status.Update(work.Wait());
  SHOAL_RETURN_IF_ERROR(status);
  SHOAL_RETURN_IF_ERROR(outputs.StoreBack());
  return Drain(stream, host.timeout());
}

}  // namespace shoal
