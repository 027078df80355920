/* Tests registering, sharing and releasing memory, and the validation of every trigger. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "test/conformance/memory_kinds.h"

#define MIB ((size_t)1 << 20)

static void put_and_wait(const struct rank *rank, ferry_channel *channel, struct step put)
{
    struct step steps[] = {put, {.op = FLUSH}, {.op = WAIT, .value = 1}};
    barrier(rank);
    CHECK_OK(take_steps(rank, channel, steps, 3));
    barrier(rank);
}

TEST_RANKS(every_kind_of_memory_reaches_every_other, 2)
{
    enum { EDGE = 259, BYTES = 700001, WHOLE = BYTES + 2 * EDGE };
    ferry_channel *channel = open_to(rank, rank->peer);
    FOR_EACH_KIND (to_kind) {
        FOR_EACH_KIND (from_kind) {
            unsigned char *to_memory = allocate(rank, to_kind, WHOLE);
            unsigned char *from_memory = allocate(rank, from_kind, WHOLE);
            const struct buffer to = share(rank, to_memory + EDGE, BYTES);
            const struct buffer from = share(rank, from_memory + 1, BYTES);
            fill(from.base, BYTES, 1 + (uint64_t)rank->id);
            put_and_wait(rank, channel, (struct step){.op = PUT_SIGNAL, to.ref, from.ref, .bytes = BYTES});
            CHECK(holds(to.base, BYTES, 1 + (uint64_t)rank->peer, 0));
            CHECK(holds(to_memory, EDGE, 0, 0) && holds(to.base + BYTES, EDGE, 0, 0));
            fill(to.base, BYTES, 0);
            CHECK_OK(DO(channel, GET, to.ref, from.ref, .bytes = BYTES));
            CHECK_OK(DO(channel, FLUSH));
            CHECK(holds(to.base, BYTES, 1 + (uint64_t)rank->peer, 0));
            CHECK(holds(to_memory, EDGE, 0, 0) && holds(to.base + BYTES, EDGE, 0, 0));
            for (uint64_t at = 4; at <= 5; at++) { /* the second is aligned */
                put_and_wait(
                    rank, channel,
                    (struct step){.op = INLINE_SIGNAL, to.ref, .to_offset = at, .bytes = 8, .value = ~at});
                CHECK_EQUAL(word_at(to.base + at), ~at);
            }
            CHECK_OK(ferry_region_release(to.region));
            CHECK_OK(ferry_region_release(from.region));
            deallocate(rank, to_kind, to_memory, WHOLE);
            deallocate(rank, from_kind, from_memory, WHOLE);
        }
    }
}

TEST_RANKS(releasing_one_slice_leaves_the_other, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    FOR_EACH_KIND (kind) {
        unsigned char *memory = allocate(rank, kind, 3000);
        const struct buffer first = share(rank, memory, 1000);
        const struct buffer second = share(rank, memory + 1000, 2000);
        CHECK_OK(ferry_region_release(first.region));
        fill(second.base, 1000, 4);
        put_and_wait(rank, channel, (struct step){.op = PUT_SIGNAL, second.ref, second.ref, 1000, 0, 1000});
        CHECK(holds(memory, 1000, 0, 0) && holds(memory + 2000, 1000, 4, 0));
        CHECK_OK(ferry_region_release(second.region));
        deallocate(rank, kind, memory, 3000);
    }
}

/* Allocators hand the same address out again; whether this one does is up to it. */
TEST_RANKS(a_larger_allocation_after_a_free_is_reached_to_its_last_byte, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    FOR_EACH_KIND (kind) {
        for (size_t bytes = MIB / 4; bytes <= 16 * MIB; bytes *= 4) {
            unsigned char *memory = allocate(rank, kind, bytes);
            const struct buffer data = share(rank, memory, bytes);
            put_and_wait(
                rank, channel,
                (struct step){
                    .op = INLINE_SIGNAL, data.ref, .to_offset = bytes - 8, .bytes = 8, .value = ~bytes});
            CHECK_EQUAL(word_at(memory + bytes - 8), ~bytes);
            CHECK_OK(ferry_region_release(data.region));
            deallocate(rank, kind, memory, bytes);
        }
    }
}

TEST_RANKS(no_late_byte_arrives_in_a_released_region, 2)
{
    enum { BYTES = 400000 };
    FOR_EACH_KIND (kind) {
        ferry_channel *channel = open_to(rank, rank->peer);
        unsigned char *memory = allocate(rank, kind, BYTES);
        struct buffer data = {.base = memory};
        ferry_region_blob blob;
        CHECK_OK(ferry_region_register(rank->comm, memory, BYTES, &data.region));
        if (rank->id == 1) {
            CHECK_OK(ferry_region_export(data.region, &blob));
            CHECK_OK(ferry_send(rank->comm, 0, 0, &blob, sizeof(blob)));
            CHECK_OK(DO(channel, WAIT, .value = 5));
            CHECK_OK(ferry_region_release(data.region));
            fill(memory, BYTES, 0);
            barrier(rank);
            CHECK(holds(memory, BYTES, 0, 0));
        } else {
            ferry_region *theirs = NULL;
            struct step steps[21] = {[20] = {.op = FLUSH}};
            fill(memory, BYTES, 1);
            CHECK_OK(ferry_recv(rank->comm, 1, 0, &blob, sizeof(blob), NULL));
            CHECK_OK(ferry_region_import(rank->comm, &blob, &theirs));
            for (int i = 0; i < 20; i++)
                steps[i] = (struct step){.op = PUT_SIGNAL,
                                         ferry_region_ref(theirs),
                                         ferry_region_ref(data.region),
                                         .bytes = BYTES};
            while (take_steps(rank, channel, steps, 21) == FERRY_OK)
                continue;
            CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_TRIGGER, "was released");
            barrier(rank);
            CHECK_OK(ferry_region_release(theirs));
            CHECK_OK(ferry_region_release(data.region));
        }
        deallocate(rank, kind, memory, BYTES);
    }
}

TEST_RANKS(a_release_finishes_the_puts_that_were_posted, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer to = share_data(rank, 4 * MIB);
    unsigned char *source = alloc_data(rank, 4 * MIB);
    ferry_region *from = NULL;
    fill(source, 4 * MIB, 6);
    CHECK_OK(ferry_region_register(rank->comm, source, 4 * MIB, &from));
    CHECK_OK(DO(channel, PUT_SIGNAL, to.ref, ferry_region_ref(from), .bytes = 4 * MIB));
    CHECK_OK(ferry_region_release(from));
    fill(source, 4 * MIB, 0);
    CHECK_OK(DO(channel, WAIT, .value = 1));
    CHECK(holds(to.base, 4 * MIB, 6, 0));
}

TEST_RANKS(the_last_of_ten_thousand_regions_works, 2)
{
    const size_t regions = suite.is_slow_machine ? 500 : 10000;
    ferry_channel *channel = open_to(rank, rank->peer);
    unsigned char *memory = alloc_data(rank, (size_t)8 * regions);
    ferry_region_blob *blobs = harness_alloc((size_t)2 * regions, sizeof(*blobs));
    ferry_region *region = NULL;
    for (size_t i = 0; i < regions; i++) {
        CHECK_OK(ferry_region_register(rank->comm, memory + 8 * i, 8, &region));
        CHECK_OK(ferry_region_export(region, &blobs[(size_t)rank->id * regions + i]));
    }
    CHECK_OK(
        ferry_allgather(rank->comm, &blobs[(size_t)rank->id * regions], blobs, regions * sizeof(*blobs)));
    for (size_t i = 0; i < regions && rank->id == 0; i++)
        CHECK_OK(ferry_region_import(rank->comm, &blobs[regions + i], &region));
    free(blobs);
    CHECK_OK(rank->id == 0 ? DO(channel, INLINE_SIGNAL, ferry_region_ref(region), .bytes = 8, .value = 99)
                           : DO(channel, WAIT, .value = 1));
    CHECK_EQUAL(word_at(memory + (size_t)8 * (regions - 1)), rank->id == 1 ? 99 : 0);
    CHECK(holds(memory, (size_t)8 * (regions - 1), 0, 0));
}

TEST_RANKS(a_bad_trigger_moves_nothing_and_fails_its_channel, 2)
{
    enum { BYTES = 1000 };
    const uint64_t too_large = (uint64_t)1 << 49; /* would wrap to 0 if its field cut it short */
    const struct buffer released = share_data(rank, BYTES);
    CHECK_OK(ferry_region_release(released.region));
    const struct buffer data = share_data(rank, BYTES);
    ferry_region *private = NULL;
    CHECK_OK(ferry_region_register(rank->comm, data.base, BYTES, &private));
    const ferry_ref ref = data.ref;
    const ferry_piece pieces[] = {{0, 0, 10}, {20, 20, 10}, {BYTES, 0, 1}, {0, UINT64_MAX, 2}};
    const struct buffer list = share(rank, alloc_host(rank, sizeof(pieces)), sizeof(pieces));
    const uint64_t huge = (uint64_t)1 << 32; /* its square wraps to 0 */
    memcpy(list.base, pieces, sizeof(pieces));
    const struct {
        struct step step;
        const char *reason;
    } cases[] = {
        {{.op = PUT_SIGNAL, ref, ref, 1, 0, BYTES}, "runs past its destination, which has 1000"},
        {{.op = PUT_SIGNAL, ref, ref, 0, 1, BYTES}, "runs past its source"},
        {{.op = PUT_SIGNAL, ref, ref, BYTES + 1, 0, 0}, "runs past its destination"},
        {{.op = PUT_SIGNAL, ref, ref, (uint64_t)1 << 32, 0, 1}, "offset 4294967296"},
        {{.op = PUT_SIGNAL, ref, ref, too_large, 0, 1}, "offset at least"},
        {{.op = PUT_SIGNAL, ref, ref, 0, too_large, 1}, "runs past its source"},
        {{.op = PUT_SIGNAL, ref, ref, 0, 0, too_large + 1}, "a put of at least"},
        {{.op = PUT_SIGNAL, ref, ref, UINT64_MAX, 0, 2}, "runs past its destination"},
        {{.op = PUT_SIGNAL, released.ref, ref, 0, 0, 1}, "was released"},
        {{.op = PUT_SIGNAL, ref, released.ref, 0, 0, 1}, "was released"},
        {{.op = PUT_SIGNAL, {ref.id + 65536}, ref, 0, 0, 1}, "never existed"},
        {{.op = PUT_SIGNAL, ref, {ref.id + (1U << 28)}, 0, 0, 1}, "never existed"},
        {{.op = PUT_SIGNAL, ferry_region_ref(private), ref, 0, 0, 1}, "has no memory on rank"},
        {{.op = INLINE_SIGNAL, ref, .bytes = 9}, "at most 8 bytes"},
        {{.op = INLINE_SIGNAL, ref, .bytes = 17}, "at most 8 bytes"},
        {{.op = INLINE_SIGNAL, ref, .to_offset = BYTES - 7, .bytes = 8, .value = 1},
         "runs past its destination"},
        {{.op = GET, ref, ref, 1, 0, BYTES}, "a get of 1000 bytes at offset 1 runs past its destination"},
        {{.op = GET, ref, ref, 0, 1, BYTES}, "runs past its source"},
        {{.op = GET, ref, released.ref, 0, 0, 1}, "a get's source"},
        {{.op = PUT_STRIDED, ref, ref, 1, 0, 10, .strides = {11, 99, 10}},
         "stride of 99 runs past its destination"},
        {{.op = GET_STRIDED, ref, ref, 0, 1, 10, .strides = {11, 10, 99}},
         "stride of 99 runs past its source"},
        {{.op = PUT_STRIDED, ref, ref, 0, 0, 1, .strides = {huge + 1, huge, huge}},
         "runs past its destination"},
        {{.op = PUT_STRIDED, ref, ref, 0, 0, 1, .strides = {2, 1, too_large}}, "a stride of at least"},
        {{.op = PUT_STRIDED, ref, ref, 0, 0, 1, .strides = {too_large + 2, 1, 0}}, "a put of at least"},
        {{.op = PUT_STRIDED, ref, ref, 0, 0, 10, .strides = {2, 9, 10}}, "overlap"},
        {{.op = PUT_LIST, ref, ref, .list = list.ref, .bytes = 3}, "piece 2 of a list: a put of 1 bytes"},
        {{.op = GET_LIST, ref, ref, .list = list.ref, .from_offset = 72, .bytes = 1}, "runs past its source"},
        {{.op = PUT_LIST, ref, ref, .list = list.ref, .from_offset = 1, .bytes = 4},
         "list of 4 pieces runs past"},
        {{.op = PUT_LIST, ref, ref, .list = list.ref, .bytes = too_large}, "allowed: up to 1048576"},
        {{.op = PUT_LIST, ref, ref, .list = released.ref, .bytes = 1}, "a put's list"},
        {{.op = ADD, ref, .to_offset = 4, .value = 1}, "is not aligned"},
        {{.op = SIGNAL_WORD, ref, .to_offset = BYTES, .value = 1}, "an add of 8 bytes at offset 1000"},
        {{.op = RAW_SLOT, .value = FERRY_OPCODE_PUT_STRIDED}, "does not span 1"},
        {{.op = CALL, .handler = {5}}, "handler 5"},
        {{.op = RAW_SLOT, .value = 0}, "opcode 0"},
        {{.op = RAW_SLOT, .value = 31}, "opcode 31"},
        {{.op = RAW_SLOT, .value = FERRY_OPCODE_CALL}, "does not span 1"},
    };
    fill(data.base, BYTES, rank->id == 0);
    barrier(rank);
    for (size_t i = 0; i < sizeof(cases) / sizeof(cases[0]); i++) {
        ferry_channel *channel = open_to(rank, rank->peer);
        struct step steps[] = {cases[i].step, {.op = PUT_SIGNAL, ref, ref, .bytes = BYTES}, {.op = FLUSH}};
        const int expected_status = rank->id == 0 ? FERRY_ERR_TRIGGER : FERRY_ERR_REMOTE;
        CHECK_STATUS(rank->id == 0 ? take_steps(rank, channel, steps, 3) : DO(channel, WAIT, .value = 1),
                     expected_status);
        CHECK_FAILS(ferry_channel_status(channel), expected_status, cases[i].reason);
    }
    CHECK(holds(data.base, BYTES, rank->id == 0, 0));
}

TEST_RANKS(sizes_may_differ_by_rank_and_be_zero, 3)
{
    const size_t bytes = 100 * (size_t)rank->id;
    const struct buffer data = share(rank, bytes > 0 ? alloc_data(rank, bytes) : NULL, bytes);
    ferry_channel *channel = open_to(rank, rank->peer);
    const uint64_t room = 100 * (uint64_t)rank->peer;
    CHECK_OK(DO(channel, INLINE, data.ref, .to_offset = room > 0 ? room - 8 : 0, .bytes = room > 0 ? 8 : 0,
                .value = 7));
    CHECK_OK(DO(channel, FLUSH));
    CHECK_OK(DO(channel, INLINE, data.ref, .to_offset = room, .bytes = 1));
    CHECK_STATUS(DO(channel, FLUSH), FERRY_ERR_TRIGGER);
    barrier(rank);
    CHECK(bytes == 0 || word_at(data.base + bytes - 8) == 7);
}

static ferry_region_info describe(const struct rank *rank, const ferry_channel *channel, void *memory)
{
    ferry_region *region = NULL;
    ferry_region_info own;
    CHECK_OK(ferry_region_register(rank->comm, memory, 8, &region));
    CHECK_OK(ferry_region_query(region, channel, &own, NULL));
    CHECK_OK(ferry_region_release(region));
    CHECK_OK(ferry_free(memory));
    return own;
}

TEST_RANKS(automatic_memory_is_the_gpus_if_there_is_one, 1)
{
    const ferry_channel *channel = open_to(rank, 0);
    ferry_rank_info self;
    void *named = NULL;
    void *automatic[2] = {NULL, NULL};
    CHECK_OK(ferry_rank_query(rank->comm, 0, &self));
    CHECK_OK(ferry_alloc(rank->comm, self.gpu >= 0 ? FERRY_MEMORY_GPU : FERRY_MEMORY_HOST, 8, &named));
    CHECK_OK(ferry_alloc(rank->comm, FERRY_MEMORY_AUTO, 8, &automatic[0]));
    CHECK_OK(ferry_alloc_on(self.gpu, FERRY_MEMORY_AUTO, 8, &automatic[1]));
    const ferry_region_info wanted = describe(rank, channel, named);
    CHECK((strstr(wanted.memory, "host") == NULL) == (self.gpu >= 0));
    for (int i = 0; i < 2; i++)
        CHECK(strcmp(describe(rank, channel, automatic[i]).memory, wanted.memory) == 0);
}

TEST_RANKS(a_wrong_pointer_or_blob_is_refused_on_every_rank, 2)
{
    unsigned char *memory = alloc_host(rank, 4096);
    char *hole = mmap(NULL, 65536, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const int failure = rank->id == 1 ? FERRY_ERR_ARGUMENT : FERRY_ERR_REMOTE;
    ferry_region *region = NULL;
    ferry_region_blob blob;
    void *unused = NULL;
    CHECK_FAILS(ferry_region_share(rank->comm, rank->id == 1 ? NULL : memory, 8, &region), failure,
                "pointer is NULL");
    CHECK_FAILS(ferry_region_share(rank->comm, memory + rank->id, MIB * (size_t)rank->id, &region), failure,
                "run past their allocation");
    CHECK(region == NULL);
    CHECK_FAILS(ferry_region_register(rank->comm, hole, 65536, &region), FERRY_ERR_ARGUMENT,
                "neither mapped");
    CHECK_FAILS(ferry_region_register(rank->comm, memory, SIZE_MAX, &region), FERRY_ERR_LIMIT, "64 TiB");
    CHECK_FAILS(ferry_alloc(rank->comm, FERRY_MEMORY_HOST, 0, &unused), FERRY_ERR_ARGUMENT, "bytes is 0");
    CHECK_FAILS(ferry_alloc(rank->comm, 9, 8, &unused), FERRY_ERR_ARGUMENT, "kind is 9");
    CHECK_FAILS(ferry_free(memory + 1), FERRY_ERR_ARGUMENT, "not from ferry_alloc");

    CHECK_OK(ferry_region_export(share(rank, memory, 8).region, &blob));
    blob.bytes[4] ^= 1;
    CHECK_FAILS(ferry_region_import(rank->comm, &blob, &region), FERRY_ERR_ARGUMENT, "damaged");
    munmap(hole, 65536);
}

TEST_RANKS(read_only_memory_is_a_source_and_never_a_destination, 2)
{
    static const uint64_t constant = 0x1122334455667788;
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer fixed = share(rank, (void *)&constant, sizeof(constant));
    const struct buffer data = share_data(rank, 8);
    put_and_wait(rank, channel, (struct step){.op = PUT_SIGNAL, data.ref, fixed.ref, .bytes = 8});
    CHECK_EQUAL(word_at(data.base), constant);
    fill(data.base, 8, 0);
    CHECK_OK(DO(channel, GET, data.ref, fixed.ref, .bytes = 8));
    CHECK_OK(DO(channel, FLUSH));
    CHECK_EQUAL(word_at(data.base), constant);
    const enum step_op writers[] = {INLINE, ADD, GET};
    for (int i = 0; i < 3; i++) {
        channel = open_to(rank, rank->peer);
        CHECK_OK(DO(channel, writers[i], fixed.ref, data.ref, .bytes = 8, .value = 1));
        CHECK_STATUS(DO(channel, FLUSH), FERRY_ERR_TRIGGER);
        CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_TRIGGER, "read-only");
    }
    barrier(rank);
    CHECK_EQUAL(word_at(fixed.base), 0x1122334455667788);
}

TEST_RANKS(freed_memory_lasts_until_its_region_is_released, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const int kind = suite.moves_gpu_memory ? FERRY_GPU : FERRY_HOST;
    const struct buffer data = share(rank, allocate(rank, kind, 8), 8);
    CHECK_OK(ferry_free(data.base));
    CHECK_FAILS(ferry_free(data.base), FERRY_ERR_ARGUMENT, "freed before");
    put_and_wait(rank, channel, (struct step){.op = INLINE_SIGNAL, data.ref, .bytes = 8, .value = 3});
    CHECK_EQUAL(word_at(data.base), 3);
}
