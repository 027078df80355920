/*
 * The tcp back end. An endpoint has one socket, which carries the messages of all links between two contexts,
 * in both directions. wireup.c makes the socket, send.c writes it, and receive.c reads it.
 */
#ifndef FERRY_TRANSPORT_NET_TCP_EP_H
#define FERRY_TRANSPORT_NET_TCP_EP_H

#include "transport/net/am/backend.h"
#include "transport/net/route.h"

enum { FERRY_TCP_PACKED_BYTES = 32 << 10, FERRY_TCP_MAX_PAYLOAD = 1 << 20 };

/* What precedes each payload on the socket. */
struct ferry_tcp_frame {
    struct ferry_am_header header;
    uint64_t bytes;
};

struct ferry_tcp_ctx {
    struct ferry_am_ctx am;
    struct ferry_token id; /* its address, as far as the active messages know */
    char nic[64];
    struct ferry_address named;  /* that of an interface which the user has chosen, or none */
    struct ferry_tcp_ep *unsent; /* the endpoints with messages for a socket that has room */
    /* The endpoint that had the last messages, and how many reads in a row were its alone. */
    struct ferry_tcp_ep *last_read;
    unsigned streak;
    bool reads_directly; /* that endpoint's socket, which is then not in the epoll set */
    unsigned polls;      /* of that socket, since the last one of all others */
};

struct ferry_tcp_ep {
    struct ferry_am_ep am;
    /* -1 until the handshake is over. They differ only where a context is its own peer. */
    int in_fd, out_fd;
    struct ferry_tcp_wireup *wireup; /* while the socket is being made */

    /* A ring of messages. Each link has a window, which limits how far the ring grows. */
    struct ferry_tcp_message *queue;
    size_t capacity, head, tail;
    size_t sent;        /* bytes of the first message */
    uint64_t send_ns;   /* when to send at the latest; 0 for at once */
    unsigned lone_acks; /* since a delayed ACK last had company */
    bool is_listed;     /* in `unsent` */
    bool is_full;       /* the socket took less than it was given */
    bool is_hung_up;    /* a send has found that, and the reader will too */
    struct ferry_tcp_ep *next_unsent;

    char *buffer;
    size_t buffered;
    struct ferry_tcp_frame placing; /* a message whose payload goes from the socket straight to its place */
    uint64_t missing;               /* bytes of that */
    bool expects_long;              /* so a read takes little into the buffer */
};

static inline struct ferry_tcp_ctx *ferry_tcp_ctx_of(const struct ferry_tcp_ep *ep)
{
    return (struct ferry_tcp_ctx *)ep->am.ctx;
}

/* ---- ep.c ---- */

/* Has epoll report the events for the endpoint. `operation` is epoll_ctl()'s. */
int ferry_tcp_watch(struct ferry_tcp_ep *ep, int operation, int fd, uint32_t events);

/* Closes a socket that may be watched, unless it is -1. */
void ferry_tcp_close_socket(struct ferry_tcp_ep *ep, int *fd);

/* Notes whose socket alone was ready, or NULL for none or several. A long streak turns `reads_directly` on.
 */
void ferry_tcp_note_reader(struct ferry_tcp_ctx *ctx, struct ferry_tcp_ep *ep);

int ferry_tcp_open_ep(struct ferry_am_ep *am);
void ferry_tcp_close_ep(struct ferry_am_ep *am);

/* Fails the endpoint for the reason in ferry_last_error(), and closes it. */
void ferry_tcp_fail(struct ferry_tcp_ep *ep, int status);

/* The same for an errno value of its socket, where 0 stands for the end of the stream. */
void ferry_tcp_fail_socket(struct ferry_tcp_ep *ep, int error);

/* ---- wireup.c ---- */

int ferry_tcp_listen(struct ferry_am_ep *am, struct ferry_blob *offer);
int ferry_tcp_connect(struct ferry_am_ep *am, struct ferry_packed offer);
void ferry_tcp_wireup_advance(struct ferry_tcp_ep *ep);
void ferry_tcp_wireup_end(struct ferry_tcp_ep *ep);

/* ---- send.c ---- */

int ferry_tcp_send(struct ferry_am_ep *am, const struct ferry_am_header *header,
                   struct ferry_am_segment payload, struct ferry_am_request *request);

int ferry_tcp_grow_queue(struct ferry_tcp_ep *ep);

/* Writes to each socket whose messages are due. Returns whether anything moved. */
bool ferry_tcp_flush(struct ferry_tcp_ctx *ctx);

/* For when the socket has been made, or has room again. */
void ferry_tcp_resume_sending(struct ferry_tcp_ep *ep);

/* For an endpoint that has failed. Its links have that as their reason, and get their requests back. */
void ferry_tcp_drop_queue(struct ferry_tcp_ep *ep);

/* ---- receive.c ---- */

enum { FERRY_TCP_BUFFER_BYTES = 64 << 10 };

/* Reads a turn's worth, and applies what has arrived. Returns whether anything moved. */
bool ferry_tcp_receive(struct ferry_tcp_ep *ep);

#endif
