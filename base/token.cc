#include "base/token.h"

#include <sys/random.h>

#include <random>

#include "absl/strings/str_format.h"

namespace shoal {

Token Token::Random() {
  Token token;
  if (getrandom(&token, sizeof token, 0) == sizeof token) return token;
  // A sandbox may refuse the system call.
  std::random_device device;
  std::uniform_int_distribution<uint64_t> any;
  return {any(device), any(device)};
}

std::string Token::ToHex() const { return absl::StrFormat("%016x%016x", high, low); }

}  // namespace shoal
