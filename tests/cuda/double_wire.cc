#include "tests/cuda/double_wire.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <thread>

#include "tests/cuda/double.h"

namespace shoal::cuda_double {
namespace {

// A larger send waits for its receive. A smaller one fits in the buffers between two ranks.
constexpr size_t kBufferedBytes = 64 << 10;

bool Exists(const std::string& file) { return access(file.c_str(), F_OK) == 0; }

struct Bfloat16 {
  explicit Bfloat16(float value = 0) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

// Calls `body` with a value of NCCL's `type`, and one of the type in which it is summed.
void WithType(int type, const auto& body) {
  // clang-format off
  switch (type) {
    case 0: return body(int8_t(), int64_t());
    case 1: return body(uint8_t(), uint64_t());
    case 2: return body(int32_t(), int64_t());
    case 3: return body(uint32_t(), uint64_t());
    case 4: return body(int64_t(), int64_t());
    case 5: return body(uint64_t(), uint64_t());
    case 6: return body(_Float16(), float());
    case 7: return body(float(), float());
    case 8: return body(double(), double());
    case 9: return body(Bfloat16(), float());
    default: Require(false, "the double can't reduce that type");
  }
  // clang-format on
}

template <typename T>
T ElementOf(const void* data, size_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(data) + index * sizeof(T), sizeof(T));
  return value;
}

std::string Reduced(const NcclCall& call, const std::vector<std::string>& parts) {
  enum : uint8_t { kProduct = 1, kMax, kMin, kAvg };
  std::string result = parts[0];
  WithType(call.type, [&]<typename T, typename Wide>(T, Wide) {
    for (size_t i = 0; i < call.count; ++i) {
      auto all = static_cast<Wide>(ElementOf<T>(parts[0].data(), i));
      for (size_t rank = 1; rank < parts.size(); ++rank) {
        const auto value = static_cast<Wide>(ElementOf<T>(parts[rank].data(), i));
        all = call.op == kProduct ? all * value
              : call.op == kMax   ? std::max(all, value)
              : call.op == kMin   ? std::min(all, value)
                                  : all + value;
      }
      const T narrow =
          static_cast<T>(call.op == kAvg ? all / static_cast<Wide>(parts.size()) : all);
      std::memcpy(&result[i * sizeof(T)], &narrow, sizeof(T));
    }
  });
  return result;
}

// What this rank gives to `peer`.
std::string PartFor(const Wire& wire, const NcclCall& call, int peer) {
  const size_t bytes = call.count * SizeOfType(call.type);
  const bool from_root = call.name == "Broadcast" || call.name == "Scatter";
  const bool split =
      call.name == "ReduceScatter" || call.name == "AlltoAll" || call.name == "Scatter";
  if (bytes == 0 || (from_root && wire.rank != call.peer)) return "";
  const char* start = static_cast<const char*>(call.input) + (split ? peer * bytes : 0);
  std::string part(reinterpret_cast<char*>(cuda::CudaDoubleReach(start, bytes)), bytes);
  if (!call.factor) return part;
  WithType(call.type, [&, factor = call.factor()]<typename T, typename Wide>(T, Wide) {
    for (size_t i = 0; i < call.count; ++i) {
      const T scaled = static_cast<T>(static_cast<Wide>(ElementOf<T>(part.data(), i)) * factor);
      std::memcpy(&part[i * sizeof(T)], &scaled, sizeof(T));
    }
  });
  return part;
}

std::string HeadingOf(const NcclCall& call) {
  return (call.is_message() ? "" : call.name) + std::to_string(call.count * SizeOfType(call.type)) +
         "\n";
}

std::optional<std::string> TakePart(Wire& wire, const NcclCall& call, int peer) {
  const std::string heading = HeadingOf(call);
  const auto data = wire.Take(call.is_message() ? Wire::kMessage : Wire::kCollective, peer);
  if (data && data->starts_with(heading)) return data->substr(heading.size());
  wire.Await([] { return false; });
  return std::nullopt;
}

// What the call writes to its output. Nothing after an abort.
std::optional<std::string> ResultOf(Wire& wire, const NcclCall& call) {
  if (call.name == "Send") return "";
  if (call.name == "Recv") return TakePart(wire, call, call.peer);
  std::vector<std::string> parts;
  std::string joined;
  for (int peer = 0; peer < wire.size; ++peer) {
    const std::optional<std::string> part = TakePart(wire, call, peer);
    if (!part) return std::nullopt;
    joined += parts.emplace_back(*part);
  }
  if ((call.name == "Reduce" || call.name == "Gather") && wire.rank != call.peer) return "";
  return call.name.find("Reduce") != std::string::npos ? Reduced(call, parts) : joined;
}

}  // namespace

Wire::Wire(std::string folder, int rank, int size)
    : folder(std::move(folder)), rank(rank), size(size) {
  mkdir(this->folder.c_str(), 0700);
  mkdir((this->folder + "/" + std::to_string(rank)).c_str(), 0700);  // Keeps the folder there.
}

void Wire::Leave() {
  rmdir((folder + "/" + std::to_string(rank)).c_str());
  rmdir(folder.c_str());
}

std::string Wire::NextFile(Kind kind, int from, int to, bool taking) {
  const std::string name =
      folder + "/" + static_cast<char>(kind) + std::to_string(from) + "-" + std::to_string(to);
  const std::lock_guard lock(mutex_);
  return name + "-" + std::to_string(counts_[{name, taking}]++);
}

std::string Wire::Put(Kind kind, int peer, const std::string& data) {
  std::string file = NextFile(kind, rank, peer, false);
  if (FILE* out = std::fopen((file + "~").c_str(), "we")) {
    std::fwrite(data.data(), 1, data.size(), out);
    std::fclose(out);
    std::rename((file + "~").c_str(), file.c_str());
  }
  return file;
}

std::optional<std::string> Wire::Take(Kind kind, int peer) {
  const std::string file = NextFile(kind, peer, rank, true);
  struct stat status = {};
  if (!Await([&] { return stat(file.c_str(), &status) == 0; })) return std::nullopt;
  std::string data(status.st_size, 0);
  FILE* in = std::fopen(file.c_str(), "re");
  Require(in != nullptr && std::fread(data.data(), 1, data.size(), in) == data.size(),
          "a message of NCCL's can't be read");
  std::fclose(in);
  unlink(file.c_str());
  return data;
}

std::vector<std::string> Wire::Exchange(const std::string& own) {
  for (int peer = 0; peer < size; ++peer) Put(kSetup, peer, own);
  std::vector<std::string> all;
  for (int peer = 0; peer < size; ++peer) {
    if (const std::optional<std::string> value = Take(kSetup, peer)) all.push_back(*value);
  }
  return all;
}

bool Wire::Await(const std::function<bool()>& ready) const {
  for (int pause = 100; !aborted && !ready(); pause = std::min(pause + 50, 2000)) {
    std::this_thread::sleep_for(std::chrono::microseconds(pause));
  }
  return !aborted;
}

size_t SizeOfType(int type) { return std::array{1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}.at(type); }

double ReadScalar(int type, const void* data) {
  double value = 0;
  WithType(type, [&]<typename T, typename Wide>(T, Wide) {
    value = static_cast<double>(static_cast<Wide>(ElementOf<T>(data, 0)));
  });
  return value;
}

void RunNcclCalls(Wire& wire, std::span<const NcclCall> calls) {
  if (wire.aborted) return;
  std::vector<std::string> unbuffered;
  for (const NcclCall& call : calls) {
    if (call.name == "Send") {
      const std::string part = PartFor(wire, call, call.peer);
      const std::string file = wire.Put(Wire::kMessage, call.peer, HeadingOf(call) + part);
      if (part.size() > kBufferedBytes) unbuffered.push_back(file);
    }
    for (int peer = 0; peer < wire.size && !call.is_message(); ++peer) {
      wire.Put(Wire::kCollective, peer, HeadingOf(call) + PartFor(wire, call, peer));
    }
  }
  for (const NcclCall& call : calls) {
    const std::optional<std::string> result = ResultOf(wire, call);
    if (!result) return;
    result->copy(reinterpret_cast<char*>(cuda::CudaDoubleReach(call.output, result->size())),
                 result->size());
  }
  wire.Await([&] { return std::ranges::none_of(unbuffered, Exists); });
}

}  // namespace shoal::cuda_double
