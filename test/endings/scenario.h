/*
 * Runs ranks of which one, the victim, is killed or stopped. The case's own process is not a rank, so rank 0
 * can be the victim too. A victim that is a thread cannot be stopped or killed, so it sleeps and then aborts.
 */
#ifndef FERRY_TEST_SCENARIO_H
#define FERRY_TEST_SCENARIO_H

#include <ferry/collective.h>

#include "test/conformance/ranks.h"

/* Noticing an exit may take 2 s, though it takes milliseconds. An abort's 100 ms need a margin on a busy
 * machine. */
enum { EXIT_MS = 2000, ABORT_MS = 1000, MARGIN_MS = 2000 };

enum fault {
    NO_FAULT, /* there is no victim */
    KILLED,   /* once the survivors are ready */
    STOPPED   /* until they have returned */
};

struct scenario {
    int size, victim;
    enum fault fault;
    bool starts_by_itself; /* the body makes the communicator */
    ferry_options options;
};

extern struct scenario scenario;

/* Runs `body` on each rank of `scenario`, and destroys the communicator that it leaves. */
void scenario_run(void (*body)(struct rank *));

/* All ranks call it once they are set up. The victim stops there, and gets true if it ever returns. */
bool inject_fault(struct rank *rank);

/* The same, for a victim that has a coll to destroy. */
bool inject_fault_with_coll(struct rank *rank, ferry_coll *coll);

/* Each survivor calls it just before it waits for the victim. */
void survivor_is_ready(void);

/* Waits until the victim has been killed, and returns when that was. */
uint64_t killed_at_ns(void);

/* A barrier that does not use Ferry. */
void survivors_barrier(void);

/* An allgather of all ranks that does not use Ferry. The context is the rank. */
int scenario_allgather(void *rank, const void *mine, void *all, size_t bytes);

/* The next survivor, round the ring. */
int next_survivor(const struct rank *rank);

/* Fails the case unless the last error names the victim, as "rank 2 " or "rank 2,". */
void check_names_victim(const char *what);

/* Prints the delay as a TAP comment, and fails the case if it is more than `most_ms`. */
void check_delay(const struct rank *rank, const char *what, uint64_t from_ns, uint64_t to_ns,
                 uint64_t most_ms);

/* The survivors pass data round a shrunk communicator, then one from a new id. All three are destroyed. */
void check_recovery(struct rank *rank);

enum ferry_side producers_side(void);

#endif
