// How ranks find out, before any output is written, whether they are making the same call.

#ifndef SHOAL_COLLECTIVES_SIGNATURE_H_
#define SHOAL_COLLECTIVES_SIGNATURE_H_

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "collectives/call.h"
#include "rendezvous/rank_names.h"

namespace shoal {

// A call in 24 bytes, whatever the number of ranks.
struct Signature {
  static constexpr uint8_t kRefused = 1;     // This rank's own arguments are bad.
  static constexpr uint8_t kPlaced = 2;      // It has published where its shared buffers lie.
  static constexpr uint8_t kWithheld = 4;    // It has staged nothing, hoping to be read in place.
  static constexpr uint8_t kCopiesOut = 8;   // It has a Collective::copy_out.
  static constexpr uint8_t kThreaded = 16;   // It can spread this call over several threads.
  static constexpr uint8_t kCameLast = 128;  // Between machines: it arrived last on its own.

  // Inline, so that its small fields are put together in registers.
  static Signature Of(const Call& call, uint8_t flags = 0) {
    const Collective& c = call.collective();
    if (!call.refusal().ok()) [[unlikely]] {
      return {.operation = c.operation, .flags = kRefused};
    }
    if (c.copy_out != nullptr) flags |= kCopiesOut;
    const uint64_t balance = call.traits().uniform() && c.context == 0 ? 0 : BalanceOf(call);
    return {c.operation,
            call.dtype(),
            call.traits().reduces ? c.reduction.op : ReduceOp(),
            flags,
            call.traits().rooted() ? c.root : 0,
            call.longest(),
            balance};
  }

  static uint64_t BalanceOf(const Call& call);

  Operation operation = {};
  DType dtype = {};
  ReduceOp op = {};
  uint8_t flags = 0;
  int32_t root = 0;
  uint64_t longest = 0;  // Call::longest().

  // With uneven parts no rank knows every size. So each adds a weighted term for what it gives to
  // each peer and subtracts one for what it expects of each: over all ranks, they cancel exactly
  // when every sender and receiver agree, barring a 64-bit collision.
  uint64_t balance = 0;
};

static_assert(kDTypeCount <= 32);
static_assert(sizeof(Signature) == 24 && std::has_unique_object_representations_v<Signature>);

// Sums up the signatures of all ranks. Every rank reaches the same verdict.
class Agreement {
 public:
  explicit Agreement(const Signature& own)
      : own_(own),
        uniform_(TraitsOf(own.operation).uniform()),
        reduces_(TraitsOf(own.operation).reduces) {}

  // Call once for each rank, this one included.
  void Add(const Signature& s) {
    alike_ &= s.operation == own_.operation && s.op == own_.op && s.root == own_.root &&
              (!uniform_ || s.longest == own_.longest);
    // Where data is only moved, a rank that has none may pass any dtype, as on Gloo.
    if (reduces_ || s.longest > 0) dtypes_ |= 1U << static_cast<int>(s.dtype) % 32;
    any_flags_ |= s.flags;
    all_flags_ &= s.flags;
    balance_ += s.balance;
    longest_ = std::max(longest_, s.longest);
  }

  bool reached() const {
    return alike_ && (dtypes_ & (dtypes_ - 1)) == 0 && balance_ == 0 && !any(Signature::kRefused);
  }

  // All ranks refuse the same operation: they are still in step, and the group can go on.
  bool refused_by_all() const { return alike_ && all(Signature::kRefused); }

  bool any(uint8_t flag) const { return (any_flags_ & flag) != 0; }
  bool all(uint8_t flag) const { return (all_flags_ & flag) != 0; }
  uint64_t longest() const { return longest_; }

 private:
  Signature own_;
  bool uniform_;
  bool reduces_;
  bool alike_ = true;
  uint32_t dtypes_ = 0;  // A bit for each.
  uint8_t any_flags_ = 0;
  uint8_t all_flags_ = UINT8_MAX;
  uint64_t balance_ = 0;
  uint64_t longest_ = 0;
};

// For a call without agreement, on every rank: gathers each rank's call in words, through `run`,
// and returns the failure.
absl::Status ExplainDisagreement(const Call& call, const RankNames& names,
                                 absl::FunctionRef<absl::Status(const Collective&)> run);

// Scatters the bits of `value` (the splitmix64 finaliser).
constexpr uint64_t MixBits(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

// The weight of a term of Signature::balance. Odd, so that one wrong size can never cancel out.
constexpr uint64_t WeightOfPair(uint64_t sender, uint64_t receiver) {
  return MixBits((sender + 1) << 32 | receiver) | 1;
}

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_SIGNATURE_H_
