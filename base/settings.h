#ifndef SHOAL_BASE_SETTINGS_H_
#define SHOAL_BASE_SETTINGS_H_

#include <chrono>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/deadline.h"

namespace shoal {

// Everything that the environment can change. docs/settings.md describes each.
struct Settings {
  // This process's, read on first use, when it also warns of unknown names. Thread-safe.
  static const absl::StatusOr<Settings>& OfThisProcess();

  // From "NAME=value" entries. An error names the variable. Names that begin with SHOAL_ and mean
  // nothing are added to `unknown`.
  static absl::StatusOr<Settings> Parse(const std::vector<std::string>& environment,
                                        std::vector<std::string>& unknown);

  // Those on which a group's ranks must agree, in words.
  std::string Terms() const;

  bool force_gloo = false;                         // SHOAL_ROUTE
  std::string machine;                             // SHOAL_MACHINE
  bool cuda_ipc = false;                           // SHOAL_CUDA_IPC
  bool verbose = false;                            // SHOAL_VERBOSE
  Duration warn_after = std::chrono::seconds(60);  // SHOAL_WARN_AFTER
  int threads = 0;                                 // SHOAL_THREADS. 0 leaves the choice to Shoal.
};

// Writes a line to standard error, unless this process has written that one before. Thread-safe.
void SayOnce(absl::string_view text);

}  // namespace shoal

#endif  // SHOAL_BASE_SETTINGS_H_
