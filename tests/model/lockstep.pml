/* Lockstep (collectives/shm/lockstep.cc), EventCount (base/event_count.h) and FailureDetector::Fail,
 * with one step of the model for each access to shared memory. Any rank may die, or give up (a
 * timeout, Ctrl-C), at any point. With TWO_RANKS, the ranks trade their data areas. Spin shows:
 *
 *   - no rank waits for ever, and no wake-up is lost (an invalid end state)
 *   - a slot holds its step's data whenever it is read
 *   - the group fails only if a rank has given up, or has died before it finished
 *
 * Two things make this stricter than the code needs. A real sleeper looks up every 10 ms, which
 * would hide a lost wake-up: here it can count on its timer only once a rank has died. And a rank's
 * step number waits in a store buffer until a fence, or chance, makes it visible.
 *
 * Defining one of the names in `#ifdef` below plants a fault. check.sh tries each.
 */

#ifdef TWO_RANKS
#define RANKS 2
#else
#define RANKS 3
#endif
#define LAST (RANKS - 1)
#define STEPS 3 /* The third uses the first one's slot and event again. */
#define ARMED 1
#define NOBODY RANKS

#ifdef ONE_SLOT
#define SLOT(rank, step) (2 * (rank))
#else
#define SLOT(rank, step) (2 * (rank) + (step) % 2)
#endif

#ifdef TWO_RANKS
#define DATA(rank, step) data[((rank) + (step)) % 2]
#else
#define DATA(rank, step) data[SLOT(rank, step)]
#endif

#ifdef READ_OWN_DATA
#define READS(peer) true
#else
#define READS(peer) (peer != me)
#endif

/* Shared memory. */
byte number[2 * RANKS];
byte data[2 * RANKS];
byte event[2];
bool failed;
bool gone[RANKS]; /* It has left, or its lock is free. */

/* The processors and the kernel. */
byte buffered[RANKS]; /* A step number that peers can't see yet, or 0. */
byte asleep[RANKS];   /* 1 + the event, or 0. */

/* What has befallen the job: at most one death, or one rank that gives up. */
byte victim = NOBODY;
bool troubled;
bool excused; /* The group has a reason to fail. */

inline fence(rank) {
  if
  :: buffered[rank] -> number[SLOT(rank, buffered[rank])] = buffered[rank]; buffered[rank] = 0
  :: else
  fi
}

inline futex_wake(which) {
  d_step {
    for (peer : 0 .. RANKS - 1) { asleep[peer] = (asleep[peer] == 1 + which -> 0 : asleep[peer]) }
    peer = 0
  }
}

inline notify(which) {
#ifndef NOTIFY_WITHOUT_FENCE
  d_step { fence(me) }
#endif
  if
  :: event[which] & ARMED -> event[which] = (event[which] | ARMED) + 1; futex_wake(which)
  :: else
  fi
}

inline fail() {
  if
  :: d_step { !failed -> assert(excused); failed = true; absent = false; key = 0 }
#ifndef FAIL_WITHOUT_NOTIFYING
     notify(0); notify(1)
#endif
  :: else
  fi
  goto leave
}

/* FirstLate(0) == size */
#define ARRIVED(turn) (number[SLOT((me + turn) % RANKS, step)] >= step)
inline look_for_all() {
  if
  :: ARRIVED(1) -> complete = ARRIVED(LAST)
  :: else
  fi
}

inline arm() {
  d_step { fence(me); event[step % 2] = event[step % 2] | ARMED; key = event[step % 2] }
}

inline find_absent_rank() {
#ifndef NO_WATCH
  absent = gone[0] || gone[1] || gone[LAST];
#endif
  key = 0
}

inline sleep_until_complete() {
  do
  ::
#ifdef NO_SECOND_LOOK
     if :: absent -> fail() :: else fi;
#endif
#ifndef ARM_AFTER_LOOKING
     arm();
#endif
     saw_failure = failed;
     look_for_all();
     if
     :: d_step { complete -> key = 0; absent = false; saw_failure = false } break
     :: !complete && saw_failure -> goto leave
     :: !complete && !saw_failure && absent -> fail()
     :: else
     fi;
#ifdef ARM_AFTER_LOOKING
     arm();
#endif
     if
     :: d_step { !troubled -> troubled = true; excused = true } fail()
     :: d_step { gone[0] || gone[1] || gone[LAST] -> find_absent_rank() } /* The timer, by chance. */
     :: d_step { asleep[me] = (event[step % 2] == key -> 1 + step % 2 : 0); key = 0 }
        if
        :: !asleep[me]
        :: d_step {
             victim != NOBODY && gone[victim] && !timer_spent ->
             timer_spent = true; asleep[me] = 0; find_absent_rank()
           }
        fi
     fi
  od
}

active [RANKS] proctype Rank() {
  byte me = _pid, step = 1, peer, key;
  bool complete, absent, saw_failure, timer_spent;
  {
    do
    :: d_step { step <= STEPS -> DATA(me, step) = step; buffered[me] = step }
       look_for_all(); /* Polling for longer is the same as looking later. */
       if
       :: complete
       :: else -> sleep_until_complete()
       fi;
       notify(step % 2);
       d_step {
         for (peer : 0 .. RANKS - 1) { assert(!READS(peer) || DATA(peer, step) == step) }
         peer = 0; complete = false; timer_spent = false; step++
       }
    :: else -> break
    od;
leave:
    skip
  } unless { d_step { victim == me -> excused = excused || step <= STEPS } }
  d_step {
    fence(me); asleep[me] = 0; gone[me] = true;
    step = 0; key = 0; complete = false; absent = false; saw_failure = false; timer_spent = false
  }
}

active proctype Fate() {
end:
  do
  :: d_step { buffered[0] -> fence(0) }
  :: d_step { buffered[1] -> fence(1) }
  :: d_step { buffered[LAST] -> fence(LAST) }
  /* The ranks are alike, so rank 0 stands for each. A job that is stuck must not be saved by it. */
  :: d_step { !troubled && !asleep[0] && !gone[0] -> troubled = true; victim = 0 }
  :: d_step { !troubled && asleep[0] && (!gone[1] && !asleep[1] || !gone[LAST] && !asleep[LAST]) ->
       troubled = true; victim = 0
     }
  od
}
