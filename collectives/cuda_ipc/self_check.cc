#include "collectives/cuda_ipc/self_check.h"

#include <vector>

#include "allocator/allocator.h"
#include "base/status.h"
#include "collectives/cuda_ipc/layout.h"
#include "stream/copy.h"

namespace shoal::cuda_ipc {
namespace {

// Ranks begin together, so only a broken link takes this long.
constexpr Duration kTimeout = std::chrono::seconds(10);

float ValueOf(int rank, size_t at, int round) {
  return static_cast<float>((at * 7 + round) % 1021 * (rank + 1));  // All sums are exact.
}

absl::Status Try(absl::FunctionRef<absl::Status(const Call&)> launch, int rank, int size,
                 const Stream& stream, bool gathers, size_t count, int round) {
  std::vector<float> values(count);
  std::vector<float> expected(gathers ? count * size : count);
  for (size_t at = 0; at < count; ++at) {
    values[at] = ValueOf(rank, at, round);
    for (int sender = 0; sender < size; ++sender) {
      expected[gathers ? sender * count + at : at] += ValueOf(sender, at, round);
    }
  }
  SHOAL_ASSIGN_OR_RETURN(const BlockRef block, Allocate((count + expected.size()) * sizeof(float),
                                                        Memory::OnGpu(stream.gpu())));
  RecordStream(block->data, stream);
  const Buffer input(block->data, count, DType::kFloat32);
  const Buffer output(block->data + input.bytes(), expected.size(), DType::kFloat32);
  const Collective collective = gathers ? AllGather(input, output) : AllReduce(input, output);

  std::vector<float> result(expected.size());
  absl::Status status = Copy(input.data, values.data(), input.bytes(), stream);
  if (status.ok()) status = launch(Call(collective, rank, size, kTimeout));
  if (status.ok()) status = Copy(result.data(), output.data, output.bytes(), stream);
  status.Update(stream.Record().Synchronize(Deadline::Never()));
  if (status.ok() && result != expected) return absl::DataLossError("it gave wrong values");
  return status;
}

}  // namespace

absl::Status SelfCheck(absl::FunctionRef<absl::Status(const Call&)> launch, int rank, int size,
                       const Stream& stream) {
  // Each slot is used twice or more, which is when a stale cache would show.
  constexpr size_t kSmall = 1001;
  constexpr size_t kLarge = kSlotBytes / sizeof(float) / 4 + 1;
  absl::Status status;
  for (int round = 0; round < 6; ++round) {
    // After wrong values too, so that peers are not left waiting.
    status.Update(
        Try(launch, rank, size, stream, round % 3 == 0, round % 3 == 2 ? kLarge : kSmall, round));
  }
  return status;
}

}  // namespace shoal::cuda_ipc
