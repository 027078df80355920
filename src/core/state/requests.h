/* What ranks ask of each other's control threads. A change here needs a new FERRY_PROTOCOL_VERSION. */
#ifndef FERRY_CORE_STATE_REQUESTS_H
#define FERRY_CORE_STATE_REQUESTS_H

#include "core/state/comm.h"

/*
 * An id is always the one that the receiver of the message gave out, unless it says "sender's". A close and a
 * revocation may also come as notices, ahead of the request, so that no peer waits for another's answer.
 */
enum ferry_request_kind {
    FERRY_REQUEST_OPEN,        /* ferry_open_request; ferry_open_reply, with a descriptor */
    FERRY_REQUEST_CLOSE,       /* a channel's id; answered once nothing more will be written through it */
    FERRY_NOTICE_FAILED,       /* ferry_failure_notice */
    FERRY_REQUEST_ATTACH,      /* ferry_region_pair; ferry_mem_handle, with a descriptor */
    FERRY_NOTICE_DETACH,       /* ferry_region_pair */
    FERRY_REQUEST_REVOKE,      /* a region's id; answered once nothing more will be written through it */
    FERRY_REQUEST_WORDS,       /* nothing; the ferry_mem_handle of `gpu_words`, with a descriptor */
    FERRY_REQUEST_SEGMENT,     /* ferry_segment_request; ferry_segment, with a descriptor */
    FERRY_REQUEST_STAGING,     /* ferry_staging_request; ferry_mem_handle, with a descriptor */
    FERRY_NOTICE_SIGNAL,       /* ferry_signal_notice */
    FERRY_NOTICE_SIGNAL_ACK,   /* a channel's id; answers the last */
    FERRY_REQUEST_CONNECT,     /* ferry_connect_request; ferry_connect_reply */
    FERRY_REQUEST_DISMISS,     /* a passive endpoint's id, whose link has not worked */
    FERRY_NOTICE_BROKEN,       /* a passive endpoint's id, whose link has failed with ops under way */
    FERRY_REQUEST_KEY,         /* ferry_key_request; ferry_blob */
    FERRY_NOTICE_UNUSABLE,     /* ferry_unusable_notice */
    FERRY_REQUEST_DROP,        /* nothing; answered once nothing more will be written to the sender */
    FERRY_NOTICE_LOSS,         /* ferry_loss_notice */
    FERRY_REQUEST_COMMIT,      /* a step of commit.c */
    FERRY_REQUEST_WAIT_STATUS, /* a channel's id, or 0; ferry_wait_status */
    FERRY_REQUEST_CLOCK,       /* nothing; the time */
    FERRY_REQUEST_RECEIVED, /* nothing; the ferry_volume of the sender's messages that have been received */
    FERRY_REQUEST_KINDS,
};

struct ferry_open_request {
    uint32_t tag;
    uint32_t sibling;  /* the channel whose semaphore this one shares, or 0 */
    uint32_t waiter;   /* a ferry_side. The sender's `behind` word is there, and ready. */
    uint32_t maps_for; /* the ferry_side of a memory channel, else 0 */
    uint32_t senders_channel;
};

/* Of an open that the replier has counted. One that it has not gets an error in place of a reply. */
struct ferry_open_reply {
    uint32_t channel; /* the replier's */
    uint32_t closed;  /* already, so the rest is void */
    uint32_t slot;    /* of the semaphore */
    int32_t refusal;  /* a status; with a failure, there is `reason` in place of `chunk` */
    union {
        struct ferry_mem_handle chunk;
        char reason[sizeof(struct ferry_mem_handle)];
    };
};

struct ferry_failure_notice {
    uint32_t channel;
    char reason[FERRY_REASON_BYTES];
};

/* A team has lost a rank. It is named by its id to a member, and by a tied channel to another. */
struct ferry_loss_notice {
    uint64_t team;
    uint32_t channel;
    int32_t rank;
};

struct ferry_region_pair {
    uint32_t region;
    uint32_t senders_region;
};

struct ferry_segment_request {
    uint64_t region, index;
};

struct ferry_staging_request {
    uint32_t senders_connection;
    uint32_t on_gpu;
    uint32_t wants_area; /* or else the book */
    uint32_t bytes;      /* of the area */
};

struct ferry_signal_notice {
    uint32_t channel, senders_channel;
    uint64_t total;
};

struct ferry_connect_request {
    char transport[28];
    uint32_t number; /* of the sender's connection */
    char nic[64];    /* that its channel has named, or empty */
    struct ferry_blob greeting;
};

struct ferry_key_request {
    uint32_t iface;
    uint32_t region; /* or 0 for a buffer, which has these: */
    uint32_t type, padding;
    uint64_t serial;
};

struct ferry_unusable_notice {
    char transport[28];
    uint32_t number; /* of the connection */
    char reason[FERRY_REASON_BYTES + 24];
};

/* Runs under the proxy's lock, unless it only looks. `request` has the size and alignment of its kind. */
typedef int ferry_serve_fn(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply);

/* In messages.c. */
ferry_serve_fn ferry_serve_received;

/* The one size that a request of that kind has. 0 for an unknown kind. */
size_t ferry_request_bytes(int kind);

struct ferry_oob_callbacks ferry_comm_oob_callbacks(ferry_comm *comm);

/*
 * For the requests that are answered once nothing more will be written. A peer that has exited has nothing
 * left to end, so that is FERRY_OK with `has_gone`, which may be NULL. FERRY_ERR_PEER_GONE means that the
 * peer has aborted, and may still write.
 */
int ferry_request_end(ferry_comm *comm, int peer, enum ferry_request_kind kind, uint32_t id,
                      uint64_t deadline, bool *has_gone);

/* What to reply for a failure here. To a peer, FERRY_ERR_ABORTED would mean that it had aborted itself. */
int ferry_status_for_peer(const ferry_comm *comm, int status);

/* For a whole buffer of this process. */
int ferry_reply_with_buffer(struct ferry_reply *reply, const struct ferry_buffer *buffer);

void ferry_notify(ferry_comm *comm, int peer, enum ferry_request_kind kind, const void *data, size_t bytes);

#endif
