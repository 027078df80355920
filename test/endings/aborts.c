/*
 * Tests ferry_comm_abort() from another thread of rank 0, while the peer, the proxy or the driver does not
 * respond.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>

#include "test/endings/all_waits.h"

struct abort {
    ferry_comm *comm;
    uint64_t at_ns;
    pthread_t thread;
};

static void *abort_soon(void *argument)
{
    struct abort *abort = argument;
    test_sleep_ms(50);
    abort->at_ns = ferry_now_ns();
    CHECK_OK(ferry_comm_abort(abort->comm));
    return NULL;
}

static void begin_abort(struct abort *abort, const struct rank *rank)
{
    abort->comm = rank->comm;
    CHECK_OK(ferry_comm_status(rank->comm));
    CHECK(pthread_create(&abort->thread, NULL, abort_soon, abort) == 0);
}

static void check_abort(struct abort *abort, const struct rank *rank, const char *what, uint64_t ended_ns)
{
    CHECK(pthread_join(abort->thread, NULL) == 0);
    check_delay(rank, what, abort->at_ns, ended_ns, ABORT_MS);
    CHECK_FAILS(ferry_comm_status(rank->comm), FERRY_ERR_ABORTED, "aborted");
}

static void abort_all_waits(struct all_waits *waits)
{
    struct abort abort;
    begin_abort(&abort, waits->rank);
    check_abort(&abort, waits->rank, "the last wait ended", all_waits_end(waits, FERRY_ERR_ABORTED));
}

static void run_with(enum fault fault, void (*body)(struct rank *))
{
    scenario = (struct scenario){2, 1, fault, false, all_waits_options()};
    scenario.options.timeout_ms =
        suite.gpu_posts ? scenario.options.timeout_ms
                        : FERRY_NONE; /* kernels keep a deadline, so that none has to be killed */
    scenario_run(body);
}

/* ---- A stopped peer ---- */

static void abort_beside_stopped_peer(struct rank *rank)
{
    struct all_waits waits = all_waits_prepare(rank, 1, false);
    if (inject_fault(rank))
        return;
    all_waits_begin(&waits, true);
    abort_all_waits(&waits);
    all_waits_check_reasons(&waits, FERRY_ERR_ABORTED);
    check_recovery(rank);
}

STRESS;
TEST(an_abort_needs_no_help_from_a_stopped_peer)
{
    run_with(STOPPED, abort_beside_stopped_peer);
}

/* ---- A busy proxy ---- */

static sem_t entered, released;

/* Blocks the proxy until released, and then aborts the communicator if it was given one. */
static int block_proxy(void *comm, ferry_channel *channel, const ferry_payload *payload, ferry_ticket ticket)
{
    (void)channel;
    (void)payload;
    (void)ticket;
    sem_post(&entered);
    sem_wait(&released);
    return comm ? ferry_comm_abort(comm) : FERRY_OK;
}

static void occupy_proxy(const struct rank *rank, ferry_comm *to_abort)
{
    const ferry_channel_options on_host = {.poster = FERRY_SIDE_HOST, .waiter = FERRY_SIDE_HOST};
    const ferry_port port = ferry_channel_port(open_with(rank, rank->id, on_host));
    ferry_handler handler;
    ferry_ticket ticket;
    CHECK(sem_init(&entered, 0, 0) == 0 && sem_init(&released, 0, 0) == 0);
    CHECK_OK(ferry_handler_add(rank->comm, block_proxy, to_abort, &handler));
    CHECK_OK(ferry_call(&port, handler, &(ferry_payload){{0}}, &ticket));
    sem_wait(&entered);
}

static void abort_beside_busy_proxy(struct rank *rank)
{
    struct all_waits waits = all_waits_prepare(rank, 1, false);
    inject_fault(rank);
    if (rank->id == 0) {
        occupy_proxy(rank, NULL);
        all_waits_begin(&waits, false);
        abort_all_waits(&waits);
        sem_post(&released);
        all_waits_check_reasons(&waits, FERRY_ERR_ABORTED);
    }
    check_recovery(rank);
}

TEST(an_abort_needs_no_help_from_a_proxy_that_is_in_a_handler)
{
    run_with(NO_FAULT, abort_beside_busy_proxy);
}

static void abort_from_handler(struct rank *rank)
{
    struct all_waits waits = all_waits_prepare(rank, 1, false);
    inject_fault(rank);
    if (rank->id == 0) {
        occupy_proxy(rank, rank->comm);
        all_waits_begin(&waits, false);
        const uint64_t released_ns = ferry_now_ns();
        sem_post(&released);
        check_delay(rank, "the last wait ended", released_ns, all_waits_end(&waits, FERRY_ERR_ABORTED),
                    ABORT_MS);
        all_waits_check_reasons(&waits, FERRY_ERR_ABORTED);
    }
    check_recovery(rank);
}

TEST(an_abort_may_be_called_in_a_handler)
{
    run_with(NO_FAULT, abort_from_handler);
}

/* ---- A stuck driver. A real one waits in a free until the kernel has ended. ---- */

static void (*mock_hold_calls)(bool hold); /* NULL except on the mock driver */

static void *free_memory(void *memory)
{
    harness_gpu_free_bytes(); /* makes the context current on this thread */
    harness_memory_free(MEMORY_PLAIN, memory, 64 << 20);
    return NULL;
}

static void abort_beside_stuck_driver(struct rank *rank)
{
    struct all_waits waits = all_waits_prepare(rank, 1, false);
    inject_fault(rank);
    if (rank->id == 0 && mock_hold_calls) {
        mock_hold_calls(true);
        all_waits_begin(&waits, true);
        abort_all_waits(&waits);
        mock_hold_calls(false);
    } else if (rank->id == 0) {
        pthread_t application;
        void *memory = harness_memory_alloc(MEMORY_PLAIN, 64 << 20);
        all_waits_begin(&waits, true);
        CHECK(pthread_create(&application, NULL, free_memory, memory) == 0);
        test_sleep_ms(200);
        CHECK(pthread_tryjoin_np(application, NULL) != 0);
        abort_all_waits(&waits);
        CHECK(pthread_join(application, NULL) == 0);
    }
    if (rank->id == 0)
        all_waits_check_reasons(&waits, FERRY_ERR_ABORTED);
    check_recovery(rank);
}

TEST(an_abort_needs_no_help_from_a_stuck_driver)
{
    void *driver = suite.moves_gpu_memory && !suite.gpu_posts ? dlopen("libcuda.so.1", RTLD_LAZY) : NULL;
    if (driver)
        *(void **)&mock_hold_calls = dlsym(driver, "mock_hold_calls");
    if (!suite.gpu_posts && !mock_hold_calls)
        test_skip("it takes kernels, or cuda_ipc on the mock driver");
    run_with(NO_FAULT, abort_beside_stuck_driver);
}

/* ---- Collectives, which rank 1 never joins ---- */

static ferry_coll *make_coll(const struct rank *rank)
{
    ferry_coll *coll = NULL;
    CHECK_OK(ferry_coll_create(rank->comm, &(ferry_coll_options){.side = producers_side()}, &coll));
    barrier(rank);
    return coll;
}

static void end_coll(struct rank *rank, ferry_coll *coll)
{
    survivors_barrier();
    CHECK_OK(ferry_coll_destroy(coll));
    check_recovery(rank);
}

static bool receives;

static void abort_collective(struct rank *rank)
{
    float *data = suite.gpu_posts ? alloc_data(rank, 4000) : alloc_host(rank, 4000);
    ferry_coll *coll = make_coll(rank);
    if (rank->id == 0) {
        struct abort abort;
        struct stream stream = stream_create(suite.gpu_posts);
        begin_abort(&abort, rank);
        const int status =
            receives ? ferry_coll_recv(coll, 1, data, 4000, stream.handle)
                     : ferry_coll_allreduce(coll, data, data, 1000, FERRY_F32, FERRY_SUM, stream.handle);
        stream_finish(&stream);
        check_abort(&abort, rank, receives ? "a receive ended" : "an allreduce ended", ferry_now_ns());
        CHECK_FAILS(status == FERRY_OK ? ferry_coll_status(coll) : status, FERRY_ERR_ABORTED, "aborted");
        stream_destroy(&stream);
    }
    end_coll(rank, coll);
}

TEST(an_abort_ends_a_collective_and_a_receive)
{
    run_with(NO_FAULT, abort_collective);
    receives = true;
    run_with(NO_FAULT, abort_collective);
}

static void abort_behind_earlier_work(struct rank *rank)
{
    static float pageable[1000];
    uint64_t *release = alloc_host(rank, sizeof(*release));
    ferry_coll *coll = make_coll(rank);
    if (rank->id == 0) {
        struct abort abort;
        struct stream stream = stream_create(true);
        stream_launch(&stream, &hold_stream_kernel, (struct shape){true, 1, 1},
                      &(struct hold_stream_arguments){release});
        begin_abort(&abort, rank);
        const int status =
            ferry_coll_allreduce(coll, pageable, pageable, 1000, FERRY_F32, FERRY_SUM, stream.handle);
        const uint64_t ended_ns = ferry_now_ns();
        ferry_store_sys(release, 1);
        stream_finish(&stream);
        stream_destroy(&stream);
        CHECK_STATUS(status, FERRY_ERR_ABORTED);
        check_abort(&abort, rank, "the call returned", ended_ns);
    }
    end_coll(rank, coll);
}

TEST(an_abort_ends_a_call_on_pageable_memory_that_waits_for_its_stream)
{
    if (!suite.gpu_posts)
        test_skip("it takes kernels");
    run_with(NO_FAULT, abort_behind_earlier_work);
}
