#ifndef SHOAL_COLLECTIVES_MESSAGES_PROGRESS_ENGINE_H_
#define SHOAL_COLLECTIVES_MESSAGES_PROGRESS_ENGINE_H_

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "base/deadline.h"
#include "collectives/gloo/network.h"
#include "collectives/group/group_context.h"
#include "collectives/messages/message_matcher.h"
#include "collectives/shm/tuning.h"
#include "collectives/transfer.h"

namespace shoal {

// Keeps a group's messages moving: on the threads that post or wait, which is fastest, and
// otherwise on a thread of its own. That thread sleeps on the rank's message event, which is armed
// only while transfers are pending and nobody else is driving them. Thread-safe.
class ProgressEngine {
 public:
  // `network` reaches the ranks on other machines, if there are any.
  ProgressEngine(GroupContext& context, const std::shared_ptr<Network>& network,
                 const shm::Tuning& tuning);
  ProgressEngine(const ProgressEngine&) = delete;
  ProgressEngine& operator=(const ProgressEngine&) = delete;
  ~ProgressEngine() { Close(); }

  // The thread runs from the start, as peers' small sends may need it before this rank posts any.
  // It calls `on_failure` once the group has failed and all transfers have ended.
  absl::Status Start(std::function<void()> on_failure);

  // Starts a valid send or receive, which goes on by itself. False once closed.
  bool Post(const std::shared_ptr<Transfer>& transfer);

  // See MessageMatcher::TrySend.
  bool TrySend(const Buffer& buffer, int destination, int64_t tag);

  // Lends the calling thread to a posted transfer for as long as that speeds it up, or only for a
  // moment. A thread that then sleeps must call Hurry every kWatchInterval, to hear soon of a
  // death.
  void Drive(const Transfer& transfer, Duration limit);
  void Hurry(const Transfer& transfer) { Drive(transfer, Duration::zero()); }

  // Bracket a thread's sleep on a transfer, for the call record. The first gives the transfer as
  // the record has it, and the second counts `slept` as a wait for its peer.
  Signature BeginSleep(Transfer& transfer);
  void EndSleep(const Transfer& transfer, Duration slept);

  // Ends the receives that no message has matched, and returns the transfers that are left. For
  // `soon`, see MessageMatcher::NoteLeavingSoon.
  std::vector<std::shared_ptr<Transfer>> PrepareToLeave(bool soon);

  // Ends all transfers and the thread. Needs no peer, and must come before this rank leaves.
  void Close();

 private:
  void Serve(const std::function<void()>& on_failure);

  // These need the lock.
  template <typename Finished>
  Duration Poll(std::unique_lock<std::mutex>& lock, const Transfer* awaited, Duration limit,
                Finished finished);
  void AskForRoom(const Transfer& stalled);
  void HandOver(bool urgent);
  void CheckIfDue();

  GroupContext& context_;
  shm::GroupSegment& segment_;
  EventCount& event_;
  const shm::Tuning tuning_;
  const bool spans_machines_;

  std::mutex mutex_;
  std::optional<MessageMatcher> matcher_;
  std::atomic<int> drivers_{0};  // Changed only with the lock.
  Deadline next_check_ = Deadline::After({});
  Deadline first_timeout_ = Deadline::Never();  // Of any transfer, at the last check.
  bool active_ = false;   // A caller has left something pending since the thread went to sleep.
  bool dormant_ = false;  // The thread sleeps for longer than kWatchInterval.
  bool closed_ = false;
  std::thread thread_;
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_MESSAGES_PROGRESS_ENGINE_H_
