#include "collectives/call.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "collectives/reduce/reduce.h"

namespace shoal {
namespace {

// Out of line, so that the checks that pass stay small.
template <typename... Words>
[[gnu::cold, gnu::noinline]] absl::Status Invalid(Words... words) {
  return absl::InvalidArgumentError(absl::StrCat(words...));
}

// "1024", or "[3, 0, 5]".
std::string Counts(const Parts& parts) {
  if (!parts.listed) return absl::StrCat(parts.whole.count);
  const auto count = [](std::string* out, const Buffer& part) { absl::StrAppend(out, part.count); };
  return absl::StrCat("[", absl::StrJoin(parts.list, ", ", count), "]");
}

}  // namespace

absl::Status CheckBuffer(const Buffer& buffer) {
  constexpr size_t kMostElements = size_t{1} << 56;  // So that no size in bytes overflows.
  if (static_cast<int>(buffer.dtype) >= kDTypeCount) return Invalid("the dtype is unknown");
  if (buffer.count > kMostElements) return Invalid("no buffer has ", buffer.count, " elements");
  if (buffer.data == nullptr && buffer.count > 0) return Invalid("a buffer's pointer is null");
  return absl::OkStatus();
}

[[gnu::flatten]] Call::Call(const Collective& collective, int rank, int size, Duration timeout)
    : collective_(collective), rank_(rank), size_(size), timeout_(timeout) {
  refusal_ = Check();
  if (!refusal_.ok()) [[unlikely]] {
    input_ = output_ = {};
    longest_ = 0;
  }
}

absl::Status Call::Check() {
  const Collective& c = collective_;
  SHOAL_RETURN_IF_ERROR(c.refusal);
  if (c.operation == Operation::kBarrier) return absl::OkStatus();
  if (c.operation > Operation::kBarrier) return Invalid(NameOf(c.operation), " is no collective");
  if (traits().rooted() && (c.root < 0 || c.root >= size_)) {
    return Invalid("the root is ", c.root, ", but the group has ", size_, " ranks");
  }

  const absl::Span<const Buffer> own = (Gives(rank_) ? c.input : c.output).buffers();
  if (!own.empty()) dtype_ = own.front().dtype;
  if (Gives(rank_)) SHOAL_RETURN_IF_ERROR(Bind("input", c.input, traits().input_per_rank, input_));
  if (Takes(rank_)) {
    SHOAL_RETURN_IF_ERROR(Bind("output", c.output, traits().output_per_rank, output_));
  }
  if (traits().reduces) {
    if (static_cast<int>(c.reduction.op) >= kReduceOpCount) return Invalid("the op is unknown");
    if (FindReduceKernel(dtype_, c.reduction.op) == nullptr) {
      return Invalid(NameOf(c.reduction.op), " is not defined for ", NameOf(dtype_));
    }
  }
  if (!Gives(rank_) || !Takes(rank_)) return absl::OkStatus();
  if (InputFor(rank_).size() != OutputFrom(rank_).size()) {
    return Invalid("this rank's own part has ", InputFor(rank_).size() / SizeOf(dtype_),
                   " elements in the input but ", OutputFrom(rank_).size() / SizeOf(dtype_),
                   " in the output");
  }
  return CheckOverlap();
}

absl::Status Call::Bind(const char* role, const Parts& parts, bool per_rank, Side& side) {
  for (const Buffer& buffer : parts.buffers()) {
    SHOAL_RETURN_IF_ERROR(CheckBuffer(buffer));
    if (buffer.dtype != dtype_) {
      return Invalid("the call mixes ", NameOf(dtype_), " with an ", role, " of ",
                     NameOf(buffer.dtype));
    }
    if (parts.listed) longest_ = std::max(longest_, buffer.bytes());
  }
  if (parts.listed) {
    if (!per_rank) return Invalid("the ", role, " must be one buffer, not a list");
    if (std::ssize(parts.list) != size_) {
      return Invalid("the ", role, " list has ", parts.list.size(), " entries, but the group has ",
                     size_, " ranks");
    }
    side.list = parts.list.data();
    return absl::OkStatus();
  }
  side.first = parts.whole.data;
  side.part_bytes = parts.whole.bytes();
  if (per_rank) {
    if (parts.whole.count % size_ != 0) {
      return Invalid("the ", role, "'s ", parts.whole.count, " elements do not divide among ",
                     size_, " ranks");
    }
    side.stride = side.part_bytes /= size_;
  }
  longest_ = std::max(longest_, side.part_bytes);
  return absl::OkStatus();
}

// Data moves in order of offset within each part, and every part's input is read before any
// output at that offset is written. So parts that begin together may overlap, and no others.
absl::Status Call::CheckOverlap() const {
  const int input_parts = traits().input_per_rank ? size_ : 1;
  const int output_parts = traits().output_per_rank ? size_ : 1;
  const auto whole = [](const Parts& parts) {
    return Bytes(parts.whole.data, parts.whole.bytes());
  };
  if (input_.list == nullptr && output_.list == nullptr &&
      !Overlap(whole(collective_.input), whole(collective_.output))) {
    return absl::OkStatus();
  }
  for (int i = 0; i < input_parts; ++i) {
    const Bytes input = input_.Part(i);
    for (int o = 0; o < output_parts; ++o) {
      const Bytes output = output_.Part(o);
      if (Overlap(input, output) && input.data() != output.data()) {
        return Invalid("the input and the output overlap in part. Pass a copy of the input");
      }
    }
  }
  return absl::OkStatus();
}

std::string Call::Describe() const {
  const Collective& c = collective_;
  std::string text = traits().name;
  if (!refusal_.ok()) return absl::StrCat(text, ", which it refuses: ", refusal_.message());
  if (c.operation != Operation::kBarrier) {
    const char* type = NameOf(dtype_);
    if (traits().uniform()) {
      absl::StrAppend(&text, "(", longest_ / SizeOf(dtype_), " x ", type);
    } else {
      absl::StrAppend(&text, "(", type);
      if (Gives(rank_)) absl::StrAppend(&text, ", input of ", Counts(c.input));
      if (Takes(rank_)) absl::StrAppend(&text, ", output of ", Counts(c.output));
    }
    if (traits().reduces) absl::StrAppend(&text, ", ", NameOf(c.reduction.op));
    if (traits().rooted()) absl::StrAppend(&text, ", root ", c.root);
    text += ")";
  }
  if (c.context != 0) {
    absl::StrAppend(&text, ", in a coalesced or sparse call whose tensors hash to ",
                    absl::Hex(c.context));
  }
  return text;
}

}  // namespace shoal
