/*
 * A memory channel's semaphore: a word that the peer's threads add to. Like a port channel's, it exists from
 * the first open of either rank, which the control thread may have to answer. So words on the GPU are zeroed
 * ahead.
 */
#ifndef FERRY_CORE_CHANNEL_MEM_SEMAPHORE_H
#define FERRY_CORE_CHANNEL_MEM_SEMAPHORE_H

#include "core/connection/connection.h"
#include "core/state/requests.h"

struct ferry_tally {
    enum ferry_side side;
    struct ferry_sync_slot arrived; /* a signal sync slot, or a word among the communicator's `gpu_words` */
    struct ferry_sync_slot consumed;
    struct ferry_tally *next_spare;
};

/* These four are called under the proxy's lock, and make no driver call. */
int ferry_tally_create(ferry_comm *comm, enum ferry_side side, struct ferry_tally **tally);
void ferry_tally_unprepare(ferry_comm *comm, struct ferry_tally *tally);
void ferry_tally_release(ferry_comm *comm, struct ferry_tally *tally);
int ferry_tally_export(ferry_comm *comm, const struct ferry_tally *tally, struct ferry_open_reply *reply,
                       int *fd);

/* Zeroes the words of released tallies, for the next ones. */
int ferry_tallies_recycle(ferry_comm *comm, uint64_t deadline);

/* Makes `consumed`, which ferry_tally_unprepare() or the release gives back. */
int ferry_tally_prepare(ferry_comm *comm, struct ferry_tally *tally, uint64_t deadline);

/* Under `setup`. Maps the word of the peer's tally. */
int ferry_tally_connect(ferry_comm *comm, enum ferry_side side, struct ferry_connection *connection,
                        const struct ferry_open_reply *reply, int fd, uint64_t deadline, uint64_t **word);

/* For the end of a communicator. */
void ferry_tallies_free(ferry_comm *comm);

#endif
