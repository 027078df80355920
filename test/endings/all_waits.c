/* Starts every kind of wait for one peer at once, and checks how each one ends. */
#include "test/endings/all_waits.h"

#include <unistd.h>

#include "proxy/proxy.h"

enum { MOST_RANKS = 3, FIFO_SIZE = 64, STAGED_BYTES = 256 << 10, STILL_MS = 20 };

static const char *const wait_names[WAIT_KINDS] = {"a wait",
                                                   "a wait for a total",
                                                   "a word wait",
                                                   "a flush",
                                                   "a push",
                                                   "a memory channel's wait",
                                                   "a packet wait",
                                                   "a team's barrier",
                                                   "the exchange with the other peer"};

ferry_options all_waits_options(void)
{
    ferry_options options = suite_options();
    options.fifo_size = FIFO_SIZE;
    return options;
}

static int block_channel(void *context, ferry_channel *channel, const ferry_payload *payload,
                         ferry_ticket ticket)
{
    (void)context;
    (void)channel;
    (void)payload;
    (void)ticket;
    return FERRY_AGAIN;
}

static ferry_port open_for(struct all_waits *waits, int peer, enum wait_kind kind)
{
    waits->channels[kind] = open_with(waits->rank, peer, (ferry_channel_options){.tag = kind});
    return ferry_channel_port(waits->channels[kind]);
}

/* No network maps memory, but the ranks are on one node. */
static void open_memory_channel(struct all_waits *waits, int peer)
{
    const ferry_memory_channel_options options = {.side = producers_side(), .transport = "auto"};
    CHECK_OK(
        ferry_memory_channel_open(waits->rank->comm, peer, NULL, &options, &waits->channels[BY_MEMORY_WAIT]));
    waits->channels[BY_PACKETS_WAIT] = waits->channels[BY_MEMORY_WAIT];
    waits->arguments.memory = ferry_memory_channel_port(waits->channels[BY_MEMORY_WAIT]);
}

static void make_team(struct all_waits *waits)
{
    const ferry_channel_options sides = {.poster = producers_side(), .waiter = producers_side()};
    CHECK_OK(ferry_team_create(waits->rank->comm, 64, &(ferry_team_options){.side = producers_side()},
                               &waits->team));
    CHECK_OK(ferry_team_channel_open(waits->team, &sides, &waits->to_team));
    waits->arguments.team = ferry_team_port_of(waits->team);
    if (waits->arguments.team.key == 0)
        waits->arguments.kinds &= ~(1U << BY_TEAM_BARRIER);
}

struct all_waits all_waits_prepare(struct rank *rank, int peer, bool has_other_peer)
{
    static char pageable[MOST_RANKS][MOST_RANKS * STAGED_BYTES];
    struct all_waits waits = {.rank = rank, .staged = share(rank, pageable[rank->id], sizeof(pageable[0]))};
    struct wait_every_kind_arguments *in = &waits.arguments;
    *in =
        (struct wait_every_kind_arguments){.kinds = (1U << (has_other_peer ? WAIT_KINDS : BY_OTHER_PEER)) - 1,
                                           .staged = waits.staged.ref,
                                           .direct = share_data(rank, 16 * MOST_RANKS).ref,
                                           .rank = (uint64_t)rank->id,
                                           .staged_bytes = STAGED_BYTES,
                                           .pushes = 2 * FERRY_BACKLOG,
                                           .progress = alloc_host(rank, sizeof(struct progress))};
    make_team(&waits);
    if (rank->id == peer)
        return waits;
    CHECK_OK(ferry_handler_add(rank->comm, block_channel, NULL, &in->blocker));
    in->waiting = open_for(&waits, peer, BY_WAIT);
    waits.channels[BY_WAIT_UNTIL] = waits.channels[BY_WORD_WAIT] = waits.channels[BY_WAIT];
    in->flushing = open_for(&waits, peer, BY_FLUSH);
    in->pushing = open_for(&waits, peer, BY_PUSH);
    open_memory_channel(&waits, peer);
    if (has_other_peer)
        in->other_peer = open_for(&waits, next_survivor(rank), BY_OTHER_PEER);
    if (suite.gpu_posts)
        waits.on_stream = open_with(rank, peer, (ferry_channel_options){.tag = WAIT_KINDS});
    waits.stream = stream_create(suite.gpu_posts);
    return waits;
}

static unsigned kinds_in(const uint64_t *marks)
{
    unsigned kinds = 0;
    for (unsigned kind = 0; kind < WAIT_KINDS; kind++)
        kinds |= (unsigned)ferry_acquire_sys(&marks[kind]) << kind;
    return kinds;
}

void all_waits_begin(struct all_waits *waits, bool proxy_runs)
{
    struct progress *progress = waits->arguments.progress;
    const uint64_t least = proxy_runs ? FERRY_BACKLOG : FIFO_SIZE / 2;
    if (waits->on_stream)
        CHECK_OK(ferry_wait_on_stream(waits->on_stream, 1, waits->stream.handle));
    waits->launch = launch_create(&wait_every_kind_kernel, (struct shape){suite.gpu_posts, WAIT_KINDS, 1},
                                  &waits->arguments);
    launch_start(waits->launch);
    for (uint64_t before = 0, now = 0;
         now < least || now != before || kinds_in(progress->started) != waits->arguments.kinds;) {
        before = now;
        test_sleep_ms(STILL_MS);
        now = ferry_acquire_sys(&progress->pushes);
        if (scenario.fault != STOPPED)
            CHECK_EQUAL(kinds_in(progress->ended), 0);
    }
    CHECK(ferry_acquire_sys(&progress->pushes) < waits->arguments.pushes);
    ferry_add_release_sys(&progress->go, 1);
}

static void check_reason(const struct all_waits *waits, enum wait_kind kind, int status)
{
    ferry_channel *channel = waits->channels[kind];
    CHECK_STATUS(channel ? ferry_channel_status(channel) : ferry_team_status(waits->team), status);
    if (status == FERRY_ERR_PEER_GONE)
        check_names_victim(wait_names[kind]);
}

uint64_t all_waits_end(struct all_waits *waits, int status)
{
    const struct progress *progress = waits->arguments.progress;
    while (kinds_in(progress->ended) != waits->arguments.kinds)
        usleep(200);
    stream_finish(&waits->stream);
    const uint64_t ended_ns = ferry_now_ns();
    launch_finish(waits->launch);
    stream_destroy(&waits->stream);
    for (enum wait_kind kind = 0; kind < WAIT_KINDS; kind++)
        if (waits->arguments.kinds >> kind & 1)
            check_status(__FILE__, __LINE__, wait_names[kind], progress->statuses[kind],
                         kind == BY_OTHER_PEER ? FERRY_OK : status, NULL);
    return ended_ns;
}

void all_waits_check_reasons(const struct all_waits *waits, int status)
{
    const struct rank *rank = waits->rank;
    for (enum wait_kind kind = 0; kind < BY_OTHER_PEER; kind++)
        check_reason(waits, kind, status);
    if (waits->on_stream)
        CHECK_STATUS(ferry_status_on_streams(waits->on_stream), status);
    CHECK_STATUS(DO(waits->to_team, FLUSH), status);
}
