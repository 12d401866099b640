#ifndef SHOAL_COLLECTIVES_CALL_H_
#define SHOAL_COLLECTIVES_CALL_H_

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "base/deadline.h"
#include "collectives/collective.h"
#include "collectives/reduce/reduce.h"

namespace shoal {

using Bytes = absl::Span<std::byte>;

// A Collective, checked, and seen from one rank as bytes given to and taken from each peer. That
// view is the same for every operation, so shared memory need not tell operations apart.
class Call {
 public:
  // `collective` must outlive this. `timeout` bounds each wait for a peer.
  Call(const Collective& collective, int rank, int size, Duration timeout);

  const Collective& collective() const { return collective_; }
  const OperationTraits& traits() const { return traits_; }
  int rank() const { return rank_; }
  int size() const { return size_; }
  Duration timeout() const { return timeout_; }

  // What is wrong with this rank's arguments, if anything. If so, the call has no data.
  const absl::Status& refusal() const { return refusal_; }

  DType dtype() const { return dtype_; }
  ReduceKernel kernel() const { return kernel_; }  // For a reduction.
  bool Sends(int rank) const { return Holds(traits().givers, rank); }
  bool Receives(int rank) const { return Holds(traits().takers, rank); }

  // What this rank gives to `peer`, and where it puts what it takes from `peer`. Either may be
  // empty. A reduction's output is the same for every peer.
  Bytes InputFor(int peer) const { return Receives(peer) ? input_.Part(peer) : Bytes(); }
  Bytes OutputFrom(int peer) const { return Sends(peer) ? output_.Part(peer) : Bytes(); }

  // The size of the largest of those.
  size_t longest() const { return longest_; }

  // The size of this rank's input, or of its output if it has none.
  size_t passed_bytes() const {
    size_t bytes = 0;
    for (const Buffer& buffer : (Sends(rank_) ? collective_.input : collective_.output).buffers()) {
      bytes += buffer.bytes();
    }
    return bytes;
  }

  // The arguments in words: "all_reduce(1024 x float32, SUM)".
  std::string Describe() const;

 private:
  // An input or an output. Left as made, all its parts are empty.
  struct Side {
    Bytes Part(int peer) const {
      if (list != nullptr) return {list[peer].data, list[peer].bytes()};
      return {first + peer * stride, part_bytes};
    }

    const Buffer* list = nullptr;
    std::byte* first = nullptr;
    size_t part_bytes = 0;
    size_t stride = 0;
  };

  bool Holds(Holders holders, int rank) const {
    return holders == Holders::kAll || (holders == Holders::kRoot && rank == collective_.root);
  }

  // These are false once the call is refused.
  bool Check();
  bool CheckPart(const char* role, const Buffer& part);
  bool Bind(const char* role, const Parts& parts, bool per_rank, Side& side);
  bool BindList(const char* role, absl::Span<const Buffer> list, bool per_rank, Side& side);
  bool CheckOverlap();
  bool CheckOverlapOfParts();
  bool RefuseWith(const absl::Status& refusal);
  template <typename... Words>
  bool Refuse(Words... words);

  const Collective& collective_;
  const OperationTraits& traits_;
  int rank_;
  int size_;
  Duration timeout_;
  DType dtype_ = DType::kBytes;
  ReduceKernel kernel_ = nullptr;
  Side input_;
  Side output_;
  size_t longest_ = 0;
  absl::Status refusal_;
};

inline bool Overlap(Bytes a, Bytes b) {
  const auto a_begin = reinterpret_cast<uintptr_t>(a.data());
  const auto b_begin = reinterpret_cast<uintptr_t>(b.data());
  return !a.empty() && !b.empty() && a_begin < b_begin + b.size() && b_begin < a_begin + a.size();
}

// Whether a range in `a` overlaps one in `b`, in n log n steps. With `unless_aligned`, two that
// begin together don't count.
bool AnyOverlap(absl::Span<const Bytes> a, absl::Span<const Bytes> b, bool unless_aligned = false);

// Whether `buffer` could describe real memory.
absl::Status CheckBuffer(const Buffer& buffer);

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_CALL_H_
