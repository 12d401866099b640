// The kernel, written once for CUDA and for the CPU threads that test it.
//
// Each rank copies its input into a *slot* of its own memory, and reads its peers' slots. Block b
// handles the same packs on every rank, so it *meets* only the peers' block b: it raises a counter
// in each one's memory, and spins on its own. In one step, every rank sums everything. In two, each
// sums one *slice* in place, and all gather the slices.
//
// Calls take the two slots in turn. A rank begins call n + 2 only after its peers have met it in
// call n + 1, and so have finished reading call n. A rank that gives up signals no more, and fills
// its outputs with NaN, so that nothing that follows on the stream can take them for results.
//
// A Thread has: block(), blocks(), index() and count() within its block; Any(bool), a barrier for
// the block that says whether any thread passed true; Now(), in nanoseconds; Acquire(word) and
// Release(word, value), across the system; and FromHalf(bits) and ToHalf(value).

#ifndef SHOAL_COLLECTIVES_CUDA_IPC_KERNEL_H_
#define SHOAL_COLLECTIVES_CUDA_IPC_KERNEL_H_

#include <cstdint>
#include <cstring>

#include "collectives/cuda_ipc/layout.h"

#ifdef __CUDACC__
#define SHOAL_DEVICE __device__ __forceinline__
#else
#define SHOAL_DEVICE inline
#endif

namespace shoal::cuda_ipc {

template <typename Thread>
class Kernel {
 public:
  SHOAL_DEVICE Kernel(const Arguments& arguments, Thread& thread)
      : a_(arguments),
        thread_(thread),
        packs_(static_cast<uint32_t>((a_.bytes + sizeof(Pack) - 1) / sizeof(Pack))),
        slices_(a_.algorithm == Algorithm::kTwoStep ? a_.size : 1),
        slice_packs_((packs_ + slices_ - 1) / slices_) {}

  SHOAL_DEVICE void Run() {
    if (TryRun()) return;
    const Pack nan = {{~0U, ~0U, ~0U, ~0U}};
    for (int part = 0; part < (a_.algorithm == Algorithm::kGather ? a_.size : 1); ++part) {
      ForEachPack([&](int, uint32_t pack) { Store(a_.outputs[part], pack, nan); });
    }
  }

 private:
  SHOAL_DEVICE bool TryRun() {
    if (thread_.Any(thread_.index() == 0 && thread_.Acquire(own().failed) != 0)) return false;
    ForEachPack([&](int, uint32_t pack) { Slot(a_.rank)[pack] = Load(a_.input, pack); });
    if (!Meet(0)) return false;
    if (a_.algorithm == Algorithm::kGather) {
      for (int rank = 0; rank < a_.size; ++rank) {
        ForEachPack([&](int, uint32_t pack) { Store(a_.outputs[rank], pack, Slot(rank)[pack]); });
      }
    } else if (a_.algorithm == Algorithm::kOneStep) {
      ForEachPack([&](int, uint32_t pack) { Store(a_.outputs[0], pack, Sum(pack)); });
    } else {
      ForEachPack([&](int slice, uint32_t pack) {
        if (slice == a_.rank) Slot(slice)[pack] = Sum(pack);
      });
      if (!Meet(1)) return false;
      ForEachPack([&](int slice, uint32_t pack) { Store(a_.outputs[0], pack, Slot(slice)[pack]); });
    }
    return true;
  }

  // This thread's packs of each slice.
  template <typename Visit>
  SHOAL_DEVICE void ForEachPack(Visit visit) const {
    const uint32_t stride = thread_.blocks() * thread_.count();
    for (uint32_t at = thread_.block() * thread_.count() + thread_.index(); at < slice_packs_;
         at += stride) {
      for (int slice = 0; slice < slices_; ++slice) {
        if (const uint32_t pack = slice * slice_packs_ + at; pack < packs_) visit(slice, pack);
      }
    }
  }

  // False, in the whole block, if a peer does not come.
  SHOAL_DEVICE bool Meet(int step) {
    const uint64_t goal = 2 * a_.call + step;
    thread_.Any(false);  // So that the signals below stand for the whole block's writes.
    for (int peer = thread_.index(); peer < a_.size; peer += thread_.count()) {
      thread_.Release(a_.ranks[peer]->arrived[thread_.block()][a_.rank], goal);
    }
    bool gave_up = false;
    for (int peer = thread_.index(); peer < a_.size && !gave_up; peer += thread_.count()) {
      gave_up = !Await(own().arrived[thread_.block()][peer], goal);
      if (gave_up) {
        thread_.Release(a_.report->late[peer], 1);
        thread_.Release(own().failed, 1);
      }
    }
    return !thread_.Any(gave_up);
  }

  SHOAL_DEVICE bool Await(uint64_t& counter, uint64_t goal) {
    constexpr uint32_t kSpinsPerLook = 1024;  // A look crosses the bus to the host.
    const uint64_t start = thread_.Now();
    for (uint32_t spins = 1; thread_.Acquire(counter) < goal; ++spins) {
      if (spins % kSpinsPerLook != 0) continue;
      const uint64_t now = thread_.Now();
      if (now > start && now - start > a_.timeout_ns) return false;
      if (thread_.Acquire(a_.report->abort) != 0) return false;
    }
    return true;
  }

  // In rank order and in float32, rounded once.
  SHOAL_DEVICE Pack Sum(uint32_t pack) const {
    float sums[4][2] = {};  // NOLINT(modernize-avoid-c-arrays)
    for (int rank = 0; rank < a_.size; ++rank) {
      const Pack values = Slot(rank)[pack];
      for (int word = 0; word < 4; ++word) {
        for (int half = 0; half < 2; ++half) {
          const float value = Widen(values.words[word], half);
          sums[word][half] = rank == 0 ? value : sums[word][half] + value;
        }
      }
    }
    Pack result = {};
    for (int word = 0; word < 4; ++word) {
      for (int half = 0; half < 2; ++half) {
        const float sum = sums[word][half];
        result.words[word] |= Narrow(a_.average ? sum / static_cast<float>(a_.size) : sum, half);
      }
    }
    return result;
  }

  // A word holds two 16-bit elements, or a float32 that stands for both of its halves.
  SHOAL_DEVICE float Widen(uint32_t word, int half) const {
    const auto bits = static_cast<uint16_t>(word >> (16 * half));
    if (a_.format == Format::kFloat16) return Thread::FromHalf(bits);
    if (a_.format == Format::kBFloat16) word = uint32_t{bits} << 16;
    float value = 0;
    memcpy(&value, &word, sizeof value);
    return value;
  }

  SHOAL_DEVICE uint32_t Narrow(float value, int half) const {
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    if (a_.format == Format::kFloat32) return bits;
    if (a_.format == Format::kFloat16) return uint32_t{Thread::ToHalf(value)} << (16 * half);
    const bool nan = (bits & 0x7fffffff) > 0x7f800000;
    const uint32_t nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return (nan ? 0x7fc0 : nearest_even) << (16 * half);
  }

  // A caller's buffer may be unaligned, and may end within a pack.
  SHOAL_DEVICE bool Whole(const unsigned char* data, uint32_t pack) const {
    return reinterpret_cast<uintptr_t>(data) % sizeof(Pack) == 0 &&
           (pack + 1) * sizeof(Pack) <= a_.bytes;
  }

  SHOAL_DEVICE Pack Load(const unsigned char* data, uint32_t pack) const {
    if (Whole(data, pack)) return reinterpret_cast<const Pack*>(data)[pack];
    Pack value = {};
    for (uint32_t byte = 0; byte < sizeof(Pack); ++byte) {
      const uint64_t at = pack * sizeof(Pack) + byte;
      if (at < a_.bytes) value.words[byte / 4] |= uint32_t{data[at]} << (byte % 4 * 8);
    }
    return value;
  }

  SHOAL_DEVICE void Store(unsigned char* data, uint32_t pack, Pack value) const {
    if (Whole(data, pack)) {
      reinterpret_cast<Pack*>(data)[pack] = value;
      return;
    }
    for (uint32_t byte = 0; byte < sizeof(Pack); ++byte) {
      const uint64_t at = pack * sizeof(Pack) + byte;
      if (at < a_.bytes) data[at] = value.words[byte / 4] >> (byte % 4 * 8);
    }
  }

  SHOAL_DEVICE RankMemory& own() const { return *a_.ranks[a_.rank]; }
  SHOAL_DEVICE Pack* Slot(int rank) const { return a_.ranks[rank]->slots[a_.call % 2]; }

  const Arguments& a_;
  Thread& thread_;
  const uint32_t packs_;
  const int slices_;
  const uint32_t slice_packs_;
};

}  // namespace shoal::cuda_ipc

#endif  // SHOAL_COLLECTIVES_CUDA_IPC_KERNEL_H_
