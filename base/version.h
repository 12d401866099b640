#ifndef SHOAL_BASE_VERSION_H_
#define SHOAL_BASE_VERSION_H_

namespace shoal {

inline constexpr const char* kVersion = "0.1.0";

// Ranks refuse each other unless this is equal. Raise it with any change to what they exchange.
inline constexpr int kProtocolVersion = 9;

}  // namespace shoal

#endif  // SHOAL_BASE_VERSION_H_
