#ifndef SHOAL_BASE_TOKEN_H_
#define SHOAL_BASE_TOKEN_H_

#include <compare>
#include <cstdint>
#include <string>

namespace shoal {

// 128 random bits: a name that is never reused, or a secret that can't be guessed.
struct Token {
  // From the kernel, so that forks and equal seeds can't repeat one.
  static Token Random();

  std::string ToHex() const;
  auto operator<=>(const Token&) const = default;

  uint64_t high = 0;
  uint64_t low = 0;
};

}  // namespace shoal

#endif  // SHOAL_BASE_TOKEN_H_
