/*
 * One run of a scenario with one fault, in processes of its own. The ranks go in lockstep: after each call
 * they compare results outside Ferry, so no wait ends merely because another rank has exited.
 */
#ifndef FERRY_TEST_FAULTS_RUN_H
#define FERRY_TEST_FAULTS_RUN_H

#include "test/faults/injector.h"
#include "test/faults/resources.h"
#include "test/support/check.h"

enum { MOST_RANKS = 20, GATHER_BYTES = 1024 };

struct rank {
    int id, size;
    int next, previous; /* in a ring */
    ferry_comm *comm;
    uint32_t pass;   /* how many passes through the scenario came before this one */
    bool has_failed; /* a step of this pass has, on any rank */
    unsigned gathers;
};

struct scenario {
    const char *name;
    void (*start)(struct rank *); /* NULL if no fault is injected into start-up */
    void (*body)(struct rank *);
    int size;
    const char *settings; /* NAME=value, with spaces between */
    bool as_threads;
    bool on_own_nodes;
    /* Faults that no rank can be told of, and which are therefore not injected. */
    bool skips_socket_faults; /* when a socket between two live ranks breaks, a third may wait for either */
    bool skips_lasting_heap_faults; /* a rank that gets no memory at all cannot reach the rendezvous */
};

/* Which node the calling rank pretends to be on. */
extern _Thread_local int this_node;

enum step_kind {
    STEP_ALONE,
    STEP_TOGETHER, /* it fails on all ranks or on none */
    STEP_TRANSFER, /* it moves data, so a driver failure there ends the rank's copies permanently */
};

void step_begin(void);
void step_end(struct rank *rank, const char *text, int status, enum step_kind kind);

/* Every rank takes every step. Once a step has failed, only UNDO steps run. */
#define STEP(rank, call) UNLESS_FAILED(rank, #call, call, STEP_ALONE)
#define TOGETHER(rank, call) UNLESS_FAILED(rank, #call, call, STEP_TOGETHER)
#define TRANSFER(rank, call) UNLESS_FAILED(rank, #call, call, STEP_TRANSFER)
#define UNDO(rank, call) (step_begin(), step_end(rank, #call, call, STEP_ALONE))

#define UNLESS_FAILED(rank, text, call, kind) \
    ((rank)->has_failed ? (void)0 : (step_begin(), step_end(rank, text, call, kind)))

/* Collective, and outside Ferry: gathers up to GATHER_BYTES from each rank. */
void ranks_gather(struct rank *rank, const void *mine, void *all, size_t bytes);

struct run_result {
    bool was_injected;
    bool has_failed; /* a call has returned an error */
};

/*
 * Runs with no fault, lists the victim's call sites, and counts the resources that later runs must not
 * exceed.
 */
const struct plan *run_dry(const struct scenario *chosen, int chosen_victim);

/*
 * Uses the last dry run's scenario and victim. If a rule was broken, prints the ranks' output and returns
 * false.
 */
bool run_with_fault(const struct fault *fault, struct run_result *result);

#endif
