/*
 * A Spin model of the claims on the copy queue's batches: by waiting kernels (include/ferry/detail/assist.h and
 * copy_queue.h), by launches (src/device/copy_launch.h and copy_kernel.cu), and for the copy engine
 * (src/transport/mapped/copy_thread.c).
 *
 * Spin checks that each piece and each batch's signals run once, that signals follow their pieces, that batches
 * finish in order, that nothing lands after its batch's report, and that all batches finish. A launch may be
 * late by any time, and so may each of its blocks. Memory is sequentially consistent. Each piece is an entry of
 * its own, so the part of a long copy that the engine repeats is left out. Where the real code polls, the
 * model blocks until something has changed, so that waiting for ever shows.
 *
 * -DWAITERS is the number of waiting threads, which with -DWAITERS_END may stop between two pieces.
 * -DNO_FREE_SM lets launches stop starting for good. -DENGINE adds the fallback to the copy engine. -DREFUSALS
 * lets the driver refuse a call, after which every launch must still end. Each -DBUG_* injects a bug that the
 * checks must find; ./run tries them all.
 */
#ifdef ENGINE
#ifndef BATCHES
#define BATCHES (2 - WAITERS) /* two batches with a waiting thread take a minute */
#endif
#define PIECES(batch) (2 - (batch))
#else
#define BATCHES 3
#define PIECES(batch) (1 + (batch) / 2 + (WAITERS < 2) * ((batch) % 2)) /* a slot's second batch is the longer */
#endif
#define SLOTS 2
#define BLOCKS 2
#define MOST_LAUNCHES 2
#define FOREVER 255

/* A batch's turn is its number. */
#define LAUNCHED 8
#define ASK 128
#define CLAIM_OF(turn) ((turn) << 4)
#define TURN(claim) ((claim) >> 4 & 7)
#define CLAIMED(claim) ((claim) & 7)

byte claim, done;                       /* ferry_claims */
byte overdue, finished, started;        /* ferry_copy_queue */
bool assisted, is_deciding;
byte withdrawn_batches, withdrawn_launches;
byte slots[SLOTS] = { 0, 1 };           /* the number in each batch's header */
byte engine_finished, probed, probed_done;
bool is_probing;
byte closed = (BATCHES > 1 -> 2 : 1);   /* ferry_host_queue */

#define FINISHED (finished > engine_finished -> finished : engine_finished)

/* The two streams. A running launch has a bit for each block, and one for the thread that announces it. */
chan launches = [MOST_LAUNCHES + 1] of { byte };
chan engine_work = [2] of { byte, byte };
byte running, launch_batch, launch_count;
#define ANNOUNCER (1 << BLOCKS)
#define PROBE FOREVER

/* For the checks alone. */
byte ran, signalled; /* a bit for each piece of the batch that is next to send its signals, and that batch */

inline run_piece(batch, piece)
{
    assert(batch == signalled && FINISHED <= batch && piece < PIECES(batch) && !(ran >> piece & 1));
    ran = ran | 1 << piece
}

inline send_signals(batch)
{
    assert(batch == signalled && FINISHED <= batch && ran == (1 << PIECES(batch)) - 1);
    ran = 0;
    signalled++
}

/* ferry_batch_report() */
inline report(batch, asks)
{
    done = 0;
#ifdef BUG_TURN_BEFORE_REPORT
    claim = CLAIM_OF(batch + 1) | asks;
    d_step { assert(finished <= batch); finished = batch + 1; batch = 0 }
#else
    d_step { assert(finished <= batch); finished = batch + 1 };
    d_step { claim = CLAIM_OF(batch + 1) | asks; batch = 0 }
#endif
}

/* The first half of ferry_is_withdrawn(), which matters only beside the copy engine. */
inline await_decision(mark, value)
{
#ifdef ENGINE
    mark = value;
#endif
#if defined(ENGINE) && !defined(BUG_IGNORES_DECIDING)
    !is_deciding
#else
    skip
#endif
}

/* add_part(), close_batch() and set_overdue() */
active proctype proxy()
{
end:
    do
    :: d_step { closed < BATCHES && closed - FINISHED < SLOTS -> slots[closed % SLOTS] = closed; closed++ }
    :: d_step { WAITERS > 0 && FINISHED < closed && overdue != FINISHED + 1 -> overdue = FINISHED + 1 }
    od
}

#if WAITERS > 0
#ifdef BUG_PIECES_FROM_SLOT
#define OVERDUE_PIECES PIECES(slots[turn % SLOTS])
#else
#define OVERDUE_PIECES PIECES(turn)
#endif

/*
 * ferry_assist_queue() and ferry_claim_piece(). A swap that fails changes nothing, and one that succeeds finds
 * what was loaded, so the load of the claim and the swap are one step.
 */
active [WAITERS] proctype waiter()
{
    byte turn, batch, piece;
end:
    do
#ifdef WAITERS_END
    :: break
#endif
    :: d_step { overdue != 0 -> turn = overdue - 1 };
end_idle:
       if
       :: d_step { overdue != turn + 1 -> turn = 0 }
       :: d_step {
              TURN(claim) == turn && !(claim & LAUNCHED) && CLAIMED(claim) < OVERDUE_PIECES ->
              batch = slots[turn % SLOTS];
              piece = CLAIMED(claim);
              claim++;
              turn = 0
          };
          await_decision(assisted, true);
          if
          :: d_step { withdrawn_batches > batch -> batch = 0; piece = 0 }
          :: withdrawn_batches <= batch ->
             d_step { run_piece(batch, piece); piece = 0 };
             if
             :: d_step { done + 1 != PIECES(batch) -> done++; batch = 0 }
             :: d_step { done + 1 == PIECES(batch) -> done++ };
                d_step { send_signals(batch) };
                report(batch, ASK)
             fi
          fi
       fi
    od
}
#endif

/* A stream runs one launch at a time. */
active proctype stream()
{
end:
    do
    :: d_step {
           running == 0 && nempty(launches) ->
           launches ? launch_batch;
           launch_count++;
           running = ANNOUNCER | (1 << PIECES(launch_batch)) - 1
       };
       d_step { started = launch_count; running = running & ~ANNOUNCER }
#ifdef NO_FREE_SM
    :: break
#endif
    od
}

#ifdef BUG_EARLY_FOR_EVER
#define IS_NEEDLESS (finished > batch || seen & ASK && withdrawn_launches > number)
#else
#define IS_NEEDLESS (finished > batch || withdrawn_launches > number)
#endif
#ifdef BUG_LAUNCH_TAKES_ALL
#define FIRST_FOR_LAUNCH 0
#else
#define FIRST_FOR_LAUNCH CLAIMED(seen)
#endif

/* run() and ferry_claim_rest() */
active [BLOCKS] proctype block()
{
    byte me = _pid % BLOCKS, seen, batch, number;
end:
    do
    :: d_step { running >> me & 1 -> seen = claim; batch = launch_batch; number = launch_count - 1 };
       if
       :: TURN(seen) == batch && seen & LAUNCHED -> goto claimed
       :: !(TURN(seen) == batch && seen & LAUNCHED) && seen & ASK ->
          await_decision(started, number + 1);
          if
          :: withdrawn_launches > number -> goto ends
          :: else
          fi
       :: else
       fi;
       if
       :: TURN(seen) != batch ->
          if
          :: IS_NEEDLESS -> goto ends
          :: d_step { claim != seen -> seen = 0; batch = 0; number = 0 }; goto early
          fi
       :: else ->
          if
          :: d_step { claim == seen || claim == (seen | LAUNCHED) -> claim = seen | LAUNCHED }
          :: d_step { claim != seen && claim != (seen | LAUNCHED) -> seen = 0; batch = 0; number = 0 }; goto early
          fi
       fi;
claimed:
       if
       :: me < FIRST_FOR_LAUNCH -> goto ends
       :: else -> seen = 0
       fi;
       d_step { run_piece(batch, me) };
       if /* count_piece() */
       :: d_step { PIECES(batch) == 1 || done + 1 == PIECES(batch) -> done = done + (PIECES(batch) > 1) }
       :: d_step { PIECES(batch) > 1 && done + 1 != PIECES(batch) -> done++ }; goto ends
       fi;
       d_step { send_signals(batch) };
       report(batch, 0);
ends:  atomic { running = running & ~(1 << me); seen = 0; batch = 0; number = 0 };
early:
    od
}

#ifdef ENGINE
/* What send_probe() and run_on_engine() put on the engine's stream. */
active proctype engine()
{
    byte batch, piece;
end:
    do
    :: engine_work ? batch, piece;
       if
       :: batch == PROBE ->
          claim = claim | ASK;
          if
          :: probed = claim; probed_done = done
          :: probed_done = done; probed = claim
          fi;
          d_step { is_probing = false; batch = 0 }
       :: else ->
          do
          :: d_step { piece < PIECES(batch) -> run_piece(batch, piece); piece++ }
          :: d_step { piece == PIECES(batch) -> send_signals(batch); piece = 0 }; break
          od;
          done = 0;
          claim = CLAIM_OF(batch + 1) | ASK;
          d_step { engine_finished = batch + 1; batch = 0 }
       fi
    od
}
#endif

#define NEXT (FINISHED > submitted -> FINISHED : submitted)
#define HAS_STARTED(batch) (submitted > (batch) && started > launch_of[(batch) % SLOTS])
#define PROBE_IS_USABLE(batch) \
    (probed_batch == (batch) + 1 && TURN(probed) == (batch) && (probed & (ASK | LAUNCHED)) == ASK)
#ifdef BUG_NOT_AT_REST
#define IS_AT_REST(batch) (probed_done < PIECES(batch))
#else
#define IS_AT_REST(batch) (probed_done == CLAIMED(probed) && probed_done < PIECES(batch))
#endif
#ifdef BUG_ENGINE_REPEATS
#define FIRST_FOR_ENGINE 0
#else
#define FIRST_FOR_ENGINE probed_done
#endif
#define PROBE_WOULD_DIFFER(batch) \
    (probed_batch != (batch) + 1 || assisted || probed != claim || probed_done != done || !(claim & ASK))

active proctype copy_thread()
{
    byte submitted, launched, launch_of[SLOTS], probed_batch, batch;
    bool is_unclaimed;
end:
    do
    :: d_step { /* submit_next() and launch() */
           NEXT < closed && launched - started < MOST_LAUNCHES ->
           submitted = NEXT;
#ifdef ENGINE
           launch_of[submitted % SLOTS] = launched;
#endif
           launches ! submitted;
           launched++;
           submitted++
       }
#ifdef REFUSALS
    :: withdrawn_batches = FOREVER; withdrawn_launches = FOREVER; break /* give_up() */
#endif
#ifdef ENGINE
    :: d_step { /* fall_back() */
           FINISHED < closed && FINISHED >= withdrawn_batches && !is_probing && !HAS_STARTED(FINISHED) &&
               (PROBE_WOULD_DIFFER(FINISHED) || PROBE_IS_USABLE(FINISHED) && IS_AT_REST(FINISHED)) ->
           batch = FINISHED
       };
       if
       :: PROBE_IS_USABLE(batch) && IS_AT_REST(batch) -> /* withdraw() */
          is_deciding = true;
          is_unclaimed = !assisted;
          is_unclaimed = is_unclaimed && !HAS_STARTED(batch);
          if
          :: is_unclaimed -> withdrawn_batches = batch + 1; withdrawn_launches = launched
          :: else
          fi;
          is_deciding = false
       :: else
       fi;
       d_step {
           if
           :: is_unclaimed ->
              engine_work ! batch, FIRST_FOR_ENGINE;
              launch_of[batch % SLOTS] = 0;
              submitted = batch + 1;
              probed_batch = 0
           :: else ->
              assisted = false;
              probed_batch = batch + 1;
              is_probing = true;
              engine_work ! PROBE, 0
           fi;
           batch = 0; is_unclaimed = false; probed = 0; probed_done = 0
       }
#endif
    od
}

active proctype outcome()
{
    timeout -> assert(running == 0 && (FINISHED == BATCHES || withdrawn_batches == FOREVER))
}
