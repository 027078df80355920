#include "core/bootstrap/handshake.h"

#include <poll.h>

#include "core/bootstrap/oob_private.h"

enum code { ACCEPTED, WRONG_JOB, NOT_ADDED, TAKEN, BEING_TAKEN };

/* ---- The client ---- */

static int run_client(struct ferry_handshake_client *client, int fd, uint64_t deadline)
{
    int status = ferry_handshake_begin(client, fd);
    while (status == FERRY_OK) {
        status = ferry_handshake_advance(client, fd);
        if (status != FERRY_AGAIN)
            return status;
        status = ferry_socket_await(fd, POLLIN, deadline);
    }
    return status;
}

int ferry_handshake_connect(int fd, const struct ferry_identity *self, int peer, uint64_t deadline)
{
    struct ferry_handshake_client client = {.key = self->key,
                                            .creds = {.from = self->rank, .to = peer, .size = self->size}};
    const int status = run_client(&client, fd, deadline);
    if (status == FERRY_OK && client.response.code == BEING_TAKEN)
        return FERRY_AGAIN;
    if (status == FERRY_OK && client.response.code == TAKEN)
        return ferry_fail(FERRY_ERR_DENIED,
                          "this process's rank is taken: another has already joined with it");
    if (status == FERRY_OK && client.response.code != ACCEPTED)
        return ferry_fail(FERRY_ERR_DENIED, "its job has %d ranks, and this is rank %d of %d",
                          client.response.size, self->rank, self->size);
    return status;
}

int ferry_handshake_connect_added_peer(int fd, struct ferry_token own_secret,
                                       const struct ferry_added_peer_auth *auth, uint64_t deadline,
                                       uint64_t *remote_epoch)
{
    struct ferry_handshake_client client = {auth->secret, &own_secret,
                                            .creds = {.from = FERRY_ADDED_PEER, .epoch = auth->epoch}};
    const int status = run_client(&client, fd, deadline);
    if (status != FERRY_OK)
        return status;
    *remote_epoch = client.response.epoch;
    return client.response.code == ACCEPTED ? FERRY_OK : FERRY_AGAIN;
}

int ferry_handshake_confirm(int fd)
{
    return ferry_socket_send(fd, "", 1, -1) == 1 ? FERRY_OK : ferry_fail(FERRY_ERR_PEER_GONE, "it hung up");
}

/* ---- The listener, which never blocks ---- */

/* The limit for sockets with no cookie. Those with one may be as many, plus one for each peer. */
enum { MOST_UNAUTHENTICATED = 128 };

static void warn_once(struct ferry_oob *oob, const char *what)
{
    ferry_log(oob->has_warned_of_client ? FERRY_LOG_DEBUG : FERRY_LOG_WARN, "rank %d %s: %s",
              oob->config.self.rank, what, ferry_last_error());
    oob->has_warned_of_client = true;
}

static void drop_oldest_unauthenticated(struct ferry_oob *oob, bool has_cookie)
{
    struct ferry_sock *oldest = NULL;
    for (struct ferry_sock *sock = oob->socks; sock; sock = sock->next)
        if (sock->peer < 0 && sock->unconfirmed_peer < 0 && sock->has_cookie == has_cookie)
            oldest = sock;
    if (oldest)
        ferry_sock_drop(oob, oldest);
}

bool ferry_handshake_accept(struct ferry_oob *oob, int listener)
{
    struct ferry_sock *sock = NULL;
    int fd = -1;
    int status = ferry_socket_accept(listener, &fd);
    if (status == FERRY_AGAIN)
        return true;
    if (status != FERRY_OK || oob->unauthenticated[false] >= MOST_UNAUTHENTICATED)
        drop_oldest_unauthenticated(oob, oob->unauthenticated[false] == 0);
    if (oob->unauthenticated[true] >= oob->peer_count + MOST_UNAUTHENTICATED)
        drop_oldest_unauthenticated(oob, true);
    if (status == FERRY_OK)
        status = ferry_sock_add(oob, fd, &sock);
    if (status != FERRY_OK) {
        warn_once(oob, "cannot accept a connection yet");
        return false;
    }
    oob->unauthenticated[false]++;
    const bool has_name = !ferry_token_equal(oob->config.job_name, (struct ferry_token){{0, 0}});
    status = has_name ? ferry_handshake_greet_as(&sock->handshake, fd, oob->config.job_name)
                      : ferry_handshake_greet(&sock->handshake, fd);
    if (status != FERRY_OK)
        ferry_sock_drop(oob, sock);
    return true;
}

/* It drops no socket, since it does not run on the control thread. A client that it turns away comes again.
 */
void ferry_oob_adopt(struct ferry_oob *oob, int fd)
{
    struct ferry_sock *sock = NULL;
    pthread_mutex_lock(&oob->lock);
    if (oob->unauthenticated[true] >= oob->peer_count + MOST_UNAUTHENTICATED) {
        ferry_close(&fd);
    } else if (ferry_sock_add(oob, fd, &sock) == FERRY_OK) {
        sock->has_cookie = true;
        oob->unauthenticated[true]++;
        if (ferry_handshake_greet(&sock->handshake, fd) != FERRY_OK)
            shutdown(fd, SHUT_RDWR);
    }
    pthread_mutex_unlock(&oob->lock);
}

static int read_credentials(struct ferry_oob *oob, struct ferry_sock *sock)
{
    const int status = ferry_handshake_read(&sock->handshake, sock->framer.fd);
    const bool has_added_peers = oob->peer_count > oob->config.self.size;
    if (!sock->has_cookie) {
        sock->has_cookie =
            ferry_handshake_has_cookie(&sock->handshake, oob->config.self.key) ||
            (has_added_peers && ferry_handshake_has_cookie(&sock->handshake, oob->config.secret));
        oob->unauthenticated[false]--;
        oob->unauthenticated[sock->has_cookie]++;
    }
    return status;
}

static int respond(const struct ferry_sock *sock, struct ferry_token key, struct ferry_response response)
{
    return ferry_handshake_respond(&sock->handshake, sock->framer.fd, key, response);
}

static enum code judge(const struct ferry_oob *oob, const struct ferry_credentials *creds)
{
    const struct ferry_identity *self = &oob->config.self;
    if (creds->size != self->size || creds->to != self->rank || creds->from < 0 || creds->from >= self->size)
        return WRONG_JOB;
    if (!oob->config.refuses_second_claims)
        return ACCEPTED;
    const struct ferry_oob_peer *peer = &oob->peers[creds->from];
    /* An id serves one start, and a rank leaves its bootstrap root as soon as it has its answer. */
    if (peer->socks || (peer->gone && !oob->config.awaits_listeners))
        return TAKEN;
    /* An unconfirmed claim may be an earlier attempt of the same process, which has given it up. */
    return peer->unconfirmed > 0 ? BEING_TAKEN : ACCEPTED;
}

/* A rendezvous says this even after it has warned of other clients, since most likely it is a real rank. */
static int report_wrong_key(struct ferry_oob *oob, int claimed)
{
    ferry_log(oob->has_warned_of_key ? FERRY_LOG_DEBUG : FERRY_LOG_WARN,
              "rank %d refused a connection from what claims to be rank %d, and keeps waiting: %s; %s",
              oob->config.self.rank, claimed, ferry_last_error(), oob->config.key_advice);
    oob->has_warned_of_key = true;
    return FERRY_ERR_PEER_GONE;
}

static int accept_rank(struct ferry_oob *oob, struct ferry_sock *sock)
{
    const struct ferry_identity *self = &oob->config.self;
    const struct ferry_credentials *creds = &sock->handshake.creds;
    const enum code code = judge(oob, creds);
    const int status = respond(sock, self->key, (struct ferry_response){(int32_t)code, .size = self->size});
    if (status == FERRY_ERR_DENIED && oob->config.key_advice)
        return report_wrong_key(oob, creds->from);
    if (status != FERRY_OK)
        return status;
    if (code == WRONG_JOB)
        return ferry_fail(FERRY_ERR_DENIED, "it is rank %d of %d, and this job has %d", creds->from,
                          creds->size, self->size);
    if (code != ACCEPTED)
        return ferry_fail(code == TAKEN ? FERRY_ERR_DENIED : FERRY_ERR_PEER_GONE, "its rank is taken");
    sock->unconfirmed_peer = creds->from;
    oob->peers[creds->from].unconfirmed++;
    return FERRY_OK;
}

static int accept_added_peer(struct ferry_oob *oob, struct ferry_sock *sock)
{
    const struct ferry_credentials *creds = &sock->handshake.creds;
    for (int peer = oob->config.self.size; peer < oob->peer_count; peer++) {
        struct ferry_added_peer_auth *auth = &oob->peers[peer].auth;
        if (oob->peers[peer].gone || (auth->remote_epoch != 0 && auth->remote_epoch != creds->epoch) ||
            !ferry_handshake_is_from(&sock->handshake, auth->secret))
            continue;
        const int status =
            respond(sock, oob->config.secret, (struct ferry_response){ACCEPTED, .epoch = auth->epoch});
        if (status == FERRY_OK) {
            auth->remote_epoch = creds->epoch;
            ferry_sock_assign(oob, sock, peer);
        }
        return status;
    }
    const int status = respond(sock, oob->config.secret, (struct ferry_response){.code = NOT_ADDED});
    return status == FERRY_OK ? ferry_fail(FERRY_ERR_PEER_GONE, "it has not been added") : status;
}

static int read_confirmation(struct ferry_oob *oob, struct ferry_sock *sock)
{
    const ssize_t moved = ferry_socket_receive(sock->framer.fd, &(char){0}, 1, NULL);
    if (moved < 0)
        return (int)moved;
    oob->peers[sock->unconfirmed_peer].unconfirmed--;
    ferry_sock_assign(oob, sock, sock->unconfirmed_peer);
    sock->unconfirmed_peer = -1;
    return FERRY_OK;
}

int ferry_handshake_continue(struct ferry_oob *oob, struct ferry_sock *sock)
{
    if (sock->unconfirmed_peer >= 0)
        return read_confirmation(oob, sock);
    int status = read_credentials(oob, sock);
    if (status == FERRY_OK)
        status = sock->handshake.creds.from == FERRY_ADDED_PEER ? accept_added_peer(oob, sock)
                                                                : accept_rank(oob, sock);
    if (status == FERRY_OK)
        oob->unauthenticated[sock->has_cookie]--;
    if (status == FERRY_ERR_DENIED)
        warn_once(oob, "refused a connection");
    return status;
}
