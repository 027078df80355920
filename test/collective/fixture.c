/* Creates and destroys the fixture's communicator, coll and arenas, and copies and checks guarded buffers. */
#include "test/collective/fixture.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "test/collective/kernels.h"

enum { MOST_MISMATCHES = 25, COPYING_THREADS = 256, MOST_COPYING_BLOCKS = 16, SCRATCH_LIMIT = 64 << 20 };

static ferry_comm *make_comm(const struct rank *rank, const struct setup *setup)
{
    ferry_options options = suite_options();
    ferry_comm *comm = NULL;
    if (suite.is_network && setup->island_size > 1)
        CHECK_OK(ferry_options_set(&options, "FERRY_TRANSPORT", "auto"));
    if (setup->island_size > 0)
        options.island_size = setup->island_size;
    if (setup->blocks > 0)
        options.coll_blocks = setup->blocks;
    if (setup->nics > 0)
        options.nic_count = setup->nics;
    if (setup->timeout_ms > 0)
        options.timeout_ms = setup->timeout_ms;
    options.counter_start = setup->counter_start;
    options.check_calls = setup->checks_calls;
    options.reproducible = setup->is_reproducible;
    CHECK_OK(ferry_comm_create_allgather(test_allgather_over_comm, rank->comm, rank->id, rank->size, &options,
                                         &comm));
    return comm;
}

static void make_coll(struct fixture *fixture)
{
    const ferry_coll_options options = {.side = suite.gpu_posts ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST,
                                        .transport = suite.moves_gpu_memory ? "auto" : suite.transport};
    const int from_own_island_on =
        fixture->rank->size - fixture->rank->id / fixture->island_size * fixture->island_size;
    int have_multicast[MOST_RANKS];
    CHECK_OK(ferry_coll_create(fixture->comm, &options, &fixture->coll));
    CHECK_OK(ferry_coll_query(fixture->coll, &fixture->info));
    CHECK_EQUAL(fixture->info.islands,
                (fixture->rank->size + fixture->island_size - 1) / fixture->island_size);
    CHECK_EQUAL(fixture->info.island_size,
                from_own_island_on < fixture->island_size ? from_own_island_on : fixture->island_size);
    /* A rank with no rail says what was asked for. */
    const char *between =
        strcmp(fixture->info.transport, options.transport) == 0 ? options.transport : suite.transport;
    CHECK(strcmp(fixture->info.transport, fixture->info.islands > 1 ? between : "") == 0);
    CHECK(fixture->info.has_multicast || fixture->info.reason[0]);
    if (suite_options().p2p_level == FERRY_P2P_LEVEL_NONE)
        CHECK_EQUAL(fixture->info.host_islands > 0, fixture->island_size > 1 && fixture->rank->size > 1);
    CHECK(fixture->info.scratch_bytes < SCRATCH_LIMIT);
    CHECK_OK(ferry_allgather(fixture->rank->comm, &fixture->info.has_multicast, have_multicast, sizeof(int)));
    for (int rank = 0; rank < fixture->rank->size; rank++)
        fixture->has_any_multicast |= have_multicast[rank] != 0;
}

static enum memory_kind image_kind(void)
{
    return suite.gpu_posts ? MEMORY_PINNED : MEMORY_PAGEABLE;
}

static struct fixture open_on(const struct rank *rank, struct setup setup, ferry_comm *comm)
{
    const int widest = suite.is_network ? 1 : rank->size;
    struct fixture fixture = {.rank = rank,
                              .setup = setup,
                              .comm = comm,
                              .island_size = setup.island_size > 0 ? setup.island_size : widest,
                              .stream = stream_create(suite.gpu_posts),
                              .before = harness_memory_alloc(image_kind(), ARENA_BYTES),
                              .after = harness_memory_alloc(image_kind(), ARENA_BYTES)};
    make_coll(&fixture);
    return fixture;
}

struct fixture fixture_open(const struct rank *rank, struct setup setup)
{
    struct fixture fixture = open_on(rank, setup, make_comm(rank, &setup));
    fixture.owns_comm = true;
    return fixture;
}

struct fixture fixture_open_beside(const struct fixture *other)
{
    struct fixture fixture = open_on(other->rank, other->setup, other->comm);
    fixture.seeds = (uint64_t)1 << 32;
    return fixture;
}

static enum memory_kind user_kind(const struct fixture *fixture)
{
    if (fixture->setup.has_user_kind)
        return fixture->setup.user_kind;
    return suite.gpu_posts ? MEMORY_PLAIN : MEMORY_PAGEABLE;
}

/* Other processes can map no host memory but Ferry's. */
static bool is_from_ferry(const struct fixture *fixture, enum place place)
{
    return place == IN_REGISTERED && !suite.gpu_posts && !fixture->setup.has_user_kind;
}

static void make_arena(struct fixture *fixture, enum place place)
{
    struct arena *arena = &fixture->arenas[place];
    void *memory = NULL;
    ferry_team_info info;
    if (is_from_ferry(fixture, place))
        CHECK_OK(ferry_alloc(fixture->comm, FERRY_MEMORY_HOST, ARENA_BYTES, &memory));
    else if (place != IN_TEAM)
        memory = harness_memory_alloc(user_kind(fixture), ARENA_BYTES);
    if (place != IN_PLAIN) {
        CHECK_OK(ferry_coll_register(fixture->coll, memory, ARENA_BYTES, &arena->team));
        CHECK_OK(ferry_team_query(arena->team, &info));
        CHECK_EQUAL(info.size, fixture->info.island_size);
        CHECK(info.buffer && (!memory || info.buffer == memory));
        memory = info.buffer;
    }
    arena->base = memory;
    /* Ranks may be threads, and one's allocation would wait for another's kernel. */
    barrier(fixture->rank);
}

static enum place own_place(const struct fixture *fixture, enum place place)
{
    return place == IN_MIXED ? (enum place)(fixture->rank->id % IN_MIXED) : place;
}

unsigned char *fixture_arena(struct fixture *fixture, enum place place)
{
    for (enum place each = IN_TEAM; each < IN_MIXED; each++)
        if ((place == each || place == IN_MIXED) && !fixture->arenas[each].base)
            make_arena(fixture, each);
    return fixture->arenas[own_place(fixture, place)].base;
}

static void free_the_rest(struct fixture *fixture)
{
    for (enum place place = IN_REGISTERED; place < IN_MIXED; place++) {
        if (is_from_ferry(fixture, place))
            CHECK_OK(ferry_free(fixture->arenas[place].base));
        else
            harness_memory_free(user_kind(fixture), fixture->arenas[place].base, ARENA_BYTES);
    }
    harness_memory_free(image_kind(), fixture->before, ARENA_BYTES);
    harness_memory_free(image_kind(), fixture->after, ARENA_BYTES);
    stream_destroy(&fixture->stream);
    CHECK_EQUAL(fixture->mismatches, 0);
}

void fixture_close(struct fixture *fixture)
{
    CHECK_OK(fixture_result(fixture, FERRY_OK));
    CHECK_OK(ferry_coll_query(fixture->coll, &fixture->info));
    CHECK(fixture->info.scratch_bytes < SCRATCH_LIMIT);
    barrier(fixture->rank);
    for (enum place place = IN_TEAM; place < IN_MIXED; place++)
        CHECK_OK(ferry_team_destroy(fixture->arenas[place].team));
    CHECK_OK(ferry_coll_destroy(fixture->coll));
    barrier(fixture->rank);
    CHECK_OK(ferry_comm_destroy(fixture->owns_comm ? fixture->comm : NULL));
    free_the_rest(fixture);
    barrier(fixture->rank);
}

void fixture_abandon(struct fixture *fixture)
{
    for (enum place place = IN_TEAM; place < IN_MIXED; place++)
        ferry_team_destroy(fixture->arenas[place].team);
    ferry_coll_destroy(fixture->coll);
    ferry_comm_destroy(fixture->comm);
    free_the_rest(fixture);
}

void fixture_renew(struct fixture *fixture)
{
    const int result = fixture_result(fixture, FERRY_OK);
    barrier(fixture->rank);
    const int status = ferry_coll_destroy(fixture->coll);
    if (status != result)
        CHECK_OK(status);
    make_coll(fixture);
}

void report_mismatch(struct fixture *fixture, const char *format, ...)
{
    char text[1200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    fprintf(stderr, "rank %d of %d, islands of %d, counters from %#llx, user memory %s: %s\n",
            fixture->rank->id, fixture->rank->size, fixture->island_size,
            (unsigned long long)fixture->setup.counter_start, memory_kind_names[user_kind(fixture)], text);
    CHECK(++fixture->mismatches < MOST_MISMATCHES);
}

int fixture_result(const struct fixture *fixture, int status)
{
    if (status != FERRY_OK)
        return status;
    stream_finish(&fixture->stream);
    return ferry_coll_status(fixture->coll);
}

void fixture_expect(struct fixture *fixture, const char *what, int status, int wanted, const char *words)
{
    if (status != wanted)
        report_mismatch(fixture, "%s gave %s, not %s (last error: %s)", what, ferry_status_name(status),
                        ferry_status_name(wanted), ferry_last_error());
    else if (words && !strstr(ferry_last_error(), words))
        report_mismatch(fixture, "%s said \"%s\", which lacks \"%s\"", what, ferry_last_error(), words);
}

size_t span_room(size_t bytes)
{
    return (bytes / GUARD_BYTES + 4) * GUARD_BYTES;
}

struct span span_make(struct fixture *fixture, enum place place, size_t offset, size_t image, size_t skew,
                      size_t bytes)
{
    unsigned char *start = fixture_arena(fixture, place) + offset;
    const size_t room = span_room(bytes);
    CHECK(skew <= GUARD_BYTES && offset <= image && image + room <= ARENA_BYTES);
    return (struct span){.start = start,
                         .data = start + GUARD_BYTES + skew,
                         .image = image,
                         .data_offset = GUARD_BYTES + skew,
                         .bytes = bytes,
                         .room = room,
                         .is_pageable =
                             own_place(fixture, place) != IN_TEAM && user_kind(fixture) == MEMORY_PAGEABLE};
}

unsigned char *span_clear(const struct fixture *fixture, const struct span *span)
{
    return (unsigned char *)memset(fixture->before + span->image, GUARD, span->room) + span->data_offset;
}

/* By a kernel, which follows a collective more closely than the driver's copy would. */
static void copy(const struct fixture *fixture, const struct span *span, void *to, const void *from)
{
    struct copy_vectors_arguments arguments = {to, from, span->room / sizeof(ferry_vector)};
    const unsigned blocks = (unsigned)(arguments.count / COPYING_THREADS + 1);
    const struct shape shape = {true, blocks < MOST_COPYING_BLOCKS ? blocks : MOST_COPYING_BLOCKS,
                                COPYING_THREADS};
    if (suite.gpu_posts && !span->is_pageable)
        stream_launch(&fixture->stream, &copy_vectors_kernel, shape, &arguments);
    else
        memcpy(to, from, span->room);
}

void span_upload(const struct fixture *fixture, const struct span *span)
{
    copy(fixture, span, span->start, fixture->before + span->image);
}

void span_download(const struct fixture *fixture, const struct span *span)
{
    copy(fixture, span, fixture->after + span->image, span->start);
}

void span_check_untouched(struct fixture *fixture, const struct span *span, size_t first, size_t bytes,
                          const char *what)
{
    const unsigned char *before = fixture->before + span->image;
    const unsigned char *after = fixture->after + span->image;
    const size_t start = span->data_offset + first;
    const size_t end = start + bytes;
    if (memcmp(before, after, start) == 0 && memcmp(before + end, after + end, span->room - end) == 0)
        return;
    size_t at = 0;
    while ((at >= start && at < end) || before[at] == after[at])
        at++;
    report_mismatch(
        fixture, "%s: byte %td of a buffer of %zu went from %#x to %#x, and only %zu from %zu on may change",
        what, (ptrdiff_t)at - (ptrdiff_t)span->data_offset, span->bytes, before[at], after[at], bytes, first);
}
