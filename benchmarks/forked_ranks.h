#ifndef SHOAL_BENCHMARKS_FORKED_RANKS_H_
#define SHOAL_BENCHMARKS_FORKED_RANKS_H_

#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

namespace shoal::benchmarks {

// Gives the rank a core of its own if there are enough, as mpirun does.
inline void Pin(int rank, int size) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0 || CPU_COUNT(&allowed) < size) return;
  for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed) || seen++ != rank) continue;
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(cpu, &one);
    sched_setaffinity(0, sizeof one, &one);
  }
}

// Runs `body(rank)` in `size` processes, and returns the program's exit status.
template <typename Body>
int ForkRanks(int size, Body body) {
  for (int rank = 0; rank < size; ++rank) {
    if (fork() != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    Pin(rank, size);
    body(rank);
    std::exit(0);
  }
  for (int rank = 0, status = 0; rank < size; ++rank) {
    if (wait(&status) < 0 || status != 0) return 1;
  }
  return 0;
}

}  // namespace shoal::benchmarks

#endif  // SHOAL_BENCHMARKS_FORKED_RANKS_H_
