/*
 * Start-up succeeds despite unrelated clients and signals. When it cannot, it says which rank is wrong or
 * missing.
 */
#include <netinet/in.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/time.h>

#include "test/startup/job.h"

/* Long enough for the ranks that are present to arrive on a loaded machine. */
enum { SHORT_TIMEOUT_MS = 1000 };

static struct port port;

static int create(const char *secret, int rank, int size, ferry_comm **comm)
{
    return ferry_comm_create_address(port.address, secret, rank, size, NULL, comm);
}

static void start(int rank)
{
    ferry_comm *comm = NULL;
    CHECK_OK(create("sesame", rank, job_size, &comm));
    job_finish(comm, rank);
}

static int connect_to_rank_0(void)
{
    const struct sockaddr_in address = {.sin_family = AF_INET,
                                        .sin_port = htons((uint16_t)port.number),
                                        .sin_addr = {htonl(INADDR_LOOPBACK)}};
    for (;;) {
        const int fd = socket(AF_INET, SOCK_STREAM, 0);
        CHECK(fd >= 0);
        if (connect(fd, (const struct sockaddr *)&address, sizeof(address)) == 0)
            return fd;
        close(fd);
        test_sleep_ms(1);
    }
}

static void (*intrude)(void);

/* The last rank plays the unrelated client before it arrives, so rank 0 is sure to be still listening. */
static void start_after_intrusion(int rank)
{
    if (rank == job_size - 1)
        intrude();
    start(rank);
}

static void run_with_intruder(void (*intruder)(void))
{
    port = port_reserve(AF_INET);
    intrude = intruder;
    job_run_processes(3, start_after_intrusion);
}

static void send_junk(void)
{
    static const size_t lengths[] = {0, 1, 23, 56, 4096};
    char junk[4096];
    for (size_t i = 0; i < 2 * COUNT_OF(lengths); i++) {
        const int fd = connect_to_rank_0();
        memset(junk, 0xff, sizeof(junk));
        /* The second half begins like a real rank, by echoing the hello. */
        if (i >= COUNT_OF(lengths))
            CHECK(recv(fd, junk, 8, MSG_WAITALL) == 8);
        const size_t length = lengths[i % COUNT_OF(lengths)];
        CHECK(send(fd, junk, length, MSG_NOSIGNAL) == (ssize_t)length);
        shutdown(fd, SHUT_WR);
        while (recv(fd, junk, sizeof(junk), 0) > 0)
            continue;
        close(fd);
    }
}

TEST(clients_that_send_junk_are_rejected)
{
    run_with_intruder(send_junk);
}

/* More of them than rank 0 keeps pending at a time. They stay connected to the end. */
static void stay_silent(void)
{
    for (int i = 0; i < 200; i++)
        connect_to_rank_0();
}

TEST(silent_clients_delay_no_rank)
{
    run_with_intruder(stay_silent);
}

static void bring_wrong_secret(void)
{
    ferry_comm *comm = NULL;
    CHECK_FAILS(create("Sesame", 1, job_size, &comm), FERRY_ERR_DENIED, "another secret");
}

TEST(a_wrong_secret_is_denied_and_the_job_goes_on)
{
    run_with_intruder(bring_wrong_secret);
}

static void bring_wrong_size(void)
{
    ferry_comm *comm = NULL;
    CHECK_FAILS(create("sesame", 1, 2, &comm), FERRY_ERR_DENIED, "has 3 ranks, and this is rank 1 of 2");
    CHECK_FAILS(create("sesame", 8, 9, &comm), FERRY_ERR_DENIED, "has 3 ranks, and this is rank 8 of 9");
}

TEST(a_wrong_size_is_denied_and_the_job_goes_on)
{
    run_with_intruder(bring_wrong_size);
}

static void connect_to_another_protocol(int rank)
{
    static const struct {
        char hello[24];
        const char *message;
    } cases[] = {{"FERY\x63", "protocol version 99"},
                 {"HTTP/1.1 400 Bad", "does not speak Ferry's protocol"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ferry_comm *comm = NULL;
        if (rank == 0)
            CHECK(write(accept(port.fd, NULL, NULL), cases[i].hello, 24) == 24);
        else
            CHECK_FAILS(create("sesame", rank, job_size, &comm), FERRY_ERR_DENIED, cases[i].message);
    }
}

TEST(a_listener_with_another_protocol_is_reported)
{
    port = port_reserve(AF_INET);
    CHECK(listen(port.fd, 1) == 0);
    job_run_processes(2, connect_to_another_protocol);
}

TEST(a_port_in_use_is_reported)
{
    ferry_comm *comm = NULL;
    port = port_reserve(AF_INET);
    CHECK(listen(port.fd, 1) == 0);
    CHECK_FAILS(create("sesame", 0, 2, &comm), FERRY_ERR_SYSTEM, port.address);
}

static volatile sig_atomic_t ticks;

static void tick(int signal_number)
{
    (void)signal_number;
    ticks = 1;
}

static void start_under_timer(int rank)
{
    CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick}, NULL) == 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL) == 0);
    /* Each rank is late once, so that the others are interrupted both in connecting and in waiting. */
    for (int late = 0; late < job_size; late++) {
        test_sleep_ms(rank == late ? 50 : 0);
        start(rank);
    }
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 0}}, NULL) == 0);
    CHECK(ticks);
}

TEST(a_fast_interval_timer_interrupts_nothing)
{
    port = port_reserve(AF_INET);
    job_run_processes(3, start_under_timer);
}

/* job_exercise() opens them so. */
TEST(channels_opened_in_ring_order_do_not_deadlock)
{
    port = port_reserve(AF_INET);
    job_run_processes(7, start);
}

static uint32_t absent;
static const char *message;

static void start_without_the_absent(int rank)
{
    ferry_comm *comm = NULL;
    job_sync();
    if (absent >> rank & 1)
        return;
    const uint64_t began = test_now_ms();
    CHECK_FAILS(create("sesame", rank, job_size, &comm), FERRY_ERR_TIMEOUT, message);
    CHECK(!comm && test_now_ms() - began < JOB_TIMEOUT_MS);
}

static void run_without(uint32_t ranks, int size, const char *words)
{
    port = port_reserve(AF_INET);
    absent = ranks;
    message = words;
    set_number("FERRY_TIMEOUT_MS", SHORT_TIMEOUT_MS);
    job_run_processes(size, start_without_the_absent);
}

TEST(absent_ranks_are_named_on_every_rank)
{
    run_without(1 << 1 | 1 << 3, 5, "ranks 1, 3 did not arrive");
}

TEST(an_absent_rank_0_is_named_on_every_rank)
{
    run_without(1 << 0, 3, "rank 0 is absent");
}

static void stay_out_of_barrier(int rank)
{
    ferry_comm *comm = job_join(rank);
    if (rank != 1)
        CHECK_FAILS(ferry_barrier(comm), FERRY_ERR_TIMEOUT, "rank 1 did not arrive");
    else
        CHECK_FAILS(ferry_recv(comm, 2, 0, NULL, 0, NULL), FERRY_ERR_TIMEOUT, "rank 2");
    job_sync();
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(a_silent_rank_is_named_by_barrier_and_receive)
{
    set_number("FERRY_TIMEOUT_MS", SHORT_TIMEOUT_MS);
    job_run_processes(3, stay_out_of_barrier);
}
