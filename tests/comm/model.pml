/* The plain collectives' epochs, meetings and buffer reuse, for Spin. .ci/comm runs it.
 *
 * Each call has any algorithm, and a gather or a scatter any sizes, 0 among them. A block takes one chunk,
 * which is the same piece of every shard that has it. A one-shot all-reduce moves what an even gather does.
 *
 * link.pml has the settings. More faults to plant:
 *   NO_RETURN      a rank overwrites its registered input without waiting for its readers
 *   IDLE_UNHEARD   a rank with no rows awaits no header, and none awaits its own
 */
#ifdef IDLE_UNHEARD
#define GREETS (SIZE(rank) > 0 && SIZE(peer) > 0)
#endif

mtype = { push_gather, push_scatter, pull_gather, pull_scatter,
          push_two_shot, pull_two_shot, pull_registered, headers_only };
#define BLOCKS MOST
#define TICKETS MOST
#include "link.pml"

#define IF_HELD(owner, action) WHEN(chunk < SIZE(owner), action)

inline choose() {
  if
  :: if
     :: ALGORITHM = push_gather
     :: ALGORITHM = push_scatter
     :: ALGORITHM = pull_gather
     :: ALGORITHM = pull_scatter
     fi;
     choose_sizes(0)
  :: if :: ALGORITHM = push_two_shot :: ALGORITHM = pull_two_shot :: ALGORITHM = pull_registered fi;
     choose_sizes(PIECES)
  :: ALGORITHM = headers_only; MOST = 1
  fi
}

proctype sm(byte rank) {
  byte call, chunk, epoch, peer;
  do
  :: input[rank] > CALLS -> break
  :: atomic { CAN_START -> enter(); draw(chunk); announce() };
     if
     :: d_step { ALGORITHM == push_gather ->
                 EACH_PEER(IF_HELD(rank, WRITE(DATA(peer, PLACE(0, rank)), TERM))) };
        atomic { EACH_PEER(IF_HELD(peer, RECEIVE(DATA(rank, PLACE(0, peer)), TERM))); verify() }
     :: d_step { ALGORITHM == push_scatter ->
                 EACH_PEER(IF_HELD(peer, WRITE(DATA(peer, PLACE(0, rank)), TERM))) };
        atomic { EACH_PEER(IF_HELD(rank, RECEIVE(DATA(rank, PLACE(0, peer)), TERM))); verify() }
     :: d_step { ALGORITHM == pull_gather -> IF_HELD(rank, WRITE(STAGED(rank, chunk), TERM)) };
        verify(); meet(0);
        d_step { EACH_PEER(IF_HELD(peer, READ(STAGED(peer, chunk), TERM))) }
     :: d_step { ALGORITHM == pull_scatter ->
                 EACH_PEER(IF_HELD(peer, WRITE(STAGED(rank, PLACE(0, peer)), TERM))) };
        verify(); meet(0);
        d_step { EACH_PEER(IF_HELD(rank, READ(STAGED(peer, PLACE(0, rank)), TERM))) }
     :: ALGORITHM == push_two_shot -> push_twice()
     :: ALGORITHM == pull_two_shot -> pull_twice()
     :: ALGORITHM == headers_only -> verify()
     :: ALGORITHM == pull_registered ->
        verify(); meet(0);
        d_step { EACH_PEER(assert(input[peer] == call)) }
#ifndef NO_RETURN
        ; meet(1)
#endif
     fi;
     d_step { leave() }
  od
}

init { run_ranks() }
