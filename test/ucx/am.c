/* What the target of a link does with messages that break the protocol, sent over UCX by the same process. */
#include "test/network/installed.h"
#include "transport/net/am/txq.h"

enum { BYTES = 4096, KEPT = 0x5a, SENT = 0x11 };

static const struct ferry_transport *const ucx = &ferry_ucx_transport;
static struct ferry_am_iface *poster, *target;
static struct ferry_link *own_link;
static void *passive_ep;
static struct ferry_am_mr *mr, *marker_mr;
static struct ferry_token key, passive_ep_key;
static uint64_t serial = 1000; /* beyond the link's own, so that it ignores the answers */
static _Atomic uint64_t marker;
static alignas(8) char memory[3 * BYTES];
static char *const registered = memory + BYTES;
static char local[2 * BYTES];

static struct ferry_am_mr *register_at_target(void *base, uint64_t bytes)
{
    void *made = NULL;
    CHECK_OK(
        ucx->network->register_memory(target, &(struct ferry_memory){.base = base, .bytes = bytes}, &made));
    return made;
}

static void begin(void)
{
    static ferry_options options;
    static const struct ferry_backoff_config backoff = {.sleep_ns = FERRY_MS, .numa_node = FERRY_NONE};
    static struct ferry_blob request, reply;
    const struct ferry_transport_host host = {.gpu = FERRY_NONE,
                                              .backoff_config = &backoff,
                                              .timeout_ns = FERRY_FOREVER,
                                              .options = &options,
                                              .is_named = true};
    const struct ferry_locality locality = {.rank = 1};
    need_ucx();
    memset(memory, KEPT, sizeof(memory));
    memset(local, SENT, sizeof(local));
    CHECK_OK(ferry_options_init(&options));
    CHECK_OK(ferry_options_set(&options, "FERRY_SOCKET_IFNAME", "lo"));
    CHECK_OK(ucx->start(&host, (void **)&poster));
    CHECK_OK(ucx->start(&host, (void **)&target));
    CHECK_OK(ucx->connect(poster, &locality, &locality, &own_link));
    ferry_blob_set(&request, &own_link->conn_info);
    CHECK_OK(ucx->network->accept(target, 0, &request, &reply, &passive_ep));
    CHECK_OK(
        ucx->network->establish(own_link, &reply, &(struct ferry_wait_limit){.deadline = FERRY_FOREVER}));
    passive_ep_key = poster->ctxs[0]->txqs->params.passive_ep_key;
    mr = register_at_target(registered, BYTES);
    marker_mr = register_at_target((void *)&marker, sizeof(marker));
    key = mr->memory.entry.key;
}

static bool is_all(const char *bytes, size_t count, char value)
{
    while (count > 0 && bytes[count - 1] == value)
        count--;
    return count == 0;
}

static void end(void)
{
    CHECK(is_all(memory, sizeof(memory), KEPT));
    ucx->stop(poster);
    ucx->stop(target);
    ucx->network->disconnect(own_link);
    ucx->network->dismiss(target, passive_ep, true);
    if (mr)
        ucx->network->deregister_memory(target, mr);
    ucx->network->deregister_memory(target, marker_mr);
    ucx->network->destroy(poster);
    ucx->network->destroy(target);
}

struct message {
    struct ferry_am_header header;
    char *payload;
    uint64_t bytes;
};

static int send_on_thread(void *argument)
{
    const struct message *message = argument;
    CHECK(ferry_am_ep_notify(poster->ctxs[0]->txqs->ep, &message->header, message->payload, message->bytes));
    return FERRY_OK;
}

static void send_message(uint16_t kind, struct ferry_token with, const void *remote, char *payload,
                         uint32_t bytes)
{
    struct message message = {{.to = passive_ep_key,
                               .key = with,
                               .serial = ++serial,
                               .address = (uintptr_t)remote,
                               .bytes = bytes,
                               .kind = kind,
                               .count = 1},
                              payload,
                              kind == FERRY_AM_GET ? 0 : bytes};
    CHECK_OK(ferry_progress_call(&poster->ctxs[0]->thread, send_on_thread, &message));
}

/* TCP keeps the order, so the target has dealt with all earlier messages once a marker has arrived. */
static uint64_t count_refused(void)
{
    static uint64_t next;
    next++;
    send_message(FERRY_AM_PUT, marker_mr->memory.entry.key, (void *)&marker, (char *)&next, sizeof(next));
    while (marker != next)
        test_sleep_ms(1);
    return target->ctxs[0]->refused;
}

static bool is_taken(uint16_t kind, struct ferry_token with, const char *remote, char *payload,
                     uint32_t bytes)
{
    const uint64_t before = count_refused();
    send_message(kind, with, remote, payload, bytes);
    return count_refused() == before;
}

static bool is_item_taken(struct ferry_token with, const char *remote, uint32_t bytes, bool adds, int cut)
{
    static char packed[2 * FERRY_SMALL_PUT];
    struct ferry_packer packer = {.data = packed, .capacity = sizeof(packed)};
    CHECK(ferry_pack(&packer, with, (uintptr_t)remote, local, bytes, adds));
    return is_taken(FERRY_AM_PACKED, with, NULL, packed, packer.bytes - (uint32_t)cut);
}

static void check_refused(struct ferry_token with, const char *remote, uint32_t bytes)
{
    CHECK(!is_taken(FERRY_AM_PUT, with, remote, local, bytes));
    CHECK(!is_taken(FERRY_AM_GET, with, remote, NULL, bytes));
    CHECK(bytes > FERRY_SMALL_PUT || !is_item_taken(with, remote, bytes, false, 0));
    CHECK(bytes != 8 || !is_item_taken(with, remote, bytes, true, 0));
    CHECK(bytes != 8 || !is_taken(FERRY_AM_PACKED, with, remote, NULL, 0));
}

TEST(only_the_key_of_a_region_reads_and_writes_it)
{
    begin();
    check_refused((struct ferry_token){{0, 0}}, registered, 8);
    check_refused((struct ferry_token){{key.word[0], key.word[1] ^ 1}}, registered, BYTES);
    check_refused(passive_ep_key, registered, 8);
    CHECK(is_all(memory, sizeof(memory), KEPT));

    CHECK(is_taken(FERRY_AM_GET, key, registered, NULL, BYTES));
    CHECK(is_taken(FERRY_AM_PUT, key, registered, local, BYTES - 8));
    CHECK(is_item_taken(key, registered + BYTES - 8, 8, false, 0));
    CHECK(is_all(registered, BYTES, SENT));
    memset(registered, KEPT, BYTES);
    end();
}

TEST(a_key_reaches_no_further_than_its_region_and_ends_with_it)
{
    begin();
    check_refused(key, registered - 1, 8);
    check_refused(key, registered + BYTES - 7, 8);
    check_refused(key, registered + BYTES, 8);
    check_refused(key, registered, BYTES + 1);
    check_refused(key, (const char *)(UINTPTR_MAX - 7), 16);
    ucx->network->deregister_memory(target, mr);
    mr = NULL;
    check_refused(key, registered, 8);
    end();
}

TEST(a_malformed_item_is_refused)
{
    begin();
    for (int cut = 1; cut < 8 + (int)sizeof(struct ferry_item); cut++)
        CHECK(!is_item_taken(key, registered, 8, false, cut));
    CHECK(!is_item_taken(key, registered + 4, 8, true, 0));
    CHECK(!is_item_taken(key, registered, 16, true, 0));
    end();
}

TEST(a_message_without_the_key_of_a_link_or_with_an_old_serial_changes_nothing)
{
    begin();
    for (unsigned kind = 0; kind <= FERRY_AM_STOP + 1; kind++) {
        passive_ep_key.word[1] ^= 1;
        send_message((uint16_t)kind, key, registered, local, 8);
        passive_ep_key.word[1] ^= 1;
    }
    count_refused();
    for (int age = 0; age < 2; age++) {
        const uint64_t newest = serial;
        serial -= 1 + (uint64_t)age * FERRY_AM_WINDOW;
        send_message(FERRY_AM_PUT, key, registered, local, 8);
        serial = newest;
    }
    CHECK_EQUAL(count_refused(), 0);
    end();
}

TEST(a_refused_put_fails_its_link)
{
    struct ferry_blob blob;
    struct ferry_memory remote = {.base = registered, .bytes = BYTES};
    struct ferry_op op = {.kind = FERRY_OP_INLINE, .to = &remote, .bytes = 8};
    struct ferry_op_queue completed = {NULL, NULL};
    begin();
    ferry_blob_set(&blob, &mr->published);
    CHECK_OK(ucx->network->attach(own_link, &blob, &remote));
    ((struct ferry_am_rkey *)remote.key)->header.key.word[1]++;
    CHECK_EQUAL(ucx->submit(own_link, &op), FERRY_IN_FLIGHT);
    while (!ucx->progress(own_link, &completed))
        test_sleep_ms(1);
    CHECK_STATUS(op.status, FERRY_ERR_REMOTE);
    CHECK_FAILS(ferry_error_raise(&own_link->failure), FERRY_ERR_REMOTE, "has refused a transfer");
    ucx->network->detach(remote.key);
    end();
}
