/*
 * One run of a scenario with one fault, in processes of its own. The ranks go in step: after each call they
 * meet outside Ferry and compare results, so none is freed from a wait merely because another has ended.
 */
#ifndef FERRY_TEST_FAULTS_RUN_H
#define FERRY_TEST_FAULTS_RUN_H

#include "test/faults/injector.h"
#include "test/faults/resources.h"
#include "test/support/check.h"

enum { MOST_RANKS = 20, NOTE_BYTES = 1024 };

struct rank {
    int id, size;
    int next, previous; /* in a ring */
    ferry_comm *comm;
    uint32_t pass;   /* how many passes through the scenario came before this one */
    bool has_failed; /* a step of this pass has, on any rank */
    unsigned meetings;
};

struct scenario {
    const char *name;
    void (*start)(struct rank *); /* NULL if the start is not what is tried */
    void (*body)(struct rank *);
    int size;
    const char *settings; /* NAME=value, with spaces between */
    bool as_threads;
    bool on_own_nodes;
    /* What no rank can be told of, and so is not tried. */
    bool needs_its_lines;    /* when a line between two live ranks breaks, a third may wait for either */
    bool needs_heap_to_meet; /* a rank that gets no memory at all cannot come */
};

/* Which node the calling rank pretends to be on. */
extern _Thread_local int this_node;

enum step_kind {
    STEP_ALONE,
    STEP_TOGETHER, /* it fails on all ranks or on none */
    STEP_MOVES,    /* data, so a failure of the driver there ends the rank's copies for good */
};

void step_begin(void);
void step_end(struct rank *rank, const char *text, int status, enum step_kind kind);

/* Every rank takes every step. All but the last are skipped once one has failed. */
#define STEP(rank, call) UNLESS_FAILED(rank, #call, call, STEP_ALONE)
#define TOGETHER(rank, call) UNLESS_FAILED(rank, #call, call, STEP_TOGETHER)
#define MOVE(rank, call) UNLESS_FAILED(rank, #call, call, STEP_MOVES)
#define UNDO(rank, call) (step_begin(), step_end(rank, #call, call, STEP_ALONE))

#define UNLESS_FAILED(rank, text, call, kind) \
    ((rank)->has_failed ? (void)0 : (step_begin(), step_end(rank, text, call, kind)))

/* Collective, and outside Ferry: gathers up to NOTE_BYTES from each rank. */
void ranks_gather(struct rank *rank, const void *mine, void *all, size_t bytes);

struct outcome {
    bool has_struck;
    bool has_failed; /* a call has returned an error */
};

/* Lists the victim's sites, and takes the census that later trials must match. */
const struct plan *trial_survey(const struct scenario *chosen, int chosen_victim);

/* Of the last survey's scenario and victim. If a rule was broken, prints what the ranks said and is false. */
bool trial_run(const struct fault *fault, struct outcome *outcome);

#endif
