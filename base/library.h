#ifndef SHOAL_BASE_LIBRARY_H_
#define SHOAL_BASE_LIBRARY_H_

#include "absl/status/status.h"

namespace shoal {

// A shared library that is loaded at run time and stays loaded, so that one build runs on machines
// with and without it. If the process has one of that name already, this is that one.
class Library {
 public:
  explicit Library(const char* name);

  template <typename Function>
  void Bind(const char* symbol, Function*& function) {
    function = reinterpret_cast<Function*>(Find(symbol));
  }

  // Unavailable if the library, or any symbol asked for, is missing.
  const absl::Status& status() const { return status_; }

 private:
  void* Find(const char* symbol);

  void* handle_;
  absl::Status status_;
};

}  // namespace shoal

#endif  // SHOAL_BASE_LIBRARY_H_
