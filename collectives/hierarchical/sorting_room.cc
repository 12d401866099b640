#include "collectives/hierarchical/sorting_room.h"

#include <algorithm>
#include <new>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/hierarchical/scratch.h"

namespace shoal::hierarchical {
namespace {

constexpr size_t kHeapBudget = size_t{64} << 20;
constexpr size_t kHeapOverhead = 128;  // So that empty messages count too.

bool Wants(const Transfer& receive, int source) {
  return receive.peer == source || receive.peer == kAnySource;
}

}  // namespace

// With neither a receive nor a heap, the group has failed, and the bytes are dropped.
struct SortingRoom::Message {
  int source;
  Envelope envelope;
  size_t arrived = 0;
  bool closed = false;
  std::shared_ptr<Transfer> receive;
  std::unique_ptr<std::byte[]> heap;  // NOLINT(modernize-avoid-c-arrays): left uninitialised.
};

void SortingRoom::Post(std::shared_ptr<Transfer> receive) {
  const auto found = std::ranges::find_if(early_, [&](const std::shared_ptr<Message>& message) {
    return message->envelope.tag == receive->tag && Wants(*receive, message->source);
  });
  if (found == early_.end()) return unmatched_.push_back(std::move(receive));
  const std::shared_ptr<Message> message = std::move(*found);
  early_.erase(found);
  Match(*message, std::move(receive));
  if (message->receive == nullptr) return;
  Copy({message->heap.get(), message->arrived}, message->receive->buffer.data);
  message->heap.reset();
  heap_bytes_ -= message->envelope.bytes + kHeapOverhead;
  if (message->closed) message->receive->Finish(absl::OkStatus());
}

bool SortingRoom::Admits(int source, const Envelope& envelope) const {
  // A posted receive wants this message, or one that is behind it.
  return heap_bytes_ + envelope.bytes <= kHeapBudget ||
         std::ranges::any_of(unmatched_,
                             [&](const auto& receive) { return Wants(*receive, source); });
}

std::shared_ptr<SortingRoom::Message> SortingRoom::Open(int source, const Envelope& envelope) {
  auto message = std::make_shared<Message>(Message{source, envelope});
  open_.push_back(message);
  const auto found = std::ranges::find_if(unmatched_, [&](const auto& receive) {
    return receive->tag == envelope.tag && Wants(*receive, source);
  });
  if (found != unmatched_.end()) {
    Match(*message, std::move(*found));
    unmatched_.erase(found);
    return message;
  }
  message->heap.reset(new (std::nothrow) std::byte[envelope.bytes]);
  if (message->heap == nullptr) {
    watch_
        .Fail(absl::ResourceExhaustedError(
            absl::StrCat(watch_.names()[watch_.rank()], " has no memory for ", envelope.bytes,
                         " bytes that were sent before their receive. Post it earlier")))
        .IgnoreError();
    return message;
  }
  heap_bytes_ += envelope.bytes + kHeapOverhead;
  early_.push_back(message);
  return message;
}

void SortingRoom::Match(Message& message, std::shared_ptr<Transfer> receive) {
  const Envelope& envelope = message.envelope;
  const Buffer& buffer = receive->buffer;
  const auto dtype = static_cast<DType>(envelope.dtype % kDTypeCount);
  if (envelope.bytes != buffer.bytes() || dtype != buffer.dtype) {
    return receive->Finish(watch_.Fail(absl::FailedPreconditionError(absl::StrCat(
        "the ranks disagree on a message with tag ", envelope.tag, ":\n  ",
        watch_.names()[message.source], ": send(", envelope.bytes / SizeOf(dtype), " x ",
        NameOf(dtype), ")\n  ", watch_.names()[watch_.rank()], ": recv(", buffer.count, " x ",
        NameOf(buffer.dtype), ")\nA receive must have its send's size and dtype"))));
  }
  if (receive->peer == kAnySource) receive->peer = message.source;
  message.receive = std::move(receive);
}

void SortingRoom::Append(Message& message, Bytes piece) {
  std::byte* target = message.receive ? message.receive->buffer.data : message.heap.get();
  if (target != nullptr) Copy(piece, target + message.arrived);
  message.arrived += piece.size();
}

void SortingRoom::Close(const std::shared_ptr<Message>& message) {
  open_.remove(message);
  message->closed = true;
  if (message->receive) message->receive->Finish(absl::OkStatus());
}

void SortingRoom::EndUnmatched(const absl::Status& status) {
  for (const auto& receive : std::exchange(unmatched_, {})) receive->Finish(status);
}

void SortingRoom::EndAll(const absl::Status& status) {
  EndUnmatched(status);
  for (const auto& message : open_) {
    if (const auto receive = std::exchange(message->receive, nullptr)) receive->Finish(status);
  }
}

std::vector<std::shared_ptr<Transfer>> SortingRoom::PendingReceives() const {
  std::vector<std::shared_ptr<Transfer>> receives(unmatched_.begin(), unmatched_.end());
  for (const auto& message : open_) {
    if (message->receive) receives.push_back(message->receive);
  }
  return receives;
}

}  // namespace shoal::hierarchical
