/*
 * What ranks ask of each other's control threads. The part that handles a request defines its body. A change
 * to either needs a new FERRY_PROTOCOL_VERSION.
 */
#ifndef FERRY_CORE_STATE_REQUESTS_H
#define FERRY_CORE_STATE_REQUESTS_H

#include <assert.h>
#include <string.h>

#include "core/bootstrap/oob.h"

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
    FERRY_REQUEST_CONNECT,     /* ferry_connect_request; ferry_connect_reply */
    FERRY_REQUEST_DISMISS,     /* a passive endpoint's id, whose link has not worked */
    FERRY_NOTICE_BROKEN,       /* a passive endpoint's id, whose link has failed */
    FERRY_REQUEST_KEY,         /* ferry_key_request; ferry_blob */
    FERRY_NOTICE_UNUSABLE,     /* ferry_unusable_notice */
    FERRY_REQUEST_DROP,        /* nothing; answered once nothing more will be written to the sender */
    FERRY_NOTICE_LOSS,         /* ferry_loss_notice */
    FERRY_REQUEST_COMMIT,      /* a step of commit.c */
    FERRY_REQUEST_WAIT_STATUS, /* a channel's id, or 0; ferry_wait_status */
    FERRY_REQUEST_CLOCK,       /* nothing; the time */
    FERRY_REQUEST_RECEIVED,  /* nothing; the ferry_volume of the sender's messages that have been received */
    FERRY_REQUEST_EXTENSION, /* ferry_segment_request; ferry_segment, with a descriptor */
    FERRY_REQUEST_MULTICAST, /* a multicast object's id, during a resume; ferry_segment, with a descriptor */
    FERRY_REQUEST_PROOF,     /* nothing; the ferry_mem_handle of a part of `gpu_words`, with a descriptor */
    FERRY_REQUEST_KINDS,
};

struct ferry_service_reply;

/* `request` has the size and alignment of its kind. FERRY_AGAIN has the control thread ask again shortly. */
typedef int ferry_serve_fn(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply);

/* For the service thread, which holds no lock. */
typedef int ferry_service_fn(ferry_comm *comm, int peer, const void *request,
                             struct ferry_service_reply *reply);

struct ferry_request_handler {
    enum ferry_request_kind kind;
    size_t bytes;
    ferry_serve_fn *serve;          /* on the control thread, under the proxy's lock */
    ferry_service_fn *serve_slowly; /* in place of that, if it needs a driver or a NIC */
    bool sets_up;                   /* so it is refused after an abort or a drop */
    bool is_unlocked;               /* so it is answered even while a trigger's handler blocks the proxy */
};

#define FERRY_REPLY_WITH(reply, value)                                                   \
    do {                                                                                 \
        static_assert(sizeof(value) <= sizeof((reply)->data), "it must fit in a reply"); \
        (reply)->bytes = sizeof(value);                                                  \
        memcpy((reply)->data, &(value), sizeof(value));                                  \
    } while (0)

/* The control thread's callback, which passes a request to its handler. */
int ferry_requests_serve(void *context, const struct ferry_message *request, struct ferry_reply *reply);

/* What to reply for a failure here. To a peer, FERRY_ERR_ABORTED would mean that it had aborted itself. */
int ferry_status_for_peer(const ferry_comm *comm, int status);

void ferry_notify(ferry_comm *comm, int peer, enum ferry_request_kind kind, const void *data, size_t bytes);

#endif
