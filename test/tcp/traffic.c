/* What is particular to one socket for each peer: both directions full at once, its memory, and its loss. */
#include <malloc.h>
#include <signal.h>
#include <sys/mman.h>

#include "base/socket.h"
#include "base/text.h"
#include "test/network/fixture.h"

enum { CONNECTIONS = 16 };

static void run_over_tcp(int size, void (*body)(int rank))
{
    setenv("FERRY_TRANSPORT", "tcp", 1);
    job_run_processes(size, body);
}

static ferry_port open_connection(const struct rank_state *self, int peer, uint32_t number)
{
    ferry_channel *channel = NULL;
    CHECK_OK(ferry_channel_open(self->comm, peer,
                                (&(ferry_channel_options){.tag = number, .connection = number}), &channel));
    return ferry_channel_port(channel);
}

/* Each side owes the other far more answers than a socket holds, and must keep reading meanwhile. */
static void get_from_each_other(int rank)
{
    enum { SHARE = LARGE / CONNECTIONS };
    const struct rank_state self = join(rank);
    const ferry_ref ref = ferry_region_ref(self.region);
    ferry_port ports[CONNECTIONS];
    for (uint32_t i = 0; i < CONNECTIONS; i++)
        ports[i] = open_connection(&self, 1 - rank, i);
    job_sync();
    /* Backwards, so that no two are joined. */
    for (uint64_t at = SHARE; at > 0; at -= SMALL)
        for (uint64_t i = 0; i < CONNECTIONS; i++)
            CHECK_OK(ferry_get(&ports[i], ref, LARGE + i * SHARE + at - SMALL, ref, i * SHARE + at - SMALL,
                               SMALL));
    for (int i = 0; i < CONNECTIONS; i++)
        CHECK_OK(ferry_flush(&ports[i]));
    CHECK(self.memory[LARGE] == 2 - rank &&
          memcmp(self.memory + LARGE, self.memory + LARGE + 1, LARGE - 1) == 0);
    leave(&self);
}

TEST(two_ranks_may_flood_each_other_with_gets)
{
    run_over_tcp(2, get_from_each_other);
}

static size_t heap_bytes(void)
{
    const struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

static void put_to_a_stopped_peer(int rank)
{
    const struct rank_state self = join(rank);
    ferry_channel *channel = open_to(&self, 1 - rank);
    const ferry_port port = ferry_channel_port(channel);
    const ferry_ref ref = ferry_region_ref(self.region);
    exchange(&self, channel, 1 - rank);
    const pid_t stopped = job_pid_of(rank, 1);
    if (rank == 0) {
        const size_t before = heap_bytes();
        CHECK(kill(stopped, SIGSTOP) == 0);
        for (uint64_t at = LARGE; at > 0; at -= SMALL)
            CHECK_OK(ferry_put(&port, ref, LARGE + at - SMALL, ref, 0, SMALL));
        const ferry_ticket ticket = start_stalled_put(&self, channel);
        CHECK(heap_bytes() < before + (1 << 20));
        CHECK(kill(stopped, SIGCONT) == 0);
        CHECK_OK(ferry_ticket_wait(&port, ticket));
    }
    leave(&self);
}

TEST(a_peer_that_reads_nothing_costs_little_memory)
{
    run_over_tcp(2, put_to_a_stopped_peer);
}

static void put_from_unmapped_pages(int rank)
{
    const struct rank_state self = join(rank);
    ferry_channel *channel = open_to(&self, 1 - rank);
    const ferry_port port = ferry_channel_port(channel);
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    unsigned char *hole = self.memory + LARGE / 2 - (uintptr_t)self.memory % page;
    exchange(&self, channel, 1 - rank);
    job_sync();
    if (rank == 0) {
        CHECK(mprotect(hole, page, PROT_NONE) == 0);
        CHECK_OK(send_to(&self, channel, 0, LARGE));
        CHECK(ferry_flush(&port) < 0);
        CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_SYSTEM, "memory cannot be accessed");
        CHECK(mprotect(hole, page, PROT_READ | PROT_WRITE) == 0);
    }
    job_sync();
    if (rank == 1)
        CHECK(ferry_wait_within(&port, 1, BRIEF_MS * 1000000ULL) < 0);
    job_sync();
    ferry_channel *again = NULL;
    CHECK_OK(ferry_channel_open(self.comm, 1 - rank, &(ferry_channel_options){.tag = 1}, &again));
    exchange(&self, again, 1 - rank);
    leave(&self);
}

TEST(a_put_that_breaks_off_sends_no_signal_and_the_next_channel_works)
{
    run_over_tcp(2, put_from_unmapped_pages);
}

/* As the kernel does after too many retransmissions. */
static void reset_data_socket(void)
{
    int count = 0;
    for (int fd = 0; fd < 1024; fd++) {
        const struct ferry_address remote = ferry_address_of_socket(fd, true);
        if (remote.length > 0 && ferry_text_starts_with(ferry_address_show(&remote).text, "198.51.100."))
            count += connect(fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr)) == 0;
    }
    CHECK_EQUAL(count, 1);
}

static void lose_an_idle_socket(int rank)
{
    const struct rank_state self = join_with_data_link(rank);
    ferry_channel *again = NULL;
    exchange(&self, open_to(&self, 1 - rank), 1 - rank);
    job_sync();
    if (rank == 0) {
        test_sleep_ms(BRIEF_MS); /* for the kernels' delayed ACKs */
        nodes_shell("ip route add blackhole 198.51.100.2");
        reset_data_socket();
        test_sleep_ms(BRIEF_MS);
        nodes_shell("ip route delete blackhole 198.51.100.2");
        CHECK_OK(ferry_channel_open(self.comm, 1, &(ferry_channel_options){.tag = 1}, &again));
    }
    job_sync();
    if (rank == 1)
        CHECK_OK(ferry_channel_open(self.comm, 0, &(ferry_channel_options){.tag = 1}, &again));
    exchange(&self, again, 1 - rank);
    leave(&self);
}

TEST(the_next_channel_works_although_only_one_rank_has_seen_the_socket_fail)
{
    setenv("FERRY_TRANSPORT", "tcp", 1);
    nodes_run(2, lose_an_idle_socket);
}
