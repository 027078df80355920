/* Accepts connections, and runs the listener's side of their handshakes. */
#include "core/bootstrap/socks.h"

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

bool ferry_admission_accept(struct ferry_oob *oob, int listener)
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
    if (ferry_handshake_send_hello(fd, &sock->state) != FERRY_OK)
        ferry_sock_drop(oob, sock);
    return true;
}

static int accept_added_peer(struct ferry_oob *oob, const struct ferry_sock *sock, int *peer)
{
    struct ferry_added_peer_auth *auth = NULL;
    for (int i = oob->config.self.size; i < oob->peer_count && !auth; i++)
        if (!oob->peers[i].gone && ferry_handshake_is_from(&sock->state, &oob->peers[i].auth)) {
            auth = &oob->peers[i].auth;
            *peer = i;
        }
    int status = ferry_handshake_accept_added_peer(sock->framer.fd, &sock->state, oob->config.secret, auth);
    if (status == FERRY_OK && auth)
        auth->remote_epoch = sock->state.credentials.epoch;
    return status;
}

static void check_cookie(struct ferry_oob *oob, struct ferry_sock *sock)
{
    const struct ferry_oob_config *config = &oob->config;
    const bool has_added_peers = oob->peer_count > config->self.size;
    if (sock->has_cookie)
        return;
    sock->has_cookie = ferry_handshake_has_cookie(&sock->state, config->self.key) ||
                       (has_added_peers && ferry_handshake_has_cookie(&sock->state, config->secret));
    oob->unauthenticated[false]--;
    oob->unauthenticated[sock->has_cookie]++;
}

static int identify(struct ferry_oob *oob, struct ferry_sock *sock)
{
    int status = ferry_handshake_read_credentials(sock->framer.fd, &sock->state);
    int peer = sock->state.credentials.from;
    check_cookie(oob, sock);
    if (status == FERRY_OK)
        status = peer == FERRY_ADDED_PEER
                     ? accept_added_peer(oob, sock, &peer)
                     : ferry_handshake_accept(sock->framer.fd, &sock->state, &oob->config.self);
    if (status == FERRY_ERR_DENIED)
        warn_once(oob, "refused a connection");
    if (status != FERRY_OK)
        return status;
    oob->unauthenticated[sock->has_cookie]--;
    if (ferry_oob_is_added_peer(oob, peer)) {
        ferry_sock_assign(oob, sock, peer);
    } else {
        sock->unconfirmed_peer = peer;
        oob->peers[peer].unconfirmed++;
    }
    return FERRY_OK;
}

static int read_confirmation(struct ferry_oob *oob, struct ferry_sock *sock)
{
    const int status = ferry_handshake_read_confirmation(sock->framer.fd);
    if (status == FERRY_OK) {
        oob->peers[sock->unconfirmed_peer].unconfirmed--;
        ferry_sock_assign(oob, sock, sock->unconfirmed_peer);
        sock->unconfirmed_peer = -1;
    }
    return status;
}

int ferry_admission_continue(struct ferry_oob *oob, struct ferry_sock *sock)
{
    return sock->unconfirmed_peer >= 0 ? read_confirmation(oob, sock) : identify(oob, sock);
}
