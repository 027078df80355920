/*
 * Authenticates both ends of a socket, without sending the key. The listener sends a hello with a nonce, the
 * client answers with its credentials and a MAC, and the listener responds with its own MAC. No step blocks.
 *
 * The client's first bytes hold a cookie made with the key. That could be replayed, so it admits nobody. It
 * only keeps a flood of strangers from displacing the client during the round trip.
 */
#ifndef FERRY_BASE_HANDSHAKE_H
#define FERRY_BASE_HANDSHAKE_H

#include "base/secret.h"

/* Changes with anything that ranks send each other. */
#define FERRY_PROTOCOL_VERSION 12U

/* The reason that both ends give when their keys differ. */
#define FERRY_HAS_ANOTHER_KEY "it holds another secret"

/* Both ends begin with this, in every version. */
struct ferry_hello {
    char magic[4];
    uint32_t version;
    struct ferry_token nonce;
};

/* Who the client claims to be. The proof covers it all, and the listener decides what it accepts. */
struct ferry_credentials {
    struct ferry_hello hello;
    struct ferry_token cookie;
    int32_t from, to, size, padding;
    struct ferry_token proof;
    struct ferry_token client_mac; /* this and `epoch` come only from a client with a secret of its own */
    uint64_t epoch;
};

/* The listener's verdict on the credentials. ferry_handshake_respond() fills in `proof`. */
struct ferry_response {
    int32_t code, size;
    struct ferry_token proof;
    uint64_t epoch;
};

/* ---- The client, which fills in the first group ---- */

struct ferry_handshake_client {
    struct ferry_token key;
    const struct ferry_token *own_secret; /* or NULL */
    struct ferry_credentials creds;

    struct ferry_hello hello;
    struct ferry_response response;
    size_t received; /* of those two */
};

int ferry_handshake_begin(struct ferry_handshake_client *client, int fd);

/* Call it whenever the socket is readable. FERRY_AGAIN until the listener has proved that it has the key. */
int ferry_handshake_advance(struct ferry_handshake_client *client, int fd);

/* ---- The listener ---- */

struct ferry_handshake_server {
    struct ferry_token nonce;
    struct ferry_credentials creds;
    size_t received; /* of those */
};

int ferry_handshake_greet(struct ferry_handshake_server *server, int fd);

/*
 * The same with a nonce whose second half is a MAC of the first under a public name. A client can then tell
 * its own job's listener from another's even if its key is wrong.
 */
int ferry_handshake_greet_as(struct ferry_handshake_server *server, int fd, struct ferry_token name);
bool ferry_hello_shows(const struct ferry_hello *hello, struct ferry_token name);

/* FERRY_AGAIN until the credentials are whole. They are still unproven then. */
int ferry_handshake_read(struct ferry_handshake_server *server, int fd);

/* Whether what has arrived so far has a cookie that was made with the key. */
bool ferry_handshake_has_cookie(const struct ferry_handshake_server *server, struct ferry_token key);

/* Whether the credentials were made with this `own_secret`. */
bool ferry_handshake_is_from(const struct ferry_handshake_server *server, struct ferry_token secret);

/* FERRY_ERR_DENIED if the client has another key. It then learns only that. */
int ferry_handshake_respond(const struct ferry_handshake_server *server, int fd, struct ferry_token key,
                            struct ferry_response response);

#endif
