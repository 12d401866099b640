#include "backend/torch/flight_log.h"

#include <c10/util/SmallVector.h>
#include <pthread.h>
#include <time.h>
#include <torch/csrc/profiler/combined_traceback.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>
#include <numeric>
#include <optional>
#include <utility>

#include "absl/strings/numbers.h"
#include "base/fork.h"

namespace shoal::torch_adapter {

struct FlightLog::Group {
  GroupRow row;
  uint64_t collectives = 0;
};

namespace {

// Torch's own setting, with its older name. Torch's default is 2000.
std::optional<int64_t> BufferSizeIfSet() {
  for (const char* name : {"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}) {
    const char* const text = std::getenv(name);
    if (int64_t size = 0; text != nullptr && absl::SimpleAtoi(text, &size)) return size;
  }
  return std::nullopt;
}

// For each tensor: its dtype, its number of dimensions, and their sizes.
using Shapes = c10::SmallVector<int64_t, 6>;

struct LoggedCall {
  std::shared_ptr<FlightLog::Group> group;
  std::shared_ptr<torch::CapturedTraceback> traceback;
  uint64_t collective;
  uint64_t call;
  int64_t time;
  int64_t timeout;
  pthread_t thread;
  Operation operation;
  uint32_t input_words;  // Of `shapes`. The rest are the outputs'.
  Shapes shapes;
};

struct CallLog {
  const std::optional<int64_t> setting = BufferSizeIfSet();
  const size_t size = std::clamp<int64_t>(setting.value_or(2000), 0, 1 << 20);

  std::mutex mutex;
  std::vector<LoggedCall> calls;  // Grows to `size`. A ticket's is at (ticket - 1) % size.
  FlightLog::Ticket last = 0;

  // The last ticket that has completed in each place, which spares a call a second lock.
  using Tickets = std::vector<std::atomic<FlightLog::Ticket>>;
  Tickets completed = Tickets(size);
};

// With `stacked`, a list of parts is written as one tensor, as Gloo does and torchfrtrace expects.
void AddShapes(Shapes& shapes, at::TensorList tensors, bool stacked) {
  for (const at::Tensor& tensor : tensors) {
    const c10::IntArrayRef sizes = tensor.is_nested() ? c10::IntArrayRef() : tensor.sizes();
    shapes.push_back(static_cast<int64_t>(tensor.scalar_type()));
    shapes.push_back(std::ssize(sizes) + (stacked ? 1 : 0));
    if (stacked) shapes.push_back(std::ssize(tensors));
    for (const int64_t size : sizes) shapes.push_back(size);
    if (stacked) return;
  }
}

FlightLog::TensorRows TensorRowsOf(c10::IntArrayRef shapes) {
  FlightLog::TensorRows rows;
  for (; !shapes.empty(); shapes = shapes.slice(2 + shapes[1])) {
    rows.emplace_back(c10::toString(static_cast<c10::ScalarType>(shapes[0])),
                      shapes.slice(2, shapes[1]).vec());
  }
  return rows;
}

std::shared_ptr<FlightLog::Group> GroupOf(c10d::Backend& backend) {
  std::vector<uint64_t> ranks = backend.getBackendOptions()->global_ranks_in_group;
  if (ranks.empty()) {
    ranks.resize(backend.getSize());
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  return std::make_shared<FlightLog::Group>(
      FlightLog::Group{{backend.getGroupUid(), backend.getGroupDesc(), std::move(ranks)}});
}

}  // namespace

bool FlightLog::Enabled() { return BufferSizeIfSet().value_or(1) > 0; }

FlightLog::Ticket FlightLog::Add(c10d::Backend& backend, Operation operation, c10d::OpType type,
                                 uint64_t call, std::chrono::milliseconds timeout,
                                 at::TensorList inputs, at::TensorList outputs) {
  using c10d::OpType;
  if (SHOAL_TORCH_RECORDS_PLUGINS || !enabled_) return 0;
  CallLog& log = PerProcess<CallLog>();
  if (log.size == 0) return 0;
  // A stack trace takes longer than a small call, so only a program that sets the size gets those.
  std::shared_ptr<torch::CapturedTraceback> traceback;
  if (log.setting) traceback = torch::CapturedTraceback::gather(true, true, false);
  timespec now;
  clock_gettime(log.setting ? CLOCK_REALTIME : CLOCK_REALTIME_COARSE, &now);

  const std::lock_guard lock(log.mutex);
  if (group_ == nullptr) group_ = GroupOf(backend);
  if (log.calls.size() < log.size) log.calls.emplace_back();
  const Ticket ticket = ++log.last;
  LoggedCall& entry = log.calls[(ticket - 1) % log.size];
  if (entry.group != group_) entry.group = group_;
  entry.traceback.swap(traceback);
  entry.collective = ++group_->collectives;
  entry.call = call;
  entry.time = now.tv_sec * 1'000'000'000 + now.tv_nsec;
  entry.timeout = timeout.count();
  entry.thread = pthread_self();
  entry.operation = operation;
  entry.shapes.clear();
  if (!TraitsOf(operation).uniform()) {
    AddShapes(entry.shapes, inputs, type == OpType::SCATTER || type == OpType::REDUCE_SCATTER);
  }
  entry.input_words = entry.shapes.size();
  AddShapes(
      entry.shapes, outputs,
      type == OpType::ALLGATHER || type == OpType::ALLGATHER_COALESCED || type == OpType::GATHER);
  return ticket;
}

void FlightLog::Complete(Ticket ticket) {
  if (ticket == 0) return;
  CallLog& log = PerProcess<CallLog>();
  std::atomic<Ticket>& completed = log.completed[(ticket - 1) % log.size];
  if (completed.load(std::memory_order_relaxed) < ticket) {
    completed.store(ticket, std::memory_order_relaxed);
  }
}

std::pair<std::vector<FlightLog::GroupRow>, std::vector<FlightLog::CallRow>> FlightLog::Read(
    bool frames) {
  CallLog& log = PerProcess<CallLog>();
  std::unique_lock lock(log.mutex);
  const std::vector<LoggedCall> calls = log.calls;
  const Ticket last = log.last;
  lock.unlock();

  torch::SymbolizedTracebacks symbols;
  if (frames && log.setting && !calls.empty()) {
    std::vector<torch::CapturedTraceback*> tracebacks;
    for (const LoggedCall& call : calls) tracebacks.push_back(call.traceback.get());
    symbols = torch::symbolize(tracebacks);
  }
  std::map<const Group*, size_t> indexes;
  std::vector<GroupRow> groups;
  std::vector<CallRow> rows;
  for (Ticket ticket = last - calls.size() + 1; ticket <= last; ++ticket) {
    const size_t place = (ticket - 1) % log.size;
    const LoggedCall& call = calls[place];
    const auto [index, first] = indexes.try_emplace(call.group.get(), groups.size());
    if (first) groups.push_back(call.group->row);
    FrameRows stack;
    if (!symbols.tracebacks.empty()) {
      for (const uint64_t id : symbols.tracebacks[place]) {
        const torch::unwind::Frame& frame = symbols.all_frames[id];
        stack.emplace_back(frame.funcname, frame.filename, frame.lineno);
      }
    }
    const c10::IntArrayRef shapes = call.shapes;
    const TensorRows outputs = TensorRowsOf(shapes.slice(call.input_words));
    const bool in_place = TraitsOf(call.operation).uniform();
    rows.emplace_back(index->second, NameOf(call.operation), call.collective, call.call, call.time,
                      call.timeout, log.completed[place] >= ticket, call.thread,
                      in_place ? outputs : TensorRowsOf(shapes.slice(0, call.input_words)), outputs,
                      std::move(stack));
  }
  return {std::move(groups), std::move(rows)};
}

}  // namespace shoal::torch_adapter
