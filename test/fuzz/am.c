/*
 * What the active-message layer reads: the blobs of its handshake and keys, and the messages to both ends of
 * a link. It runs on a minimal back end without RMA, and on libfabric's with the mock. Only a message with
 * the right keys may touch memory, and ASan guards the edges.
 */
#include <stdlib.h>
#include <string.h>

#include "test/fuzz/fuzz.h"
#include "test/libfabric/mock/mock.h"
#include "transport/net/am/txq.h"

enum { BYTES = 64, KEPT = 0xa5, MAX_PAYLOAD = 256, MAX_ITEMS = 4 };

/* ---- A back end that sends to itself ---- */

static atomic_bool drops_messages; /* so that batches stay in flight */

static int open_loopback(struct ferry_am_ctx *ctx)
{
    ctx->iface->traits = (struct ferry_am_traits){.name = "loopback", .max_payload = 2 * FERRY_SMALL_PUT};
    ctx->address = ctx->nic = "self";
    ctx->address_bytes = strlen(ctx->nic);
    return FERRY_OK;
}

static void close_loopback(struct ferry_am_ctx *ctx)
{
    (void)ctx;
}

static bool progress(struct ferry_progress_thread *thread)
{
    (void)thread;
    return false;
}

static uint64_t arm(struct ferry_progress_thread *thread)
{
    return thread->busy ? 100 * FERRY_US : FERRY_SECOND;
}

static int open_ep(struct ferry_am_ep *ep)
{
    return ep->address_bytes == ep->ctx->address_bytes ? FERRY_OK
                                                       : ferry_fail(FERRY_ERR_REMOTE, "no such address");
}

static void close_ep(struct ferry_am_ep *ep)
{
    (void)ep;
}

static int send_to_self(struct ferry_am_ep *ep, const struct ferry_am_header *header,
                        struct ferry_am_segment payload, struct ferry_am_request *request)
{
    char copy[BYTES];
    (void)request;
    REQUIRE(payload.bytes <= sizeof(copy));
    if (payload.bytes > 0)
        memcpy(copy, payload.local, payload.bytes);
    if (!drops_messages)
        ferry_am_receive(ep->ctx, header, sizeof(*header), copy, payload.bytes);
    return FERRY_OK;
}

static int start_loopback(const struct ferry_transport_host *host, void **state)
{
    static const struct ferry_am_backend backend = {.ctx_bytes = sizeof(struct ferry_am_ctx),
                                                    .ep_bytes = sizeof(struct ferry_am_ep),
                                                    .thread_names = {"ferry-loopback"},
                                                    .mismatch_advice = "they need the same",
                                                    .packed_bytes = 2 * FERRY_SMALL_PUT,
                                                    .open = open_loopback,
                                                    .close = close_loopback,
                                                    .polling = {progress, arm},
                                                    .open_ep = open_ep,
                                                    .close_ep = close_ep,
                                                    .send = send_to_self};
    return ferry_am_start(&backend, host, NULL, state);
}

static const struct ferry_transport loopback = {.name = "loopback", .start = start_loopback, FERRY_AM_CALLS};

/* ---- Messages ---- */

enum { WRITABLE, READ_ONLY, GET_TARGET, MEMORIES };

static struct subject {
    const struct ferry_transport *transport;
    struct ferry_am_iface *iface;
    struct ferry_am_mr *mrs[MEMORIES];
} subjects[] =
    {
        {.transport = &loopback},
#ifdef FERRY_HAS_LIBFABRIC
        {.transport = &ferry_libfabric_transport},
#endif
},
  *subject;

static struct ferry_token txq_key, passive_ep_key;
static bool may_write, may_answer; /* a message so far has had the keys for that */

static struct ferry_token take_key(struct input *input, bool *is_writable)
{
    const uint8_t which = take_byte(input) % 4;
    struct ferry_token key = subject->mrs[which == 1 ? READ_ONLY : WRITABLE]->memory.entry.key;
    key.word[1] ^= which == 3 ? 1U + take_byte(input) : 0;
    *is_writable |= which % 2 == 0;
    return key;
}

static uint64_t take_address(struct input *input)
{
    const uintptr_t base =
        (uintptr_t)subject->mrs[take_byte(input) % 4 == 3 ? READ_ONLY : WRITABLE]->memory.base;
    return base + take_number(input);
}

static size_t take_items(struct input *input, char payload[MAX_PAYLOAD], bool *has_key)
{
    size_t bytes = 0;
    for (int count = take_byte(input) % (MAX_ITEMS + 1); count > 0; count--) {
        struct ferry_item item = {.kind = take_byte(input) % 4};
        const bool is_key = item.kind == FERRY_ITEM_KEY;
        const struct ferry_token key = is_key ? take_key(input, has_key) : (struct ferry_token){{1, 1}};
        item.to = take_address(input);
        item.bytes = (uint16_t)(take_number(input) + (is_key ? sizeof(key) : 0));
        memcpy(payload + bytes, &item, sizeof(item));
        memcpy(payload + bytes + sizeof(item), &key, sizeof(key));
        bytes += sizeof(item) + item.bytes % 32;
    }
    return bytes;
}

static bool is_kept(int which)
{
    size_t bytes = BYTES;
    while (bytes > 0 && subject->mrs[which]->memory.base[bytes - 1] == (char)KEPT)
        bytes--;
    return bytes == 0;
}

/* On the progress thread. */
static int deliver(void *input)
{
    char payload[MAX_PAYLOAD] = "";
    const uint8_t flaws = take_byte(input);
    struct ferry_am_header header = {.kind = take_byte(input) % (FERRY_AM_STOP + 2)};
    const bool is_for_txq = (header.kind >= FERRY_AM_ACK) != (flaws % 16 == 15);
    const bool has_link_key = flaws % 16 != 14;
    bool has_key = false;
    header.to = is_for_txq ? txq_key : passive_ep_key;
    header.to.word[1] ^= !has_link_key;
    header.key = take_key(input, &has_key);
    header.serial = take_number(input);
    header.address = take_byte(input) % 4 ? take_address(input) : 0;
    header.bytes = (uint32_t)take_number(input);
    header.index = (uint8_t)take_number(input);
    header.count = (uint8_t)take_number(input);
    size_t bytes = header.kind == FERRY_AM_PACKED ? take_items(input, payload, &has_key) : 0;
    bytes = flaws & 16 || header.kind == FERRY_AM_PUT ? take_number(input) % MAX_PAYLOAD : bytes;
    const size_t header_bytes = flaws >= 248 ? flaws % sizeof(header) : sizeof(header);
    may_write |= has_link_key && !is_for_txq && has_key;
    may_answer |= has_link_key && is_for_txq;
    /* Unaligned copies of just that size, so that reading too far shows. */
    char *head = malloc(header_bytes + 1);
    char *body = malloc(bytes + 1);
    REQUIRE(head && body);
    ferry_am_receive(subject->iface->ctxs[0], memcpy(head + 1, &header, header_bytes), header_bytes,
                     memcpy(body + 1, payload, bytes), bytes);
    free(head);
    free(body);
    REQUIRE(is_kept(READ_ONLY) && (may_write || is_kept(WRITABLE)) && (may_answer || is_kept(GET_TARGET)));
    return FERRY_OK;
}

/* ---- A link's life ---- */

static void start_subject(void)
{
    static ferry_options options;
    static const struct ferry_backoff_config backoff_config = {.sleep_ns = FERRY_MS, .numa_node = FERRY_NONE};
    setenv("FABRIC_PROVIDERS", "tcp", 1);
    REQUIRE_OK(ferry_options_init(&options));
    REQUIRE_OK(ferry_options_set(&options, "FERRY_SOCKET_IFNAME", "lo"));
    ferry_log_set_level(FERRY_LOG_ERROR);
    const struct ferry_transport_host host = {.gpu = FERRY_NONE,
                                              .backoff_config = &backoff_config,
                                              .timeout_ns = FERRY_FOREVER,
                                              .options = &options,
                                              .is_named = true};
    REQUIRE_OK(subject->transport->start(&host, (void **)&subject->iface));
    for (int i = 0; i < MEMORIES; i++) {
        const struct ferry_memory memory = {
            .base = malloc(BYTES), .bytes = BYTES, .read_only = i == READ_ONLY};
        REQUIRE_OK(ferry_am_network.register_memory(subject->iface, &memory, (void **)&subject->mrs[i]));
    }
#ifdef FERRY_HAS_LIBFABRIC
    REQUIRE(subject == subjects || fabric_mock_counts().exposed_regions > MEMORIES); /* it is the mock */
#endif
}

static void edit(struct input *input, struct ferry_blob *blob)
{
    for (int count = take_byte(input) % 8; count > 5; count--)
        apply_edit(take_edit(input), blob, sizeof(blob->bytes) + 240);
}

static int fill_memory(void *unused)
{
    (void)unused;
    for (int i = 0; i < MEMORIES; i++)
        memset(subject->mrs[i]->memory.base, KEPT, BYTES);
    may_write = may_answer = false;
    return FERRY_OK;
}

static int drain(void *unused)
{
    (void)unused;
    ferry_progress_drain(&subject->iface->ctxs[0]->thread);
    return FERRY_OK;
}

/* A get of each kind, whose answers the input may forge: a range, a word, and a word in a PACKED message. */
static void *start_gets(struct ferry_link *link)
{
    static struct ferry_blob blob;
    static struct ferry_op gets[3];
    static struct ferry_memory to, from;
    to = (struct ferry_memory){.base = subject->mrs[GET_TARGET]->memory.base,
                               .keys = (void **)&subject->mrs[GET_TARGET]};
    from = (struct ferry_memory){.base = subject->mrs[READ_ONLY]->memory.base};
    ferry_blob_set(&blob, &subject->mrs[READ_ONLY]->published);
    REQUIRE_OK(ferry_am_network.attach(link, &blob, &from));
    for (uint64_t i = 0; i < COUNT_OF(gets); i++) {
        gets[i] = (struct ferry_op){.kind = FERRY_OP_GET,
                                    .to = &to,
                                    .from = &from,
                                    .to_offset = BYTES - 16 - 8 * i,
                                    .bytes = i == 0 ? 16 : 8,
                                    .is_hop = i == 2};
        REQUIRE(ferry_am_submit(link, &gets[i]) == FERRY_IN_FLIGHT);
    }
    ferry_am_progress(link, &(struct ferry_op_queue){NULL, NULL});
    ferry_progress_call(&subject->iface->ctxs[0]->thread, drain, NULL);
    return from.key;
}

void fuzz(struct input *input)
{
    static struct ferry_blob request, reply;
    const struct ferry_locality locality = {.rank = 1};
    struct ferry_memory edited = {.key = NULL};
    struct ferry_link *link = NULL;
    void *passive_ep = NULL;
    void *rkey = NULL;
    subject = &subjects[take_byte(input) % COUNT_OF(subjects)];
    if (!subject->iface)
        start_subject();
    struct ferry_progress_thread *thread = &subject->iface->ctxs[0]->thread;
    ferry_progress_call(thread, fill_memory, NULL);
    drops_messages = false;
    REQUIRE_OK(ferry_am_connect(subject->iface, &locality, &locality, &link));
    ferry_blob_set(&request, &link->conn_info);
    memcpy(&txq_key, request.data, sizeof(txq_key));
    edit(input, &request);
    if (ferry_am_network.accept(subject->iface, 1, &request, &reply, &passive_ep) == FERRY_OK) {
        memcpy(&passive_ep_key, reply.data, sizeof(passive_ep_key));
        edit(input, &reply);
        const int status = ferry_am_network.establish(
            link, &reply, &(struct ferry_wait_limit){.deadline = ferry_deadline(2 * FERRY_MS)});
        drops_messages = true;
        rkey = status == FERRY_OK ? start_gets(link) : NULL;
    }
    ferry_blob_set(&request, &subject->mrs[WRITABLE]->published);
    edit(input, &request);
    if (ferry_am_network.attach(link, &request, &edited) == FERRY_OK)
        ferry_am_network.detach(edited.key);
    while (input->left > 0)
        ferry_progress_call(thread, deliver, input);
    ferry_am_network.disconnect(link);
    if (rkey)
        ferry_am_network.detach(rkey);
    if (passive_ep)
        ferry_am_network.dismiss(subject->iface, passive_ep, false);
}
