#ifndef SHOAL_COLLECTIVES_GROUP_RECORD_MEMORY_H_
#define SHOAL_COLLECTIVES_GROUP_RECORD_MEMORY_H_

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mapping.h"
#include "base/token.h"
#include "collectives/group/record_layout.h"
#include "collectives/topology.h"
#include "ipc/shared_memory.h"
#include "rendezvous/rank_names.h"

namespace shoal {

// One rank's hold on the memory of a call record, which a machine's ranks share. It is a memfd of
// its own, apart from all tensor data. `shoal status` finds it in /proc/PID/fd, which the kernel
// shows to the same user only.
class RecordMemory {
 public:
  // `topology` and `names` must outlive this. `machines` has a name for each machine, or none.
  RecordMemory(const Topology& topology, const RankNames& names, Token run,
               std::vector<std::string> machines)
      : topology_(topology), names_(names), run_(run), machines_(std::move(machines)) {}
  RecordMemory(const RecordMemory&) = delete;
  RecordMemory& operator=(const RecordMemory&) = delete;
  ~RecordMemory();

  // A machine's first rank creates the memory, and then each of its ranks holds it.
  absl::StatusOr<std::shared_ptr<ipc::SharedMemory>> Create() const;
  absl::Status Hold(std::shared_ptr<ipc::SharedMemory> memory);

  // Instead of those, for a rank that is alone on its machine. Where no memfd can be had, the
  // record is on the heap, and can't be seen from outside.
  void HoldAlone();

  // These need the memory. `index` is a rank's place among those of its machine.
  record::Header& header() const { return *reinterpret_cast<record::Header*>(base_); }
  record::RankRecord& region(int index) const {
    return *reinterpret_cast<record::RankRecord*>(base_ + OffsetOf(index));
  }
  std::atomic<int64_t>* waited_for(int index) const {
    return reinterpret_cast<std::atomic<int64_t>*>(&region(index) + 1);
  }
  record::ForwardedRing& forwarded(int index) const {
    return reinterpret_cast<record::ForwardedRing*>(base_ + header().forwarded_offset)[index];
  }

  // Backs that ring with pages: see ipc::SharedMemory::Reserve.
  absl::Status ReserveForwarded(int index) const;

 private:
  size_t OffsetOf(size_t index) const { return sizeof(record::Header) + index * region_bytes_; }
  std::string Json() const;
  absl::Status ReserveRing(const ipc::SharedMemory& memory, int index) const;

  const Topology& topology_;
  const RankNames& names_;
  const Token run_;
  const std::vector<std::string> machines_;
  const size_t region_bytes_ =
      sizeof(record::RankRecord) + (topology_.size() * sizeof(int64_t) + 127) / 128 * 128;

  // `base_` points into one of these three.
  std::shared_ptr<ipc::SharedMemory> memory_;
  Mapping mapping_;
  std::vector<record::Header> heap_;
  std::byte* base_ = nullptr;
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_GROUP_RECORD_MEMORY_H_
