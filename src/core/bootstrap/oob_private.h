/* The state behind oob.h, for this folder only. */
#ifndef FERRY_CORE_BOOTSTRAP_OOB_PRIVATE_H
#define FERRY_CORE_BOOTSTRAP_OOB_PRIVATE_H

#include "core/bootstrap/framing.h"
#include "core/bootstrap/handshake.h"

/* The most children of a rank in the tree that spreads an allgather's long result. */
enum { FERRY_FAN_OUT = 16 };

/* Ranks wait this much longer than the leader of a collective does, to hear from it who was missing. */
#define FERRY_GRACE_NS FERRY_SECOND

/* The weight of replies and notices that a peer may leave unread before this rank hangs up. */
enum { FERRY_MAX_BACKLOG = 64 << 20, FERRY_DESCRIPTOR_WEIGHT = 64 << 10 };

struct ferry_sock {
    struct ferry_framer framer;
    int peer;             /* -1 until the handshake is over */
    int unconfirmed_peer; /* the rank that has authenticated but not yet confirmed, or -1 */
    struct ferry_handshake_server handshake;
    bool has_cookie, wants_to_write;
    bool lingers;                    /* it is closing, and stays until its messages are delivered */
    struct ferry_sock *next, **link; /* in the list of all sockets, and what points to it there */
    struct ferry_sock *next_of_peer;
};

struct ferry_oob_peer {
    struct ferry_address_list addresses;
    struct ferry_attempts attempts;
    struct ferry_sock *socks;  /* two, if both ranks connected at once */
    struct ferry_sock *sender; /* the first of them: only it is written to, which keeps the order */
    uint64_t queued, sent;     /* messages, on `sender` */
    int connecting_fd;         /* while a thread is in a handshake, else 0, which no socket has */
    int unconfirmed;           /* sockets that lack only the peer's confirmation */
    bool is_connecting, aborted, gone;
    bool was_refused;            /* it is `gone` only because nobody listens at its TCP addresses */
    bool has_lost_a_message;     /* for want of memory */
    uint64_t cancelled_split;    /* the last that the peer gave up, or 0 */
    int cancel_status;           /* why it did */
    uint64_t next_allgather;     /* on rank 0: the first to which the peer has not contributed */
    struct ferry_multimap inbox; /* by type and tag */
    struct ferry_volume reserved, credited; /* sent to it, and known to have been received there */
    struct ferry_volume arrived, received;  /* from it */
    int waiters;                            /* threads that are waiting for it */
    int unanswered;                         /* its requests; only the control thread uses this */

    /* See holds.h. */
    unsigned holds, held_count;
    int held_fds[2]; /* of sockets that have been dropped */

    /* Only for an added peer. */
    struct ferry_added_peer_auth auth;
    bool is_being_dropped, must_close;
};

struct ferry_oob {
    struct ferry_oob_config config;
    LIST_ENTRY(ferry_oob) in_process;
    _Atomic uint64_t last_request;
    bool awaits_holders; /* only the exiting thread uses it */

    /* The control thread's. */
    struct ferry_control *control;
    int epoll_fd, wake_fd;
    int undelivered;       /* after a close: a peer that did not get all its messages, or -1 */
    uint64_t failed_early; /* 1 + the first allgather that ferry_oob_fail_early() has failed, or 0 */

    /* Of the thread that makes collective calls. */
    uint64_t collectives;
    struct ferry_error fatal;    /* an exit, after which no allgather can succeed */
    struct ferry_error diverged; /* see ferry_oob_mark_diverged() */

    pthread_mutex_t lock; /* for all below */
    pthread_cond_t changed;
    bool aborted, closed, has_lost_a_peer, is_exiting;
    uint64_t linger_until;    /* once it is closed */
    uint64_t finished;        /* allgathers; late messages for those are dropped, except for `in_doubt` */
    uint64_t in_doubt;        /* 1 + the allgather that this rank has left without its result, or 0 */
    struct ferry_sock *socks; /* newest first; only the control thread frees them */
    LIST_HEAD(, ferry_oob_wait) waits;
    uint64_t last_epoch;
    uint64_t split;           /* the one under way, or 0 */
    uint64_t cancelled_split; /* the last that this rank gave up, or 0 */
    int cancel_status;
    int unauthenticated[2]; /* accepted sockets, indexed by `has_cookie` */
    bool has_warned_of_client, has_warned_of_key;
    int peers_to_close; /* those with `must_close` */
    int peer_count;     /* the ranks, and the added peers' numbers that have ever been used */
    struct ferry_oob_peer *peers;
};

static inline bool ferry_oob_is_added_peer(const struct ferry_oob *oob, int peer)
{
    return peer >= oob->config.self.size;
}

/* ---- connect.c, with the lock held ---- */

/* FERRY_OK while a message of this type can still go to the peer, or come from it. */
int ferry_oob_check_peer(const struct ferry_oob *oob, int rank, enum ferry_message_type type,
                         uint64_t deadline);

/* Retries until there is a socket to send on. It releases the lock meanwhile. */
int ferry_oob_connect(struct ferry_oob *oob, int rank, enum ferry_message_type type, uint64_t deadline);

/* Waits on `changed`, on behalf of a message of that type. It may return early. */
void ferry_oob_await_change(struct ferry_oob *oob, enum ferry_message_type type, uint64_t deadline);

/* ---- The rest take the locks that they need ---- */

void ferry_oob_list_add(struct ferry_oob *oob);
void ferry_oob_list_remove(struct ferry_oob *oob);

/* A leader's deadline. It counts from the first arrival of such a message, as that sender's wait does. */
uint64_t ferry_oob_gather_deadline(struct ferry_oob *oob, const struct ferry_header *wanted);

/* Agrees on `status`, and tells all ranks where the others listen, when they knew only rank 0's address. */
int ferry_oob_exchange_addresses(struct ferry_oob *oob, int status, const struct ferry_address_list *mine);

/* ---- holds.c, with the lock held ---- */

/* Takes the descriptor of a socket that is being dropped, if this rank holds its peer. */
void ferry_holds_take_socket(struct ferry_oob *oob, struct ferry_sock *sock);
void ferry_holds_close(struct ferry_oob_peer *peer);

/* At an exit without a destroy. An aborted rank hangs up, and should then wait until it is not held. */
void ferry_holds_begin_exit(struct ferry_oob *oob);
bool ferry_holds_allow_exit(const struct ferry_oob *oob);

/* ---- inbox.c, with the lock held ---- */

#define FERRY_MAX_UNREAD ((uint64_t)1 << 20)
#define FERRY_MAX_UNREAD_BYTES ((uint64_t)4 << 30)

/* Takes the message. It fails only if the peer has broken the limit. */
int ferry_inbox_add(struct ferry_oob_peer *peer, struct ferry_message *message);

/* The oldest message of `wanted`'s type and tag, or NULL. The second also removes it. */
struct ferry_message *ferry_inbox_find(struct ferry_oob_peer *peer, const struct ferry_header *wanted);
struct ferry_message *ferry_inbox_take(struct ferry_oob_peer *peer, const struct ferry_header *wanted);

void ferry_inbox_clear(struct ferry_oob_peer *peer);

/* For the sender: takes room in the peer's inbox, and gives it back if the message is not sent. */
int ferry_inbox_reserve(struct ferry_oob_peer *peer, int rank, size_t bytes);
void ferry_inbox_cancel(struct ferry_oob_peer *peer, size_t bytes);

/* ---- socks.c, with the lock held ---- */

/* Changes what the control thread waits for on `fd`. Its events carry `what`. */
int ferry_socks_watch(struct ferry_oob *oob, int operation, int fd, uint32_t events, void *what);

/* For when a message to or from the peer is lost for want of memory, so that neither side waits for it. */
void ferry_socks_hang_up(struct ferry_oob *oob, int rank);

/* The peer must have a `sender`. Returns the message's number. */
uint64_t ferry_socks_enqueue(struct ferry_oob *oob, int rank, struct ferry_message *message);

/* As ferry_oob_post(). The message is NULL if there was no memory for it. */
void ferry_socks_post(struct ferry_oob *oob, int rank, struct ferry_message *message);

/* Posts FERRY_MESSAGE_ABORT or FERRY_MESSAGE_SPLIT_CANCEL. A socket that is assigned later gets them too. */
void ferry_socks_announce(struct ferry_oob *oob, int rank, enum ferry_message_type type);

/* Takes `fd`. The socket is assigned to a peer after its handshake, and ferry_sock_drop() frees it. */
int ferry_sock_add(struct ferry_oob *oob, int fd, struct ferry_sock **sock);
void ferry_sock_assign(struct ferry_oob *oob, struct ferry_sock *sock, int rank);

/* The rest is for the control thread. */

void ferry_sock_flush(struct ferry_oob *oob, struct ferry_sock *sock);

/* Returns the peer if this was its last socket, or else -1. */
int ferry_sock_drop(struct ferry_oob *oob, struct ferry_sock *sock);

/* Hangs up. A socket with undelivered messages lingers, and needs the second call until it is dropped. */
void ferry_sock_end(struct ferry_oob *oob, struct ferry_sock *sock);
void ferry_sock_linger(struct ferry_oob *oob, struct ferry_sock *sock);

#endif
