#include "base/handshake.h"

#include <string.h>

#include "base/socket.h"
#include "base/status.h"

static const struct ferry_hello own_hello = {.magic = {'F', 'E', 'R', 'Y'},
                                             .version = FERRY_PROTOCOL_VERSION};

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

static int fail_for_key(void)
{
    return ferry_fail(FERRY_ERR_DENIED, FERRY_HAS_ANOTHER_KEY);
}

/* The messages are so short that a new socket always takes them whole. */
static int send_short(int fd, const void *data, size_t bytes)
{
    if (ferry_socket_send(fd, data, bytes, -1) != (ssize_t)bytes)
        return ferry_fail(FERRY_ERR_PEER_GONE, "it hung up");
    return FERRY_OK;
}

/* FERRY_AGAIN until `*received` has reached `end`. `message` holds the bytes just before that. */
static int receive_until(int fd, void *message, size_t bytes, size_t *received, size_t end)
{
    const size_t missing = end - *received;
    const ssize_t moved = ferry_socket_receive(fd, (char *)message + bytes - missing, missing, NULL);
    if (moved < 0)
        return (int)moved;
    *received += (size_t)moved;
    return *received == end ? FERRY_OK : FERRY_AGAIN;
}

/* ---- The client ---- */

int ferry_handshake_begin(struct ferry_handshake_client *client, int fd)
{
    client->received = 0;
    client->creds.hello = own_hello;
    const int status = ferry_token_random(&client->creds.hello.nonce);
    if (status != FERRY_OK)
        return status;
    client->creds.cookie = cookie_of(client->key, &client->creds);
    return send_short(fd, &client->creds, THROUGH_COOKIE_BYTES);
}

static int answer_hello(struct ferry_handshake_client *client, int fd)
{
    struct ferry_credentials *creds = &client->creds;
    const size_t bytes = sizeof(client->hello);
    int status = receive_until(fd, &client->hello, bytes, &client->received, bytes);
    if (status == FERRY_OK)
        status = check_hello(&client->hello);
    if (status != FERRY_OK)
        return status;
    if (client->own_secret)
        creds->client_mac = client_mac_of(*client->own_secret, client->hello.nonce, creds);
    creds->proof = proof_of(client->key, client->hello.nonce, creds, false);
    return send_short(fd, (const char *)creds + THROUGH_COOKIE_BYTES, sizeof(*creds) - THROUGH_COOKIE_BYTES);
}

int ferry_handshake_advance(struct ferry_handshake_client *client, int fd)
{
    int status = client->received < sizeof(client->hello) ? answer_hello(client, fd) : FERRY_OK;
    if (status == FERRY_OK)
        status = receive_until(fd, &client->response, sizeof(client->response), &client->received,
                               sizeof(client->hello) + sizeof(client->response));
    if (status != FERRY_OK)
        return status;
    const struct ferry_token proof = proof_of(client->key, client->hello.nonce, &client->creds, true);
    return ferry_token_equal(client->response.proof, proof) ? FERRY_OK : fail_for_key();
}

/* ---- The listener ---- */

static uint64_t second_half_of(struct ferry_token nonce, struct ferry_token name)
{
    return ferry_token_mac(name, &nonce.word[0], sizeof(nonce.word[0])).word[0];
}

static int greet(struct ferry_handshake_server *server, int fd, const struct ferry_token *name)
{
    struct ferry_hello hello = own_hello;
    const int status = ferry_token_random(&hello.nonce);
    if (name)
        hello.nonce.word[1] = second_half_of(hello.nonce, *name);
    *server = (struct ferry_handshake_server){.nonce = hello.nonce};
    return status == FERRY_OK ? send_short(fd, &hello, sizeof(hello)) : status;
}

int ferry_handshake_greet(struct ferry_handshake_server *server, int fd)
{
    return greet(server, fd, NULL);
}

int ferry_handshake_greet_as(struct ferry_handshake_server *server, int fd, struct ferry_token name)
{
    return greet(server, fd, &name);
}

bool ferry_hello_shows(const struct ferry_hello *hello, struct ferry_token name)
{
    return hello->nonce.word[1] == second_half_of(hello->nonce, name);
}

int ferry_handshake_read(struct ferry_handshake_server *server, int fd)
{
    const size_t bytes = sizeof(server->creds);
    const int status = receive_until(fd, &server->creds, bytes, &server->received, bytes);
    return status == FERRY_OK ? check_hello(&server->creds.hello) : status;
}

bool ferry_handshake_has_cookie(const struct ferry_handshake_server *server, struct ferry_token key)
{
    return server->received >= THROUGH_COOKIE_BYTES &&
           ferry_token_equal(server->creds.cookie, cookie_of(key, &server->creds));
}

bool ferry_handshake_is_from(const struct ferry_handshake_server *server, struct ferry_token secret)
{
    return ferry_token_equal(server->creds.client_mac, client_mac_of(secret, server->nonce, &server->creds));
}

int ferry_handshake_respond(const struct ferry_handshake_server *server, int fd, struct ferry_token key,
                            struct ferry_response response)
{
    if (!ferry_token_equal(server->creds.proof, proof_of(key, server->nonce, &server->creds, false))) {
        send_short(fd, &(struct ferry_response){.code = 0}, sizeof(response));
        return fail_for_key();
    }
    response.proof = proof_of(key, server->nonce, &server->creds, true);
    return send_short(fd, &response, sizeof(response));
}
