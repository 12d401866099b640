#ifndef SHOAL_BACKEND_TORCH_GLOO_PEERS_H_
#define SHOAL_BACKEND_TORCH_GLOO_PEERS_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "rendezvous/rank_names.h"
#include "rendezvous/store.h"

namespace shoal::torch_adapter {

// For a rank on which Shoal stands in for Gloo: a store whose lookups fail once a peer turns out to
// be joining the real Gloo, for which this rank would otherwise wait in silence.
class StoreThatSpotsGloo final : public Store {
 public:
  // `store` and `global_ranks` must outlive this. The latter is empty if the group is the job.
  StoreThatSpotsGloo(Store& store, int size, const std::vector<int>& global_ranks)
      : store_(store), size_(size), global_ranks_(global_ranks) {}

  absl::Status Set(const std::string& key, const std::string& value) override {
    return SetWithin(key, value, kForever);
  }
  absl::StatusOr<std::optional<std::string>> Find(const std::string& key) override {
    return FindWithin(key, kForever);
  }

  absl::Status SetWithin(const std::string& key, const std::string& value,
                         Duration timeout) override {
    return store_.SetWithin(key, value, timeout);
  }

  // Each lookup that finds nothing checks one more peer.
  absl::StatusOr<std::optional<std::string>> FindWithin(const std::string& key,
                                                        Duration timeout) override {
    SHOAL_ASSIGN_OR_RETURN(std::optional<std::string> value, store_.FindWithin(key, timeout));
    if (value) return value;
    peer_ = (peer_ + 1) % size_;
    // Where a rank publishes the address of its first Gloo device.
    SHOAL_ASSIGN_OR_RETURN(const auto address,
                           store_.FindWithin(absl::StrCat("0/", peer_), timeout));
    if (!address) return value;
    // A peer that has agreed with this rank to use Gloo has set every key before it does.
    SHOAL_ASSIGN_OR_RETURN(value, store_.FindWithin(key, timeout));
    if (value) return value;
    return absl::FailedPreconditionError(absl::StrCat(
        RankNames(size_, global_ranks_)[peer_],
        " is using Gloo itself, while this rank has SHOAL_REPLACE_GLOO set. Set it on every rank, "
        "with Shoal installed there, or on none"));
  }

 private:
  Store& store_;
  const int size_;
  const std::vector<int>& global_ranks_;
  int peer_ = -1;
};

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_GLOO_PEERS_H_
