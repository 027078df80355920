/*
 * Two ranks in this process, whose control messages can be changed on their way. Each takes the other's
 * memory for another process's, so they pass descriptors and staging initiator.
 */
#ifndef FERRY_TEST_FUZZ_PAIR_H
#define FERRY_TEST_FUZZ_PAIR_H

#include <ferry/team.h>

#include "core/state/comm.h"
#include "test/fuzz/fuzz.h"

enum { END_BYTES = 4096 };

/* The ways for a channel to go. Without the mock libibverbs, the second is the first again. */
enum { BY_SHM, BY_NETWORK, WAYS };
extern const char *const way_names[WAYS];

enum { MAPPED, STAGED, MEMORIES };

struct end {
    int rank;
    ferry_comm *comm;
    struct ferry_error outcome; /* the first failure */
    char *memory[MEMORIES];
    ferry_region *regions[MEMORIES];
    ferry_channel *channels[WAYS], *memory_channel;
    ferry_team *team;
};

/* Sees each message before it is sent, one at a time. `asked` is the kind of request that a reply answers. */
typedef void pair_tamper_fn(struct ferry_message **message, int asked);

/* NULL for none. */
void pair_tamper(pair_tamper_fn *function);

/* For tampering: the same message with more or fewer bytes. */
void pair_resize(struct ferry_message **message, size_t bytes);

/* Runs `step` for both ends at once. */
void pair_run(struct end ends[2], void (*step)(struct end *end));

/* Makes the communicator, or leaves an end's NULL. */
void pair_join(struct end ends[2], int64_t timeout_ms);

/* Shortens the deadline of the calls from now on. */
void pair_hurry(struct end ends[2], uint64_t timeout_ms);

/* The process's descriptors, and its objects on the mock's NIC. */
unsigned long pair_holdings(void);

/* Steps for pair_run(), which go on after failures as far as they can. */
void end_furnish(struct end *end);  /* regions, channels and a team */
void end_exercise(struct end *end); /* the last bytes of all that it can reach */
void end_inquire(struct end *end);  /* as for a hang report and a trace */
void end_split(struct end *end);
void end_leave(struct end *end);

#endif
