// The encoding of what processes tell each other through a store or a socket: fixed-size values
// as they lie in memory, and strings behind a 32-bit length. Never stored, so it has no version.

#ifndef SHOAL_BASE_WIRE_H_
#define SHOAL_BASE_WIRE_H_

#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>

#include "absl/strings/string_view.h"

namespace shoal {

// A type without padding. Decoding trusts that any bytes are a valid value, which excludes bool.
template <typename T>
concept WireValue = std::has_unique_object_representations_v<T> && !std::is_same_v<T, bool> &&
                    !std::is_array_v<T> && !std::is_convertible_v<T, absl::string_view>;

namespace wire_internal {

template <WireValue T>
void Put(std::string& out, const T& value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof value);
}

inline void Put(std::string& out, absl::string_view text) {
  Put(out, static_cast<uint32_t>(text.size()));
  out.append(text.data(), text.size());
}

template <WireValue T>
bool Take(absl::string_view& in, T& value) {
  if (in.size() < sizeof value) return false;
  std::memcpy(&value, in.data(), sizeof value);
  in.remove_prefix(sizeof value);
  return true;
}

inline bool Take(absl::string_view& in, std::string& text) {
  uint32_t size = 0;
  if (!Take(in, size) || in.size() < size) return false;
  text.assign(in.data(), size);
  in.remove_prefix(size);
  return true;
}

}  // namespace wire_internal

template <typename... Fields>
std::string Encode(const Fields&... fields) {
  std::string out;
  (wire_internal::Put(out, fields), ...);
  return out;
}

// Takes `fields` off the front of `in`. False if `in` is too short.
template <typename... Fields>
[[nodiscard]] bool DecodePrefix(absl::string_view& in, Fields&... fields) {
  return (wire_internal::Take(in, fields) && ...);
}

// False unless `in` holds exactly `fields`.
template <typename... Fields>
[[nodiscard]] bool Decode(absl::string_view in, Fields&... fields) {
  return DecodePrefix(in, fields...) && in.empty();
}

}  // namespace shoal

#endif  // SHOAL_BASE_WIRE_H_
