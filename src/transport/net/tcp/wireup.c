/*
 * Makes an endpoint's socket. The target of the first link opens a port for that one peer, and sends it an
 * offer over the control socket. The poster connects, both pass the handshake, and the port is closed again.
 * If the two ranks have both made an offer, either may connect. The context with the lower id closes its own
 * port before it does, so only one of the two connections passes the handshake.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#include "base/handshake.h"
#include "base/settings.h"
#include "base/shortage.h"
#include "transport/net/tcp/ep.h"

struct offer {
    struct ferry_address address;
    struct ferry_token nonce; /* makes the key one that fits only this port */
};

/* A newcomer displaces the oldest client that has shown no cookie. */
enum { MAX_CLIENTS = 16 };

/* Strangers can displace a peer before its cookie has arrived. It then connects again. */
enum { MAX_ATTEMPTS = 64 };

struct ferry_tcp_wireup {
    int listener; /* or -1, as are the other descriptors */
    struct offer own_offer;
    struct ferry_token own_key;
    uint64_t accepted;
    struct client {
        int fd;
        uint64_t number;
        struct ferry_handshake_server handshake;
    } clients[MAX_CLIENTS];

    int fd; /* to the peer's port */
    bool is_connected;
    unsigned attempts;
    struct ferry_address peers_address;
    struct ferry_handshake_client handshake;
};

/* Negative if the peer's id is the higher one, and 0 if the context is its own peer. */
static int compare_ids(const struct ferry_tcp_ep *ep)
{
    const struct ferry_token *own = &ferry_tcp_ctx_of(ep)->id;
    return memcmp(own, ep->am.address, MIN(sizeof(*own), ep->am.address_bytes));
}

static int begin(struct ferry_tcp_ep *ep, struct ferry_route *route)
{
    const struct ferry_transport_host *host = &ep->am.ctx->iface->host;
    const int status = host->find_route(host->context, ep->am.rank, route);
    if (status != FERRY_OK || ep->wireup)
        return status;
    ep->wireup = calloc(1, sizeof(*ep->wireup));
    if (!ep->wireup)
        return ferry_fail_memory("a connection");
    ep->wireup->listener = ep->wireup->fd = -1;
    for (int i = 0; i < MAX_CLIENTS; i++)
        ep->wireup->clients[i].fd = -1;
    return FERRY_OK;
}

static struct ferry_token key_of(const struct ferry_route *route, const struct offer *offer)
{
    return ferry_token_mac(route->key, &offer->nonce, sizeof(offer->nonce));
}

static void stop_listening(struct ferry_tcp_ep *ep)
{
    ferry_tcp_close_socket(ep, &ep->wireup->listener);
    for (int i = 0; i < MAX_CLIENTS; i++)
        ferry_tcp_close_socket(ep, &ep->wireup->clients[i].fd);
}

void ferry_tcp_wireup_end(struct ferry_tcp_ep *ep)
{
    if (!ep->wireup)
        return;
    stop_listening(ep);
    ferry_tcp_close_socket(ep, &ep->wireup->fd);
    free(ep->wireup);
    ep->wireup = NULL;
}

/* A context that is its own peer writes to the socket that it has connected, and reads the accepted one. */
static void adopt(struct ferry_tcp_ep *ep, int *fd, bool is_accepted)
{
    const bool is_own_peer = compare_ids(ep) == 0;
    if (is_accepted || !is_own_peer)
        ep->in_fd = *fd;
    if (!is_accepted || !is_own_peer)
        ep->out_fd = *fd;
    ferry_socket_keep_alive(*fd, ferry_options_keepalive_ns(ep->am.ctx->iface->host.options));
    ferry_descriptors_make_room(*fd);
    *fd = -1;
}

static int fail_if(struct ferry_tcp_ep *ep, int status)
{
    if (status != FERRY_OK)
        ferry_tcp_fail(ep, status);
    return ferry_error_raise(&ep->am.failure);
}

/* ---- The target ---- */

static int open_port(struct ferry_tcp_ep *ep)
{
    const struct ferry_address *named = &ferry_tcp_ctx_of(ep)->named;
    struct ferry_route route;
    int status = begin(ep, &route);
    if (status != FERRY_OK)
        return status;
    struct ferry_tcp_wireup *wireup = ep->wireup;
    wireup->own_offer.address = named->length > 0 ? *named : route.local;
    status = ferry_token_random(&wireup->own_offer.nonce);
    wireup->own_key = key_of(&route, &wireup->own_offer);
    if (status == FERRY_OK)
        status = ferry_socket_listen(&wireup->own_offer.address, &wireup->listener);
    return status == FERRY_OK ? ferry_tcp_watch(ep, EPOLL_CTL_ADD, wireup->listener, EPOLLIN) : status;
}

int ferry_tcp_listen(struct ferry_am_ep *am, struct ferry_blob *offer)
{
    struct ferry_tcp_ep *ep = (struct ferry_tcp_ep *)am;
    const int status = fail_if(ep, ep->wireup || ep->in_fd >= 0 ? FERRY_OK : open_port(ep));
    if (status != FERRY_OK || !ep->wireup || ep->wireup->listener < 0)
        return status;
    return ferry_blob_append(offer, &ep->wireup->own_offer, sizeof(struct offer));
}

static struct client *place_for_client(struct ferry_tcp_wireup *wireup)
{
    struct client *best = NULL;
    uint64_t lowest = UINT64_MAX;
    for (struct client *client = wireup->clients; client < wireup->clients + MAX_CLIENTS; client++) {
        const uint64_t has_cookie = ferry_handshake_has_cookie(&client->handshake, wireup->own_key);
        const uint64_t claim = client->fd < 0 ? 0 : has_cookie << 63 | client->number;
        best = claim <= lowest ? client : best;
        lowest = MIN(claim, lowest);
    }
    return best;
}

/* A peer whose socket is closed here connects again. */
static int accept_client(struct ferry_tcp_ep *ep)
{
    int fd = -1;
    int status;
    FERRY_RETRY(status, ferry_socket_accept(ep->wireup->listener, &fd));
    if (status != FERRY_OK)
        return status == FERRY_AGAIN ? FERRY_OK : status;
    struct client *client = place_for_client(ep->wireup);
    ferry_tcp_close_socket(ep, &client->fd);
    client->fd = fd;
    client->number = ++ep->wireup->accepted;
    if (ferry_handshake_greet(&client->handshake, fd) != FERRY_OK ||
        ferry_tcp_watch(ep, EPOLL_CTL_ADD, fd, EPOLLIN) != FERRY_OK)
        ferry_close(&client->fd);
    return FERRY_OK;
}

static int advance_listener(struct ferry_tcp_ep *ep)
{
    struct ferry_tcp_wireup *wireup = ep->wireup;
    for (struct client *client = wireup->clients; client < wireup->clients + MAX_CLIENTS; client++) {
        int status = client->fd >= 0 ? ferry_handshake_read(&client->handshake, client->fd) : FERRY_AGAIN;
        if (status == FERRY_OK)
            status = ferry_handshake_respond(&client->handshake, client->fd, wireup->own_key,
                                             (struct ferry_response){.code = 0});
        if (status == FERRY_OK) {
            adopt(ep, &client->fd, true);
            stop_listening(ep);
            return FERRY_OK;
        }
        if (status != FERRY_AGAIN) {
            ferry_log(FERRY_LOG_DEBUG, "tcp: refused a connection: %s", ferry_last_error());
            ferry_tcp_close_socket(ep, &client->fd);
        }
    }
    return accept_client(ep);
}

/* ---- The poster ---- */

static int attempt(struct ferry_tcp_ep *ep)
{
    struct ferry_tcp_wireup *wireup = ep->wireup;
    ferry_tcp_close_socket(ep, &wireup->fd);
    wireup->is_connected = false;
    wireup->attempts++;
    const int status = ferry_socket_begin_connect(&wireup->peers_address, &wireup->fd);
    return status == FERRY_OK ? ferry_tcp_watch(ep, EPOLL_CTL_ADD, wireup->fd, EPOLLOUT) : status;
}

/* That a port refuses does not show that its rank has exited. The control socket tells that. */
static int explain(int status)
{
    return status == FERRY_ERR_PEER_GONE || status == FERRY_ERR_TIMEOUT ? FERRY_ERR_SYSTEM : status;
}

/* The peer may have closed its port in order to connect to this context's. */
static int unless_peer_may_connect(struct ferry_tcp_ep *ep, int status)
{
    if (status == FERRY_OK || ep->wireup->listener < 0 || compare_ids(ep) == 0)
        return status;
    ferry_log(FERRY_LOG_DEBUG, "tcp: waiting for rank %d to connect: %s", ep->am.rank, ferry_last_error());
    ferry_tcp_close_socket(ep, &ep->wireup->fd);
    return FERRY_OK;
}

static int take_offer(struct ferry_tcp_ep *ep, struct ferry_packed packed)
{
    struct offer offer = {.address.length = 0};
    struct ferry_route route;
    if (packed.bytes == sizeof(offer))
        memcpy(&offer, packed.data, sizeof(offer));
    if (offer.address.any.sa_family != AF_INET && offer.address.any.sa_family != AF_INET6)
        return ferry_fail(FERRY_ERR_REMOTE, "that rank has offered no port");
    const int status = begin(ep, &route);
    if (status != FERRY_OK)
        return status;
    if (compare_ids(ep) < 0)
        stop_listening(ep);
    ep->wireup->peers_address = offer.address;
    ep->wireup->handshake.key = key_of(&route, &offer);
    return unless_peer_may_connect(ep, attempt(ep));
}

int ferry_tcp_connect(struct ferry_am_ep *am, struct ferry_packed offer)
{
    struct ferry_tcp_ep *ep = (struct ferry_tcp_ep *)am;
    /* With no offer of its own, the peer is connecting to this context's port already. */
    const bool is_settled = ep->out_fd >= 0 || (ep->wireup && (ep->wireup->fd >= 0 || offer.bytes == 0));
    return fail_if(ep, is_settled ? FERRY_OK : explain(take_offer(ep, offer)));
}

static int advance_client(struct ferry_tcp_ep *ep)
{
    struct ferry_tcp_wireup *wireup = ep->wireup;
    int status = FERRY_OK;
    if (!wireup->is_connected) {
        status = ferry_socket_finish_connect(&wireup->peers_address, wireup->fd);
        if (status != FERRY_OK)
            return status == FERRY_AGAIN ? FERRY_OK : status;
        wireup->is_connected = true;
        status = ferry_tcp_watch(ep, EPOLL_CTL_MOD, wireup->fd, EPOLLIN);
        if (status == FERRY_OK)
            status = ferry_handshake_begin(&wireup->handshake, wireup->fd);
    }
    if (status == FERRY_OK)
        status = ferry_handshake_advance(&wireup->handshake, wireup->fd);
    if (status == FERRY_OK)
        adopt(ep, &wireup->fd, false);
    if (status == FERRY_OK || status == FERRY_AGAIN)
        return FERRY_OK;
    if (status == FERRY_ERR_PEER_GONE && wireup->attempts < MAX_ATTEMPTS)
        return attempt(ep);
    return ferry_fail(status, "no handshake with %s: %s", ferry_address_show(&wireup->peers_address).text,
                      ferry_last_error());
}

void ferry_tcp_wireup_advance(struct ferry_tcp_ep *ep)
{
    int status = ep->wireup->listener >= 0 ? advance_listener(ep) : FERRY_OK;
    if (status == FERRY_OK && ep->wireup->fd >= 0 && ep->out_fd < 0)
        status = unless_peer_may_connect(ep, advance_client(ep));
    if (fail_if(ep, explain(status)) != FERRY_OK || ep->in_fd < 0 || ep->out_fd < 0)
        return;
    ferry_tcp_wireup_end(ep);
    ferry_tcp_resume_sending(ep);
}
