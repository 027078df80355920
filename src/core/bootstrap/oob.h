/*
 * The control sockets between ranks. A socket is made when it is first needed. One thread (control_thread.c)
 * reads them all, answers requests and notices exits; callers' threads dial (connect.c), and send and wait
 * (traffic.c).
 */
#ifndef FERRY_CORE_BOOTSTRAP_OOB_H
#define FERRY_CORE_BOOTSTRAP_OOB_H

#include "base/clock.h"
#include "base/status.h"
#include "core/bootstrap/framing.h"
#include "core/bootstrap/handshake.h"

/* The most ranks that one hands a collective's long result to. */
enum { FERRY_FAN_OUT = 16 };

/* The others wait this much longer than a collective's first rank, to hear from it who was missing. */
#define FERRY_GRACE_NS FERRY_SECOND

/* Added peers are peers from outside the communicator. Their numbers follow the ranks. */
enum { FERRY_MAX_ADDED_PEERS = 4096 };

/* A peer's requests that may wait for an answer: at the control thread, and of each kind at the service
 * thread. */
enum { FERRY_MAX_UNANSWERED = 1024 };

/* The weight of replies and notices that a peer may leave unread, before it is hung up on. */
enum { FERRY_MAX_BACKLOG = 64 << 20, FERRY_DESCRIPTOR_WEIGHT = 64 << 10 };

/* What a peer may have been sent by ferry_send() and not have received. */
#define FERRY_MAX_UNREAD ((uint64_t)1 << 20)
#define FERRY_MAX_UNREAD_BYTES ((uint64_t)4 << 30)

/* A running total of the application's messages in one direction. */
struct ferry_volume {
    uint64_t messages, bytes;
};

/* Zeroed room for an entry of each rank and added peer, which takes no memory until touched. NULL if none. */
void *ferry_peer_array_create(int ranks, size_t entry_bytes);
void ferry_peer_array_destroy(void *array, int ranks, size_t entry_bytes);

struct ferry_reply {
    size_t bytes;
    int fd; /* given away; -1 for none */
    char data[FERRY_REASON_BYTES];
};

/* The service will post the reply itself. */
enum { FERRY_ANSWERED_LATER = 1 };

/* Both run on the control thread, without the OOB layer's lock. They must not wait for a peer or the driver.
 */
struct ferry_oob_callbacks {
    /* Returns the reply's status, FERRY_AGAIN to be asked again shortly, or FERRY_ANSWERED_LATER. */
    int (*serve)(void *context, const struct ferry_message *request, struct ferry_reply *reply);
    void (*peer_gone)(void *context, int peer, bool has_hung_up); /* and also when it aborts */
    void *context;
};

struct ferry_oob_config {
    struct ferry_identity self;
    uint64_t timeout_ns, keepalive_ns;
    int listeners[2];      /* given away, even if creation fails; -1 for none */
    bool awaits_listeners; /* if nobody listens at rank 0's address, it is not up yet, rather than gone */
    struct ferry_oob_callbacks callbacks;
    struct ferry_token secret;    /* that added peers must hold */
    struct ferry_token abort_key; /* of the id that ranks meet by here, or zero */
};

struct ferry_sock {
    struct ferry_framer framer;
    int peer;             /* negative until the handshake is over */
    int unconfirmed_peer; /* the rank that has proved itself and has yet to confirm, or -1 */
    struct ferry_accept_state state;
    bool has_cookie, wants_to_write;
    bool lingers; /* it is no peer's any more, and stays only until its messages are delivered */
    struct ferry_sock *next, **link; /* in the OOB layer's list, and what points to it there */
    struct ferry_sock *next_of_peer;
};

struct ferry_oob_peer {
    struct ferry_address address;
    struct ferry_sock
        *sender;           /* two ranks may dial each other at once; each sends on its first socket only */
    uint64_t queued, sent; /* messages, on that socket */
    struct ferry_sock *socks;
    int connecting_fd; /* while a thread is in a handshake, else -1 */
    bool is_connecting, aborted, gone;
    bool has_lost_a_message;     /* for want of memory */
    uint64_t cancelled_split;    /* a split, */
    int cancel_status;           /* and the status that it had */
    int unconfirmed;             /* its sockets that lack only its confirmation */
    uint64_t next_allgather;     /* one more than the last of rank 0's allgathers that it has come to */
    struct ferry_multimap inbox; /* by type and tag */
    struct ferry_volume reserved, credited; /* sent to it, and known to have been received there */
    struct ferry_volume arrived, received;  /* from it */
    int waiters;                            /* threads that are waiting for it */
    int unanswered;                         /* its requests; the control thread's */

    /* An added peer's. */
    struct ferry_added_peer_auth auth;
    bool is_being_dropped, must_close;
};

/* A request that a thread of this rank is waiting with. A reply to none of them is late, and is dropped. */
struct ferry_pending_request {
    int peer;
    uint64_t tag;
    bool is_answered;
    struct ferry_pending_request *next;
};

/* A thread's wait for a peer, on its stack. */
struct ferry_oob_wait {
    int peer;
    enum ferry_message_type type;
    uint64_t since_ns;
    struct ferry_oob_wait *next;
};

struct ferry_oob {
    struct ferry_oob_config config;
    pthread_t thread;
    int epoll_fd, wake_fd;
    struct ferry_oob *next_in_process;
    uint64_t collectives;        /* the caller's, since collectives come one at a time */
    struct ferry_error fatal;    /* likewise: why none can succeed any more */
    struct ferry_error diverged; /* likewise: how one failed here that succeeded on other ranks */
    int undelivered;             /* the control thread's last word: a peer that lacks some messages, or -1 */
    uint64_t failed_early; /* the control thread's: the first that the ranks know will fail, plus 1; or 0 */

    pthread_mutex_t lock; /* for all below */
    pthread_cond_t changed;
    bool aborted, closed, has_lost_a_peer;
    uint64_t linger_until;    /* once it is closed */
    uint64_t finished;        /* allgathers. What comes for those is dropped, except a verdict on: */
    uint64_t in_doubt;        /* the one that this rank has left without a verdict, plus 1; or 0 */
    struct ferry_sock *socks; /* newest first; only the control thread frees them */
    struct ferry_oob_wait *waits;
    uint64_t last_request;
    struct ferry_pending_request *pending;
    uint64_t last_epoch;
    uint64_t split,
        cancelled_split; /* the one that is under way, and the last that this rank gave up; or 0 */
    int cancel_status;
    int unauthenticated[2]; /* callers that have yet to prove themselves, by whether they have knocked */
    bool has_warned_of_client;
    int peers_to_close; /* that the control thread has yet to carry out */
    int peer_count;     /* the ranks, and the added peers' numbers that have ever been used */
    struct ferry_oob_peer *peers;
};

int ferry_oob_create(const struct ferry_oob_config *config, struct ferry_oob **oob);
void ferry_oob_set_address(struct ferry_oob *oob, int peer, struct ferry_address address);

/* Opens the second listener, in a OOB layer that has none. Fills in the port. */
int ferry_oob_listen(struct ferry_oob *oob, struct ferry_address *address);

static inline bool ferry_oob_is_added_peer(const struct ferry_oob *oob, int peer)
{
    return peer >= oob->config.self.size;
}

/* `peer` is the number of an added peer that has been removed, or the lowest that was never used. */
void ferry_oob_add_peer(struct ferry_oob *oob, int peer, struct ferry_address address,
                        struct ferry_token secret);

/* Ends the waits for it, except for requests on a socket that is up. Does not block. */
void ferry_oob_begin_drop(struct ferry_oob *oob, int peer);

/* Then tells it what an abort would. If there is no socket, it makes one short attempt to dial. */
void ferry_oob_announce_drop(struct ferry_oob *oob, int peer);

/* Then hangs up. Afterwards the service hears no more of it. */
void ferry_oob_finish_drop(struct ferry_oob *oob, int peer);

/*
 * Ends every wait, and tells the peers. Does not block. The sockets stay up for requests: a peer takes a
 * hang-up to mean that nothing more is written to its memory.
 */
void ferry_oob_abort(struct ferry_oob *oob);

/* Takes back the config's `abort_key`. Fails if it was aborted by that first. */
int ferry_oob_clear_abort_key(struct ferry_oob *oob);

/*
 * Hangs up and ends the thread. What has been sent is delivered first, or else the result is a timeout.
 * Posting stays harmless until ferry_oob_destroy().
 */
int ferry_oob_close(struct ferry_oob *oob, uint64_t deadline);

/* The same without waiting. */
void ferry_oob_halt(struct ferry_oob *oob);
void ferry_oob_destroy(struct ferry_oob *oob);

/* Returns once the socket has taken all of it. Without memory it hangs up, as the peer may be waiting. */
int ferry_oob_send(struct ferry_oob *oob, int peer, struct ferry_header header, const void *data,
                   uint64_t deadline);

/*
 * The same, but a lack of memory is only an error. A FERRY_MESSAGE_USER that fails is never received. It gets
 * FERRY_ERR_LIMIT if, for all that this rank knows, the peer would have too much unread.
 */
int ferry_oob_try_send(struct ferry_oob *oob, int peer, struct ferry_header header, const void *data,
                       uint64_t deadline);

/* What this rank has received of a peer's messages, and how the peer tells its own OOB layer of that. */
struct ferry_volume ferry_oob_received(struct ferry_oob *oob, int peer);
void ferry_oob_credit(struct ferry_oob *oob, int peer, struct ferry_volume received);

/* Never blocks and never dials: if there is no socket to the peer, the message is dropped. Takes `fd`. */
void ferry_oob_post(struct ferry_oob *oob, int peer, struct ferry_header header, const void *data, int fd);

/*
 * The oldest message of `wanted`'s type and tag. One with more than its bytes is an error and stays queued;
 * its size is then left in `wanted`.
 */
int ferry_oob_receive(struct ferry_oob *oob, int peer, struct ferry_header *wanted, uint64_t deadline,
                      struct ferry_message **message);

/* The same for one slice of a longer wait. */
int ferry_oob_receive_since(struct ferry_oob *oob, int peer, struct ferry_header *wanted, uint64_t since_ns,
                            uint64_t deadline, struct ferry_message **message);

/* The same without a wait, or a limit on its bytes. NULL if there is none. */
struct ferry_message *ferry_oob_poll(struct ferry_oob *oob, int peer, const struct ferry_header *wanted);

/* When the first message of that type and tag came from any peer, or now if none has. */
uint64_t ferry_oob_first_arrival(struct ferry_oob *oob, const struct ferry_header *wanted);

/* For the hang report. `visit` runs under the OOB layer's lock. */
void ferry_oob_list_waits(struct ferry_oob *oob,
                          void (*visit)(void *context, const struct ferry_oob_wait *wait), void *context);

struct ferry_request {
    int kind;
    const void *data;
    size_t bytes;
    void *reply;
    size_t reply_bytes;
    int *reply_fd; /* may be NULL */
    bool reply_may_be_shorter;
};

/* Makes the socket for a request. One that times out after this has been sent, and may yet be served. */
int ferry_oob_reach(struct ferry_oob *oob, int peer, uint64_t deadline);

/*
 * Asks the peer's control thread, so the peer's application need not take part. Returns the reply's status.
 */
int ferry_oob_request(struct ferry_oob *oob, int peer, const struct ferry_request *request,
                      uint64_t deadline);

/* The same for a report or a trace, whose own wait is not listed. */
int ferry_oob_request_unlisted(struct ferry_oob *oob, int peer, const struct ferry_request *request,
                               uint64_t deadline);

/*
 * Collective, through rank 0. It is a vote too: if any rank passes a failure as `status`, with the reason in
 * its last error, all of them fail. With no bytes it is a barrier. It succeeds on all ranks or on none, or
 * else no later one succeeds on any.
 */
int ferry_oob_allgather(struct ferry_oob *oob, int status, const void *mine, void *all, size_t bytes);

/* Whether an allgather that has failed here may have succeeded on other ranks. */
bool ferry_oob_may_have_diverged(const struct ferry_oob *oob);

/* For a step after an allgather that has failed here, unknown to other ranks. All later allgathers fail. */
void ferry_oob_mark_diverged(struct ferry_oob *oob);

/*
 * For the control thread, when a peer has exited or aborted. Rank 0 gives its verdict on the first allgather
 * that will miss the peer, so that the others need not wait for rank 0 to get there.
 */
void ferry_oob_fail_early(struct ferry_oob *oob, int peer);

/* ---- Split a communicator of some of the ranks. Only a new abort ends it. ---- */

/*
 * The number is not 0, and the same on all of them. The odd ones rise, and so do the even. If this rank
 * fails, so do the others, unless it has aborted: then they take it for gone.
 */
void ferry_oob_begin_split(struct ferry_oob *oob, uint64_t number);
void ferry_oob_end_split(struct ferry_oob *oob, int status);

struct ferry_group {
    const int *ranks; /* NULL for all, in order */
    int size, index;
    uint64_t tag; /* of its next allgather */
};

/* As ferry_oob_allgather(), through the group's first rank. */
int ferry_oob_group_allgather(struct ferry_oob *oob, struct ferry_group *group, int status, const void *mine,
                              void *all, size_t bytes);

/*
 * Finds the ranks that take part, of those in `ranks`: all that have neither gone nor aborted it. The lowest
 * of them decides. It leaves them in `ranks`, which the group then names. It is a vote too.
 */
int ferry_oob_find_survivors(struct ferry_oob *oob, int status, int *ranks, int count,
                             struct ferry_group *group);

/* Collective, and a vote: tells the ranks where the others listen, in a OOB layer that knew only rank 0. */
int ferry_oob_exchange_addresses(struct ferry_oob *oob, int status, const struct ferry_address *mine);

#endif
