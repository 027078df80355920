/* A snapshot of what this rank waits for and has under way. Taking it waits for no peer and no driver. */
#ifndef FERRY_CORE_OBSERVE_SNAPSHOT_H
#define FERRY_CORE_OBSERVE_SNAPSHOT_H

#include <stdio.h>

#include "core/observe/observers.h"

/* The host's waits for set-up, numbered after those of enum ferry_awaited. */
enum {
    FERRY_AWAITS_MESSAGE = FERRY_AWAITS_TRANSFER + 1,
    FERRY_AWAITS_SET_UP,
    FERRY_AWAITS_ANSWER,
    FERRY_AWAITS_COMPLETION,
    FERRY_AWAITED_KINDS
};

struct ferry_rank_wait {
    int32_t peer;
    uint32_t kind;
    uint64_t missing, waited_ms;
    uint32_t tag, peers_channel; /* the second is 0 unless it is on a channel that the peer knows */
};

/* What may keep a rank's triggers from moving. */
struct ferry_rank_health {
    uint64_t driver_ms; /* for which it has held up a copy, or 0 */
    uint64_t full_ms;   /* for which a FIFO has been full and still, or 0 */
    uint8_t driver_has_accepted, is_proxy_blocked, is_proxy_stopped, is_aborted;
    uint32_t padding;
};

struct ferry_channel_row {
    uint32_t id, tag;
    int peer, ending;
    bool is_memory, is_open_here, is_open_there;
    const char *transport; /* or NULL */
    char reason[160];      /* for the ending */
    ferry_channel_counters counters;
};

struct ferry_snapshot {
    struct ferry_rank_health health;
    uint64_t in_fifos;
    struct ferry_rank_wait *waits; /* longest first */
    size_t wait_count, wait_capacity;
    struct ferry_channel_row *rows; /* none if the proxy is blocked */
    size_t row_count;
    bool lacks_memory;
};

/* ferry_snapshot_free() follows even a failure. */
int ferry_snapshot_take(ferry_comm *comm, struct ferry_snapshot *snapshot);
void ferry_snapshot_free(struct ferry_snapshot *snapshot);

/* What a rank tells one that waits for it. */
struct ferry_wait_status {
    struct ferry_rank_health health;
    struct ferry_rank_wait wait; /* its longest, or of the kind FERRY_AWAITS_NOTHING */
    int32_t process;
    uint8_t has_channel, has_opened, waits_for_added_peer, padding;
    ferry_channel_counters channel; /* its end of the one that was named */
};

struct ferry_wait_status ferry_snapshot_wait_status(const ferry_comm *comm,
                                                    const struct ferry_snapshot *snapshot, int asker,
                                                    uint32_t channel);

ferry_serve_fn ferry_serve_wait_status;

/* ---- counters.c ---- */

struct ferry_recorded_wait {
    enum ferry_awaited kind; /* nothing, if the record is stale or its wait has failed */
    uint64_t amount, waited_ms;
};

/* The record with that index, behind a failure word. */
struct ferry_recorded_wait ferry_wait_record_read(const ferry_comm *comm, const uint64_t *failure,
                                                  unsigned index);

/* Under the proxy's lock. Adds all but `in_fifo`, and keeps the longer wait. */
void ferry_channel_count(const ferry_channel *channel, ferry_channel_counters *counters);

/* ---- format.c ---- */

/* "has waited 3.0 s for rank 1, for 2 more signals on tag 0" */
void ferry_print_wait(FILE *out, const struct ferry_rank_wait *wait);

/* "posted 8 bytes, 1 signal; carried 8 bytes; completed nothing" */
void ferry_print_traffic(FILE *out, const ferry_channel_counters *counters);

bool ferry_rank_is_healthy(const struct ferry_rank_health *health);

/* "its proxy is stopped, and a FIFO has been full for 3.0 s" */
void ferry_print_health(FILE *out, const struct ferry_rank_health *health);

/* ---- wait_chain.c ---- */

/* Writes the waits, and for the longest of them the chain that it starts and who is at its end. */
void ferry_print_wait_chains(ferry_comm *comm, const struct ferry_snapshot *snapshot, FILE *out);

#endif
