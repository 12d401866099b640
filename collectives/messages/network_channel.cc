#include "collectives/messages/network_channel.h"

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "base/thread.h"
#include "base/wire.h"
#include "collectives/group/failure_detector.h"
#include "collectives/net/request.h"

namespace shoal {
namespace {

// The most of eager messages that are on their way at once, each counted with kWindowOverhead. It
// bounds what both ends queue, and how long a goodbye waits behind them.
constexpr size_t kWindowBytes = size_t{1} << 20;
constexpr size_t kWindowOverhead = 256;

// The control connections are not encrypted, so they carry no data where Gloo's are.
bool GlooEncrypts() {
  const char* transport = std::getenv("GLOO_DEVICE_TRANSPORT");
  return transport != nullptr && absl::StrContains(transport, "TLS");
}

class NetworkChannel final : public Channel {
 public:
  NetworkChannel(GroupContext& context, std::shared_ptr<Network> network, int peer)
      : Channel(/*remote=*/true, GlooEncrypts() ? 0 : kEagerBytes),
        context_(context),
        control_(context.detector().control()),
        network_(std::move(network)),
        peer_(peer) {}

  ~NetworkChannel() override { Stop(); }

  std::optional<size_t> Write(Frame frame, Bytes data) override {
    if (frame.type == Frame::Type::kEager) {
      if (in_flight_ >= kWindowBytes) return std::nullopt;
      in_flight_ += frame.bytes + kWindowOverhead;
    }
    frame.length = std::min(data.size(), Frame::kLongestData);
    std::string packet = Encode(frame);
    if (!data.empty()) packet.append(reinterpret_cast<const char*>(data.data()), frame.length);
    control_.Send(peer_, packet);
    return frame.length;
  }

  const Frame* Peek() override {
    while (packet_.empty()) {
      if (!control_.Receive(peer_, packet_)) return nullptr;
      absl::string_view data = packet_;
      if (!DecodePrefix(data, frame_) || data.size() != frame_.length) packet_.clear();
    }
    return &frame_;
  }

  void Consume(std::byte* destination) override {
    packet_.copy(reinterpret_cast<char*>(destination), frame_.length, sizeof frame_);
    packet_.clear();
    if (frame_.type == Frame::Type::kDelivered && sends_.erase(frame_.id) == 0) {
      in_flight_ -= frame_.bytes + kWindowOverhead;
    }
  }

  // If it fails, so does its receive.
  void SendBulk(uint64_t id, Bytes data) override {
    sends_.emplace(id, net::Request::Send(*network_, peer_, net::Tag::kMessage, data));
  }

  void ReceiveBulk(uint64_t id, Bytes data) override {
    if (!thread_.joinable()) {
      absl::StatusOr<std::thread> thread = StartThread("shoal-receive", [this] { Serve(); });
      if (!thread.ok()) return context_.FailHere(thread.status()).IgnoreError();
      thread_ = *std::move(thread);
    }
    net::Request request = net::Request::Receive(*network_, peer_, net::Tag::kMessage, data);
    const std::lock_guard lock(mutex_);
    receives_.emplace_back(id, std::move(request));
    changed_.notify_one();
  }

  void Stop() override {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
      if (!receives_.empty()) receives_.front().second.Wake();
      changed_.notify_one();
    }
    if (thread_.joinable()) thread_.join();
    receives_.clear();
    sends_.clear();
    network_.reset();
  }

 private:
  void Serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return stopping_ || !receives_.empty(); });
      if (stopping_) return;
      auto& [id, request] = receives_.front();
      lock.unlock();
      const bool ended = request.Wait();
      if (!request.status().ok()) {
        return context_.FailForLostConnection(peer_, request.status()).IgnoreError();
      }
      if (ended) control_.Inject(peer_, Encode(Frame{.id = id, .type = Frame::Type::kArrived}));
      lock.lock();
      if (ended) receives_.pop_front();
    }
  }

  GroupContext& context_;
  net::ControlConnections& control_;
  std::shared_ptr<Network> network_;
  const int peer_;
  size_t in_flight_ = 0;
  std::string packet_;  // Of `frame_`, or empty.
  Frame frame_;
  std::map<uint64_t, net::Request> sends_;

  std::mutex mutex_;  // For what the thread shares.
  std::condition_variable changed_;
  std::list<std::pair<uint64_t, net::Request>> receives_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<Channel> MakeNetworkChannel(GroupContext& context, std::shared_ptr<Network> network,
                                            int peer) {
  return std::make_unique<NetworkChannel>(context, std::move(network), peer);
}

}  // namespace shoal
