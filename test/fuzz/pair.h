/*
 * Two ranks in this process, whose control messages can be changed on their way. Each takes the other for
 * another process, so they pass descriptors and use staging.
 */
#ifndef FERRY_TEST_FUZZ_PAIR_H
#define FERRY_TEST_FUZZ_PAIR_H

#include <ferry/team.h>

#include "core/state/comm.h"
#include "test/fuzz/fuzz.h"

enum { PAIR_BYTES = 4096 };

/* The transports of the channels. Without the mock libibverbs, the second is the first again. */
enum { BY_SHM, BY_NETWORK, TRANSPORTS };
extern const char *const transport_names[TRANSPORTS];

enum { MAPPED, STAGED, MEMORIES };

struct pair_rank {
    int rank;
    ferry_comm *comm;
    struct ferry_error error; /* the first failure */
    char *memory[MEMORIES];
    ferry_region *regions[MEMORIES];
    ferry_channel *channels[TRANSPORTS], *memory_channel;
    ferry_team *team;
};

/* Sees each message before it is sent, one at a time. `asked` is the kind of request that a reply answers. */
typedef void pair_tamper_fn(struct ferry_message **message, int asked);

/* NULL for none. */
void pair_tamper(pair_tamper_fn *function);

/* For tampering: the same message with more or fewer bytes. */
void pair_resize(struct ferry_message **message, size_t bytes);

/* Runs `step` for both ranks at once. */
void pair_run(struct pair_rank ranks[2], void (*step)(struct pair_rank *self));

/* Makes the communicator, or leaves a rank's `comm` NULL. */
void pair_join(struct pair_rank ranks[2], int64_t timeout_ms);

/* Changes the timeout of the calls from now on. */
void pair_set_timeout(struct pair_rank ranks[2], uint64_t timeout_ms);

/* Counts the process's descriptors, and its objects on the mock NIC. */
unsigned long pair_count_resources(void);

/* Steps for pair_run(), which go on after failures as far as they can. */
void step_set_up(struct pair_rank *self);   /* regions, channels and a team */
void step_transfer(struct pair_rank *self); /* to the last bytes of all memory that it can reach */
void step_report(struct pair_rank *self);   /* as for a hang report and a trace */
void step_split(struct pair_rank *self);
void step_leave(struct pair_rank *self);

#endif
