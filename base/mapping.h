#ifndef SHOAL_BASE_MAPPING_H_
#define SHOAL_BASE_MAPPING_H_

#include <cstddef>
#include <utility>

#include "absl/status/statusor.h"

namespace shoal {

// Owns a shared, writable mapping of a file, or nothing.
class Mapping {
 public:
  static absl::StatusOr<Mapping> Create(int fd, size_t size);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Mapping();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  Mapping(std::byte* data, size_t size) : data_(data), size_(size) {}

  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace shoal

#endif  // SHOAL_BASE_MAPPING_H_
