// Shoal's part in torch's flight recorder.
//
// From 2.16 torch records a plug-in's calls itself, and learns from each Work when they end. Before
// that its recorder is out of a plug-in's reach. So Shoal keeps a log of the same kind, which
// python/shoal/_flight_recorder.py adds to torch's dumps.

#ifndef SHOAL_BACKEND_TORCH_FLIGHT_LOG_H_
#define SHOAL_BACKEND_TORCH_FLIGHT_LOG_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <tuple>
#include <utility>
#include <vector>

#include "backend/torch/torch_versions.h"
#include "collectives/operation.h"

#define SHOAL_TORCH_RECORDS_PLUGINS SHOAL_TORCH_FROM(16)

namespace shoal::torch_adapter {

// One backend's collectives, in a ring that all backends of the process share. Thread-safe.
class FlightLog {
 public:
  // Stands for an entry. 0 is none.
  using Ticket = uint64_t;

  // The name, the description and the global ranks.
  using GroupRow = std::tuple<std::string, std::string, std::vector<uint64_t>>;
  // Each tensor's dtype and sizes.
  using TensorRows = std::vector<std::pair<std::string, std::vector<int64_t>>>;
  // The function, the file and the line, from the innermost frame outwards.
  using FrameRows = std::vector<std::tuple<std::string, std::string, uint64_t>>;
  // The group's index, the operation, its number among the group's collectives and among all its
  // calls, the time of day in nanoseconds, the timeout in milliseconds, whether it has completed,
  // and the thread.
  using CallRow = std::tuple<size_t, std::string, uint64_t, uint64_t, int64_t, int64_t, bool,
                             uint64_t, TensorRows, TensorRows, FrameRows>;

  struct Group;

  // Whether torch records this backend's calls, and so needs a Work of each.
  bool kept_by_torch() const { return SHOAL_TORCH_RECORDS_PLUGINS && enabled_; }

  // For a collective that `backend` is issuing as its call number `call`.
  Ticket Add(c10d::Backend& backend, Operation operation, c10d::OpType type, uint64_t call,
             std::chrono::milliseconds timeout, at::TensorList inputs, at::TensorList outputs);
  static void Complete(Ticket ticket);

  // The process's log, oldest first. It needs the GIL if `frames` are asked for.
  static std::pair<std::vector<GroupRow>, std::vector<CallRow>> Read(bool frames);

 private:
  static bool Enabled();

  bool enabled_ = Enabled();
  std::shared_ptr<Group> group_;  // Made by the first call, as torch names a backend late.
};

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_FLIGHT_LOG_H_
