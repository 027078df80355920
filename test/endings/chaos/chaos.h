/* One round of the chaos test. rounds.c plans it and injects the fault, and rank.c is what each rank runs. */
#ifndef FERRY_TEST_CHAOS_H
#define FERRY_TEST_CHAOS_H

#include <stdatomic.h>

#include "test/startup/job.h"

enum { MOST_RANKS = 4, SLOTS = 4, SLOT_BYTES = 192 << 10 };

enum fault { KILL, STOP, CUT, FAULTS };

enum phase { CREATING, SHARING, OPENING, MAKING_COLL, EXCHANGING, FAILED, RECOVERING, DONE };

/* The seed determines the plan, but not how far the ranks have got when the fault comes. */
struct plan {
    uint64_t seed;
    int size, victim;
    enum fault fault;
    enum phase phase; /* of the victim, from whose start the delay counts */
    unsigned delay_us;
    bool pauses_first;  /* the victim is first stopped for a moment, which must do no harm */
    bool comes_back;    /* from a stop or a cut, while the survivors recover */
    unsigned cut_nodes; /* a bit for each node whose packets are lost */
    int nodes[MOST_RANKS];
    bool forces_network;
    bool has_gpu;            /* so the region is managed memory, and kernels run the collectives */
    bool has_shared_buffers; /* in `shared`, where the poster can check them; or else from ferry_alloc */
    int island_size, fifo_size;
};

/* A rank's region. */
struct buffers {
    unsigned char out[SLOT_BYTES], in[SLOTS][SLOT_BYTES];
    unsigned char for_gets[SLOT_BYTES], fetched[SLOT_BYTES];
};

/* The communicator with the victim, and the survivors' own. */
enum { BEFORE_FAULT, AFTER_FAULT, SESSIONS };

enum answer { UNKNOWN, YES, NO };

/* Shared by the ranks and the process that runs the rounds. */
struct shared_state {
    struct plan plan;
    ferry_id ids[SESSIONS];
    atomic_bool has_id[SESSIONS];
    _Atomic uint64_t fault_ms;
    _Atomic uint64_t checked_bytes;
    struct rank_state {
        _Atomic enum phase phase;
        _Atomic enum answer has_comm, has_shrunk;
        _Atomic uint64_t flushed[SESSIONS]; /* messages */
        uint64_t failed_ms;
        struct buffers buffers[SESSIONS];
    } ranks[MOST_RANKS];
};

/* Whether the victim has a socket to rank 0 when it is killed. If so, no call should reach its deadline. */
static inline bool is_noticed_at_once(const struct plan *plan)
{
    return plan->fault == KILL && plan->phase > CREATING;
}

/* SplitMix64's mixing function. */
static inline uint64_t scramble(uint64_t value)
{
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

/* Call it on the rank's node. A wrong byte, or an error that the fault does not explain, ends the process. */
void chaos_rank(struct shared_state *shared, int rank);

#endif
