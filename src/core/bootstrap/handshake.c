#include "core/bootstrap/handshake.h"

#include <string.h>

#include "core/bootstrap/oob_private.h"

static const struct ferry_hello own_hello = {.magic = {'F', 'E', 'R', 'Y'},
                                             .version = FERRY_PROTOCOL_VERSION};

enum code { ACCEPTED, WRONG_KEY, WRONG_JOB, NOT_ADDED };

struct response {
    int32_t code, size;
    struct ferry_token proof;
    uint64_t epoch;
};

enum { THROUGH_COOKIE_BYTES = offsetof(struct ferry_credentials, from) };

static struct ferry_token cookie_of(struct ferry_token key, const struct ferry_credentials *creds)
{
    return ferry_token_mac(key, &creds->hello, sizeof(creds->hello));
}

/* Covers both nonces, the credentials and the role, so that no proof can be replayed or reflected. */
static struct ferry_token proof_of(struct ferry_token key, struct ferry_token listener_nonce,
                                   const struct ferry_credentials *creds, bool as_listener)
{
    struct ferry_credentials covered = *creds;
    covered.padding = as_listener;
    covered.proof = listener_nonce;
    return ferry_token_mac(key, &covered, sizeof(covered));
}

static struct ferry_token client_mac_of(struct ferry_token secret, struct ferry_token listener_nonce,
                                        const struct ferry_credentials *creds)
{
    const struct ferry_token nonces[] = {listener_nonce, creds->hello.nonce};
    return ferry_token_mac(secret, nonces, sizeof(nonces));
}

static int check_hello(const struct ferry_hello *hello)
{
    if (memcmp(hello->magic, own_hello.magic, sizeof(own_hello.magic)) != 0)
        return ferry_fail(FERRY_ERR_DENIED, "it does not speak Ferry's protocol");
    if (hello->version != own_hello.version)
        return ferry_fail(FERRY_ERR_DENIED, "it speaks protocol version %u, and this rank version %u",
                          hello->version, own_hello.version);
    return FERRY_OK;
}

/* For messages so short that a new socket always takes them whole. */
static int send_short(int fd, const void *data, size_t bytes)
{
    if (ferry_socket_send(fd, data, bytes, -1) != (ssize_t)bytes)
        return ferry_fail(FERRY_ERR_PEER_GONE, "it hung up");
    return FERRY_OK;
}

/* ---- The client ---- */

/* `own_secret` is NULL unless the listener is an added peer. */
static int run_client(int fd, struct ferry_token key, const struct ferry_token *own_secret,
                      struct ferry_credentials creds, uint64_t deadline, struct response *response)
{
    struct ferry_hello hello;
    int status = ferry_token_random(&creds.hello.nonce);
    if (status != FERRY_OK)
        return status;
    creds.cookie = cookie_of(key, &creds);
    status = ferry_socket_send_all(fd, &creds, THROUGH_COOKIE_BYTES, deadline);
    if (status == FERRY_OK)
        status = ferry_socket_receive_all(fd, &hello, sizeof(hello), deadline);
    if (status == FERRY_OK)
        status = check_hello(&hello);
    if (status != FERRY_OK)
        return status;
    if (own_secret)
        creds.client_mac = client_mac_of(*own_secret, hello.nonce, &creds);
    creds.proof = proof_of(key, hello.nonce, &creds, false);
    status = ferry_socket_send_all(fd, (const char *)&creds + THROUGH_COOKIE_BYTES,
                                   sizeof(creds) - THROUGH_COOKIE_BYTES, deadline);
    if (status == FERRY_OK)
        status = ferry_socket_receive_all(fd, response, sizeof(*response), deadline);
    if (status == FERRY_OK && !ferry_token_equal(response->proof, proof_of(key, hello.nonce, &creds, true)))
        return ferry_fail(FERRY_ERR_DENIED, "it holds another secret");
    return status;
}

int ferry_handshake_connect(int fd, const struct ferry_identity *self, int peer, uint64_t deadline)
{
    const struct ferry_credentials creds = {
        .hello = own_hello, .from = self->rank, .to = peer, .size = self->size};
    struct response response;
    int status = run_client(fd, self->key, NULL, creds, deadline, &response);
    if (status == FERRY_OK && response.code != ACCEPTED)
        return ferry_fail(FERRY_ERR_DENIED, "its job has %d ranks, and this is rank %d of %d", response.size,
                          self->rank, self->size);
    return status;
}

int ferry_handshake_connect_added_peer(int fd, struct ferry_token own_secret,
                                       const struct ferry_added_peer_auth *auth, uint64_t deadline,
                                       uint64_t *remote_epoch)
{
    const struct ferry_credentials creds = {
        .hello = own_hello, .from = FERRY_ADDED_PEER, .epoch = auth->epoch};
    struct response response;
    int status = run_client(fd, auth->secret, &own_secret, creds, deadline, &response);
    if (status != FERRY_OK)
        return status;
    *remote_epoch = response.epoch;
    return response.code == ACCEPTED ? FERRY_OK : FERRY_AGAIN;
}

int ferry_handshake_confirm(int fd)
{
    return send_short(fd, "", 1);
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
    struct ferry_hello hello = own_hello;
    status = ferry_token_random(&hello.nonce);
    sock->nonce = hello.nonce;
    if (status != FERRY_OK || send_short(fd, &hello, sizeof(hello)) != FERRY_OK)
        ferry_sock_drop(oob, sock);
    return true;
}

static bool is_cookie_of(const struct ferry_sock *sock, struct ferry_token key)
{
    return ferry_token_equal(sock->creds.cookie, cookie_of(key, &sock->creds));
}

static int read_credentials(struct ferry_oob *oob, struct ferry_sock *sock)
{
    const ssize_t moved = ferry_socket_receive(sock->framer.fd, (char *)&sock->creds + sock->creds_bytes,
                                               sizeof(sock->creds) - sock->creds_bytes, NULL);
    if (moved < 0)
        return (int)moved;
    sock->creds_bytes += (size_t)moved;
    if (!sock->has_cookie && sock->creds_bytes >= THROUGH_COOKIE_BYTES) {
        const bool has_added_peers = oob->peer_count > oob->config.self.size;
        sock->has_cookie = is_cookie_of(sock, oob->config.self.key) ||
                           (has_added_peers && is_cookie_of(sock, oob->config.secret));
        oob->unauthenticated[false]--;
        oob->unauthenticated[sock->has_cookie]++;
    }
    return sock->creds_bytes < sizeof(sock->creds) ? FERRY_AGAIN : check_hello(&sock->creds.hello);
}

/* A client with the wrong key learns only that it is wrong. */
static int respond(const struct ferry_sock *sock, struct ferry_token key, struct response response)
{
    if (!ferry_token_equal(sock->creds.proof, proof_of(key, sock->nonce, &sock->creds, false))) {
        send_short(sock->framer.fd, &(struct response){.code = WRONG_KEY}, sizeof(response));
        return ferry_fail(FERRY_ERR_DENIED, "it holds another secret");
    }
    response.proof = proof_of(key, sock->nonce, &sock->creds, true);
    return send_short(sock->framer.fd, &response, sizeof(response));
}

static int accept_rank(struct ferry_oob *oob, struct ferry_sock *sock)
{
    const struct ferry_identity *self = &oob->config.self;
    const struct ferry_credentials *creds = &sock->creds;
    const bool fits =
        creds->size == self->size && creds->to == self->rank && creds->from >= 0 && creds->from < self->size;
    const int status =
        respond(sock, self->key, (struct response){fits ? ACCEPTED : WRONG_JOB, .size = self->size});
    if (status != FERRY_OK)
        return status;
    if (!fits)
        return ferry_fail(FERRY_ERR_DENIED, "it is rank %d of %d, and this job has %d", creds->from,
                          creds->size, self->size);
    sock->unconfirmed_peer = creds->from;
    oob->peers[creds->from].unconfirmed++;
    return FERRY_OK;
}

static int accept_added_peer(struct ferry_oob *oob, struct ferry_sock *sock)
{
    const struct ferry_credentials *creds = &sock->creds;
    for (int peer = oob->config.self.size; peer < oob->peer_count; peer++) {
        struct ferry_added_peer_auth *auth = &oob->peers[peer].auth;
        if (oob->peers[peer].gone || (auth->remote_epoch != 0 && auth->remote_epoch != creds->epoch) ||
            !ferry_token_equal(creds->client_mac, client_mac_of(auth->secret, sock->nonce, creds)))
            continue;
        const int status =
            respond(sock, oob->config.secret, (struct response){ACCEPTED, .epoch = auth->epoch});
        if (status == FERRY_OK) {
            auth->remote_epoch = creds->epoch;
            ferry_sock_assign(oob, sock, peer);
        }
        return status;
    }
    const int status = respond(sock, oob->config.secret, (struct response){.code = NOT_ADDED});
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
        status = sock->creds.from == FERRY_ADDED_PEER ? accept_added_peer(oob, sock) : accept_rank(oob, sock);
    if (status == FERRY_OK)
        oob->unauthenticated[sock->has_cookie]--;
    if (status == FERRY_ERR_DENIED)
        warn_once(oob, "refused a connection");
    return status;
}
