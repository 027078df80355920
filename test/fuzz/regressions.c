/* Malformed messages and blobs that once got through. Each is refused, and the error says so. */
#include <stdlib.h>
#include <string.h>

#include <ferry/device.h>
#include <ferry/memory.h>

#include "core/channel/channel.h"
#include "core/comm/locality.h"
#include "core/connection/wireup.h"
#include "core/region/region.h"
#include "core/staging/staging.h"
#include "proxy/staging/staging.h"
#include "test/fuzz/mac.h"
#include "test/fuzz/pair.h"
#include "test/support/check.h"

static struct end ends[2];

static void join(pair_tamper_fn *tamper)
{
    setenv("FERRY_GPU", "none", 1);
    setenv("FERRY_SOCKET_IFNAME", "lo", 1);
    setenv("FERRY_LOG", "error", 1);
    setenv("FERRY_STAGING_SIZE", "64k", 1);
    pair_tamper(tamper);
    pair_join(ends, 60000);
}

static void join_and_furnish(void)
{
    join(NULL);
    pair_run(ends, end_furnish);
    CHECK_OK(ferry_error_raise(&ends[0].outcome));
}

TEST(the_fuzzers_conversation_succeeds_when_it_is_left_alone)
{
    join_and_furnish();
    pair_run(ends, end_exercise);
    pair_run(ends, end_inquire);
    pair_run(ends, end_split);
    pair_run(ends, end_leave);
    for (int rank = 0; rank < 2; rank++)
        CHECK_OK(ferry_error_raise(&ends[rank].outcome));
}

/* ---- Replies ---- */

static struct flaw {
    int asked;
    size_t at; /* of a 64-bit field */
    uint64_t value;
} flaw;

static void plant_flaw(struct ferry_message **message, int asked)
{
    if (asked == flaw.asked && (*message)->header.code == FERRY_OK)
        memcpy((*message)->data + flaw.at, &flaw.value, sizeof(flaw.value));
}

static void share(struct end *end)
{
    CHECK_OK(ferry_alloc(end->comm, FERRY_MEMORY_HOST, END_BYTES, (void **)&end->memory[MAPPED]));
    CHECK_OK(ferry_region_share(end->comm, end->memory[MAPPED], END_BYTES, &end->regions[MAPPED]));
}

#define OFFER(field) offsetof(struct ferry_mem_handle, field)

TEST(an_offer_that_does_not_fit_its_memory_is_not_mapped)
{
    static const struct flaw flaws[] = {
        {FERRY_REQUEST_ATTACH, OFFER(offset), 1 << 20},
        {FERRY_REQUEST_ATTACH, OFFER(offset), UINT64_MAX},
        {FERRY_REQUEST_ATTACH, OFFER(bytes), 1 << 20},
        {FERRY_REQUEST_ATTACH, OFFER(buffer.bytes), 1 << 20},
        {FERRY_REQUEST_ATTACH, OFFER(buffer.segments), UINT64_MAX},
        {FERRY_REQUEST_ATTACH, OFFER(buffer.type), FERRY_TYPE_PINNED},
    };
    for (size_t i = 0; i < COUNT(flaws); i++) {
        ferry_view view;
        flaw = flaws[i];
        join(plant_flaw);
        pair_run(ends, share);
        CHECK_FAILS(ferry_region_map(ends[0].regions[MAPPED], 1, FERRY_SIDE_HOST, &view),
                    FERRY_ERR_UNSUPPORTED, "malformed");
        pair_run(ends, end_leave);
    }
}

TEST(a_buffer_that_is_too_small_for_its_purpose_is_refused)
{
    static const struct flaw flaws[] = {
        {FERRY_REQUEST_OPEN, offsetof(struct ferry_open_reply, chunk.bytes), 8},
        {FERRY_REQUEST_OPEN, offsetof(struct ferry_open_reply, chunk.offset), 4},
        {FERRY_REQUEST_STAGING, OFFER(bytes), 8},
        {FERRY_REQUEST_STAGING, OFFER(bytes), sizeof(struct ferry_cmd_ring)}, /* so only the area is */
    };
    for (size_t i = 0; i < COUNT(flaws); i++) {
        flaw = flaws[i];
        join(plant_flaw);
        pair_run(ends, end_furnish);
        /* The one that opens second may find the other's end closed already. */
        CHECK(strstr(ends[0].outcome.reason, "malformed") || strstr(ends[1].outcome.reason, "malformed"));
        pair_run(ends, end_leave);
    }
}

/* Nothing tells a wrong sync slot from the right one, so all that a peer can name must be harmless. */
TEST(a_signal_to_the_wrong_slot_changes_no_status)
{
    for (uint64_t slot = 0; slot < 12; slot++) {
        flaw = (struct flaw){FERRY_REQUEST_OPEN, offsetof(struct ferry_open_reply, slot), slot};
        join(plant_flaw);
        pair_run(ends, end_furnish);
        const ferry_port port = ferry_channel_port(ends[1].channels[BY_SHM]);
        CHECK_OK(ferry_signal(&port));
        CHECK_OK(ferry_flush(&port));
        CHECK_OK(ferry_team_status(ends[0].team));
        pair_run(ends, end_exercise);
        CHECK_OK(ferry_error_raise(&ends[0].outcome));
        pair_run(ends, end_leave);
    }
}

TEST(a_team_is_not_mapped_if_a_members_memory_is_short)
{
    ferry_team_info info;
    flaw = (struct flaw){FERRY_REQUEST_ATTACH, OFFER(bytes), 64};
    join(plant_flaw);
    pair_run(ends, end_furnish);
    CHECK_OK(ferry_team_query(ends[0].team, &info));
    CHECK(!info.is_mapped && strstr(info.reason, "not of the agreed size"));
    pair_run(ends, end_leave);
}

/* ---- Start-up ---- */

static void spoil_records(struct ferry_message **message, int asked)
{
    const size_t card_bytes =
        ferry_rank_record_bytes(&(struct ferry_rank_records){NULL, ferry_locality_cpu_words()});
    const size_t bytes = (*message)->header.bytes;
    (void)asked;
    if ((*message)->header.type == FERRY_MESSAGE_COLLECTIVE && bytes == card_bytes)
        memset((*message)->data + offsetof(struct ferry_rank_record, host), 'x',
               offsetof(struct ferry_rank_record, process) - offsetof(struct ferry_rank_record, host));
    if ((*message)->header.type == FERRY_MESSAGE_COLLECTIVE && bytes == 4) /* what a rank shares */
        memset((*message)->data, 0xd0, bytes);
}

TEST(a_ranks_names_are_cut_off_if_they_have_no_end)
{
    ferry_rank_info info;
    join(spoil_records);
    CHECK_OK(ferry_rank_query(ends[0].comm, 1, &info));
    CHECK_EQUAL(strlen(info.host), sizeof(info.host) - 1);
    pair_run(ends, end_leave);
}

static void spoil_colours(struct ferry_message **message, int asked)
{
    enum { WISH_BYTES = 12 };
    (void)asked;
    if ((*message)->header.type == FERRY_MESSAGE_COLLECTIVE && (*message)->header.bytes == 2 * WISH_BYTES)
        (*message)->data[0] = (*message)->data[WISH_BYTES] = 9;
}

TEST(a_split_refuses_a_result_in_which_the_rank_has_another_colour)
{
    join(NULL);
    pair_tamper(spoil_colours);
    pair_run(ends, end_split);
    CHECK_FAILS(ferry_error_raise(&ends[1].outcome), FERRY_ERR_DENIED, "malformed");
    pair_run(ends, end_leave);
}

TEST(an_address_longer_than_its_room_is_not_dialled)
{
    int fd = -1;
    struct ferry_address address = ferry_address_local(ferry_process_token());
    address.length = sizeof(address.room) + 1;
    CHECK_FAILS(ferry_socket_connect(&address, 0, &fd), FERRY_ERR_DENIED, "malformed");
}

/* ---- Requests ---- */

static int ask(enum ferry_request_kind kind, const void *data)
{
    static struct ferry_blob reply;
    const struct ferry_request request = {
        (int)kind, data, ends[1].comm->handlers[kind]->bytes, &reply, sizeof(reply), NULL, true};
    return ferry_oob_request(ends[1].comm->oob, 0, &request, FERRY_FOREVER);
}

TEST(a_request_with_a_field_out_of_range_is_refused)
{
    join_and_furnish();
    CHECK_FAILS(ask(FERRY_REQUEST_OPEN, &(struct ferry_open_request){.maps_for = 3}), FERRY_ERR_DENIED,
                "malformed");
    CHECK_FAILS(ask(FERRY_REQUEST_OPEN, &(struct ferry_open_request){.waiter = 3}), FERRY_ERR_DENIED,
                "malformed");
    CHECK_FAILS(ask(FERRY_REQUEST_STAGING, &(struct ferry_staging_request){9, 2, 1, 4096}), FERRY_ERR_DENIED,
                "malformed");
    CHECK_FAILS(ask(FERRY_REQUEST_STAGING, &(struct ferry_staging_request){9, 0, 1, UINT32_MAX}),
                FERRY_ERR_DENIED, "malformed");
    pair_run(ends, end_leave);
}

static void spoil_opens(struct ferry_message **message, int asked)
{
    const struct ferry_header *header = &(*message)->header;
    (void)asked;
    if (header->type == FERRY_MESSAGE_REQUEST && header->code == FERRY_REQUEST_OPEN)
        (*message)->data[offsetof(struct ferry_open_request, waiter)] = 3;
}

static bool is_for_memory;

static int open_to_other(int rank, uint32_t tag, ferry_channel **channel)
{
    const ferry_memory_channel_options for_memory = {.tag = tag};
    const ferry_channel_options for_port = {.tag = tag, .transport = "shm"};
    return is_for_memory ? ferry_memory_channel_open(ends[rank].comm, 1 - rank, NULL, &for_memory, channel)
                         : ferry_channel_open(ends[rank].comm, 1 - rank, &for_port, channel);
}

static void send_signal(ferry_channel *channel)
{
    const ferry_memory_port memory = ferry_memory_channel_port(channel);
    const ferry_port port = ferry_channel_port(channel);
    CHECK_OK(is_for_memory ? ferry_memory_signal(&memory) : ferry_signal(&port));
    CHECK_OK(is_for_memory ? FERRY_OK : ferry_flush(&port));
}

static int take_signal(ferry_channel *channel)
{
    const ferry_memory_port memory = ferry_memory_channel_port(channel);
    const ferry_port port = ferry_channel_port(channel);
    return is_for_memory ? ferry_memory_poll(&memory, 1) : ferry_poll(&port, 1);
}

static void open_again(bool peer_is_first)
{
    ferry_channel *own = NULL, *peers = NULL, *bystander = NULL;
    join(NULL);
    CHECK_OK(peer_is_first ? open_to_other(1, 1, &peers) : FERRY_OK);
    pair_tamper(spoil_opens);
    CHECK_FAILS(open_to_other(0, 1, &own), FERRY_ERR_DENIED, "malformed");
    pair_tamper(NULL);
    CHECK_OK(open_to_other(0, 2, &bystander));
    CHECK_OK(peer_is_first ? FERRY_OK : open_to_other(1, 1, &peers));
    send_signal(peers);
    CHECK_STATUS(take_signal(bystander), FERRY_AGAIN);
    CHECK_OK(ferry_channel_status(bystander));

    CHECK_OK(open_to_other(0, 1, &own));
    CHECK_OK(take_signal(own));
    CHECK_STATUS(take_signal(own), FERRY_AGAIN);
    send_signal(own);
    CHECK_OK(take_signal(peers));
    pair_run(ends, end_leave);
}

TEST(an_open_that_the_peer_has_not_counted_can_be_made_again_and_misses_no_signal)
{
    for (int way = 0; way < 4; way++) {
        is_for_memory = way / 2;
        open_again(way % 2 == 0);
    }
}

static void spoil_one_open_slowly(struct ferry_message **message, int asked)
{
    static bool has_spoiled;
    if (has_spoiled || (*message)->header.type != FERRY_MESSAGE_REQUEST ||
        (*message)->header.code != FERRY_REQUEST_OPEN)
        return;
    has_spoiled = true;
    spoil_opens(message, asked);
    test_sleep_ms(20); /* for the other thread to queue up */
}

static void open_from_rank_0(struct end *thread)
{
    open_to_other(0, 1, &thread->channels[0]);
}

TEST(an_open_behind_one_that_fails_takes_its_place)
{
    ferry_channel *first = NULL, *second = NULL;
    join(NULL);
    CHECK_OK(open_to_other(1, 1, &first));
    CHECK_OK(open_to_other(1, 1, &second));
    pair_tamper(spoil_one_open_slowly);
    pair_run(ends, open_from_rank_0);
    CHECK(!ends[0].channels[0] != !ends[1].channels[0]);
    send_signal(first);
    CHECK_OK(take_signal(ends[0].channels[0] ? ends[0].channels[0] : ends[1].channels[0]));
    pair_run(ends, end_leave);
}

static int ask_for_key(const struct ferry_buffer *buffer)
{
    return ask(FERRY_REQUEST_KEY,
               &(struct ferry_key_request){.type = buffer->name.type, .serial = buffer->name.serial});
}

TEST(a_peer_gets_no_key_to_a_fifo_or_to_another_communicators_memory)
{
    if (strcmp(way_names[BY_NETWORK], "verbs") != 0)
        test_skip("it takes the mock libibverbs");
    join_and_furnish();
    CHECK_OK(ask_for_key(ends[0].comm->signal_slots.buffers[0]));
    CHECK_FAILS(ask_for_key(ends[0].comm->proxy->threads[0].rings[0].buffer), FERRY_ERR_CLOSED,
                "never exported");
    CHECK_FAILS(ask_for_key(ends[0].comm->host_slots.buffers[0]), FERRY_ERR_CLOSED, "never exported");
    CHECK_FAILS(ask_for_key(ends[1].comm->signal_slots.buffers[0]), FERRY_ERR_CLOSED, "never exported");
    CHECK_FAILS(ask_for_key(ends[1].regions[MAPPED]->proxy.own.memory.buffer), FERRY_ERR_CLOSED,
                "never exported");
    pair_run(ends, end_leave);
}

/* ---- Blobs ---- */

TEST(a_sealed_region_blob_names_a_rank_that_exists)
{
    static const int32_t owners[] = {2, -1, INT32_MAX, INT32_MIN};
    ferry_region_blob blob;
    ferry_region *region = NULL;
    join_and_furnish();
    seal_watch();
    CHECK_OK(ferry_region_export(ends[1].regions[MAPPED], &blob));
    const size_t seal_at = seal_find(0, &blob, sizeof(blob));
    for (size_t i = 0; i < COUNT(owners); i++) {
        memcpy(&blob, &owners[i], sizeof(owners[i]));
        seal_watch();
        CHECK_FAILS(ferry_region_import(ends[0].comm, &blob, &region), FERRY_ERR_ARGUMENT, "damaged");
        seal_put(0, blob.bytes + seal_at);
        CHECK_FAILS(ferry_region_import(ends[0].comm, &blob, &region), FERRY_ERR_ARGUMENT, "damaged");
    }
    pair_run(ends, end_leave);
}
