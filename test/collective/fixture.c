#include "test/collective/fixture.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "test/collective/kernels.h"

enum { MOST_COMPLAINTS = 25, COPYING_THREADS = 256, MOST_COPYING_BLOCKS = 16, SCRATCH_LIMIT = 64 << 20 };

static int gather(void *comm, const void *mine, void *all, size_t bytes)
{
    return ferry_allgather(comm, mine, all, bytes);
}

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
    if (setup->timeout_ms > 0)
        options.timeout_ms = setup->timeout_ms;
    options.counter_start = setup->counter_start;
    options.check_calls = setup->checks_calls;
    options.reproducible = setup->is_reproducible;
    CHECK_OK(ferry_comm_create_allgather(gather, rank->comm, rank->id, rank->size, &options, &comm));
    return comm;
}

static void make_coll(struct rig *rig)
{
    const ferry_coll_options options = {.side = suite.gpu_posts ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST,
                                        .transport = suite.moves_gpu_memory ? "auto" : suite.transport};
    const int from_own_island_on = rig->rank->size - rig->rank->id / rig->island_size * rig->island_size;
    int have_multicast[MOST_RANKS];
    CHECK_OK(ferry_coll_create(rig->comm, &options, &rig->coll));
    CHECK_OK(ferry_coll_query(rig->coll, &rig->info));
    CHECK_EQUAL(rig->info.islands, (rig->rank->size + rig->island_size - 1) / rig->island_size);
    CHECK_EQUAL(rig->info.island_size,
                from_own_island_on < rig->island_size ? from_own_island_on : rig->island_size);
    /* cuda_ipc would have the proxy call CUDA. A rank with no rail says what was asked for. */
    const char *between = !suite.moves_gpu_memory                    ? suite.transport
                          : strcmp(rig->info.transport, "auto") == 0 ? "auto"
                                                                     : "shm";
    CHECK(strcmp(rig->info.transport, rig->info.islands > 1 ? between : "") == 0);
    CHECK(rig->info.has_multicast || rig->info.reason[0]);
    CHECK(rig->info.scratch_bytes < SCRATCH_LIMIT);
    CHECK_OK(ferry_allgather(rig->rank->comm, &rig->info.has_multicast, have_multicast, sizeof(int)));
    for (int rank = 0; rank < rig->rank->size; rank++)
        rig->has_any_multicast |= have_multicast[rank] != 0;
}

static enum memory_kind image_kind(void)
{
    return suite.gpu_posts ? MEMORY_PINNED : MEMORY_PAGEABLE;
}

static struct rig open_on(const struct rank *rank, struct setup setup, ferry_comm *comm)
{
    const int widest = suite.is_network ? 1 : rank->size;
    struct rig rig = {.rank = rank,
                      .setup = setup,
                      .comm = comm,
                      .island_size = setup.island_size > 0 ? setup.island_size : widest,
                      .stream = stream_create(suite.gpu_posts),
                      .before = harness_memory_alloc(image_kind(), ARENA_BYTES),
                      .after = harness_memory_alloc(image_kind(), ARENA_BYTES)};
    make_coll(&rig);
    return rig;
}

struct rig rig_open(const struct rank *rank, struct setup setup)
{
    struct rig rig = open_on(rank, setup, make_comm(rank, &setup));
    rig.owns_comm = true;
    return rig;
}

struct rig rig_open_beside(const struct rig *other)
{
    struct rig rig = open_on(other->rank, other->setup, other->comm);
    rig.seeds = (uint64_t)1 << 32;
    return rig;
}

static enum memory_kind user_kind(const struct rig *rig)
{
    if (rig->setup.has_user_kind)
        return rig->setup.user_kind;
    return suite.gpu_posts ? MEMORY_PLAIN : MEMORY_PAGEABLE;
}

/* Other processes can map no host memory but Ferry's. */
static bool is_from_ferry(const struct rig *rig, enum place place)
{
    return place == IN_REGISTERED && !suite.gpu_posts && !rig->setup.has_user_kind;
}

static void make_arena(struct rig *rig, enum place place)
{
    struct arena *arena = &rig->arenas[place];
    void *memory = NULL;
    ferry_team_info info;
    if (is_from_ferry(rig, place))
        CHECK_OK(ferry_alloc(rig->comm, FERRY_MEMORY_HOST, ARENA_BYTES, &memory));
    else if (place != IN_TEAM)
        memory = harness_memory_alloc(user_kind(rig), ARENA_BYTES);
    if (place != IN_PLAIN) {
        CHECK_OK(ferry_coll_register(rig->coll, memory, ARENA_BYTES, &arena->team));
        CHECK_OK(ferry_team_query(arena->team, &info));
        CHECK_EQUAL(info.size, rig->info.island_size);
        CHECK(info.buffer && (!memory || info.buffer == memory));
        memory = info.buffer;
    }
    arena->base = memory;
    /* Ranks may be threads, and one's allocation would wait for another's kernel. */
    barrier(rig->rank);
}

static enum place own_place(const struct rig *rig, enum place place)
{
    return place == IN_MIXED ? (enum place)(rig->rank->id % IN_MIXED) : place;
}

unsigned char *rig_arena(struct rig *rig, enum place place)
{
    for (enum place each = IN_TEAM; each < IN_MIXED; each++)
        if ((place == each || place == IN_MIXED) && !rig->arenas[each].base)
            make_arena(rig, each);
    return rig->arenas[own_place(rig, place)].base;
}

static void free_the_rest(struct rig *rig)
{
    for (enum place place = IN_REGISTERED; place < IN_MIXED; place++) {
        if (is_from_ferry(rig, place))
            CHECK_OK(ferry_free(rig->arenas[place].base));
        else
            harness_memory_free(user_kind(rig), rig->arenas[place].base, ARENA_BYTES);
    }
    harness_memory_free(image_kind(), rig->before, ARENA_BYTES);
    harness_memory_free(image_kind(), rig->after, ARENA_BYTES);
    stream_destroy(&rig->stream);
    CHECK_EQUAL(rig->complaints, 0);
}

void rig_close(struct rig *rig)
{
    CHECK_OK(rig_outcome(rig, FERRY_OK));
    CHECK_OK(ferry_coll_query(rig->coll, &rig->info));
    CHECK(rig->info.scratch_bytes < SCRATCH_LIMIT);
    barrier(rig->rank);
    for (enum place place = IN_TEAM; place < IN_MIXED; place++)
        CHECK_OK(ferry_team_destroy(rig->arenas[place].team));
    CHECK_OK(ferry_coll_destroy(rig->coll));
    barrier(rig->rank);
    CHECK_OK(ferry_comm_destroy(rig->owns_comm ? rig->comm : NULL));
    free_the_rest(rig);
    barrier(rig->rank);
}

void rig_abandon(struct rig *rig)
{
    for (enum place place = IN_TEAM; place < IN_MIXED; place++)
        ferry_team_destroy(rig->arenas[place].team);
    ferry_coll_destroy(rig->coll);
    ferry_comm_destroy(rig->comm);
    free_the_rest(rig);
}

void rig_renew(struct rig *rig)
{
    const int outcome = rig_outcome(rig, FERRY_OK);
    barrier(rig->rank);
    const int status = ferry_coll_destroy(rig->coll);
    if (status != outcome)
        CHECK_OK(status);
    make_coll(rig);
}

void complain(struct rig *rig, const char *format, ...)
{
    char text[1200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    fprintf(stderr, "rank %d of %d, islands of %d, counters from %#llx, user memory %s: %s\n", rig->rank->id,
            rig->rank->size, rig->island_size, (unsigned long long)rig->setup.counter_start,
            memory_kind_names[user_kind(rig)], text);
    CHECK(++rig->complaints < MOST_COMPLAINTS);
}

int rig_outcome(const struct rig *rig, int status)
{
    if (status != FERRY_OK)
        return status;
    stream_finish(&rig->stream);
    return ferry_coll_status(rig->coll);
}

void rig_expect(struct rig *rig, const char *what, int status, int wanted, const char *words)
{
    if (status != wanted)
        complain(rig, "%s gave %s, not %s (last error: %s)", what, ferry_status_name(status),
                 ferry_status_name(wanted), ferry_last_error());
    else if (words && !strstr(ferry_last_error(), words))
        complain(rig, "%s said \"%s\", which lacks \"%s\"", what, ferry_last_error(), words);
}

size_t span_room(size_t bytes)
{
    return (bytes / GUARD_BYTES + 4) * GUARD_BYTES;
}

struct span span_make(struct rig *rig, enum place place, size_t offset, size_t image, size_t skew,
                      size_t bytes)
{
    unsigned char *start = rig_arena(rig, place) + offset;
    const size_t room = span_room(bytes);
    CHECK(skew <= GUARD_BYTES && offset <= image && image + room <= ARENA_BYTES);
    return (struct span){.start = start,
                         .data = start + GUARD_BYTES + skew,
                         .image = image,
                         .lead = GUARD_BYTES + skew,
                         .bytes = bytes,
                         .room = room,
                         .is_pageable =
                             own_place(rig, place) != IN_TEAM && user_kind(rig) == MEMORY_PAGEABLE};
}

unsigned char *span_clear(const struct rig *rig, const struct span *span)
{
    return (unsigned char *)memset(rig->before + span->image, GUARD, span->room) + span->lead;
}

/* By a kernel, which follows a collective more closely than the driver's copy would. */
static void copy(const struct rig *rig, const struct span *span, void *to, const void *from)
{
    struct copy_vectors_arguments arguments = {to, from, span->room / sizeof(ferry_vector)};
    const unsigned blocks = (unsigned)(arguments.count / COPYING_THREADS + 1);
    const struct shape shape = {true, blocks < MOST_COPYING_BLOCKS ? blocks : MOST_COPYING_BLOCKS,
                                COPYING_THREADS};
    if (suite.gpu_posts && !span->is_pageable)
        stream_launch(&rig->stream, &copy_vectors_kernel, shape, &arguments);
    else
        memcpy(to, from, span->room);
}

void span_upload(const struct rig *rig, const struct span *span)
{
    copy(rig, span, span->start, rig->before + span->image);
}

void span_download(const struct rig *rig, const struct span *span)
{
    copy(rig, span, rig->after + span->image, span->start);
}

void span_check_untouched(struct rig *rig, const struct span *span, size_t first, size_t bytes,
                          const char *what)
{
    const unsigned char *before = rig->before + span->image;
    const unsigned char *after = rig->after + span->image;
    const size_t start = span->lead + first;
    const size_t end = start + bytes;
    if (memcmp(before, after, start) == 0 && memcmp(before + end, after + end, span->room - end) == 0)
        return;
    size_t at = 0;
    while ((at >= start && at < end) || before[at] == after[at])
        at++;
    complain(rig, "%s: byte %td of a buffer of %zu went from %#x to %#x, and only %zu from %zu on may change",
             what, (ptrdiff_t)at - (ptrdiff_t)span->lead, span->bytes, before[at], after[at], bytes, first);
}
