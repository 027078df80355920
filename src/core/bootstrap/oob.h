/*
 * The control sockets between a rank and its peers ("oob": out of band). A socket is connected on first use.
 * The control thread reads them all, serves requests and notices exits. Any thread may send and receive.
 */
#ifndef FERRY_CORE_BOOTSTRAP_OOB_H
#define FERRY_CORE_BOOTSTRAP_OOB_H

#include <sys/queue.h>

#include "base/clock.h"
#include "base/status.h"
#include "core/bootstrap/attempts.h"
#include "core/bootstrap/message.h"

struct ferry_oob;

/* ---- Life cycle ---- */

enum { FERRY_MAX_RANKS = 16384 };

struct ferry_identity {
    int rank, size;
    struct ferry_token key; /* the job's, which the handshake checks */
};

struct ferry_reply {
    size_t bytes;
    int fd; /* given away; -1 for none */
    char data[FERRY_REASON_BYTES];
};

enum { FERRY_ANSWERED_LATER = 1 };

/* The most requests of a peer that may wait at the control thread, and of each kind at the service thread. */
enum { FERRY_MAX_UNANSWERED = 1024 };

/* Both run on the control thread, with no lock held. They must not wait for a peer or the driver. */
struct ferry_oob_callbacks {
    /* Returns the reply's status, FERRY_AGAIN for a retry, or FERRY_ANSWERED_LATER if it posts the reply. */
    int (*serve)(void *context, const struct ferry_message *request, struct ferry_reply *reply);
    void (*peer_gone)(void *context, int peer, bool has_hung_up); /* also called when the peer aborts */
    void *context;
};

struct ferry_oob_config {
    struct ferry_identity self;
    uint64_t timeout_ns, keepalive_ns;
    struct ferry_listeners listeners; /* given away, even if creation fails */
    bool asks_bootstrap_root;         /* peer 0 is the root of the id whose key is `abort_key` */
    bool awaits_listeners;            /* if rank 0 refuses a connection, it is not up yet, rather than gone */
    struct ferry_oob_callbacks callbacks;
    struct ferry_token secret;    /* that added peers must hold */
    struct ferry_token abort_key; /* for ferry_oob_abort_by_key(), or zero */

    /* For a rendezvous. */
    bool refuses_second_claims;  /* to a rank that is connected, or has used the id */
    struct ferry_token job_name; /* that its hellos show, or zero */
    const char *key_advice;      /* logged with a wrong key; may be NULL */
};

int ferry_oob_create(const struct ferry_oob_config *config, struct ferry_oob **oob);
void ferry_oob_set_addresses(struct ferry_oob *oob, int peer, struct ferry_address_list addresses);

/* With what has come of the attempts to connect there. */
struct ferry_attempts_text ferry_oob_show_addresses(struct ferry_oob *oob, int peer);

/* Opens more listeners, as ferry_listeners_open() does. */
int ferry_oob_listen(struct ferry_oob *oob, struct ferry_address_list *addresses);

/* Closes the TCP listeners that are not at one of these hosts. */
void ferry_oob_listen_only_at(struct ferry_oob *oob, const struct ferry_address_list *addresses);

/* Takes a socket that was accepted elsewhere, from a client that has shown that it knows the key. */
void ferry_oob_adopt(struct ferry_oob *oob, int fd);

/* Of the socket to the peer. They have a length of 0 if there is none. `remote` may be NULL. */
void ferry_oob_socket_ends(struct ferry_oob *oob, int peer, struct ferry_address *own,
                           struct ferry_address *remote);

/*
 * Ends every wait, and tells the peers. Does not block. The sockets stay up for requests, because a peer
 * takes a hang-up to mean that nothing more is written to its memory.
 */
void ferry_oob_abort(struct ferry_oob *oob);

/* Aborts a communicator that is starting, and so has no handle yet. */
void ferry_oob_abort_by_key(struct ferry_token abort_key);

/* Ends the effect of the key. Fails if an abort came first. */
int ferry_oob_clear_abort_key(struct ferry_oob *oob);

/* Delivers what has been sent, or times out, and hangs up. Posting stays harmless afterwards. */
int ferry_oob_close(struct ferry_oob *oob, uint64_t deadline);

/* Without a close before it, this hangs up at once. */
void ferry_oob_destroy(struct ferry_oob *oob);

/* ---- Added peers: those from outside the communicator. Their numbers follow the ranks. ---- */

enum { FERRY_MAX_ADDED_PEERS = 4096 };

/* A zeroed entry for each rank and added peer, which takes no memory until touched. NULL on failure. */
void *ferry_peer_array_create(int ranks, size_t entry_bytes);
void ferry_peer_array_destroy(void *array, int ranks, size_t entry_bytes);

/* `peer` is the number of a peer that has been dropped, or the lowest that was never used. */
void ferry_oob_add_peer(struct ferry_oob *oob, int peer, struct ferry_address_list addresses,
                        struct ferry_token secret);

/* First step of a drop: ends the waits for the peer, except for requests on an open socket. */
void ferry_oob_begin_drop(struct ferry_oob *oob, int peer);

/* Second step: sends the peer an abort message, after one short attempt to connect if that is needed. */
void ferry_oob_announce_drop(struct ferry_oob *oob, int peer);

/* Last step: hangs up. No callback names the peer afterwards. */
void ferry_oob_finish_drop(struct ferry_oob *oob, int peer);

/* ---- Messages ---- */

/* Returns once the socket has taken all of it. Without memory it hangs up, as the peer may be waiting. */
int ferry_oob_send(struct ferry_oob *oob, int peer, struct ferry_header header, const void *data,
                   uint64_t deadline);

/*
 * The same, but a lack of memory is only an error. A FERRY_MESSAGE_USER that fails is never received. It gets
 * FERRY_ERR_LIMIT if the peer would have too much unread, going by the last ferry_oob_credit().
 */
int ferry_oob_try_send(struct ferry_oob *oob, int peer, struct ferry_header header, const void *data,
                       uint64_t deadline);

/* Never blocks and never connects: if there is no socket to the peer, the message is dropped. Takes `fd`. */
void ferry_oob_post(struct ferry_oob *oob, int peer, struct ferry_header header, const void *data, int fd);

/* The same for a status and its reason, under the header's type and tag. */
void ferry_oob_post_status(struct ferry_oob *oob, int peer, struct ferry_header header,
                           const struct ferry_error *error);

/*
 * Waits for the oldest message of `wanted`'s type and tag. One with more than `wanted->bytes` is an error and
 * stays queued; its size is then left there.
 */
int ferry_oob_receive(struct ferry_oob *oob, int peer, struct ferry_header *wanted, uint64_t deadline,
                      struct ferry_message **message);

/* The same for one slice of a longer wait, which the hang report dates from `since_ns`. */
int ferry_oob_receive_since(struct ferry_oob *oob, int peer, struct ferry_header *wanted, uint64_t since_ns,
                            uint64_t deadline, struct ferry_message **message);

/* The same with no wait and no limit on the size. NULL if there is no such message. */
struct ferry_message *ferry_oob_poll(struct ferry_oob *oob, int peer, const struct ferry_header *wanted);

/* Flow control for FERRY_MESSAGE_USER: the sender asks for the receiver's total, and credits it. */
struct ferry_volume {
    uint64_t messages, bytes;
};

struct ferry_volume ferry_oob_received(struct ferry_oob *oob, int peer);
void ferry_oob_credit(struct ferry_oob *oob, int peer, struct ferry_volume received);

/* ---- Requests. The peer's control thread serves them, so its application need not take part. ---- */

struct ferry_request {
    int kind;
    const void *data;
    size_t bytes;
    void *reply;
    size_t reply_bytes;
    int *reply_fd; /* may be NULL */
    bool reply_may_be_shorter;
    bool is_unlisted; /* the hang report leaves out the wait for it */
};

/* Returns the reply's status. */
int ferry_oob_request(struct ferry_oob *oob, int peer, const struct ferry_request *request,
                      uint64_t deadline);

/* Only connects. A request that times out after this has been sent, and may yet be served. */
int ferry_oob_reach(struct ferry_oob *oob, int peer, uint64_t deadline);

/* This rank's address on its socket to the peer, and a key that the two share. */
int ferry_oob_route(struct ferry_oob *oob, int peer, struct ferry_address *local, struct ferry_token *key);

/* A thread's wait for a peer. It lies on that thread's stack. */
struct ferry_oob_wait {
    int peer;
    enum ferry_message_type type;
    uint64_t since_ns;
    uint64_t reply_tag; /* until the reply to its request has come; else 0 */
    bool is_unlisted;
    LIST_ENTRY(ferry_oob_wait) link;
};

/* For the hang report. `visit` runs with the lock held. */
void ferry_oob_list_waits(struct ferry_oob *oob,
                          void (*visit)(void *context, const struct ferry_oob_wait *wait), void *context);

#endif
