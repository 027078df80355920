/* The barrier, the allgather and tagged messages over the control sockets. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

#include <ferry/interrupt.h>
#include <ferry/team.h>

#include "test/startup/added_peer.h"
#include "test/startup/nodes.h"

enum { MIB = 1 << 20 };

/* No two words are alike, so a piece that is lost, repeated or moved shows. */
static uint64_t *make_pattern(int rank, size_t bytes)
{
    uint64_t *words = malloc(bytes);
    CHECK(words);
    for (size_t i = 0; i < bytes / 8; i++)
        words[i] = (uint64_t)rank << 48 | i;
    return words;
}

static void check_pattern(const void *data, int rank, size_t bytes)
{
    uint64_t *wanted = make_pattern(rank, bytes);
    CHECK(memcmp(data, wanted, bytes) == 0);
    free(wanted);
}

static atomic_int entered;

static void take_turns_to_be_late(int rank)
{
    ferry_comm *comm = job_join(rank);
    for (int round = 0; round < 2 * job_size; round++) {
        if (round % job_size == rank)
            test_sleep_ms(10);
        entered++;
        CHECK_OK(ferry_barrier(comm));
        CHECK(entered >= (round + 1) * job_size);
    }
    job_finish(comm, rank);
}

TEST(a_barrier_waits_for_every_rank)
{
    job_run_threads(4, take_turns_to_be_late);
}

static int interrupts;

static void abort_at_the_second_interrupt(void *comm)
{
    if (++interrupts == 2)
        CHECK_OK(ferry_comm_abort(comm));
}

static void be_interrupted(int rank)
{
    ferry_comm *comm = job_join(rank);
    if (rank == 0)
        ferry_interrupt_set_callback(abort_at_the_second_interrupt, comm);
    else
        test_sleep_ms(100);
    CHECK_OK(ferry_barrier(comm));
    CHECK_EQUAL(interrupts, 0);
    job_sync();
    if (rank == 0) {
        CHECK_STATUS(ferry_recv(comm, 1, 0, NULL, 0, NULL), FERRY_ERR_ABORTED);
        CHECK(interrupts >= 2);
        ferry_interrupt_set_callback(NULL, NULL);
    }
    job_sync();
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(the_interrupt_callback_ends_a_receive_and_does_not_run_in_a_set_up_call)
{
    job_run_processes(2, be_interrupted);
}

static void gather_much(int rank)
{
    const size_t bytes = 4 * MIB;
    ferry_comm *comm = job_join(rank);
    uint64_t *mine = make_pattern(rank, bytes);
    char *all = malloc((size_t)job_size * bytes);
    for (int in_place = 0; in_place < 2; in_place++) {
        memset(all, 0, (size_t)job_size * bytes);
        const void *from = in_place ? memcpy(all + (size_t)rank * bytes, mine, bytes) : mine;
        CHECK_OK(ferry_allgather(comm, from, all, bytes));
        for (int part = 0; part < job_size; part++)
            check_pattern(all + (size_t)part * bytes, part, bytes);
    }
    free(all);
    free(mine);
    job_finish(comm, rank);
}

TEST(a_large_allgather_arrives_whole)
{
    job_run_processes(3, gather_much);
}

static void disagree(int rank)
{
    ferry_comm *comm = job_join(rank);
    uint64_t mine = 0;
    uint64_t all[3];
    CHECK_FAILS(ferry_allgather(comm, &mine, all, rank == 2 ? 4 : 8), FERRY_ERR_ARGUMENT,
                "rank 2 brought 4 bytes");
    CHECK_FAILS(rank == 0 ? ferry_barrier(comm) : ferry_allgather(comm, &mine, all, 8), FERRY_ERR_ARGUMENT,
                "rank 0 brought 0");
    for (int faulty_rank = 0; faulty_rank < 2; faulty_rank++)
        CHECK_FAILS(ferry_allgather(comm, rank == faulty_rank ? NULL : &mine, all, 8),
                    rank == faulty_rank ? FERRY_ERR_ARGUMENT : FERRY_ERR_REMOTE, "mine");
    job_finish(comm, rank);
}

TEST(a_wrong_allgather_fails_on_all_ranks_and_the_next_one_works)
{
    job_run_processes(3, disagree);
}

/* Ranks 1 and 2 have no socket yet, so they connect to each other at once. */
static void send_to_all_then_receive(int rank)
{
    enum { TAGS = 3, MESSAGES = 100 };
    static const uint32_t tags[TAGS] = {0, 1, UINT32_MAX};
    ferry_comm *comm = job_join(rank);
    for (int number = 0; number < MESSAGES * TAGS; number++)
        for (int peer = job_size - 1; peer >= 0; peer--)
            CHECK_OK(ferry_send(comm, peer, tags[number % TAGS], (int[]){rank, number}, 2 * sizeof(int)));
    CHECK_OK(ferry_barrier(comm));
    for (int peer = 0; peer < job_size; peer++)
        for (int tag = TAGS - 1; tag >= 0; tag--)
            for (int number = tag; number < MESSAGES * TAGS; number += TAGS) {
                int got[2];
                CHECK_OK(ferry_recv(comm, peer, tags[tag], got, sizeof(got), NULL));
                CHECK_EQUAL(got[0], peer);
                CHECK_EQUAL(got[1], number);
            }
    job_finish(comm, rank);
}

TEST(messages_keep_their_order_by_peer_and_tag_oneself_included)
{
    job_run_processes(3, send_to_all_then_receive);
    job_run_threads(3, send_to_all_then_receive);
}

TEST(a_message_over_the_capacity_stays_queued)
{
    ferry_comm *comm = NULL;
    char text[16] = "";
    size_t bytes = 0;
    CHECK_OK(ferry_comm_create(NULL, &comm));
    CHECK_OK(ferry_send(comm, 0, 5, "ten bytes", 10));
    CHECK_OK(ferry_send(comm, 0, 5, NULL, 0));
    CHECK_FAILS(ferry_recv(comm, 0, 5, text, 9, &bytes), FERRY_ERR_ARGUMENT, "has 10 bytes");
    CHECK(bytes == 10 && text[0] == '\0');
    CHECK_OK(ferry_recv(comm, 0, 5, text, sizeof(text), &bytes));
    CHECK(bytes == 10 && strcmp(text, "ten bytes") == 0);
    CHECK_OK(ferry_recv(comm, 0, 5, NULL, 0, &bytes));
    CHECK_EQUAL(bytes, 0);
    CHECK_OK(ferry_comm_destroy(comm));
}

/* Both send first, and far more than a socket holds. */
static void swap_much(int rank)
{
    const size_t bytes = 32 * MIB;
    ferry_comm *comm = job_join(rank);
    uint64_t *data = make_pattern(rank, bytes);
    CHECK_OK(ferry_send(comm, 1 - rank, 1, data, bytes));
    CHECK_OK(ferry_recv(comm, 1 - rank, 1, data, bytes, NULL));
    check_pattern(data, 1 - rank, bytes);
    free(data);
    job_finish(comm, rank);
}

TEST(a_large_send_does_not_wait_for_the_receive)
{
    job_run_processes(2, swap_much);
}

static void send_and_exit(int rank)
{
    ferry_comm *comm = job_join(rank);
    uint64_t *data = make_pattern(rank, MIB);
    if (rank != 1) {
        CHECK_OK(ferry_send(comm, 1, 1, data, MIB));
        _exit(0);
    }
    for (int peer = 0; peer < job_size; peer++) {
        if (peer == rank)
            continue;
        CHECK_STATUS(ferry_recv(comm, peer, 2, NULL, 0, NULL), FERRY_ERR_PEER_GONE);
        CHECK_OK(ferry_recv(comm, peer, 1, data, MIB, NULL));
        check_pattern(data, peer, MIB);
    }
    free(data);
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(a_message_outlives_its_sender)
{
    job_run_processes(4, send_and_exit);
}

/* ---- A sender that leaves while its socket still holds much ---- */

static enum leaving { BY_DESTROY, BY_EXIT, BY_DROP, AFTER_ALLGATHER } leaving;

struct sender {
    ferry_comm *comm;
    int peer;
};

/* TCP resets a closed socket that is sent to. */
static void *send_until_the_peer_leaves(void *argument)
{
    const struct sender *sender = argument;
    while (ferry_send(sender->comm, sender->peer, 2, NULL, 0) == FERRY_OK)
        test_sleep_ms(1);
    return NULL;
}

static void leave_over_a_slow_link(int rank)
{
    nodes_enter(rank);
    if (rank == 0)
        nodes_slow_down("wire0");
    ferry_comm *comm = leaving == BY_DROP ? comm_alone() : job_join(rank);
    struct sender sender = {comm, leaving == BY_DROP ? add_peer(comm, swap_addresses(comm, rank)) : 1 - rank};
    uint64_t *mine = make_pattern(rank, MIB);
    char *got = malloc(2 * MIB);
    pthread_t thread;
    if (rank == 1)
        CHECK_EQUAL(pthread_create(&thread, NULL, send_until_the_peer_leaves, &sender), 0);
    if (leaving == AFTER_ALLGATHER)
        CHECK_OK(ferry_allgather(comm, mine, got, MIB));
    else
        CHECK_OK(rank == 0 ? ferry_send(comm, sender.peer, 1, mine, MIB)
                           : ferry_recv(comm, sender.peer, 1, got, MIB, NULL));
    if (rank == 1) {
        check_pattern(got, 0, MIB);
        pthread_join(thread, NULL);
    }
    free(got);
    free(mine);
    if (leaving == BY_DROP)
        CHECK_OK(ferry_peer_drop(comm, sender.peer));
    if (leaving != BY_EXIT || rank == 1)
        CHECK_OK(ferry_comm_destroy(comm));
}

TEST(a_message_to_another_node_outlives_its_senders_destroy)
{
    leaving = BY_DESTROY;
    nodes_run(2, leave_over_a_slow_link);
}

TEST(a_message_to_another_node_outlives_an_exit_with_no_destroy)
{
    if (TEST_IS_SANITIZED)
        test_skip("the leak check takes the unread messages of a live communicator for leaks");
    leaving = BY_EXIT;
    nodes_run(2, leave_over_a_slow_link);
}

TEST(a_message_to_an_added_peer_outlives_the_drop)
{
    leaving = BY_DROP;
    nodes_run(2, leave_over_a_slow_link);
}

TEST(the_result_of_an_allgather_outlives_rank_0)
{
    leaving = AFTER_ALLGATHER;
    nodes_run(2, leave_over_a_slow_link);
}

/* The drop gives up on the peer's answer, but not on what the peer has yet to read. */
static void drop_a_stopped_peer(int rank)
{
    enum { BYTES = 8192 };
    nodes_enter(rank);
    ferry_comm *comm = comm_alone();
    const int peer = add_peer(comm, swap_addresses(comm, rank));
    uint64_t *data = make_pattern(0, BYTES);
    int sent = 0;
    int counts[2];
    CHECK_OK(rank == 0 ? ferry_send(comm, peer, 0, NULL, 0) : ferry_recv(comm, peer, 0, NULL, 0, NULL));
    const pid_t rank_1 = job_pid_of(rank, 1);
    if (rank == 0) {
        CHECK(kill(rank_1, SIGSTOP) == 0);
        while (ferry_send(comm, peer, 1, data, BYTES) == FERRY_OK)
            sent++;
        CHECK_OK(ferry_peer_drop(comm, peer));
        nodes_slow_down("wire0");
        CHECK(kill(rank_1, SIGCONT) == 0);
    }
    job_allgather(&rank, &sent, counts, sizeof(sent));
    for (int i = 0; rank == 1 && i < counts[0]; i++) {
        ferry_send(comm, peer, 2, NULL, 0); /* it may have disconnected by now */
        CHECK_OK(ferry_recv(comm, peer, 1, data, BYTES, NULL));
        check_pattern(data, 0, BYTES);
    }
    if (rank == 1)
        CHECK_STATUS(ferry_recv(comm, peer, 1, data, BYTES, NULL), FERRY_ERR_PEER_GONE);
    free(data);
    job_sync();
    CHECK_OK(ferry_comm_destroy(comm));
}

STRESS;
TEST(messages_to_a_stopped_peer_outlive_the_drop)
{
    setenv("FERRY_TIMEOUT_MS", "1000", 1);
    nodes_run(2, drop_a_stopped_peer);
}

static void leave_with_the_link_down(int rank)
{
    nodes_enter(rank);
    ferry_comm *comm = job_join(rank);
    job_sync();
    if (rank == 1)
        nodes_set_link("wire1", false);
    job_sync();
    if (rank == 0) {
        CHECK_OK(ferry_send(comm, 1, 0, "lost", 4));
        CHECK_FAILS(ferry_comm_destroy(comm), FERRY_ERR_TIMEOUT, "sent to rank 1 had not all arrived");
    } else {
        ferry_comm_destroy(comm); /* its last part of the start may lack an acknowledgement too */
    }
}

TEST(a_destroy_reports_a_message_that_it_could_not_deliver)
{
    setenv("FERRY_TIMEOUT_MS", "1500", 1);
    nodes_run(2, leave_with_the_link_down);
}

/* ---- Sends that fail ---- */

/* The first has partly gone when it fails, and the second not at all. */
static void send_to_a_stopped_rank(int rank)
{
    const size_t bytes = 4 * MIB;
    ferry_comm *comm = job_join(rank);
    uint64_t *data = make_pattern(7, bytes);
    size_t got = 0;
    const pid_t rank_1 = job_pid_of(rank, 1);
    if (rank == 0) {
        CHECK(kill(rank_1, SIGSTOP) == 0);
        test_sleep_ms(100);
        CHECK_STATUS(ferry_send(comm, 1, 1, data, bytes), FERRY_ERR_TIMEOUT);
        CHECK_STATUS(ferry_send(comm, 1, 1, data, 8), FERRY_ERR_TIMEOUT);
        CHECK(kill(rank_1, SIGCONT) == 0);
        CHECK_OK(ferry_send(comm, 1, 1, data, 16));
    }
    job_sync();
    if (rank == 1) {
        CHECK_OK(ferry_recv(comm, 0, 1, data, bytes, &got));
        CHECK_EQUAL(got, 16);
    }
    free(data);
    job_finish(comm, rank);
}

STRESS;
TEST(a_send_that_has_timed_out_is_never_received)
{
    setenv("FERRY_TIMEOUT_MS", "1000", 1);
    job_run_processes(2, send_to_a_stopped_rank);
}

/* Rank 2 receives from the members in order, so it names rank 1 only after rank 0's message has come. */
static void destroy_a_team_behind_a_full_socket(int rank)
{
    const size_t bytes = 4 * MIB;
    ferry_comm *comm = job_join(rank);
    ferry_team *team = NULL;
    uint64_t *data = make_pattern(0, bytes);
    CHECK_OK(ferry_team_create(comm, 4096, NULL, &team));
    const pid_t rank_1 = job_pid_of(rank, 1);
    if (rank == 0) {
        CHECK(kill(rank_1, SIGSTOP) == 0);
        test_sleep_ms(100);
        CHECK_STATUS(ferry_send(comm, 1, 1, data, bytes), FERRY_ERR_TIMEOUT);
        CHECK_OK(ferry_send(comm, 2, 1, NULL, 0));
        CHECK_STATUS(ferry_team_destroy(team), FERRY_ERR_TIMEOUT);
    } else if (rank == 2) {
        while (ferry_recv(comm, 0, 1, NULL, 0, NULL) == FERRY_ERR_TIMEOUT)
            continue;
        CHECK_FAILS(ferry_team_destroy(team), FERRY_ERR_TIMEOUT, "rank 1 had not destroyed");
        CHECK(kill(rank_1, SIGCONT) == 0);
    }
    job_sync();
    CHECK_OK(ferry_team_destroy(team));
    free(data);
    job_finish(comm, rank);
}

STRESS;
TEST(a_full_socket_to_one_member_does_not_keep_a_teams_destroy_from_the_others)
{
    setenv("FERRY_TIMEOUT_MS", "1500", 1);
    job_run_processes(3, destroy_a_team_behind_a_full_socket);
}

/* If a receive searched the unread messages, taking the last first would outlast the case's deadline. */
static void fill_the_inbox(int rank)
{
    enum { MAX_UNREAD = 1 << 20 };
    ferry_comm *comm = job_join(rank);
    uint32_t got = 0;
    for (uint32_t tag = 0; rank == 0 && tag < MAX_UNREAD; tag++)
        CHECK_OK(ferry_send(comm, 1, tag, &tag, sizeof(tag)));
    if (rank == 0)
        CHECK_FAILS(ferry_send(comm, 1, 0, "no", 3), FERRY_ERR_LIMIT, "1048576 messages");
    CHECK_OK(ferry_barrier(comm));
    if (rank == 1)
        CHECK_OK(ferry_recv(comm, 0, 0, &got, sizeof(got), NULL));
    CHECK_OK(ferry_barrier(comm));
    if (rank == 0) {
        CHECK_OK(ferry_send(comm, 1, 0, &got, sizeof(got)));
        CHECK_STATUS(ferry_send(comm, 1, 0, "no", 3), FERRY_ERR_LIMIT);
    }
    CHECK_OK(ferry_barrier(comm));
    for (uint32_t tag = MAX_UNREAD; rank == 1 && tag-- > 0;) {
        CHECK_OK(ferry_recv(comm, 0, tag, &got, sizeof(got), NULL));
        CHECK_EQUAL(got, tag);
    }
    CHECK_OK(ferry_barrier(comm));
    job_finish(comm, rank);
}

STRESS;
TEST(a_send_beyond_the_limit_of_unread_messages_is_refused_until_one_is_received)
{
    if (TEST_IS_SANITIZED)
        test_skip("a million messages take too long under a sanitizer");
    job_run_processes(2, fill_the_inbox);
}
