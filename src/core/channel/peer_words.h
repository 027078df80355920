/* Mapping the words that a peer's semaphores count in. Both calls are made under that peer's `setup`. */
#ifndef FERRY_CORE_CHANNEL_PEER_WORDS_H
#define FERRY_CORE_CHANNEL_PEER_WORDS_H

#include "core/connection/connection.h"
#include "core/state/requests.h"

/* A rank's `gpu_words` are a `behind` word for each signal sync slot, and then the words of tallies. */
enum {
    FERRY_BEHIND_WORDS_BYTES = sizeof(uint64_t) * FERRY_MAX_CHUNKS * FERRY_SYNC_SLOTS_PER_CHUNK,
    FERRY_TALLY_WORDS = FERRY_TABLE_SLOTS,
    FERRY_TALLY_WORD_BYTES = 32,
    FERRY_GPU_WORDS_BYTES = FERRY_BEHIND_WORDS_BYTES + FERRY_TALLY_WORDS * FERRY_TALLY_WORD_BYTES,
};

/* The signal sync slot that the reply names. */
int ferry_peer_slot_map(ferry_comm *comm, struct ferry_connection *connection,
                        const struct ferry_open_reply *reply, int fd, uint64_t deadline,
                        struct ferry_signal_word *slot);

/* Fills in the connection's `gpu_words`, unless that has been done. */
int ferry_peer_gpu_words_map(ferry_comm *comm, struct ferry_connection *connection, uint64_t deadline);

ferry_serve_fn ferry_serve_words;

#endif
