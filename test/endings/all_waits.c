#include "test/endings/all_waits.h"

#include <unistd.h>

#include "proxy/proxy.h"

enum { MOST_RANKS = 3, FIFO_SIZE = 64, FAR_BYTES = 256 << 10, STILL_MS = 20 };

static const char *const way_names[WAYS] = {
    "a wait",        "a wait for a total", "a word wait",  "a flush", "a push", "a memory channel's wait",
    "a packet wait", "a team's barrier",   "the bystander"};

ferry_options all_waits_options(void)
{
    ferry_options options = suite_options();
    options.fifo_size = FIFO_SIZE;
    return options;
}

static int hold_back(void *context, ferry_channel *channel, const ferry_payload *payload, ferry_ticket ticket)
{
    (void)context;
    (void)channel;
    (void)payload;
    (void)ticket;
    return FERRY_AGAIN;
}

static ferry_port open_for(struct all_waits *waits, int peer, enum way way)
{
    waits->channels[way] = open_with(waits->rank, peer, (ferry_channel_options){.tag = way});
    return ferry_channel_port(waits->channels[way]);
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
        waits->arguments.ways &= ~(1U << BY_TEAM_BARRIER);
}

struct all_waits all_waits_prepare(struct rank *rank, int peer, bool has_bystander)
{
    static char pageable[MOST_RANKS][MOST_RANKS * FAR_BYTES];
    struct all_waits waits = {.rank = rank, .far = share(rank, pageable[rank->id], sizeof(pageable[0]))};
    struct wait_every_way_arguments *in = &waits.arguments;
    *in = (struct wait_every_way_arguments){.ways = (1U << (has_bystander ? WAYS : BY_BYSTANDER)) - 1,
                                            .far = waits.far.ref,
                                            .near = share_data(rank, 16 * MOST_RANKS).ref,
                                            .rank = (uint64_t)rank->id,
                                            .far_bytes = FAR_BYTES,
                                            .pushes = 2 * FERRY_BACKLOG,
                                            .progress = alloc_host(rank, sizeof(struct progress))};
    make_team(&waits);
    if (rank->id == peer)
        return waits;
    CHECK_OK(ferry_handler_add(rank->comm, hold_back, NULL, &in->holder));
    in->waiting = open_for(&waits, peer, BY_WAIT);
    waits.channels[BY_WAIT_UNTIL] = waits.channels[BY_WORD_WAIT] = waits.channels[BY_WAIT];
    in->flushing = open_for(&waits, peer, BY_FLUSH);
    in->pushing = open_for(&waits, peer, BY_PUSH);
    open_memory_channel(&waits, peer);
    if (has_bystander)
        in->bystander = open_for(&waits, next_survivor(rank), BY_BYSTANDER);
    if (suite.gpu_posts)
        waits.on_stream = open_with(rank, peer, (ferry_channel_options){.tag = WAYS});
    waits.stream = stream_create(suite.gpu_posts);
    return waits;
}

static unsigned ways_in(const uint64_t *marks)
{
    unsigned ways = 0;
    for (unsigned way = 0; way < WAYS; way++)
        ways |= (unsigned)ferry_far_acquire(&marks[way]) << way;
    return ways;
}

void all_waits_begin(struct all_waits *waits, bool proxy_runs)
{
    struct progress *progress = waits->arguments.progress;
    const uint64_t least = proxy_runs ? FERRY_BACKLOG : FIFO_SIZE / 2;
    if (waits->on_stream)
        CHECK_OK(ferry_wait_on_stream(waits->on_stream, 1, waits->stream.handle));
    waits->launch =
        launch_create(&wait_every_way_kernel, (struct shape){suite.gpu_posts, WAYS, 1}, &waits->arguments);
    launch_start(waits->launch);
    for (uint64_t before = 0, now = 0;
         now < least || now != before || ways_in(progress->started) != waits->arguments.ways;) {
        before = now;
        test_sleep_ms(STILL_MS);
        now = ferry_far_acquire(&progress->pushes);
        if (scenario.fault != STOPPED)
            CHECK_EQUAL(ways_in(progress->ended), 0);
    }
    CHECK(ferry_far_acquire(&progress->pushes) < waits->arguments.pushes);
    ferry_far_add_release(&progress->cue, 1);
}

static void check_reason(const struct all_waits *waits, enum way way, int status)
{
    ferry_channel *channel = waits->channels[way];
    CHECK_STATUS(channel ? ferry_channel_status(channel) : ferry_team_status(waits->team), status);
    if (status == FERRY_ERR_PEER_GONE)
        check_names_victim(way_names[way]);
}

uint64_t all_waits_end(struct all_waits *waits, int status)
{
    const struct progress *progress = waits->arguments.progress;
    while (ways_in(progress->ended) != waits->arguments.ways)
        usleep(200);
    stream_finish(&waits->stream);
    const uint64_t ended_ns = ferry_now_ns();
    launch_finish(waits->launch);
    stream_destroy(&waits->stream);
    for (enum way way = 0; way < WAYS; way++)
        if (waits->arguments.ways >> way & 1)
            check_status(__FILE__, __LINE__, way_names[way], progress->statuses[way],
                         way == BY_BYSTANDER ? FERRY_OK : status, NULL);
    return ended_ns;
}

void all_waits_check_reasons(const struct all_waits *waits, int status)
{
    const struct rank *rank = waits->rank;
    for (enum way way = 0; way < BY_BYSTANDER; way++)
        check_reason(waits, way, status);
    if (waits->on_stream)
        CHECK_STATUS(ferry_status_on_streams(waits->on_stream), status);
    CHECK_STATUS(DO(waits->to_team, FLUSH), status);
}
