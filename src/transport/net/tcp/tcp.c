/* The tcp transport: its context, the polling of its sockets, and its tables. It needs no library. */
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>

#include "base/interface.h"
#include "base/text.h"
#include "transport/net/nics.h"
#include "transport/net/tcp/ep.h"

/*
 * Epoll costs a message a second system call, and a callback in the kernel. So while one peer does all the
 * talking, its socket is read directly, and the others get their turn after this many polls.
 */
enum { DIRECT_POLLS = 7 };

enum { MAX_EVENTS = 64 };

/* ---- Polling ---- */

static bool serve_event(struct ferry_tcp_ep *ep, uint32_t events)
{
    if (ep->wireup) {
        ferry_tcp_wireup_advance(ep);
        return true;
    }
    if (events & EPOLLOUT)
        ferry_tcp_resume_sending(ep);
    return ep->in_fd >= 0 && events != EPOLLOUT && ferry_tcp_receive(ep);
}

static bool poll_all(struct ferry_tcp_ctx *ctx)
{
    struct epoll_event events[MAX_EVENTS];
    const int count = epoll_wait(ctx->am.thread.events, events, MAX_EVENTS, 0);
    bool moved = false;
    ctx->polls = 0;
    for (int i = 0; i < count; i++) {
        struct ferry_tcp_ep *ep = events[i].data.ptr;
        moved |= serve_event(ep, events[i].events);
        ferry_tcp_note_reader(ctx, count == 1 && ep->in_fd >= 0 && !ep->wireup ? ep : NULL);
    }
    return moved;
}

static bool progress(struct ferry_progress_thread *thread)
{
    struct ferry_tcp_ctx *ctx = (struct ferry_tcp_ctx *)thread;
    const bool has_sent = ferry_tcp_flush(ctx);
    if (!ctx->reads_directly || ++ctx->polls > DIRECT_POLLS)
        return poll_all(ctx) || has_sent;
    return ferry_tcp_receive(ctx->last_read) || has_sent;
}

/* A link that has failed waits for a short time to learn why, so a busy thread wakes up now and then. */
static uint64_t arm(struct ferry_progress_thread *thread)
{
    struct ferry_tcp_ctx *ctx = (struct ferry_tcp_ctx *)thread;
    ferry_tcp_note_reader(ctx, NULL);
    return ctx->unsent ? 0 : thread->busy ? 10 * FERRY_MS : 60 * FERRY_SECOND;
}

/* ---- The context ---- */

/* A filter in FERRY_NIC is about RDMA devices. Without a name, each peer is reached as its control socket is.
 */
static int choose_interface(struct ferry_tcp_ctx *ctx, const struct ferry_transport_host *host)
{
    char filter[sizeof(ctx->nic) + 1] = "=";
    if (!ferry_pick_nic(host, ferry_is_filter(host->options->nic) ? "" : host->options->nic, filter + 1,
                        sizeof(filter) - 1)) {
        snprintf(ctx->nic, sizeof(ctx->nic), "the control socket's interface");
        return FERRY_OK;
    }
    const int status = ferry_address_of_interface(filter, &ctx->named, ctx->nic, sizeof(ctx->nic));
    return status == FERRY_ERR_ARGUMENT
               ? ferry_fail(FERRY_ERR_UNSUPPORTED,
                            "\"%s\" is no network interface with an address; see FERRY_NIC", filter + 1)
               : status;
}

static int open_ctx(struct ferry_am_ctx *am)
{
    struct ferry_tcp_ctx *ctx = (struct ferry_tcp_ctx *)am;
    struct ferry_am_iface *iface = am->iface;
    int status = choose_interface(ctx, &iface->host);
    if (status == FERRY_OK)
        status = ferry_token_random(&ctx->id);
    if (status != FERRY_OK)
        return status;
    am->thread.events = FERRY_CLOSE_ON_FORK(epoll_create1(EPOLL_CLOEXEC));
    if (am->thread.events < 0)
        return ferry_fail_errno("cannot make an epoll set");
    am->nic = ctx->nic;
    am->address = &ctx->id;
    am->address_bytes = sizeof(ctx->id);
    iface->traits = (struct ferry_am_traits){.name = "TCP", .max_payload = FERRY_TCP_MAX_PAYLOAD};
    iface->does_adds = iface->host.options->nic_atomics != 0;
    ferry_error_keep(&iface->not_direct, ferry_fail(FERRY_ERR_UNSUPPORTED, "sockets do not reach it"));
    snprintf(iface->state.description, sizeof(iface->state.description), "sockets on %s", ctx->nic);
    return FERRY_OK;
}

static void close_ctx(struct ferry_am_ctx *am)
{
    ferry_close(&am->thread.events);
}

/* ---- The tables ---- */

static const struct ferry_am_backend backend = {
    .ctx_bytes = sizeof(struct ferry_tcp_ctx),
    .ep_bytes = sizeof(struct ferry_tcp_ep),
    .thread_names = {"ferry-tcp"},
    .mismatch_advice = "they need the same Ferry",
    .packed_bytes = FERRY_TCP_PACKED_BYTES,
    .is_ordered = true,
    .open = open_ctx,
    .close = close_ctx,
    .polling = {progress, arm},
    .open_ep = ferry_tcp_open_ep,
    .close_ep = ferry_tcp_close_ep,
    .send = ferry_tcp_send,
    .listen = ferry_tcp_listen,
    .connect = ferry_tcp_connect,
};

static int start(const struct ferry_transport_host *host, void **state)
{
    return ferry_am_start(&backend, host, NULL, state);
}

const struct ferry_transport ferry_tcp_transport = {
    .name = "tcp", .capabilities = FERRY_CAP_ORDERED | FERRY_CAP_GPU_MEMORY, .start = start, FERRY_AM_CALLS};
