/*
 * Fuzzes both ends of the handshake. Nobody is accepted without the key, and with it only a rank of the job.
 */
#include <string.h>

#include "core/bootstrap/oob_private.h"
#include "test/fuzz/fuzz.h"

enum { SIZE = 3 };

static const struct ferry_token key = {{0x8f3a1c77d2e4b605, 0x41d9e0b3a6c85f27}};
static const struct ferry_token listeners_secret = {{0x27c4f19e5b8d03a6, 0xd06b2e97c1f3a458}};
static const struct ferry_token added_peers_secret = {{0xb5e8273f90a1d64c, 0x6c1f84d0e37b92a5}};

static uint64_t deadline(void)
{
    return ferry_deadline(60 * FERRY_SECOND);
}

static void send_input(struct input *input, int fd)
{
    char bytes[256];
    const size_t count = input->left < sizeof(bytes) ? input->left : sizeof(bytes);
    const bool has_valid_hello = take_byte(input) % 4 > 0;
    take_bytes(input, bytes, count);
    if (has_valid_hello)
        memcpy(bytes, &(struct ferry_hello){{'F', 'E', 'R', 'Y'}, FERRY_PROTOCOL_VERSION, {{0}}}, 8);
    ferry_socket_send_all(fd, bytes, count, deadline()); /* it may have disconnected already */
    shutdown(fd, SHUT_WR);
}

static void connect_to_fake_listener(struct input *input, bool as_added_peer)
{
    int fds[2];
    uint64_t epoch = 0;
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0);
    send_input(input, fds[1]);
    const int status =
        as_added_peer
            ? ferry_handshake_connect_added_peer(
                  fds[0], added_peers_secret, &(struct ferry_added_peer_auth){key, 1, 0}, deadline(), &epoch)
            : ferry_handshake_connect(fds[0], &(struct ferry_identity){1, SIZE, key}, 0, deadline());
    REQUIRE(status == FERRY_ERR_DENIED || status == FERRY_ERR_PEER_GONE);
    ferry_close(&fds[0]);
    ferry_close(&fds[1]);
}

static int count_known_peers(struct ferry_oob *oob)
{
    int count = 0;
    pthread_mutex_lock(&oob->lock);
    for (int peer = 0; peer < oob->peer_count; peer++)
        count += oob->peers[peer].socks || oob->peers[peer].unconfirmed || oob->peers[peer].gone;
    pthread_mutex_unlock(&oob->lock);
    return count;
}

/* Returns whether the listener should have accepted it. */
static bool act_as_client(struct input *input, int fd, unsigned as)
{
    uint64_t epoch = 0;
    if (as == 0) {
        send_input(input, fd);
        REQUIRE(ferry_socket_receive_all(fd, (char[256]){0}, 256, deadline()) == FERRY_ERR_PEER_GONE);
        return false;
    }
    const uint64_t flaws[2] = {take_number(input), take_number(input)};
    if (as == 1) {
        const struct ferry_token own = {{added_peers_secret.word[0] ^ flaws[0], added_peers_secret.word[1]}};
        const struct ferry_added_peer_auth auth = {
            {{listeners_secret.word[0], listeners_secret.word[1] ^ flaws[1]}}, take_number(input), 0};
        const int status = ferry_handshake_connect_added_peer(fd, own, &auth, deadline(), &epoch);
        REQUIRE(status == (flaws[1] ? FERRY_ERR_DENIED : flaws[0] ? FERRY_AGAIN : FERRY_OK));
        return status == FERRY_OK;
    }
    const int rank = (int)take_number(input);
    const struct ferry_identity self = {
        rank, SIZE + (int16_t)flaws[1], {{key.word[0] ^ flaws[0], key.word[1]}}};
    const int peer = (int)take_number(input);
    const bool belongs = !flaws[0] && self.size == SIZE && rank >= 0 && rank < SIZE && peer == 0;
    REQUIRE(ferry_handshake_connect(fd, &self, peer, deadline()) == (belongs ? FERRY_OK : FERRY_ERR_DENIED));
    REQUIRE(!belongs || ferry_handshake_confirm(fd) == FERRY_OK);
    return belongs;
}

static void connect_to_real_listener(struct input *input, unsigned as)
{
    struct ferry_oob_config config = {.self = {0, SIZE, key},
                                      .keepalive_ns = FERRY_FOREVER,
                                      .listeners.count = 1,
                                      .secret = listeners_secret};
    struct ferry_address address = ferry_address_local(ferry_process_token());
    struct ferry_oob *oob = NULL;
    int fd = -1;
    REQUIRE_OK(ferry_socket_listen(&address, &config.listeners.fds[0]));
    REQUIRE_OK(ferry_oob_create(&config, &oob));
    ferry_oob_add_peer(oob, SIZE, ferry_address_list_of(address), added_peers_secret);
    REQUIRE_OK(ferry_socket_connect(&address, deadline(), &fd));
    const bool belongs = act_as_client(input, fd, as);
    REQUIRE(count_known_peers(oob) == belongs);
    ferry_close(&fd);
    ferry_oob_destroy(oob);
}

void fuzz(struct input *input)
{
    const unsigned part = take_byte(input) % 5;
    ferry_log_set_level(FERRY_LOG_ERROR);
    if (part < 3)
        connect_to_real_listener(input, part);
    else
        connect_to_fake_listener(input, part == 3);
}
