// Forks ranks, for programs that may use nothing but the installed library.

#ifndef SHOAL_TESTS_INSTALL_RANKS_H_
#define SHOAL_TESTS_INSTALL_RANKS_H_

#include <shoal/store.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>

#define CHECK(...)                                                           \
  do {                                                                       \
    if (!(__VA_ARGS__)) {                                                    \
      std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #__VA_ARGS__); \
      std::_Exit(1);                                                         \
    }                                                                        \
  } while (false)

// Runs `body(store, rank)` in each of `size` child processes, with a file in the current folder.
inline void ForkRanks(int size, const std::function<void(shoal::FileStore&, int)>& body) {
  for (int rank = 0; rank < size; ++rank) {
    if (fork() != 0) continue;
    alarm(120);
    body(*shoal::FileStore::Open("ranks.store", size).value(), rank);
    std::_Exit(0);
  }
  for (int status = 0; wait(&status) > 0;) CHECK(status == 0);
}

#endif  // SHOAL_TESTS_INSTALL_RANKS_H_
