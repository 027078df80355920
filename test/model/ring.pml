/*
 * A Spin model of the FIFO, with the producers of include/ferry/detail/fifo.h and the consumer of
 * src/proxy/ring.h.
 *
 * Spin checks that each trigger is consumed once, whole and in order, that no unconsumed slot is overwritten,
 * and that every process ends. Memory here is sequentially consistent, except that the stores of one claim
 * arrive in any order; the fences are not modelled. A warp's claim is like one trigger of several slots.
 *
 * -DDEADLINES lets a wait time out at any moment, and the consumer stop for good. Without it, no process may
 * need a timeout to make progress. Each -DBUG_* injects a bug that the checks must find; ./run tries them all.
 */
#define PRODUCERS 2
#define TRIGGERS(producer) (2 - (producer))
#define SLOTS 2
#define WORDS 2
#define LONG_SPAN 3 /* more than the ring holds */

/* Counters wrap at 32 in place of 2^64, and do so in the second lap. */
#define START 29
#define WRAP(count) ((count) & 31)
#ifdef BUG_PLAIN_COMPARISON
#define REACHED(count, goal) (WRAP(count) >= WRAP(goal))
#else
#define REACHED(count, goal) (WRAP((count) - (goal)) < 16)
#endif
#define LAP_TAG(position) (1 - WRAP(position) / SLOTS % 2)

/* A word says which part of whose trigger it is. Real triggers have their span in the first word only. */
#define WORD(tag, producer, number, part, span) ((tag) | (producer) << 1 | (number) << 2 | (part) << 4 | (span) << 6)
#define TAG(word) ((word) & 1)
#define PRODUCER(word) ((word) >> 1 & 1)
#define SPAN(word) ((word) >> 6)
#define AT(position, index) ring[(position) % SLOTS * WORDS + (index)]

#ifdef BUG_ONE_TAG
#define IS_FRESH(index) (index > 0 || TAG(AT(tail, 0)) == LAP_TAG(tail))
#else
#define IS_FRESH(index) (TAG(AT(tail, index)) == LAP_TAG(tail))
#endif

byte ring[SLOTS * WORDS];
byte head = START;
byte tail = START;      /* the consumer's own */
byte published = START; /* the tail that producers can read */
byte cached = START;    /* their copy of it: any value that it has had */
bool failed;

/* For the checks alone. */
byte posted[PRODUCERS], consumed[PRODUCERS], finished;

/* One bit for each word of the claim that lies from `next` up to the limit that `seen` allows. */
inline find_free_words()
{
    for (i : 0 .. span * WORDS - 1) {
        if
#ifdef BUG_NO_WAIT_FOR_ROOM
        :: true
#else
        :: REACHED(first + i / WORDS, next) && !REACHED(first + i / WORDS, seen + SLOTS)
#endif
           -> pending = pending | 1 << i
        :: else
        fi
    }
    i = 0
}

inline store_any_word()
{
    select (i : 0 .. LONG_SPAN * WORDS - 1);
    do
    :: pending >> i & 1 -> break
    :: else -> i = (i + 1) % (LONG_SPAN * WORDS)
    od;
    assert(WRAP(first + i / WORDS - tail) < SLOTS); /* the slot's last content has been consumed */
    AT(first + i / WORDS, i % WORDS) = WORD(LAP_TAG(first + i / WORDS), me, posted[me], i / WORDS, span);
    pending = pending & ~(1 << i);
    i = 0
}

/* ferry_fifo_await_room() */
inline await_room(goal)
{
    do
    :: atomic { REACHED(cached, goal) -> seen = cached }; break
    :: atomic { REACHED(published, goal) -> seen = published };
       if
       :: cached = seen /* late, so the copy may even go back */
       :: skip
       fi;
       break
#ifdef DEADLINES
    :: failed && !REACHED(published, goal) -> goto give_up
    :: atomic { !REACHED(published, goal) && published != seen -> seen = published } /* slow, but moving */
    :: !REACHED(published, goal) && published == seen ->
#ifndef BUG_TIMEOUT_KEEPS_RING
       failed = true;
#endif
       goto give_up
#endif
    od
}

/* ferry_fifo_push(), once for each trigger. */
proctype producer(byte me)
{
    byte span, first, next, seen, pending, i;
    do
    :: posted[me] == TRIGGERS(me) -> break
    :: else ->
       atomic {
           if
           :: span = 1
           :: span = LONG_SPAN
           fi;
           first = head;
           next = head;
           head = WRAP(head + span)
       };
       seen = cached;
       do
       :: atomic { find_free_words() };
          do
          :: atomic { pending != 0 -> store_any_word() }
          :: pending == 0 -> break
          od;
          if
          :: REACHED(seen + SLOTS, first + span) -> break
          :: else -> next = (REACHED(seen + SLOTS, next) -> WRAP(seen + SLOTS) : next)
          fi;
#ifdef BUG_WAIT_FOR_WHOLE_CLAIM
          await_room(first + span - SLOTS)
#else
          await_room(next - SLOTS + 1)
#endif
       od;
       atomic { posted[me]++; span = 0; first = 0; next = 0; seen = 0 }
    od;
give_up:
    finished++
}

/*
 * ferry_ring_peek(), and ferry_ring_free_slots() after a batch of any length. Where the real consumer polls
 * this one blocks, so that waiting for ever shows as a deadlock.
 */
proctype consumer()
{
    byte word, header, collected, i;
    do
    :: atomic {
           IS_FRESH(i) ->
           word = AT(tail, i);
           header = (collected == 0 && i == 0 -> word : header);
           /* The next word of that producer's next trigger, and nothing else. */
           assert(word == WORD(LAP_TAG(tail), PRODUCER(header), consumed[PRODUCER(header)], collected, SPAN(header)));
           word = 0;
           i = (i + 1) % WORDS;
           if
           :: i == 0 -> tail = WRAP(tail + 1); collected++
           :: else
           fi;
           if
           :: collected == SPAN(header) -> consumed[PRODUCER(header)]++; collected = 0; header = 0
           :: else
           fi
       }
    :: published != tail ->
       if
       :: published = tail
#ifdef DEADLINES
       :: break /* stuck for good */
#endif
       fi
    :: finished == PRODUCERS && tail == head ->
       assert(consumed[0] == posted[0] && consumed[1] == posted[1]);
       assert(failed || posted[0] + posted[1] == TRIGGERS(0) + TRIGGERS(1));
       break
    :: finished == PRODUCERS && failed -> break /* a gap may stay, but every producer can see why */
    od
}

init
{
    byte i;
    atomic {
        /* Every slot starts as if the lap before had written it. */
        for (i : 0 .. SLOTS * WORDS - 1) {
            AT(START - SLOTS + i / WORDS, i % WORDS) = LAP_TAG(START - SLOTS + i / WORDS)
        }
        for (i : 0 .. PRODUCERS - 1) {
            run producer(i)
        }
        run consumer()
    }
}
