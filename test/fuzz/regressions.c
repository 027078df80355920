/*
 * Regression tests for malformed messages and blobs that once got through. Each is refused, and the error
 * says so.
 */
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

static struct pair_rank ranks[2];

static void join(pair_tamper_fn *tamper)
{
    setenv("FERRY_GPU", "none", 1);
    setenv("FERRY_SOCKET_IFNAME", "lo", 1);
    setenv("FERRY_LOG", "error", 1);
    setenv("FERRY_STAGING_SIZE", "64k", 1);
    pair_tamper(tamper);
    pair_join(ranks, 60000);
}

static void join_and_set_up(void)
{
    join(NULL);
    pair_run(ranks, step_set_up);
    CHECK_OK(ferry_error_raise(&ranks[0].error));
}

TEST(the_fuzzers_steps_succeed_when_no_message_is_changed)
{
    join_and_set_up();
    pair_run(ranks, step_transfer);
    pair_run(ranks, step_report);
    pair_run(ranks, step_split);
    pair_run(ranks, step_leave);
    for (int rank = 0; rank < 2; rank++)
        CHECK_OK(ferry_error_raise(&ranks[rank].error));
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

static void share(struct pair_rank *self)
{
    CHECK_OK(ferry_alloc(self->comm, FERRY_MEMORY_HOST, PAIR_BYTES, (void **)&self->memory[MAPPED]));
    CHECK_OK(ferry_region_share(self->comm, self->memory[MAPPED], PAIR_BYTES, &self->regions[MAPPED]));
}

#define HANDLE_FIELD(field) offsetof(struct ferry_mem_handle, field)

TEST(a_memory_handle_that_does_not_fit_its_memory_is_not_mapped)
{
    static const struct flaw flaws[] = {
        {FERRY_REQUEST_ATTACH, HANDLE_FIELD(offset), 1 << 20},
        {FERRY_REQUEST_ATTACH, HANDLE_FIELD(offset), UINT64_MAX},
        {FERRY_REQUEST_ATTACH, HANDLE_FIELD(bytes), 1 << 20},
        {FERRY_REQUEST_ATTACH, HANDLE_FIELD(buffer.bytes), 1 << 20},
        {FERRY_REQUEST_ATTACH, HANDLE_FIELD(buffer.segments), UINT64_MAX},
        {FERRY_REQUEST_ATTACH, HANDLE_FIELD(buffer.type), FERRY_TYPE_PINNED},
    };
    for (size_t i = 0; i < COUNT_OF(flaws); i++) {
        ferry_view view;
        flaw = flaws[i];
        join(plant_flaw);
        pair_run(ranks, share);
        CHECK_FAILS(ferry_region_map(ranks[0].regions[MAPPED], 1, FERRY_SIDE_HOST, &view),
                    FERRY_ERR_UNSUPPORTED, "malformed");
        pair_run(ranks, step_leave);
    }
}

TEST(a_buffer_that_is_too_small_for_its_purpose_is_refused)
{
    static const struct flaw flaws[] = {
        {FERRY_REQUEST_OPEN, offsetof(struct ferry_open_reply, chunk.bytes), 8},
        {FERRY_REQUEST_OPEN, offsetof(struct ferry_open_reply, chunk.offset), 4},
        {FERRY_REQUEST_STAGING, HANDLE_FIELD(bytes), 8},
        {FERRY_REQUEST_STAGING, HANDLE_FIELD(bytes), sizeof(struct ferry_cmd_ring)}, /* so only the area is */
    };
    for (size_t i = 0; i < COUNT_OF(flaws); i++) {
        flaw = flaws[i];
        join(plant_flaw);
        pair_run(ranks, step_set_up);
        /* The one that opens second may find the other's end closed already. */
        CHECK(strstr(ranks[0].error.reason, "malformed") || strstr(ranks[1].error.reason, "malformed"));
        pair_run(ranks, step_leave);
    }
}

/* Nothing tells a wrong sync slot from the right one, so all that a peer can name must be harmless. */
TEST(a_signal_to_the_wrong_slot_changes_no_status)
{
    for (uint64_t slot = 0; slot < 12; slot++) {
        flaw = (struct flaw){FERRY_REQUEST_OPEN, offsetof(struct ferry_open_reply, slot), slot};
        join(plant_flaw);
        pair_run(ranks, step_set_up);
        const ferry_port port = ferry_channel_port(ranks[1].channels[BY_SHM]);
        CHECK_OK(ferry_signal(&port));
        CHECK_OK(ferry_flush(&port));
        CHECK_OK(ferry_team_status(ranks[0].team));
        pair_run(ranks, step_transfer);
        CHECK_OK(ferry_error_raise(&ranks[0].error));
        pair_run(ranks, step_leave);
    }
}

TEST(a_team_is_not_mapped_if_a_members_memory_is_short)
{
    ferry_team_info info;
    flaw = (struct flaw){FERRY_REQUEST_ATTACH, HANDLE_FIELD(bytes), 64};
    join(plant_flaw);
    pair_run(ranks, step_set_up);
    CHECK_OK(ferry_team_query(ranks[0].team, &info));
    CHECK(!info.is_mapped && strstr(info.reason, "not of the agreed size"));
    pair_run(ranks, step_leave);
}

/* ---- Start-up ---- */

static void corrupt_records(struct ferry_message **message, int asked)
{
    const size_t record_bytes =
        ferry_rank_record_bytes(&(struct ferry_rank_records){NULL, ferry_locality_cpu_words()});
    const size_t bytes = (*message)->header.bytes;
    (void)asked;
    if ((*message)->header.type == FERRY_MESSAGE_COLLECTIVE && bytes == record_bytes)
        memset((*message)->data + offsetof(struct ferry_rank_record, host), 'x',
               offsetof(struct ferry_rank_record, process) - offsetof(struct ferry_rank_record, host));
    if ((*message)->header.type == FERRY_MESSAGE_COLLECTIVE && bytes == 4) /* what a rank shares */
        memset((*message)->data, 0xd0, bytes);
}

TEST(a_ranks_names_are_cut_off_if_they_have_no_terminator)
{
    ferry_rank_info info;
    join(corrupt_records);
    CHECK_OK(ferry_rank_query(ranks[0].comm, 1, &info));
    CHECK_EQUAL(strlen(info.host), sizeof(info.host) - 1);
    pair_run(ranks, step_leave);
}

static void corrupt_colours(struct ferry_message **message, int asked)
{
    enum { CONTRIBUTION_BYTES = 12 };
    (void)asked;
    if ((*message)->header.type == FERRY_MESSAGE_COLLECTIVE &&
        (*message)->header.bytes == 2 * CONTRIBUTION_BYTES)
        (*message)->data[0] = (*message)->data[CONTRIBUTION_BYTES] = 9;
}

TEST(a_split_refuses_a_result_in_which_the_rank_has_another_colour)
{
    join(NULL);
    pair_tamper(corrupt_colours);
    pair_run(ranks, step_split);
    CHECK_FAILS(ferry_error_raise(&ranks[1].error), FERRY_ERR_DENIED, "malformed");
    pair_run(ranks, step_leave);
}

TEST(an_address_longer_than_its_buffer_is_refused)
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
    const struct ferry_request request = {(int)kind, data,          ranks[1].comm->handlers[kind]->bytes,
                                          &reply,    sizeof(reply), .reply_may_be_shorter = true};
    return ferry_oob_request(ranks[1].comm->oob, 0, &request, FERRY_FOREVER);
}

TEST(a_request_with_a_field_out_of_range_is_refused)
{
    join_and_set_up();
    CHECK_FAILS(ask(FERRY_REQUEST_OPEN, &(struct ferry_open_request){.maps_for = 3}), FERRY_ERR_DENIED,
                "malformed");
    CHECK_FAILS(ask(FERRY_REQUEST_OPEN, &(struct ferry_open_request){.waiter = 3}), FERRY_ERR_DENIED,
                "malformed");
    CHECK_FAILS(ask(FERRY_REQUEST_STAGING, &(struct ferry_staging_request){9, 2, 1, 4096}), FERRY_ERR_DENIED,
                "malformed");
    CHECK_FAILS(ask(FERRY_REQUEST_STAGING, &(struct ferry_staging_request){9, 0, 1, UINT32_MAX}),
                FERRY_ERR_DENIED, "malformed");
    pair_run(ranks, step_leave);
}

static void corrupt_opens(struct ferry_message **message, int asked)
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
    return is_for_memory ? ferry_memory_channel_open(ranks[rank].comm, 1 - rank, NULL, &for_memory, channel)
                         : ferry_channel_open(ranks[rank].comm, 1 - rank, &for_port, channel);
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
    ferry_channel *own = NULL, *peers = NULL, *unrelated = NULL;
    join(NULL);
    CHECK_OK(peer_is_first ? open_to_other(1, 1, &peers) : FERRY_OK);
    pair_tamper(corrupt_opens);
    CHECK_FAILS(open_to_other(0, 1, &own), FERRY_ERR_DENIED, "malformed");
    pair_tamper(NULL);
    CHECK_OK(open_to_other(0, 2, &unrelated));
    CHECK_OK(peer_is_first ? FERRY_OK : open_to_other(1, 1, &peers));
    send_signal(peers);
    CHECK_STATUS(take_signal(unrelated), FERRY_AGAIN);
    CHECK_OK(ferry_channel_status(unrelated));

    CHECK_OK(open_to_other(0, 1, &own));
    CHECK_OK(take_signal(own));
    CHECK_STATUS(take_signal(own), FERRY_AGAIN);
    send_signal(own);
    CHECK_OK(take_signal(peers));
    pair_run(ranks, step_leave);
}

TEST(an_open_that_the_peer_has_not_counted_can_be_made_again_and_misses_no_signal)
{
    for (int way = 0; way < 4; way++) {
        is_for_memory = way / 2;
        open_again(way % 2 == 0);
    }
}

static void corrupt_one_open_slowly(struct ferry_message **message, int asked)
{
    static bool has_corrupted;
    if (has_corrupted || (*message)->header.type != FERRY_MESSAGE_REQUEST ||
        (*message)->header.code != FERRY_REQUEST_OPEN)
        return;
    has_corrupted = true;
    corrupt_opens(message, asked);
    test_sleep_ms(20); /* for the other thread to queue up */
}

static void open_from_rank_0(struct pair_rank *thread)
{
    open_to_other(0, 1, &thread->channels[0]);
}

TEST(an_open_behind_one_that_fails_takes_its_place)
{
    ferry_channel *first = NULL, *second = NULL;
    join(NULL);
    CHECK_OK(open_to_other(1, 1, &first));
    CHECK_OK(open_to_other(1, 1, &second));
    pair_tamper(corrupt_one_open_slowly);
    pair_run(ranks, open_from_rank_0);
    CHECK(!ranks[0].channels[0] != !ranks[1].channels[0]);
    send_signal(first);
    CHECK_OK(take_signal(ranks[0].channels[0] ? ranks[0].channels[0] : ranks[1].channels[0]));
    pair_run(ranks, step_leave);
}

static int ask_for_key(const struct ferry_buffer *buffer)
{
    return ask(FERRY_REQUEST_KEY,
               &(struct ferry_key_request){.type = buffer->name.type, .serial = buffer->name.serial});
}

TEST(a_peer_gets_no_key_to_a_fifo_or_to_another_communicators_memory)
{
    if (strcmp(transport_names[BY_NETWORK], "verbs") != 0)
        test_skip("it takes the mock libibverbs");
    join_and_set_up();
    CHECK_OK(ask_for_key(ranks[0].comm->signal_slots.buffers[0]));
    CHECK_FAILS(ask_for_key(ranks[0].comm->proxy->threads[0].rings[0].buffer), FERRY_ERR_CLOSED,
                "never exported");
    CHECK_FAILS(ask_for_key(ranks[0].comm->host_slots.buffers[0]), FERRY_ERR_CLOSED, "never exported");
    CHECK_FAILS(ask_for_key(ranks[1].comm->signal_slots.buffers[0]), FERRY_ERR_CLOSED, "never exported");
    CHECK_FAILS(ask_for_key(ranks[1].regions[MAPPED]->proxy.own.memory.buffer), FERRY_ERR_CLOSED,
                "never exported");
    pair_run(ranks, step_leave);
}

/* ---- Blobs ---- */

TEST(a_region_blob_with_a_valid_mac_must_name_a_rank_that_exists)
{
    static const int32_t owners[] = {2, -1, INT32_MAX, INT32_MIN};
    ferry_region_blob blob;
    ferry_region *region = NULL;
    join_and_set_up();
    mac_forget();
    CHECK_OK(ferry_region_export(ranks[1].regions[MAPPED], &blob));
    const size_t mac_at = mac_find(0, &blob, sizeof(blob));
    for (size_t i = 0; i < COUNT_OF(owners); i++) {
        memcpy(&blob, &owners[i], sizeof(owners[i]));
        mac_forget();
        CHECK_FAILS(ferry_region_import(ranks[0].comm, &blob, &region), FERRY_ERR_ARGUMENT, "damaged");
        mac_put(0, blob.bytes + mac_at);
        CHECK_FAILS(ferry_region_import(ranks[0].comm, &blob, &region), FERRY_ERR_ARGUMENT, "damaged");
    }
    pair_run(ranks, step_leave);
}
