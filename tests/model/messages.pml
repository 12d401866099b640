/* The rendezvous of MessageMatcher (collectives/messages/message_matcher.cc), and its search for
 * a cycle of senders. Each rank of a ring sends a large message to the next, and waits for that
 * send. It posts its receive before the send, or only after the wait. If all do so after, they
 * pass a barrier in between. A rank exits as soon as it is done, and then, as between machines,
 * data of its that has not arrived is lost. Spin shows that:
 *
 *   - no rank waits for ever (an invalid end state)
 *   - data moves only when it has somewhere to go
 *   - a message goes to the heap only if the ranks do form a cycle
 *
 * This is stricter than the code needs: a rank probes only when its wait begins and when a message
 * is announced to it, and never again on a timer.
 *
 * Defining one of the names in `#ifdef` below plants a fault. check.sh tries each.
 */

#define RANKS 3
#define NEXT ((me + 1) % RANKS)
#define PREVIOUS ((me + RANKS - 1) % RANKS)

mtype = { announce, accept, data, delivered, probe, cycle };

/* A frame's type, and a probe's origin. Each rank's from the one before, and from the next. */
chan from_sender[RANKS] = [RANKS + 2] of { mtype, byte };
chan from_receiver[RANKS] = [RANKS + 2] of { mtype, byte };

bool late[RANKS]; /* Whether a rank posts its receive after its wait. */
bool gone[RANKS];
byte at_barrier;
#define ALL_LATE (late[0] && late[1] && late[2])

inline accept_message() {
  unaccepted = false; accepted = true; from_receiver[PREVIOUS] ! accept, 0
}

inline break_cycle() {
#ifndef NO_WAY_BACK
  if :: PREVIOUS != origin -> from_receiver[PREVIOUS] ! cycle, origin :: else fi;
#endif
  if :: unaccepted -> assert(ALL_LATE); accept_message() :: else fi
}

proctype Rank(byte me) {
  bool posted, sent, announced, awaited, probed, send_done, passed;
  bool unaccepted, accepted, arrived;
  mtype type;
  byte origin;
  do
  /* The program. */
  :: atomic {
       !posted && (!late[me] || passed) -> posted = true;
       if :: unaccepted -> accept_message() :: else fi
     }
  :: atomic {
       !sent && (posted || late[me]) -> sent = true; announced = true;
       from_sender[NEXT] ! announce, 0;
#ifdef DATA_WITHOUT_ACCEPT
       from_sender[NEXT] ! data, 0
#endif
     }
  :: atomic { sent && !awaited -> awaited = true }
  :: atomic { awaited && send_done && !passed && !(at_barrier & 1 << me) -> at_barrier = at_barrier | 1 << me }
  :: atomic { at_barrier & 1 << me && !passed && (!ALL_LATE || at_barrier == (1 << RANKS) - 1) -> passed = true }
  :: atomic { passed && posted && arrived -> gone[me] = true } break

  /* The matcher. */
#ifndef NO_PROBE
  :: atomic { awaited && announced && unaccepted && !probed -> probed = true; from_sender[NEXT] ! probe, me }
#endif
  :: atomic {
       from_sender[me] ? type, origin;
       if
       :: type == announce -> if :: posted -> accept_message() :: else -> unaccepted = true fi
       :: type == data -> assert(accepted);
          if
          :: gone[PREVIOUS]
          :: arrived = true; from_receiver[PREVIOUS] ! delivered, 0
          fi
       :: type == probe && unaccepted && origin == me -> break_cycle()
       :: type == probe && unaccepted && origin != me && announced -> from_sender[NEXT] ! probe, origin
       :: else
       fi;
       type = 0; origin = 0
     }
  :: atomic {
       from_receiver[me] ? type, origin;
       if
       :: type == accept -> announced = false; from_sender[NEXT] ! data, 0;
#ifdef NO_CONFIRMATION
          send_done = true
#endif
       :: type == delivered -> send_done = true
       :: type == cycle -> break_cycle()
       fi;
       type = 0; origin = 0
     }
  od
}

init {
  byte rank;
  atomic {
    for (rank : 0 .. RANKS - 1) { if :: late[rank] = true :: true fi }
    for (rank : 0 .. RANKS - 1) { run Rank(rank) }
  }
}
