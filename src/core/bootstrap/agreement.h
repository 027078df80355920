/*
 * Agreeing on a status over the control sockets. Each rank contributes its data, or a failure with its
 * reason. A rank that gathers adds the contributions here, and gets the result. The caller chooses who
 * gathers: one leader (allgather.c, survivors.c), or every member (team/agree.c).
 */
#ifndef FERRY_CORE_BOOTSTRAP_AGREEMENT_H
#define FERRY_CORE_BOOTSTRAP_AGREEMENT_H

#include "base/agree.h"
#include "core/bootstrap/oob.h"

enum { FERRY_MOST_NAMED = 16 };

/* The caller sets the first group of fields, and zeroes the rest. */
struct ferry_agreement {
    int rank;
    struct ferry_error own;
    const void *mine;
    void *all;         /* not used if `own` is a failure */
    size_t bytes;      /* of each rank */
    uint64_t deadline; /* for the caller's receives; an exit makes it 0 */
    int (*fail_remote)(int rank, int status, const char *reason);

    struct ferry_error contributed, receiving; /* the first failure of each kind */
    int missing_count;
    char missing[FERRY_MOST_NAMED * 8];
};

/* Sends `data`, or `error` in its place if that is a failure. */
int ferry_agreement_send(struct ferry_oob *oob, int peer, struct ferry_header header, const void *data,
                         const struct ferry_error *error, uint64_t deadline);

/* `index` is the entry of `all`. `received` is the status of the receive. It takes the message. */
void ferry_agreement_add(struct ferry_agreement *agreement, int index, int rank, int received,
                         struct ferry_message *message);
void ferry_agreement_add_own(struct ferry_agreement *agreement, int index);

/* Fails if any contribution is lacking. A timeout names the ranks that were missing. */
int ferry_agreement_check_complete(const struct ferry_agreement *agreement);

/* The first of these that applies: a failed receive, a contributed failure, a timeout, or success. */
int ferry_agreement_result(const struct ferry_agreement *agreement);

#endif
