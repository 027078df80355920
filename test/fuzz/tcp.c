/*
 * What the tcp transport reads: a peer's offer, and then a socket's stream, cut anywhere. The fuzzer takes
 * the peer's place once the link stands. Only a frame with the right keys may touch memory, and none may
 * touch memory that has been deregistered, which ASan guards along with the edges.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "test/fuzz/fuzz.h"
#include "transport/net/am/txq.h"
#include "transport/net/tcp/ep.h"

enum { BYTES = 20 << 10, KEPT = 0xa5 };
enum { WRITABLE, READ_ONLY, GET_TARGET, MEMORIES };

static struct ferry_am_iface *iface;
static struct ferry_am_mr *mrs[MEMORIES];
static struct ferry_key_memory memories[MEMORIES]; /* which outlast the registrations */
static struct ferry_token txq_key, passive_ep_key;
static struct ferry_tcp_ep *ep;
static int peer_fd;
static bool may_write, may_answer; /* a frame so far has had the keys for that */

static int find_route(void *context, int peer, struct ferry_route *route)
{
    (void)context, (void)peer;
    *route = (struct ferry_route){ferry_socket_own_address(-1), {{1, 2}}};
    return FERRY_OK;
}

static void start(void)
{
    static ferry_options options;
    static const struct ferry_backoff_config backoff_config = {.sleep_ns = FERRY_MS, .numa_node = FERRY_NONE};
    REQUIRE_OK(ferry_options_init(&options));
    ferry_log_set_level(FERRY_LOG_ERROR);
    const struct ferry_transport_host host = {.gpu = FERRY_NONE,
                                              .backoff_config = &backoff_config,
                                              .timeout_ns = FERRY_FOREVER,
                                              .options = &options,
                                              .find_route = find_route};
    REQUIRE_OK(ferry_tcp_transport.start(&host, (void **)&iface));
    for (int i = 0; i < MEMORIES; i++) {
        const struct ferry_memory memory = {
            .base = malloc(BYTES), .bytes = BYTES, .read_only = i == READ_ONLY};
        REQUIRE(memory.base);
        memset(memory.base, KEPT, BYTES);
        REQUIRE_OK(ferry_am_register(iface, &memory, (void **)&mrs[i]));
        memories[i] = mrs[i]->memory;
    }
    may_write = may_answer = false;
}

static bool is_kept(int which)
{
    const char *base = memories[which].base;
    return !mrs[which] || (base[0] == (char)KEPT && memcmp(base, base + 1, BYTES - 1) == 0);
}

static void release(int which)
{
    if (!mrs[which])
        return;
    ferry_am_deregister(iface, mrs[which]);
    free(memories[which].base);
    mrs[which] = NULL;
}

static int on_thread(int (*function)(void *), void *argument)
{
    return ferry_progress_call(&iface->ctxs[0]->thread, function, argument);
}

static int drain(void *unused)
{
    (void)unused;
    ferry_progress_drain(&iface->ctxs[0]->thread);
    return FERRY_OK;
}

static int become_the_peer(void *unused)
{
    int fds[2];
    drain(unused);
    ep = (struct ferry_tcp_ep *)iface->ctxs[0]->eps;
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0);
    ferry_tcp_close_socket(ep, &ep->in_fd);
    ferry_tcp_close_socket(ep, &ep->out_fd);
    ep->in_fd = ep->out_fd = fds[0];
    peer_fd = fds[1];
    return ferry_tcp_watch(ep, EPOLL_CTL_ADD, fds[0], EPOLLIN);
}

/* The input may forge its answer. */
static void *start_get(struct ferry_link *link)
{
    static struct ferry_blob blob;
    static struct ferry_op get;
    static struct ferry_memory to, from;
    to = (struct ferry_memory){.base = memories[GET_TARGET].base, .keys = (void **)&mrs[GET_TARGET]};
    from = (struct ferry_memory){.base = memories[READ_ONLY].base};
    get = (struct ferry_op){.kind = FERRY_OP_GET, .to = &to, .from = &from, .bytes = BYTES};
    ferry_blob_set(&blob, &mrs[READ_ONLY]->published);
    REQUIRE_OK(ferry_am_network.attach(link, &blob, &from));
    REQUIRE(ferry_am_submit(link, &get) == FERRY_IN_FLIGHT);
    ferry_am_progress(link, &(struct ferry_op_queue){NULL, NULL});
    return from.key;
}

static struct ferry_tcp_frame take_frame(struct input *input)
{
    const uint8_t flaws = take_byte(input);
    const struct ferry_key_memory *memory = &memories[flaws & 1 ? READ_ONLY : WRITABLE];
    struct ferry_tcp_frame frame = {.header = {.key = memory->entry.key}};
    struct ferry_am_header *header = &frame.header;
    header->kind = take_byte(input) % (FERRY_AM_STOP + 2);
    header->to = (header->kind >= FERRY_AM_ACK) != (flaws >= 240) ? txq_key : passive_ep_key;
    header->key.word[1] ^= flaws % 16 == 14;
    header->serial = 2 + take_number(input); /* the probe had the first */
    header->address = (uintptr_t)memory->base + take_number(input);
    header->bytes = (uint32_t)(BYTES - take_number(input));
    header->index = take_byte(input) / 64;
    header->count = take_byte(input) % 4;
    frame.bytes = flaws & 16 ? BYTES - take_number(input) : take_number(input);
    may_write |= header->kind == FERRY_AM_PUT && !(flaws & 1) && flaws % 16 != 14 && flaws < 240;
    may_answer |= header->kind == FERRY_AM_DATA && flaws < 240;
    return frame;
}

/* Between two parts, the region may be released, and the peer may read its answers. */
static void send_frame(struct input *input)
{
    static char stream[sizeof(struct ferry_tcp_frame) + FERRY_TCP_MAX_PAYLOAD];
    static char answers[BYTES];
    const struct ferry_tcp_frame frame = take_frame(input);
    const size_t bytes = sizeof(frame) + (frame.bytes > FERRY_TCP_MAX_PAYLOAD ? 0 : frame.bytes);
    memcpy(stream, &frame, sizeof(frame));
    for (size_t at = 0; at < bytes;) {
        const uint8_t choice = take_byte(input);
        const size_t part = choice % 2 ? 1 + take_number(input) % (bytes - at) : bytes - at;
        const ssize_t moved = ferry_socket_send(peer_fd, stream + at, part, -1);
        if (moved == FERRY_ERR_PEER_GONE)
            return;
        at += (size_t)MAX(moved, 0);
        on_thread(drain, NULL);
        if (choice >= 248)
            release(choice & 2 ? READ_ONLY : WRITABLE);
        if (choice & 4)
            ferry_socket_receive(peer_fd, answers, sizeof(answers), NULL);
    }
}

static int check_memory(void *unused)
{
    (void)unused;
    REQUIRE(is_kept(READ_ONLY) && (may_write || is_kept(WRITABLE)) && (may_answer || is_kept(GET_TARGET)));
    return FERRY_OK;
}

static void talk(struct ferry_link *link, struct input *input)
{
    REQUIRE_OK(on_thread(become_the_peer, NULL));
    void *rkey = start_get(link);
    while (input->left > 0) {
        send_frame(input);
        on_thread(check_memory, NULL);
    }
    ferry_am_stop(iface);
    ferry_am_network.detach(rkey);
    close(peer_fd);
}

void fuzz(struct input *input)
{
    static struct ferry_blob request, reply;
    const struct ferry_locality locality = {.rank = 1};
    const int descriptors = count_descriptors();
    struct ferry_link *link = NULL;
    void *passive_ep = NULL;
    start();
    REQUIRE_OK(ferry_am_connect(iface, &locality, &locality, &link));
    ferry_blob_set(&request, &link->conn_info);
    REQUIRE_OK(ferry_am_network.accept(iface, 1, &request, &reply, &passive_ep));
    memcpy(&txq_key, request.data, sizeof(txq_key));
    memcpy(&passive_ep_key, reply.data, sizeof(passive_ep_key));
    const bool is_edited = take_byte(input) >= 224;
    if (is_edited)
        apply_edit(take_edit(input), reply.data + request.bytes, reply.bytes - request.bytes);
    const int status =
        ferry_am_network.establish(link, &reply, &(struct ferry_wait_limit){.deadline = FERRY_FOREVER});
    REQUIRE(status == FERRY_OK || is_edited);
    if (status == FERRY_OK)
        talk(link, input);
    else
        ferry_am_stop(iface);
    ferry_am_network.disconnect(link);
    ferry_am_network.dismiss(iface, passive_ep, true);
    for (int i = 0; i < MEMORIES; i++)
        release(i);
    ferry_am_network.destroy(iface);
    REQUIRE(count_descriptors() == descriptors);
}
