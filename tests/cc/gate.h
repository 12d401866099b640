#ifndef SHOAL_TESTS_CC_GATE_H_
#define SHOAL_TESTS_CC_GATE_H_

#include <future>

#include "stream/stream.h"
#include "tests/cc/ranks.h"

namespace shoal::testing {

// Keeps a stream busy until it is opened or destroyed.
class Gate {
 public:
  explicit Gate(const Stream& stream) {
    EXPECT_OK(stream.Enqueue([opened = open_.get_future().share()] {
      opened.wait();
      return absl::OkStatus();
    }));
  }

  void Open() { open_.set_value(); }

 private:
  std::promise<void> open_;
};

inline Deadline Patiently() { return Deadline::After(std::chrono::seconds(60)); }

}  // namespace shoal::testing

#endif  // SHOAL_TESTS_CC_GATE_H_
