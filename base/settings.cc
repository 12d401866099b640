#include "base/settings.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <initializer_list>
#include <mutex>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/fork.h"
#include "base/status.h"

namespace shoal {
namespace {

using Words = std::initializer_list<absl::string_view>;

// Whether `value` is one of `yes`, rather than of `no`.
absl::StatusOr<bool> Choose(const std::string& name, absl::string_view value, Words no, Words yes) {
  const auto is = [&](absl::string_view word) { return absl::EqualsIgnoreCase(value, word); };
  if (std::ranges::any_of(yes, is)) return true;
  if (value.empty() || std::ranges::any_of(no, is)) return false;
  return absl::InvalidArgumentError(absl::StrCat(name, " is \"", value, "\", but must be one of ",
                                                 absl::StrJoin(no, ", "), ", ",
                                                 absl::StrJoin(yes, ", ")));
}

absl::StatusOr<bool> IsOn(const std::string& name, absl::string_view value) {
  return Choose(name, value, {"0", "false", "off", "no"}, {"1", "true", "on", "yes"});
}

// 0 for "auto".
absl::StatusOr<int> ThreadCount(const std::string& name, absl::string_view value) {
  if (value.empty() || absl::EqualsIgnoreCase(value, "auto")) return 0;
  if (int count = 0; absl::SimpleAtoi(value, &count) && count >= 1 && count <= 1024) return count;
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is \"", value, "\", but must be auto, or a number from 1 to 1024"));
}

// A number of seconds, of which 0 means never.
absl::StatusOr<Duration> SecondsOrNever(const std::string& name, absl::string_view value) {
  double seconds = 0;
  if (!absl::EqualsIgnoreCase(value, "off") &&
      !(absl::SimpleAtod(value, &seconds) && seconds >= 0)) {
    return absl::InvalidArgumentError(
        absl::StrCat(name, " is \"", value, "\", but must be a number of seconds, or off"));
  }
  return seconds == 0 ? kForever : absl::ToChronoNanoseconds(absl::Seconds(seconds));
}

struct ReadOnce {
  std::once_flag once;
  absl::StatusOr<Settings> settings;
};

struct Said {
  std::mutex mutex;
  std::set<std::string> lines;
};

}  // namespace

const absl::StatusOr<Settings>& Settings::OfThisProcess() {
  auto& read = PerProcess<ReadOnce>();
  std::call_once(read.once, [&] {
    std::vector<std::string> environment;
    for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
      environment.emplace_back(*entry);
    }
    std::vector<std::string> unknown;
    read.settings = Parse(environment, unknown);
    for (const std::string& name : unknown) {
      SayOnce(name +
              " is ignored. The settings are SHOAL_ROUTE, SHOAL_MACHINE, SHOAL_CUDA_IPC, "
              "SHOAL_REPLACE_GLOO, SHOAL_THREADS, SHOAL_WARN_AFTER and SHOAL_VERBOSE");
    }
  });
  return read.settings;
}

absl::StatusOr<Settings> Settings::Parse(const std::vector<std::string>& environment,
                                         std::vector<std::string>& unknown) {
  Settings settings;
  for (const absl::string_view entry : environment) {
    const size_t equals = entry.find('=');
    if (!absl::StartsWith(entry, "SHOAL_") || equals == absl::string_view::npos) continue;
    const std::string name(entry.substr(0, equals));
    const absl::string_view value = absl::StripAsciiWhitespace(entry.substr(equals + 1));
    if (name == "SHOAL_ROUTE") {
      SHOAL_ASSIGN_OR_RETURN(settings.force_gloo, Choose(name, value, {"auto"}, {"gloo"}));
    } else if (name == "SHOAL_MACHINE") {
      settings.machine = std::string(value);
    } else if (name == "SHOAL_CUDA_IPC") {
      SHOAL_ASSIGN_OR_RETURN(settings.cuda_ipc, IsOn(name, value));
    } else if (name == "SHOAL_VERBOSE") {
      SHOAL_ASSIGN_OR_RETURN(settings.verbose, IsOn(name, value));
    } else if (name == "SHOAL_THREADS") {
      SHOAL_ASSIGN_OR_RETURN(settings.threads, ThreadCount(name, value));
    } else if (name == "SHOAL_WARN_AFTER") {
      if (value.empty()) continue;
      SHOAL_ASSIGN_OR_RETURN(settings.warn_after, SecondsOrNever(name, value));
    } else if (name != "SHOAL_PYTHON" && name != "SHOAL_REPLACE_GLOO") {
      // The build reads the first of those, and the Python package the second.
      unknown.push_back(name);
    }
  }
  return settings;
}

std::string Settings::Terms() const {
  return absl::StrCat("SHOAL_ROUTE=", force_gloo ? "gloo" : "auto",
                      cuda_ipc ? " SHOAL_CUDA_IPC=1" : "");
}

void SayOnce(absl::string_view text) {
  auto& said = PerProcess<Said>();
  const std::string line = absl::StrCat("shoal: ", text, "\n");
  const std::lock_guard lock(said.mutex);
  if (said.lines.insert(line).second) std::fputs(line.c_str(), stderr);
}

}  // namespace shoal
