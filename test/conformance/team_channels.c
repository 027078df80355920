/* Tests a team's channel, which must keep a port channel's guarantees at every member. */
#include <stdlib.h>
#include <unistd.h>

#include "test/conformance/teams.h"

enum { PART = 8192 };

/* The buffer has a part for each member, and the source is filled with the member's number plus 1. */
struct broadcast {
    ferry_team *team;
    ferry_channel *channel;
    ferry_ref to;
    unsigned char *base;
    struct buffer source;
};

static struct broadcast set_up(const struct rank *rank, size_t part)
{
    const ferry_team_options options = {.side = suite.moves_gpu_memory ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST};
    struct broadcast made = {.team = make_team(rank, part * (size_t)rank->size, options)};
    made.channel = open_team_channel(made.team);
    made.to = ferry_team_ref(made.team);
    made.base = team_info(made.team).buffer;
    made.source = share_data(rank, part);
    fill(made.source.base, part, 1 + (uint64_t)rank->id);
    CHECK(strcmp(ferry_channel_transport(made.channel),
                 team_info(made.team).multicast ? "multicast" : "fan-out") == 0);
    barrier(rank);
    return made;
}

static ferry_channel *from(const struct broadcast *all, int member)
{
    return ferry_team_channel_member(all->channel, member);
}

TEST_RANKS(a_senders_signal_is_ordered_after_its_put_at_every_member, 3)
{
    const size_t part = (1 << 20) + 3;
    const struct broadcast all = set_up(rank, part);
    const uint64_t own = part * (uint64_t)rank->id;
    CHECK_OK(DO(all.channel, PUT_SIGNAL, all.to, all.source.ref, own, 0, part));
    for (int member = 0; member < rank->size; member++) {
        CHECK_OK(DO(from(&all, member), WAIT, .value = 1));
        CHECK(holds(all.base + part * (size_t)member, part, 1 + (uint64_t)member, 0));
    }
    CHECK_OK(DO(all.channel, FLUSH));
    barrier(rank);

    fill(all.base + own, part, 11 + (uint64_t)rank->id);
    CHECK_OK(DO(all.channel, PUT_SIGNAL, all.to, all.to, own, own, part));
    for (int member = 0; member < rank->size; member++) {
        CHECK_OK(DO(member == rank->id ? all.channel : from(&all, member), WAIT, .value = 1));
        CHECK(holds(all.base + part * (size_t)member, part, 11 + (uint64_t)member, 0));
        CHECK_STATUS(DO(from(&all, member), POLL, .value = 1), FERRY_AGAIN);
    }
    CHECK(!from(&all, rank->size) && !ferry_team_channel_member(from(&all, 0), 0));
    CHECK_FAILS(ferry_channel_close(from(&all, 0)), FERRY_ERR_ARGUMENT, "with its team's");
    CHECK_OK(ferry_team_destroy(all.team));
}

TEST_RANKS(a_set_word_is_ordered_after_a_put_at_every_member, 3)
{
    const struct broadcast all = set_up(rank, PART);
    struct step steps[] = {{.op = PUT, all.to, all.source.ref, PART, 0, PART},
                           {.op = SIGNAL_SET, all.to, .value = 5},
                           {.op = SIGNAL_SET, all.to, .value = 7}};
    CHECK_OK(rank->id == 0 ? take_steps(rank, all.channel, steps, COUNT_OF(steps)) : FERRY_OK);
    if (suite.gpu_posts || !suite.moves_gpu_memory) {
        CHECK_OK(DO(from(&all, 0), WORD_WAIT, .word = all.base, .value = 5));
        CHECK(holds(all.base + PART, PART, 1, 0));
    }
    CHECK_OK(DO(all.channel, FLUSH));
    barrier(rank);
    CHECK_EQUAL(word_at(all.base), 7);
}

/* Adds a step for rank 0, and what it does to `image`. */
static void plan_copy(struct step *step, unsigned char *image, const struct broadcast *all, struct step copy)
{
    *step = copy;
    step->to = all->to;
    step->from = all->source.ref;
    for (uint64_t block = 0; block < (copy.op == PUT_STRIDED ? copy.strides.blocks : 1); block++)
        for (uint64_t i = 0; i < copy.bytes; i++) {
            const uint64_t at = copy.from_offset + block * copy.strides.from_stride + i;
            const uint64_t byte = copy.op == INLINE ? copy.value >> 8 * i : pattern_byte(1, at);
            image[copy.to_offset + block * copy.strides.to_stride + i] = (unsigned char)byte;
        }
}

TEST_RANKS(a_flush_means_that_puts_of_every_shape_have_arrived_at_all_members, 3)
{
    enum { BYTES = 3 * 4 * PART, MOST_STEPS = 1024 };
    const uint64_t sizes[] = {1, 2, 3, 4, 7, 15, 16, 17, 33, 130};
    const struct broadcast all = set_up(rank, BYTES / 3);
    struct step *steps = harness_alloc(MOST_STEPS, sizeof(*steps));
    unsigned char *image = harness_alloc(BYTES, 1);
    size_t count = 0;
    for (uint64_t i = 0; i < BYTES; i++)
        image[i] = pattern_byte(9, i);
    for (uint64_t shift = 0; shift < 16; shift++) {
        for (uint64_t i = 0; i < 10; i++, count++)
            plan_copy(&steps[count], image, &all,
                      (struct step){PUT, .to_offset = count * 160 + shift, .from_offset = shift * i % 17,
                                    .bytes = sizes[i]});
        for (uint64_t bytes = 1; bytes <= 8; bytes++, count++)
            plan_copy(&steps[count], image, &all,
                      (struct step){INLINE, .to_offset = count * 160 + shift, .bytes = bytes,
                                    .value = 0x80f1e2d3c4b5a697});
    }
    plan_copy(&steps[count++], image, &all,
              (struct step){PUT_STRIDED, .to_offset = 50001, .from_offset = 2, .bytes = 37,
                            .strides = {100, 39, 64}});
    plan_copy(&steps[count++], image, &all,
              (struct step){PUT_STRIDED, .to_offset = 64000, .bytes = 2048, .strides = {5, 4096, 2048}});
    steps[count++] = (struct step){.op = FLUSH};
    fill(all.base, BYTES, 9);
    barrier(rank);
    CHECK_OK(rank->id == 0 ? take_steps(rank, all.channel, steps, count) : FERRY_OK);
    barrier(rank);
    CHECK_EQUAL(first_difference(all.base, image, BYTES), BYTES);
    free(steps);
    free(image);
}

/* Pageable sources and adds go by fan-out even where there is multicast. */
TEST_RANKS(what_is_posted_after_a_signal_arrives_after_it_by_multicast_or_fan_out, 2)
{
    const struct broadcast all = set_up(rank, PART);
    unsigned char *pageable = harness_alloc(PART, 1);
    ferry_piece *pieces = alloc_host(rank, 2 * sizeof(*pieces));
    const struct buffer slow = share(rank, pageable, PART), list = share(rank, pieces, 2 * sizeof(*pieces));
    fill(pageable, PART, 7);
    pieces[0] = (ferry_piece){100, 100, 50};
    pieces[1] = (ferry_piece){150, 150, 51};
    struct step steps[] = {{PUT_SIGNAL, all.to, all.source.ref, .bytes = PART},
                           {PUT_SIGNAL, all.to, slow.ref, .bytes = PART},
                           {PUT_LIST, all.to, all.source.ref, .list = list.ref, .bytes = 2},
                           {INLINE_SIGNAL, all.to, .to_offset = PART, .bytes = 8, .value = 40},
                           {SIGNAL_WORD, all.to, .to_offset = PART, .value = 2},
                           {.op = SIGNAL}};
    CHECK_OK(rank->id == 0 ? take_steps(rank, all.channel, steps, 6) : FERRY_OK);
    CHECK_OK(DO(from(&all, 0), WAIT, .value = 4));
    CHECK(holds(all.base, 100, 7, 0) && holds(all.base + 100, 101, 1, 100));
    CHECK(holds(all.base + 201, PART - 201, 7, 201));
    CHECK_EQUAL(word_at(all.base + PART), 42);
    CHECK_OK(ferry_team_destroy(all.team));
    CHECK_OK(ferry_region_release(slow.region));
    free(pageable);
}

static void flood(struct rank *rank)
{
    enum { PUTS = 6000 };
    const struct broadcast all = set_up(rank, PART);
    struct step *steps = harness_alloc(PUTS, sizeof(*steps));
    for (uint64_t i = 0; i < PUTS; i++)
        steps[i] = (struct step){INLINE_SIGNAL, all.to, .to_offset = i % 1000 * 8, .bytes = 8, .value = i};
    CHECK_OK(rank->id == 0 ? take_steps(rank, all.channel, steps, PUTS) : FERRY_OK);
    /* The sender closes with its work under way. */
    CHECK_OK(rank->id == 0 ? ferry_channel_close(all.channel) : DO(from(&all, 0), WAIT, .value = PUTS));
    for (uint64_t i = PUTS - 1000; i < PUTS; i += 37)
        CHECK_EQUAL(word_at(all.base + i % 1000 * 8), i);
    if (rank->id != 0) {
        CHECK_STATUS(DO(from(&all, 0), WAIT, .value = 1), FERRY_ERR_CLOSED);
        CHECK_OK(DO(all.channel, INLINE, all.to, .bytes = 8, .value = 1));
        CHECK_STATUS(DO(all.channel, FLUSH), FERRY_ERR_CLOSED);
    }
    barrier(rank);
    CHECK_EQUAL(word_at(all.base), PUTS - 1000);
    free(steps);
}

TEST(nothing_is_lost_when_queues_fill_and_nothing_reaches_a_closed_end)
{
    ferry_options options = suite_options();
    options.fifo_size = 64;
    run_ranks(2, &options, flood);
}

TEST_RANKS(a_bad_trigger_moves_nothing_and_tells_every_member, 3)
{
    const struct broadcast all = set_up(rank, PART);
    const struct step bad[] = {{PUT_SIGNAL, all.to, all.source.ref, 3 * PART - 9, 0, .bytes = 10},
                               {PUT_SIGNAL, all.source.ref, all.source.ref, 100, 0, .bytes = 10},
                               {GET, all.to, all.to, 100, 0, .bytes = 10}};
    const char *const reasons[] = {"runs past", "allowed: the team's", "takes puts"};
    for (uint64_t i = 0; i < 3; i++) {
        ferry_channel *channel = open_team_channel(all.team);
        ferry_channel *first = ferry_team_channel_member(channel, 0);
        struct step steps[] = {{PUT_SIGNAL, all.to, all.source.ref, 10 * i, 10 * i, .bytes = 10},
                               bad[i],
                               {PUT_SIGNAL, all.to, all.source.ref, 200, 0, .bytes = 10},
                               {.op = FLUSH}};
        if (rank->id == 0) {
            CHECK_STATUS(take_steps(rank, channel, steps, 4), FERRY_ERR_TRIGGER);
            CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_TRIGGER, reasons[i]);
        }
        CHECK_OK(DO(first, WAIT, .value = 1));
        CHECK_STATUS(DO(first, WAIT, .value = 1), rank->id == 0 ? FERRY_ERR_TRIGGER : FERRY_ERR_REMOTE);
        CHECK(strstr(ferry_channel_status(first) != FERRY_OK ? ferry_last_error() : "", reasons[i]));
        CHECK(holds(all.base, 10 * i + 10, 1, 0) && holds(all.base + 30, 3 * PART - 30, 0, 0));
        barrier(rank);
        CHECK_OK(ferry_channel_close(channel));
    }
}

TEST_RANKS(a_trigger_that_one_members_buffer_refuses_changes_no_buffer, 2)
{
    char *own = (char *)alloc_host(rank, PART) + (rank->id == 1 ? 4 : 0);
    ferry_team *team = make_team(rank, PART / 2, (ferry_team_options){.pointer = own});
    ferry_channel *channel = open_team_channel(team);
    barrier(rank);
    if (rank->id == 0) {
        struct step steps[] = {{ADD, ferry_team_ref(team), .value = 1}, {.op = FLUSH}};
        CHECK_STATUS(take_steps(rank, channel, steps, 2), FERRY_ERR_TRIGGER);
        CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_TRIGGER, "not aligned");
    }
    CHECK_OK(ferry_team_destroy(team));
    CHECK(holds(own, PART / 2, 0, 0));
}

static bool exits; /* or else aborts */

static void lose_a_member(struct rank *rank)
{
    const struct broadcast all = set_up(rank, PART);
    if (rank->id == 2) {
        for (int other = 0; other < 2; other++)
            CHECK_OK(ferry_recv(rank->comm, other, 0, NULL, 0, NULL));
        if (exits)
            _exit(0);
        CHECK_OK(ferry_comm_abort(rank->comm));
        CHECK_STATUS(DO(from(&all, 0), WAIT, .value = 1), FERRY_ERR_ABORTED);
    } else {
        CHECK_OK(ferry_send(rank->comm, 2, 0, NULL, 0));
        CHECK_STATUS(DO(from(&all, 1 - rank->id), WAIT, .value = 1), FERRY_ERR_PEER_GONE);
        CHECK_STATUS(DO(all.channel, FLUSH), FERRY_ERR_PEER_GONE);
        CHECK_FAILS(ferry_channel_status(all.channel), FERRY_ERR_PEER_GONE, "rank 2");
        CHECK_FAILS(ferry_team_status(all.team), FERRY_ERR_PEER_GONE, "rank 2");
        CHECK_OK(ferry_send(rank->comm, 1 - rank->id, 0, NULL, 0));
        CHECK_OK(ferry_recv(rank->comm, 1 - rank->id, 0, NULL, 0, NULL));
    }
    /* The one that has aborted does not wait long for the others. */
    const int status = ferry_comm_destroy(rank->comm);
    CHECK(status == FERRY_OK || rank->id == 2);
    rank->comm = NULL;
}

TEST(a_members_abort_ends_the_waits_for_all_members)
{
    run_ranks(3, NULL, lose_a_member);
}

TEST(a_members_exit_ends_the_waits_for_all_members)
{
    if (!suite.processes)
        test_skip("a thread cannot exit alone");
    exits = true;
    run_ranks(3, NULL, lose_a_member);
}
