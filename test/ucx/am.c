/* What a rank does with active messages from a second worker of this process, which has shaken no hands. */

#include "core/region/region.h"
#include "test/network/installed.h"
#include "transport/net/ucx/ep.h"
#include "transport/net/ucx/link.h"

enum { BYTES = 4096, KEPT = 0x5a, SENT = 0x11 };

static ferry_comm *comm;
static ferry_region *region;
static struct ferry_ucx_worker *target, *sender;
static struct ferry_ucx_wire *wire;
static struct ferry_transport_host senders_host;
static struct ferry_token key; /* of the middle third */
static alignas(8) char memory[3 * BYTES];
static char *const registered = memory + BYTES;
static char local[2 * BYTES];

static void begin(void)
{
    ferry_channel *channel = NULL;
    need_ucx();
    memset(memory, KEPT, sizeof(memory));
    memset(local, SENT, sizeof(local));
    CHECK_OK(ferry_comm_create(NULL, &comm));
    CHECK_OK(ferry_region_register(comm, registered, BYTES, &region));
    CHECK_OK(ferry_channel_open(comm, 0, (&(ferry_channel_options){.transport = "ucx"}), &channel));
    const struct ferry_ucx_own_key *own = ferry_own_key(&region->proxy.own.memory, 0);
    key = own->grant.addressee.key;
    target = own->worker;
    senders_host = ferry_transport_host_of(comm);
    CHECK_OK(ferry_ucx_worker_start(&senders_host, FERRY_UCX_HOST, &sender));
    CHECK_OK(ferry_ucx_wire_hold(sender, 0, target->address, target->address_bytes, &wire));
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
    CHECK(is_all(local, sizeof(local), SENT));
    ferry_ucx_wire_release(wire);
    ferry_ucx_worker_destroy(sender);
    CHECK_OK(ferry_comm_destroy(comm));
}

struct errand {
    struct ferry_ucx_letter letter;
    char *data;
    struct ferry_ucx_outbox outbox;
};

static void forget(ucs_status_ptr_t request)
{
    CHECK(!UCS_PTR_IS_ERR(request));
    if (request)
        ferry_ucp.request_free(request);
}

static int run_errand(void *argument)
{
    struct errand *errand = argument;
    ferry_ucx_outbox_open(&sender->office, &errand->outbox, (struct ferry_token){{1, 2}});
    forget(ferry_ucx_mail_send(&errand->outbox, errand->letter, errand->data, wire->endpoint));
    while (errand->outbox.awaited > 0)
        ferry_ucp.worker_progress(sender->handle);
    ferry_directory_unlist(&sender->office.directory, &errand->outbox.addressee);
    return FERRY_OK;
}

static bool is_taken(enum ferry_ucx_letter_kind kind, struct ferry_token with, const char *remote, char *data,
                     uint32_t bytes)
{
    struct errand errand = {.letter = {(uint16_t)kind, 0, bytes, (uintptr_t)remote, with, {{0}}},
                            .data = data};
    CHECK_OK(ferry_progress_call(&sender->thread, run_errand, &errand));
    return !errand.outbox.is_refused;
}

static bool is_parcel_taken(struct ferry_token with, const char *remote, uint32_t bytes, bool adds, int cut)
{
    static char packed[FERRY_UCX_PARCEL_BYTES];
    struct ferry_parcel parcel = {.data = packed, .capacity = sizeof(packed)};

    CHECK(ferry_parcel_add(&parcel, with, (uintptr_t)remote, local, bytes, adds));
    return is_taken(FERRY_UCX_PARCEL, with, remote, parcel.data, parcel.bytes - (uint32_t)cut);
}

static void check_refused(struct ferry_token with, const char *remote, uint32_t bytes)
{
    CHECK(!is_taken(FERRY_UCX_PUT, with, remote, local, bytes));
    CHECK(!is_taken(FERRY_UCX_GET, with, remote, local, bytes));
    CHECK(bytes > FERRY_SMALL_PUT || !is_parcel_taken(with, remote, bytes, false, 0));
    CHECK(bytes != 8 || !is_parcel_taken(with, remote, bytes, true, 0));
}

TEST(only_the_key_of_a_region_reads_and_writes_it)
{
    begin();
    check_refused((struct ferry_token){{0, 0}}, registered, 8);
    check_refused((struct ferry_token){{key.word[0], key.word[1] ^ 1}}, registered, BYTES);
    CHECK(is_all(memory, sizeof(memory), KEPT));

    CHECK(is_taken(FERRY_UCX_PUT, key, registered, local, BYTES - 8));
    CHECK(is_parcel_taken(key, registered + BYTES - 8, 8, false, 0));
    CHECK(is_all(registered, BYTES, SENT));
    memset(registered, KEPT, BYTES);
    CHECK(is_taken(FERRY_UCX_GET, key, registered, local, BYTES));
    CHECK(is_all(local, BYTES, KEPT));
    memset(local, SENT, BYTES);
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
    CHECK_OK(ferry_region_release(region));
    check_refused(key, registered, 8);
    end();
}

TEST(a_malformed_parcel_is_refused)
{
    begin();
    for (int cut = 1; cut < 8 + (int)sizeof(struct ferry_label); cut++)
        CHECK(!is_parcel_taken(key, registered, 8, false, cut));
    CHECK(!is_parcel_taken(key, registered + 4, 8, true, 0));
    CHECK(!is_parcel_taken(key, registered, 16, true, 0));
    end();
}

static int send_oddities(void *count)
{
    static struct ferry_ucx_letter letters[FERRY_UCX_REFUSAL + 2];
    const ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                        .flags = UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_REPLY};
    /* Each has the key, and says that it has more bytes than it does. */
    for (size_t kind = 0; kind < COUNT(letters); kind++) {
        letters[kind] = (struct ferry_ucx_letter){(uint16_t)kind, 0, 16, (uintptr_t)registered, key, key};
        for (size_t cut = 0; cut < 2; cut++, ++*(uint64_t *)count)
            forget(ferry_ucp.am_send_nbx(wire->endpoint, FERRY_UCX_MESSAGE_ID, &letters[kind],
                                         sizeof(letters[0]) - cut, local, 8, &params));
    }
    return FERRY_OK;
}

static int count_refused(void *count)
{
    *(uint64_t *)count = target->office.refused;
    return FERRY_OK;
}

TEST(malformed_letters_and_replies_to_nothing_are_dropped)
{
    uint64_t sent = 0;
    uint64_t refused = 0;
    begin();
    CHECK_OK(ferry_progress_call(&sender->thread, send_oddities, &sent));
    CHECK(is_taken(FERRY_UCX_GET, key, registered, (char[1]){0}, 1)); /* it goes behind them */
    CHECK_OK(ferry_progress_call(&target->thread, count_refused, &refused));
    CHECK_EQUAL(refused, sent);
    end();
}

TEST(a_refused_put_fails_its_channel)
{
    ferry_channel *channel = NULL;
    begin();
    CHECK_OK(ferry_channel_open(comm, 0, (&(ferry_channel_options){.transport = "ucx"}), &channel));
    ((struct ferry_ucx_peer_key *)region->proxy.peers[0]->memory.key)->grant.word[1]++;
    const ferry_port port = ferry_channel_port(channel);
    CHECK_OK(ferry_put_inline(&port, ferry_region_ref(region), 0, 1, 8));
    CHECK_STATUS(ferry_flush(&port), FERRY_ERR_REMOTE);
    CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_REMOTE, "has refused a transfer");
    end();
}
