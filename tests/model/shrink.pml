/* SurvivorAgreement, with three ranks.
 *
 * Each rank begins at any time and excludes any of the others, and one may die at any point. A rank
 * hears each other rank's notes late and separately, and may never hear the last of a dead one. So
 * a rank that is stopped, or cut off, is one that is slow. The ranks share a machine, or with
 * THREE_MACHINES each has its own.
 *
 * Checked: all living ranks that commit have the same group, and no rank waits for ever unless it
 * lacks a quorum.
 *
 * Planted faults: NO_CLAIM, NO_QUORUM, DROP_EARLY, HEAR_THE_GONE.
 */

#define SILENT 0
#define PROPOSED 1
#define BUILT 2
#define COMMITTED 3
#define WITHDRAWN 4
#define NONE 8

/* What each rank has posted last. A view is a mask of the ranks that are gone. */
byte stage[3];
byte view[3];

byte joined[3]; /* A bit for each view with which the rank has begun to form a group. */
byte dead = NONE;
byte claimant = NONE;

#define me _pid
#define Peer(i) ((me + 1 + i) % 3)
#define In(mask, rank) ((((mask) >> (rank)) & 1) != 0)
#define Member(i) (!In(view[me], Peer(i)))
#define IsAt(i, least) (!Member(i) || (heard_stage[i] >= least && heard_view[i] == view[me]))
#define HasJoined(i) (!Member(i) || In(joined[Peer(i)], view[me]))
#define Ended(i) (dead == Peer(i) || heard_stage[i] == WITHDRAWN)
#define HasNews(i) (heard_stage[i] != stage[Peer(i)] || heard_view[i] != view[Peer(i)])
#define Agrees(i) (stage[Peer(i)] != COMMITTED || dead == Peer(i) || view[Peer(i)] == view[me])

#if defined(THREE_MACHINES) && !defined(NO_QUORUM)
#define QUORATE (Member(0) || Member(1) || (Ended(0) && Ended(1)))
#else
#define QUORATE true
#endif

#ifdef HEAR_THE_GONE
#define Heeds(i) true
#else
#define Heeds(i) Member(i)
#endif

inline Adopt(more) {
  view[me] = view[me] | more;
  stage[me] = PROPOSED;
  forming = false;
#ifdef DROP_EARLY
  built = NONE
#endif
}

inline Commit() {
  view[me] = built;
  stage[me] = COMMITTED;
  assert(Agrees(0) && Agrees(1))
}

inline Hear(i) {
  heard_stage[i] = stage[Peer(i)];
  heard_view[i] = view[Peer(i)];
  if
  :: heard_stage[i] == WITHDRAWN ->
     if
     :: Member(i) -> Adopt(1 << Peer(i))
     :: else
     fi
  :: heard_stage[i] != WITHDRAWN && In(heard_view[i], me) &&
     (Member(i) || heard_stage[i] != PROPOSED) -> stage[me] = WITHDRAWN
  :: heard_stage[i] == COMMITTED && heard_view[i] == built && Heeds(i) -> Commit()
  :: else ->
     if
     :: Member(i) && (heard_view[i] & ~view[me]) != 0 -> Adopt(heard_view[i])
     :: else
     fi
  fi
}

inline Claim() {
#if !defined(THREE_MACHINES) && !defined(NO_CLAIM)
  if
  :: claimant != NONE && In(view[claimant], me) -> stage[me] = WITHDRAWN
  :: else -> claimant = me
  fi;
#endif
  forming = stage[me] != WITHDRAWN;
  joined[me] = joined[me] | (forming -> 1 << view[me] : 0)
}

/* Only so that there are fewer states. */
inline Forget() {
  heard_stage[0] = 0;
  heard_stage[1] = 0;
  heard_view[0] = 0;
  heard_view[1] = 0;
  built = NONE;
  forming = false
}

active [3] proctype Rank() {
  byte heard_stage[2];
  byte heard_view[2];
  byte built = NONE;
  bool forming;

  atomic {
    if
    :: skip
    :: view[me] = 1 << Peer(0)
    :: view[me] = 1 << Peer(1)
    :: view[me] = (1 << Peer(0)) | (1 << Peer(1))
    fi;
    stage[me] = PROPOSED
  }
  do
  :: atomic { dead == NONE -> dead = me; Forget(); break }
  :: atomic { stage[me] >= COMMITTED -> Forget(); break }
  :: d_step { stage[me] < COMMITTED && HasNews(0) -> Hear(0) }
  :: d_step { stage[me] < COMMITTED && HasNews(1) -> Hear(1) }
  :: d_step { stage[me] < COMMITTED && dead == Peer(0) && Member(0) -> Adopt(1 << Peer(0)) }
  :: d_step { stage[me] < COMMITTED && dead == Peer(1) && Member(1) -> Adopt(1 << Peer(1)) }
  :: d_step {
       stage[me] == PROPOSED && !forming && IsAt(0, PROPOSED) && IsAt(1, PROPOSED) && QUORATE ->
       built = NONE;
       Claim()
     }
  :: d_step { stage[me] == PROPOSED && !QUORATE -> stage[me] = WITHDRAWN } /* A timeout. */
  :: d_step {
       stage[me] == PROPOSED && forming && HasJoined(0) && HasJoined(1) ->
       built = view[me];
       stage[me] = BUILT
     }
  :: d_step { stage[me] == BUILT && IsAt(0, BUILT) && IsAt(1, BUILT) -> Commit() }
  od
}
