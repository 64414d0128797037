/* What model.pml and sharded.pml share: the ranks' memory, packets, tickets and the order of calls.
 *
 * A word names the call that wrote it, so a stale or early read fails an assertion. A deadlock is an invalid
 * end state. Memory is sequentially consistent here, waits have no timeout, and a step that involves every
 * peer is not interrupted unless it waits.
 *
 * Settings: RANKS, CALLS, the most PIECES of a shard, and WIDE, the ranks that may have two SMs and not one.
 * A model defines a launch's BLOCKS and TICKETS, how to choose() a call, and what an sm does.
 * Faults to plant:
 *   FROZEN_EPOCH   a replay gets the epoch that was captured
 *   ONE_BUFFER     odd and even calls share their buffers
 */
#ifdef ONE_BUFFER
#define SIDE 0
#else
#define SIDE (epoch % 2)
#endif

/* Every algorithm lays out the same inboxes and staging buffers in its own way. */
#define ROW (RANKS * PIECES)
#define WINDOW (RANKS + 6 * ROW)
#define AT(owner, index) memory[(SIDE * RANKS + (owner)) * WINDOW + index]
#define HEADER(to, from) AT(to, from)
#define FLAG(to, set, number, from) AT(to, RANKS + (set) * ROW + (number) * RANKS + from)
#define DATA(to, index) AT(to, RANKS + 2 * ROW + index)
#define STAGED(owner, index) AT(owner, RANKS + 4 * ROW + index)
#define SCRATCH(index) memory[2 * RANKS * WINDOW + rank * PIECES + index]
#define WORDS (2 * RANKS * WINDOW + ROW)
byte memory[WORDS];

/* A word holds an epoch, a call, and one of these. */
#define SIGNAL 0
#define TERM 1
#define SUM 2
#define RECORD 3
#define WORD(what) (epoch * 32 + call * 4 + what)
#define CALL_OF(word) (word / 4 % 8)
#define WRITE(word, what) word = WORD(what)
#define READ(word, what) assert(word == WORD(what))
#define RECEIVE(word, what) d_step { word / 32 == epoch -> READ(word, what) }

/* What the ranks agree on in a call. The first to reach it chooses. */
typedef Signature { mtype algorithm; bool portable; bool stages_records; byte most; byte size[RANKS] };
Signature signatures[CALLS + 1];
#define ALGORITHM signatures[call].algorithm
#define MOST signatures[call].most
#define SIZE(owner) signatures[call].size[owner]

byte input[RANKS] = 1; /* also the call that the rank's stream has reached */
byte last_epoch[RANKS];
byte tickets[RANKS];
byte started[RANKS];
bool all_started[RANKS];
byte finished[RANKS];

#define WHEN(condition, action) if :: condition -> action :: else fi
#define EACH(i, first, end, action) i = first; do :: i < end -> action; i++ :: else -> break od; i = 0
#define EACH_PEER(action) EACH(peer, 0, RANKS, WHEN(peer != rank, action))
#define TELL(word, what) d_step { EACH_PEER(WRITE(word, what)) }
#define HEAR(word, what) atomic { EACH_PEER(RECEIVE(word, what)) }

/* Any sizes from `least` on, but not all 0: an empty call needs no peer. */
inline choose_sizes(least) {
  EACH(peer, 0, RANKS,
       SIZE(peer) = least;
       do :: SIZE(peer) < PIECES -> SIZE(peer)++ :: peer < RANKS - 1 || MOST + SIZE(peer) > 0 -> break od;
       WHEN(SIZE(peer) > MOST, MOST = SIZE(peer)))
}

#define CAN_START (input[rank] <= CALLS && !all_started[rank])
inline enter() {
  call = input[rank];
  epoch = last_epoch[rank] + 1;
  WHEN(ALGORITHM == 0, choose());
  started[rank]++;
  all_started[rank] = started[rank] == BLOCKS
}

/* The last of a launch's tickets moves the epoch on. */
inline draw(ticket) {
  ticket = tickets[rank];
  tickets[rank] = (ticket + 1) % TICKETS;
#ifndef FROZEN_EPOCH
  WHEN(tickets[rank] == 0, last_epoch[rank]++)
#endif
}

/* No later call can tell an old word from 0. Clearing those of a call that all have left merges states. */
inline forget() {
  for (peer : 0 .. RANKS - 1) { WHEN(input[peer] <= call, call = 0) };
  if
  :: call != 0 ->
     EACH(peer, 0, WORDS, WHEN(CALL_OF(memory[peer]) == call, memory[peer] = 0));
     EACH(peer, 0, RANKS, SIZE(peer) = 0);
     ALGORITHM = 0; MOST = 0; signatures[call].portable = false; signatures[call].stages_records = false
  :: else
  fi
}

/* With its last block the launch ends, and the stream's next kernel overwrites the input. */
inline leave() {
  finished[rank]++;
  WHEN(finished[rank] == BLOCKS,
       started[rank] = 0; all_started[rank] = false; finished[rank] = 0; input[rank]++; forget());
  call = 0; chunk = 0; epoch = 0; peer = 0
}

inline announce() { WHEN(chunk == 0, EACH_PEER(WRITE(HEADER(peer, rank), SIGNAL))) }
#ifndef GREETS
#define GREETS true
#endif
inline verify() { atomic { EACH_PEER(WHEN(GREETS, RECEIVE(HEADER(rank, peer), SIGNAL))) } }
inline meet(set) { TELL(FLAG(peer, set, chunk, rank), SIGNAL); HEAR(FLAG(rank, set, chunk, peer), SIGNAL) }

/* A chunk of the all-reduces that use most of the memory. */
#define PLACE(row, owner) ((row) * ROW + (owner) * MOST + chunk)
inline push_twice() {
  TELL(DATA(peer, PLACE(0, rank)), TERM); HEAR(DATA(rank, PLACE(0, peer)), TERM);
  TELL(DATA(peer, PLACE(1, rank)), SUM); HEAR(DATA(rank, PLACE(1, peer)), SUM);
  verify()
}
inline pull_twice() {
  TELL(STAGED(rank, PLACE(0, peer)), TERM); verify(); meet(0);
  d_step { EACH_PEER(READ(STAGED(peer, PLACE(0, rank)), TERM)); WRITE(STAGED(rank, PLACE(0, rank)), SUM) };
  meet(1);
  d_step { EACH_PEER(READ(STAGED(peer, PLACE(0, peer)), SUM)) }
}

inline run_ranks() {
  byte i;
  atomic { EACH(i, 0, RANKS, run sm(i); if :: i < WIDE -> run sm(i) :: true fi) }
}
