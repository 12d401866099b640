#include "collectives/call.h"

#include <algorithm>
#include <iterator>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace shoal {
namespace {

// So that the checks of a group of up to this size allocate nothing.
constexpr size_t kInlineRanges = 32;

// Whether a range in `earlier` begins before one in `later` and overlaps it, or with `or_together`
// begins where that does. Both are sorted by their beginnings, and have no empty ranges.
bool ReachesInto(absl::Span<const Bytes> earlier, absl::Span<const Bytes> later, bool or_together) {
  const auto begin = [](Bytes range) { return reinterpret_cast<uintptr_t>(range.data()); };
  uintptr_t furthest = 0;
  for (const Bytes range : later) {
    for (; !earlier.empty() && begin(earlier.front()) < begin(range) + (or_together ? 1 : 0);
         earlier.remove_prefix(1)) {
      furthest = std::max(furthest, begin(earlier.front()) + earlier.front().size());
    }
    if (furthest > begin(range)) return true;
  }
  return false;
}

bool Describable(const Buffer& buffer) {
  constexpr size_t kMostElements = size_t{1} << 56;  // So that no size in bytes overflows.
  return static_cast<int>(buffer.dtype) < kDTypeCount && buffer.count <= kMostElements &&
         (buffer.data != nullptr || buffer.count == 0);
}

// "1024", or "[3, 0, 5]".
std::string Counts(const Parts& parts) {
  if (!parts.listed) return absl::StrCat(parts.whole.count);
  const auto count = [](std::string* out, const Buffer& part) { absl::StrAppend(out, part.count); };
  return absl::StrCat("[", absl::StrJoin(parts.list, ", ", count), "]");
}

}  // namespace

[[gnu::noinline]] bool AnyOverlap(absl::Span<const Bytes> a, absl::Span<const Bytes> b,
                                  bool unless_aligned) {
  if (std::min(a.size(), b.size()) <= 4) {  // Trying every pair is then quicker than sorting.
    return std::ranges::any_of(a, [&](Bytes x) {
      return std::ranges::any_of(
          b, [&](Bytes y) { return Overlap(x, y) && !(unless_aligned && x.data() == y.data()); });
    });
  }
  const auto sort = [](absl::Span<const Bytes> ranges) {
    absl::InlinedVector<Bytes, kInlineRanges> sorted;
    std::ranges::remove_copy_if(ranges, std::back_inserter(sorted), &Bytes::empty);
    std::ranges::sort(sorted, {}, &Bytes::data);
    return sorted;
  };
  const auto sorted_a = sort(a);
  const auto sorted_b = sort(b);
  return ReachesInto(sorted_a, sorted_b, !unless_aligned) || ReachesInto(sorted_b, sorted_a, false);
}

absl::Status CheckBuffer(const Buffer& buffer) {
  if (Describable(buffer)) return absl::OkStatus();
  if (static_cast<int>(buffer.dtype) >= kDTypeCount) {
    return absl::InvalidArgumentError("the dtype is unknown");
  }
  if (buffer.data == nullptr) return absl::InvalidArgumentError("a buffer's pointer is null");
  return absl::InvalidArgumentError(absl::StrCat("no buffer has ", buffer.count, " elements"));
}

// Out of line, so that the checks that pass stay small.
[[gnu::cold, gnu::noinline]] bool Call::RefuseWith(const absl::Status& refusal) {
  refusal_ = refusal;
  input_ = output_ = {};
  longest_ = 0;
  return false;
}

template <typename... Words>
[[gnu::cold, gnu::noinline]] bool Call::Refuse(Words... words) {
  return RefuseWith(absl::InvalidArgumentError(absl::StrCat(words...)));
}

[[gnu::flatten]] Call::Call(const Collective& collective, int rank, int size, Duration timeout)
    : collective_(collective),
      traits_(TraitsOf(collective.operation)),
      rank_(rank),
      size_(size),
      timeout_(timeout) {
  Check();
}

bool Call::Check() {
  const Collective& c = collective_;
  const OperationTraits traits = traits_;
  if (!c.refusal.ok()) return RefuseWith(c.refusal);
  if (c.operation == Operation::kBarrier) return true;
  if (IsMessage(c.operation)) return Refuse(traits.name, " is no collective");
  if (traits.rooted() && (c.root < 0 || c.root >= size_)) {
    return Refuse("the root is ", c.root, ", but the group has ", size_, " ranks");
  }

  const bool sends = Sends(rank_);
  const bool receives = Receives(rank_);
  const absl::Span<const Buffer> own = (sends ? c.input : c.output).buffers();
  if (!own.empty()) dtype_ = own.front().dtype;
  if (sends && !Bind("input", c.input, traits.input_per_rank, input_)) return false;
  if (receives && !Bind("output", c.output, traits.output_per_rank, output_)) return false;
  if (traits.reduces) {
    if (static_cast<int>(c.reduction.op) >= kReduceOpCount) return Refuse("the op is unknown");
    kernel_ = FindReduceKernel(dtype_, c.reduction.op);
    if (kernel_ == nullptr) {
      return Refuse(NameOf(c.reduction.op), " is not defined for ", NameOf(dtype_));
    }
  }
  if (!sends || !receives) return true;
  const size_t given = input_.Part(rank_).size();
  const size_t taken = output_.Part(rank_).size();
  if (given != taken) {
    return Refuse("this rank's own part has ", given / SizeOf(dtype_),
                  " elements in the input but ", taken / SizeOf(dtype_), " in the output");
  }
  return CheckOverlap();
}

bool Call::CheckPart(const char* role, const Buffer& part) {
  if (!Describable(part)) return RefuseWith(CheckBuffer(part));
  return part.dtype == dtype_ ||
         Refuse("the call mixes ", NameOf(dtype_), " with an ", role, " of ", NameOf(part.dtype));
}

bool Call::Bind(const char* role, const Parts& parts, bool per_rank, Side& side) {
  if (parts.listed) return BindList(role, parts.list, per_rank, side);
  if (!CheckPart(role, parts.whole)) return false;
  size_t count = parts.whole.count;
  if (per_rank) {
    if (count % size_ != 0) {
      return Refuse("the ", role, "'s ", count, " elements do not divide among ", size_, " ranks");
    }
    count /= size_;
  }
  const size_t bytes = count * SizeOf(dtype_);
  side = {.first = parts.whole.data, .part_bytes = bytes, .stride = per_rank ? bytes : 0};
  longest_ = std::max(longest_, bytes);
  return true;
}

[[gnu::noinline]] bool Call::BindList(const char* role, absl::Span<const Buffer> list,
                                      bool per_rank, Side& side) {
  for (const Buffer& part : list) {
    if (!CheckPart(role, part)) return false;
    longest_ = std::max(longest_, part.bytes());
  }
  if (!per_rank) return Refuse("the ", role, " must be one buffer, not a list");
  if (std::ssize(list) != size_) {
    return Refuse("the ", role, " list has ", list.size(), " entries, but the group has ", size_,
                  " ranks");
  }
  side.list = list.data();
  return true;
}

// Data moves in order of offset within each part, and every part's input is read before any
// output at that offset is written. So parts that begin together may overlap, and no others.
bool Call::CheckOverlap() {
  const auto whole = [](const Parts& parts) {
    return Bytes(parts.whole.data, parts.whole.bytes());
  };
  if (traits().uniform() && input_.first == output_.first) return true;
  if (input_.list == nullptr && output_.list == nullptr &&
      !Overlap(whole(collective_.input), whole(collective_.output))) {
    return true;
  }
  return CheckOverlapOfParts();
}

[[gnu::noinline]] bool Call::CheckOverlapOfParts() {
  const auto parts = [this](const Side& side, bool per_rank) {
    absl::InlinedVector<Bytes, kInlineRanges> ranges;
    for (int rank = 0; rank < (per_rank ? size_ : 1); ++rank) ranges.push_back(side.Part(rank));
    return ranges;
  };
  return !AnyOverlap(parts(input_, traits().input_per_rank),
                     parts(output_, traits().output_per_rank),
                     /*unless_aligned=*/true) ||
         Refuse("the input and the output overlap in part. Pass a copy of the input");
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
      if (Sends(rank_)) absl::StrAppend(&text, ", input of ", Counts(c.input));
      if (Receives(rank_)) absl::StrAppend(&text, ", output of ", Counts(c.output));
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
