#ifndef SHOAL_COLLECTIVES_HIERARCHICAL_SCRATCH_H_
#define SHOAL_COLLECTIVES_HIERARCHICAL_SCRATCH_H_

#include <algorithm>
#include <cstddef>
#include <memory>

#include "collectives/call.h"

namespace shoal::hierarchical {

// Memory that is kept from call to call, and only grows.
class Scratch {
 public:
  // Uninitialised. Ends the life of what an earlier call returned, if that was smaller.
  Bytes Get(size_t bytes) {
    if (bytes > size_) {
      data_ = std::make_unique_for_overwrite<std::byte[]>(bytes);  // NOLINT(*-avoid-c-arrays)
      size_ = bytes;
    }
    return {data_.get(), bytes};
  }

 private:
  std::unique_ptr<std::byte[]> data_;  // NOLINT(*-avoid-c-arrays)
  size_t size_ = 0;
};

template <typename T>
Bytes BytesOf(T& value) {
  return {reinterpret_cast<std::byte*>(&value), sizeof value};
}

inline Buffer BufferOf(Bytes bytes, DType dtype = DType::kBytes) {
  return {bytes.data(), bytes.size() / SizeOf(dtype), dtype};
}

// Piece `index` of `bytes`, when that is cut into pieces of `piece_bytes`. Empty past its end.
inline Bytes Piece(Bytes bytes, size_t index, size_t piece_bytes) {
  return bytes.subspan(std::min(index * piece_bytes, bytes.size()), piece_bytes);
}

constexpr size_t CountPieces(size_t bytes, size_t piece_bytes) {
  return (bytes + piece_bytes - 1) / piece_bytes;
}

// The two are either the very same memory or apart.
inline void Copy(absl::Span<const std::byte> source, std::byte* destination) {
  if (source.data() != destination) std::ranges::copy(source, destination);
}

}  // namespace shoal::hierarchical

#endif  // SHOAL_COLLECTIVES_HIERARCHICAL_SCRATCH_H_
