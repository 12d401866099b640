// The store of a group that a shrink has made. Torch needs one for new groups, and for NCCL.

#ifndef SHOAL_BACKEND_TORCH_SUCCESSOR_STORE_H_
#define SHOAL_BACKEND_TORCH_SUCCESSOR_STORE_H_

#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "absl/status/statusor.h"
#include "base/token.h"

namespace shoal::torch_adapter {

// A TCPStore lives in a process, which may be among those that are gone. So the new rank 0 serves a
// new one. Any other store is kept. Either way the group sees none of the old keys.
class SuccessorStore {
 public:
  explicit SuccessorStore(c10::intrusive_ptr<c10d::Store> old_store);

  // On the new rank 0, which the others reach at the numeric address `host`: what they must know.
  absl::StatusOr<std::string> Announce(const std::string& host);

  // On every rank. It touches no store, so that one more death can't fail it on some ranks only.
  c10::intrusive_ptr<c10d::Store> Open(const std::string& announcement, const Token& run) const;

 private:
  const c10::intrusive_ptr<c10d::Store> old_store_;  // Without its prefixes.
  c10::intrusive_ptr<c10d::Store> server_;
};

// The store under all of the PrefixStores that `store` may be.
c10::intrusive_ptr<c10d::Store> WithoutPrefixes(c10::intrusive_ptr<c10d::Store> store);

// Whether `store`, which has no prefix, talks to a TCPStore's server.
bool IsTcpStore(const c10d::Store& store);

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_SUCCESSOR_STORE_H_
