/* One round of the chaos test. rounds.c plans it and strikes the victim; rank.c is what the ranks do. */
#ifndef FERRY_TEST_CHAOS_H
#define FERRY_TEST_CHAOS_H

#include <stdatomic.h>

#include "test/startup/job.h"

enum { MOST_RANKS = 4, SLOTS = 4, SLOT_BYTES = 192 << 10 };

enum mishap { KILL, STOP, CUT, MISHAPS };

enum phase { CREATING, SHARING, OPENING, MAKING_COLL, TRADING, FAILED, RECOVERING, DONE };

/* All of it follows from the seed, though not what the ranks have got to by then. */
struct plan {
    uint64_t seed;
    int size, victim;
    enum mishap mishap;
    enum phase phase; /* of the victim, from whose start the delay counts */
    unsigned delay_us;
    bool stutters;     /* the victim is first stopped for a moment, which must do no harm */
    bool comes_back;   /* from a stop or a cut, while the survivors recover */
    unsigned cut_ways; /* a bit for each node whose packets are lost */
    int nodes[MOST_RANKS];
    bool forces_network;
    bool has_memory_on_board; /* which the poster can check and shm stages; or else ferry_alloc's */
    int island_size, fifo_size;
};

/* A rank's region. */
struct boxes {
    unsigned char out[SLOT_BYTES], in[SLOTS][SLOT_BYTES];
    unsigned char shown[SLOT_BYTES], fetched[SLOT_BYTES];
};

/* The communicator with the victim, and the survivors' own. */
enum { FIRST_LIFE, SECOND_LIFE, LIVES };

enum answer { UNKNOWN, YES, NO };

/* Shared by the ranks and the process that runs the rounds. */
struct board {
    struct plan plan;
    ferry_id ids[LIVES];
    atomic_bool has_id[LIVES];
    _Atomic uint64_t struck_ms;
    _Atomic uint64_t checked_bytes;
    struct seat {
        _Atomic enum phase phase;
        _Atomic enum answer has_comm, has_shrunk;
        _Atomic uint64_t flushed[LIVES]; /* messages */
        uint64_t failed_ms;
        struct boxes boxes[LIVES];
    } seats[MOST_RANKS];
};

/* Nobody is to meet the deadline, so it is long: the victim has a line to rank 0 when it is killed. */
static inline bool is_noticed_at_once(const struct plan *plan)
{
    return plan->mishap == KILL && plan->phase > CREATING;
}

/* SplitMix64's. */
static inline uint64_t scramble(uint64_t value)
{
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

/* On its node. A wrong byte, or an error that has no excuse, ends the process. */
void chaos_rank(struct board *board, int rank);

#endif
