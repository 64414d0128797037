/* The sharded boundary's protocol, for Spin. .ci/comm runs it.
 *
 * Each call has any form, tier and numbers of tokens, 0 among them, or is a plain all-reduce. Each rank cuts
 * chunks of any length, and its blocks start in any order as its SMs come free. A token is one piece of x,
 * its y needs all of its rank's x, and every receiver has a segment of every record. A block's warps take
 * turns.
 *
 * link.pml has the settings, except GRID, a launch's blocks. More faults to plant:
 *   NO_ROLL_CALL     a block waits for records while others of its launch have yet to start
 *   NO_TAKE_OVER     the last block to start does not receive for those that left
 *   BLIND_DESERTION  a block marks the roll with a store, not a compare-and-swap
 *   EARLY_RECEIVER   an idle rank's block receives before it has drawn a blank
 *   NO_SUMMED        a token does not wait for other blocks' sums
 *   NO_RECORD_FLAG   a staged record is read without its flag
 */
mtype = { pair, pushed, pulled, push_two_shot, pull_two_shot };

typedef Launch {
  byte length;     /* of a chunk */
  byte receivers;
  byte next_token; /* the first that no block has */
  byte roll;
  byte numbers;    /* masks: the blocks that have started, */
  byte shares;     /* the shares of the peers' y that have been stored, */
  byte tokens      /* and the rank's own tokens that have */
};
Launch launches[RANKS];
#define OWN launches[rank]
#define CHUNKS ((MOST + OWN.length - 1) / OWN.length)
#define PLAIN (ALGORITHM == push_two_shot || ALGORITHM == pull_two_shot)
#define BLOCKS (PLAIN -> MOST : GRID)

/* Each block of a sharded boundary ends its chunks by drawing a blank. */
#define TICKETS (PLAIN -> MOST : CHUNKS + GRID)
#include "link.pml"

#define PORTABLE signatures[call].portable
#define STAGES_RECORDS signatures[call].stages_records
#define HOPPER (!PLAIN && !PORTABLE && SIZE(rank) > 0)
#define MIN(a, b) ((a) < (b) -> (a) : (b))

/* As in sharded_launch.cpp and records.cuh. The portable tier's count of sums stands in SUMMED too. */
#define PITCH (ALGORITHM == pushed -> MOST : 0)
#define PUSHED(to, from) DATA(to, (from) * PITCH + piece)
#define PUSHED_SUM DATA(rank, RANKS * PITCH + piece)
#define PULLED(from, to) STAGED(from, (to) * MOST + piece)
#define SUMMED(number) FLAG(rank, 0, number, rank)
#define RECORD_PACKET(from) \
  DATA((RANKS == 2 -> 1 - from : from), (ALGORITHM == pulled -> 0 : RANKS * PITCH + MOST) + piece)
#define STAGED_RECORD(from) STAGED(from, RANKS * MOST + piece)

#define MASK(count) ((1 << (count)) - 1)
#define EACH_PIECE(end, action) EACH(piece, chunk * OWN.length, MIN((chunk + 1) * OWN.length, end), action)

inline choose() {
  if
  :: if
     :: RANKS == 2 -> ALGORITHM = pair
     :: if :: ALGORITHM = pushed :: ALGORITHM = pulled fi; if :: PORTABLE = true :: true fi
     fi;
     if :: STAGES_RECORDS = true :: true fi;
     choose_sizes(0)
  :: CALLS > 1 -> if :: ALGORITHM = push_two_shot :: ALGORITHM = pull_two_shot fi; choose_sizes(PIECES)
  fi
}

/* What a rank chooses for itself. On Hopper, the first tokens go by block number. */
inline plan() {
  OWN.length = 1;
  do :: !PLAIN && OWN.length < MOST -> OWN.length++ :: break od;
  OWN.receivers = (PLAIN -> 0 : GRID);
  if :: HOPPER && SIZE(rank) < GRID -> OWN.receivers = SIZE(rank) :: true fi;
  OWN.next_token = (HOPPER -> GRID : 0)
}

/* A block runs on until it waits or pauses. It pauses before it reads what peers write, and on a rank with
 * two SMs before it touches a word that blocks contend for. */
chan pause = [0] of { bit };
active proctype scheduler() { end: do :: pause ? _ od }
#define PAUSE pause ! 0
#define CONTEND WHEN(rank < WIDE, PAUSE)

/* Only on Hopper does the order of the blocks matter. */
inline start() {
  enter();
  WHEN(started[rank] == 1, plan());
  if
  :: HOPPER ->
     do
     :: (OWN.numbers >> number + 1) != MASK(GRID - 1 - number) -> number++
     :: (OWN.numbers >> number & 1) == 0 -> break
     od
  :: else -> number = started[rank] - 1
  fi;
  OWN.numbers = OWN.numbers | 1 << number;
  shares = 1 << number & MASK(OWN.receivers);
  d_step { draw(chunk); announce() }
}

inline send_terms() {
  if
  :: ALGORITHM == pulled ->
     EACH_PEER(EACH_PIECE(SIZE(peer), WRITE(PULLED(rank, peer), TERM));
               EACH_PIECE(MOST, WRITE(FLAG(peer, 0, piece, rank), SIGNAL)))
  :: else -> EACH_PEER(EACH_PIECE(SIZE(peer), WRITE(PUSHED(peer, rank), TERM)))
  fi
}

/* A pulled chunk waits for all its flags, if the rank has any of its pieces. */
inline sum_terms() {
  PAUSE;
  WHEN(PORTABLE, verify());
  if
  :: ALGORITHM == pulled ->
     WHEN(chunk * OWN.length < SIZE(rank),
          EACH_PIECE(MOST, EACH_PEER(RECEIVE(FLAG(rank, 0, piece, peer), SIGNAL))));
     d_step { EACH_PIECE(SIZE(rank), EACH_PEER(READ(PULLED(peer, rank), TERM))) }
  :: else -> EACH_PIECE(SIZE(rank), EACH_PEER(RECEIVE(PUSHED(rank, peer), TERM)))
  fi;
  d_step {
    if
    :: ALGORITHM == pushed && HOPPER -> EACH_PIECE(SIZE(rank), WRITE(PUSHED_SUM, SUM))
    :: else -> EACH_PIECE(SIZE(rank), WRITE(SCRATCH(piece), SUM)); WRITE(SUMMED(chunk), SIGNAL)
    fi
  }
}

/* Hopper draws before it sums, and so may wait while it holds a chunk that it has not sent. */
inline run_chunks() {
  do
  :: chunk < CHUNKS ->
     d_step { send_terms() };
#ifdef EARLY_RECEIVER
     WHEN(SIZE(rank) == 0, receive());
#endif
     WHEN(HOPPER, CONTEND; draw(next));
     WHEN(SIZE(rank) > 0 && ALGORITHM != pair, sum_terms());
     WHEN(!HOPPER, CONTEND; draw(next));
     chunk = next; next = 0
  :: else -> chunk = 0; break
  od
}

inline await_x() {
  if
  :: ALGORITHM == pair -> EACH(piece, 0, SIZE(rank), RECEIVE(PUSHED(rank, 1 - rank), TERM))
  :: ALGORITHM == pushed && HOPPER -> EACH(piece, 0, SIZE(rank), RECEIVE(PUSHED_SUM, SUM))
  :: else ->
#ifndef NO_SUMMED
     EACH(piece, 0, CHUNKS, RECEIVE(SUMMED(piece), SIGNAL));
#endif
     EACH(piece, 0, SIZE(rank), READ(SCRATCH(piece), SUM))
  fi
}

inline send_record() {
  if
  :: STAGES_RECORDS ->
     WRITE(STAGED_RECORD(rank), RECORD); EACH_PEER(WRITE(FLAG(peer, 1, piece, rank), SIGNAL))
  :: else -> WRITE(RECORD_PACKET(rank), RECORD)
  fi;
  OWN.tokens = OWN.tokens | 1 << piece
}

inline draw_token() { next = OWN.next_token; WHEN(next < SIZE(rank), OWN.next_token++) }

/* On Hopper a block with no token waits for x too, to project it. */
inline run_tokens() {
  if :: HOPPER -> next = number :: else -> draw_token() fi;
  number = 0;
  WHEN(HOPPER || next < SIZE(rank), PAUSE; await_x(); verify());
  do
  :: next < SIZE(rank) -> d_step { piece = next; send_record(); piece = 0; draw_token() }
  :: else -> next = 0; break
  od
}

inline receive_record() {
  if
  :: STAGES_RECORDS ->
#ifndef NO_RECORD_FLAG
     RECEIVE(FLAG(rank, 1, piece, peer), SIGNAL);
#endif
     READ(STAGED_RECORD(peer), RECORD)
  :: else -> RECEIVE(RECORD_PACKET(peer), RECORD)
  fi
}

inline receive() {
  PAUSE;
  verify();
  WHEN(shares != 0, EACH_PEER(EACH(piece, 0, SIZE(peer), receive_record())));
  OWN.shares = OWN.shares | shares; shares = 0
}

/* As in roll_call.cuh. A block's patience may end at any time. */
#define DESERTED 16
#define ANSWERS (OWN.roll % DESERTED)

inline answer_roll() {
  OWN.roll++;
  if
  :: ANSWERS == GRID ->
#ifndef NO_TAKE_OVER
     WHEN(OWN.roll >= DESERTED, shares = MASK(OWN.receivers));
#endif
     CONTEND; OWN.roll = 0
  :: else
  fi
}

inline call_roll() {
  CONTEND;
  do
  :: ANSWERS == 0 || ANSWERS == GRID -> break
  :: ANSWERS > 0 && ANSWERS < GRID && OWN.roll >= DESERTED -> shares = 0; break
  :: OWN.roll > 0 && OWN.roll < GRID ->
     next = OWN.roll; CONTEND;
#ifdef BLIND_DESERTION
     OWN.roll = next;
#endif
     WHEN(OWN.roll == next, OWN.roll = next | DESERTED);
     next = 0; CONTEND
  od
}

inline end_launch() {
  assert(OWN.shares == MASK(OWN.receivers));
  assert(PLAIN || OWN.tokens == MASK(SIZE(rank)));
  OWN.length = 0; OWN.receivers = 0; OWN.next_token = 0; OWN.numbers = 0; OWN.shares = 0; OWN.tokens = 0
}

proctype sm(byte rank) {
  byte call, chunk, epoch, peer, piece, number, shares, next;
  do
  :: input[rank] > CALLS -> break
  :: atomic {
       CAN_START -> start();
       if
       :: ALGORITHM == push_two_shot -> PAUSE; push_twice()
       :: ALGORITHM == pull_two_shot -> PAUSE; pull_twice()
       :: else ->
          WHEN(HOPPER, answer_roll());
          run_chunks();
#ifndef NO_ROLL_CALL
          WHEN(HOPPER && shares != 0, call_roll());
#endif
          run_tokens();
          receive()
       fi;
       d_step { WHEN(finished[rank] == BLOCKS - 1, end_launch()); leave(); number = 0 }
     }
  od
}

init { run_ranks() }
