/* An endpoint's beginning and end, and its sockets' entries in the context's epoll set. */
#include "transport/net/tcp/ep.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>

enum { DIRECT_STREAK = 16 };

int ferry_tcp_watch(struct ferry_tcp_ep *ep, int operation, int fd, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.ptr = ep};
    return epoll_ctl(ep->am.ctx->thread.events, operation, fd, &event) == 0
               ? FERRY_OK
               : ferry_fail_errno("cannot watch a socket");
}

/* Closing alone would leave it in the set while a child that is about to exec holds a copy. */
void ferry_tcp_close_socket(struct ferry_tcp_ep *ep, int *fd)
{
    if (*fd >= 0)
        epoll_ctl(ep->am.ctx->thread.events, EPOLL_CTL_DEL, *fd, NULL);
    ferry_close(fd);
}

void ferry_tcp_note_reader(struct ferry_tcp_ctx *ctx, struct ferry_tcp_ep *ep)
{
    struct ferry_tcp_ep *last = ctx->last_read;
    const bool was_direct = ctx->reads_directly;
    ctx->last_read = ep;
    ctx->streak = ep && ep == last && !ep->is_full ? ctx->streak + 1 : 0;
    ctx->reads_directly = ctx->streak >= DIRECT_STREAK;
    if (ctx->reads_directly == was_direct)
        return;
    const int status =
        ferry_tcp_watch(last, was_direct ? EPOLL_CTL_ADD : EPOLL_CTL_DEL, last->in_fd, EPOLLIN);
    if (status != FERRY_OK)
        ferry_tcp_fail(last, status);
}

int ferry_tcp_open_ep(struct ferry_am_ep *am)
{
    struct ferry_tcp_ep *ep = (struct ferry_tcp_ep *)am;
    ep->in_fd = ep->out_fd = -1;
    ep->buffer = malloc(FERRY_TCP_BUFFER_BYTES);
    const int status = ep->buffer ? ferry_tcp_grow_queue(ep) : ferry_fail_memory("a socket's buffer");
    if (status != FERRY_OK)
        free(ep->buffer);
    return status;
}

/* Afterwards the endpoint touches no memory of its links. It may be called twice. */
static void disconnect(struct ferry_tcp_ep *ep)
{
    struct ferry_tcp_ctx *ctx = ferry_tcp_ctx_of(ep);
    ferry_tcp_wireup_end(ep);
    if (ep->out_fd == ep->in_fd)
        ep->out_fd = -1;
    ferry_tcp_close_socket(ep, &ep->in_fd);
    ferry_tcp_close_socket(ep, &ep->out_fd);
    ferry_tcp_drop_queue(ep);
    if (ctx->last_read == ep) {
        ctx->last_read = NULL;
        ctx->reads_directly = false;
    }
}

void ferry_tcp_close_ep(struct ferry_am_ep *am)
{
    struct ferry_tcp_ep *ep = (struct ferry_tcp_ep *)am;
    ferry_am_ep_fail(am, ferry_fail(FERRY_ERR_CLOSED, "the connection to rank %d was closed", am->rank));
    disconnect(ep);
    free(ep->buffer);
}

void ferry_tcp_fail(struct ferry_tcp_ep *ep, int status)
{
    ferry_am_ep_fail(&ep->am, ferry_fail(status, "the connection to rank %d over %s has failed: %s",
                                         ep->am.rank, ep->am.ctx->nic, ferry_last_error()));
    /* The peer sees only that this rank has hung up. */
    ferry_log(status == FERRY_ERR_PEER_GONE ? FERRY_LOG_DEBUG : FERRY_LOG_WARN, "%s", ferry_last_error());
    disconnect(ep);
}

void ferry_tcp_fail_socket(struct ferry_tcp_ep *ep, int error)
{
    errno = error;
    if (error == 0 || error == ECONNRESET || error == EPIPE)
        ferry_tcp_fail(ep, ferry_fail(FERRY_ERR_PEER_GONE, "that rank has hung up"));
    else
        ferry_tcp_fail(ep, ferry_fail_errno("%s", error == EFAULT ? "a region's memory cannot be accessed"
                                                                  : "the socket has an error"));
}
