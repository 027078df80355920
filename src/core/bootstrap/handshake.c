#include "core/bootstrap/handshake.h"

#include <string.h>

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

/* These messages are so short that a new socket always takes them whole. */
static int send_short(int fd, const void *data, size_t bytes)
{
    if (ferry_socket_send(fd, data, bytes, -1) != (ssize_t)bytes)
        return ferry_fail(FERRY_ERR_PEER_GONE, "it hung up");
    return FERRY_OK;
}

int ferry_handshake_confirm(int fd)
{
    return send_short(fd, "", 1);
}

int ferry_handshake_read_confirmation(int fd)
{
    const ssize_t moved = ferry_socket_receive(fd, &(char){0}, 1, NULL);
    return moved < 0 ? (int)moved : FERRY_OK;
}

int ferry_handshake_send_hello(int fd, struct ferry_accept_state *state)
{
    struct ferry_hello hello = own_hello;
    int status = ferry_token_random(&hello.nonce);
    *state = (struct ferry_accept_state){.nonce = hello.nonce};
    return status == FERRY_OK ? send_short(fd, &hello, sizeof(hello)) : status;
}

int ferry_handshake_read_credentials(int fd, struct ferry_accept_state *state)
{
    const struct ferry_credentials *creds = &state->credentials;
    ssize_t moved = ferry_socket_receive(fd, (char *)&state->credentials + state->received_bytes,
                                         sizeof(*creds) - state->received_bytes, NULL);
    if (moved < 0)
        return (int)moved;
    state->received_bytes += (size_t)moved;
    return state->received_bytes < sizeof(*creds) ? FERRY_AGAIN : check_hello(&creds->hello);
}

bool ferry_handshake_has_cookie(const struct ferry_accept_state *state, struct ferry_token key)
{
    return state->received_bytes >= THROUGH_COOKIE_BYTES &&
           ferry_token_equal(state->credentials.cookie, cookie_of(key, &state->credentials));
}

/* A client with the wrong key learns only that it is wrong. */
static int send_response(int fd, const struct ferry_accept_state *state, struct ferry_token key,
                         struct response response)
{
    if (!ferry_token_equal(state->credentials.proof,
                           proof_of(key, state->nonce, &state->credentials, false))) {
        send_short(fd, &(struct response){.code = WRONG_KEY}, sizeof(struct response));
        return ferry_fail(FERRY_ERR_DENIED, "it holds another secret");
    }
    response.proof = proof_of(key, state->nonce, &state->credentials, true);
    return send_short(fd, &response, sizeof(response));
}

int ferry_handshake_accept(int fd, const struct ferry_accept_state *state, const struct ferry_identity *self)
{
    const struct ferry_credentials *creds = &state->credentials;
    const bool fits =
        creds->size == self->size && creds->to == self->rank && creds->from >= 0 && creds->from < self->size;
    const struct response response = {.code = fits ? ACCEPTED : WRONG_JOB, .size = self->size};
    int status = send_response(fd, state, self->key, response);
    if (status == FERRY_OK && !fits)
        return ferry_fail(FERRY_ERR_DENIED, "it is rank %d of %d, and this job has %d", creds->from,
                          creds->size, self->size);
    return status;
}

bool ferry_handshake_is_from(const struct ferry_accept_state *state, const struct ferry_added_peer_auth *auth)
{
    return (auth->remote_epoch == 0 || auth->remote_epoch == state->credentials.epoch) &&
           ferry_token_equal(state->credentials.client_mac,
                             client_mac_of(auth->secret, state->nonce, &state->credentials));
}

int ferry_handshake_accept_added_peer(int fd, const struct ferry_accept_state *state,
                                      struct ferry_token own_secret, const struct ferry_added_peer_auth *auth)
{
    const struct response response = {.code = auth ? ACCEPTED : NOT_ADDED, .epoch = auth ? auth->epoch : 0};
    int status = send_response(fd, state, own_secret, response);
    return status == FERRY_OK && !auth ? ferry_fail(FERRY_ERR_PEER_GONE, "it has not been added") : status;
}
