/*
 * Tests a kernel that waits for copies while the application makes one ordinary CUDA call, behind which the
 * driver holds them. Each situation runs in a process of its own, because CUDA reads its settings once.
 */
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <ferry/stream.h>

#include "test/conformance/memory_kinds.h"
#include "test/conformance/stuck_kernels.h"

#define CHECK_CUDA(call) CHECK_EQUAL(call, cudaSuccess)

enum situation { FIRST_LAUNCH, PAGEABLE_COPY, FULL_QUEUE, FREE, FULL_GPU };

static enum situation situation;
static cudaStream_t stream;
static void *other_buffer;

static void launch_on(const struct kernel *kernel, unsigned blocks, unsigned threads, void *arguments,
                      cudaStream_t on)
{
    CHECK_CUDA(
        cudaLaunchKernel(*kernel->on_gpu, (dim3){blocks, 1, 1}, (dim3){threads, 1, 1}, &arguments, 0, on));
}

static void *call_cuda(void *unused)
{
    static char pageable[1 << 20];
    int nothing = 0;
    if (situation == FIRST_LAUNCH)
        launch_on(&never_launched_kernel, 1, 1, &nothing, cudaStreamPerThread);
    if (situation == PAGEABLE_COPY)
        CHECK_CUDA(cudaMemcpy(pageable, other_buffer, sizeof(pageable), cudaMemcpyDeviceToHost));
    for (int i = 0; i < 5000 && situation == FULL_QUEUE; i++)
        launch_on(&queued_kernel, 1, 1, &nothing, stream);
    if (situation == FREE)
        CHECK_CUDA(cudaFree(other_buffer));
    return unused;
}

static bool reports_stuck_driver(ferry_comm *comm, const struct wait_state *state)
{
    bool is_reported = false;
    while (!ferry_acquire_sys(&state->over)) {
        char *text = NULL;
        CHECK_OK(ferry_hang_report(comm, &text));
        is_reported |= strstr(text, "its proxy is stuck in the driver") != NULL;
        free(text);
        test_sleep_ms(10);
    }
    return is_reported;
}

/* Runs the transfers in that situation. Returns whether a hang report has blamed the driver. */
static bool run_transfers(struct rank *rank, ferry_channel *channel, struct wait_state *state)
{
    const struct buffer words = share_data(rank, sizeof(ferry_u64));
    struct wait_for_copies_arguments arguments = {ferry_channel_port(channel), words.ref,
                                                  (const ferry_u64 *)words.base, state};
    pthread_t application;
    other_buffer = harness_memory_alloc(MEMORY_PLAIN, 64 << 20);
    if (situation != PAGEABLE_COPY)
        CHECK_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    launch_on(&queued_kernel, 1, 1, &arguments, stream);
    launch_on(&wait_for_copies_kernel,
              situation == FULL_GPU ? harness_gpu_resident_blocks(&wait_for_copies_kernel, 32) : 1, 32,
              &arguments, stream);
    while (!ferry_acquire_sys(&state->started))
        test_sleep_ms(1);
    CHECK(pthread_create(&application, NULL, call_cuda, NULL) == 0);
    test_sleep_ms(100);
    barrier(rank);
    ferry_store_sys(&state->go, 1);
    const bool is_reported = reports_stuck_driver(rank->comm, state);
    CHECK(pthread_join(application, NULL) == 0);
    CHECK_CUDA(cudaStreamSynchronize(stream));
    return is_reported;
}

static void exchange_every_kind(struct rank *rank)
{
    const uint64_t sizes[] = {8, 1024, 70000, 3 << 20};
    ferry_channel *channel = open_to(rank, rank->peer);
    struct wait_state *state = alloc_host(rank, sizeof(*state));
    const unsigned char *bases[MOST_TRANSFERS];
    FOR_EACH_KIND (kind) {
        for (size_t i = 0; i < COUNT_OF(sizes); i++, state->count++) {
            CHECK(state->count < MOST_TRANSFERS);
            const struct buffer data = share_kind(rank, kind, 2 * sizes[i]);
            fill(data.base, sizes[i], 1 + (uint64_t)rank->id);
            bases[state->count] = data.base;
            state->transfers[state->count] =
                (struct transfer){data.ref, sizes[i], state->count % WAYS_TO_WAIT, FERRY_AGAIN};
        }
    }
    const uint64_t began = test_now_ms();
    run_transfers(rank, channel, state);
    printf("# %u transfers in %d ms\n", state->count, (int)(test_now_ms() - began));
    for (unsigned i = 0; i < state->count; i++) {
        const uint64_t bytes = state->transfers[i].bytes;
        CHECK_OK(state->transfers[i].status);
        CHECK(bytes == 8 ? word_at(bases[i] + 8) == 7
                         : holds(bases[i] + bytes, bytes, 1 + (uint64_t)rank->peer, 0));
    }
}

static void run_situation(enum situation chosen)
{
    situation = chosen;
    setenv("CUDA_MODULE_LOADING", "LAZY", 1);
    if (situation == FULL_QUEUE)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    /* A second rank on a full GPU would never start. */
    run_ranks(situation == FULL_GPU ? 1 : 2, NULL, exchange_every_kind);
}

TEST(a_waiting_kernel_gets_its_copies_beside_a_first_launch)
{
    run_situation(FIRST_LAUNCH);
}

TEST(a_waiting_kernel_gets_its_copies_beside_a_pageable_copy)
{
    run_situation(PAGEABLE_COPY);
}

TEST(a_waiting_kernel_gets_its_copies_beside_a_full_launch_queue)
{
    run_situation(FULL_QUEUE);
}

TEST(a_waiting_kernel_gets_its_copies_beside_a_free)
{
    run_situation(FREE);
}

TEST(a_waiting_kernel_that_fills_every_sm_gets_its_copies)
{
    run_situation(FULL_GPU);
}

static void wait_on_a_stream(struct rank *rank)
{
    enum { BYTES = 1 << 20 };
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_kind(rank, MEMORY_PLAIN, (size_t)2 * BYTES);
    fill(data.base, BYTES, 1 + (uint64_t)rank->id);
    other_buffer = harness_memory_alloc(MEMORY_PLAIN, 64 << 20);
    /* The proxy starts only once the driver is blocked. */
    CHECK_OK(ferry_proxy_stop(rank->comm));
    CHECK_OK(ferry_put_signal_on_stream(channel, data.ref, BYTES, data.ref, 0, BYTES, NULL));
    CHECK_OK(ferry_wait_on_stream(channel, 1, NULL));
    pthread_t application;
    CHECK(pthread_create(&application, NULL, call_cuda, NULL) == 0);
    test_sleep_ms(100);
    CHECK_OK(ferry_proxy_start(rank->comm));
    CHECK(pthread_join(application, NULL) == 0);
    CHECK_CUDA(cudaDeviceSynchronize());
    CHECK_OK(ferry_channel_status(channel));
    CHECK(holds(data.base + BYTES, BYTES, 1 + (uint64_t)rank->peer, 0));
}

TEST(a_wait_on_a_stream_gets_its_copy_beside_a_free)
{
    situation = FREE;
    run_ranks(2, NULL, wait_on_a_stream);
}

static void get_stuck_on_the_engine(struct rank *rank)
{
    enum { BYTES = 70000 };
    ferry_channel *channel = open_to(rank, 0);
    const struct buffer data = share_data(rank, (size_t)2 * BYTES);
    struct wait_state *state = alloc_host(rank, sizeof(*state));
    state->transfers[state->count++] = (struct transfer){data.ref, BYTES, BY_WAIT, FERRY_AGAIN};
    CHECK(run_transfers(rank, channel, state));
    CHECK_STATUS(state->transfers[0].status, FERRY_ERR_STUCK);
    CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_STUCK, "Unset FERRY_COPY");

    /* Once the kernel is gone, all is well again. */
    channel = open_to(rank, 0);
    CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, BYTES, 0, BYTES));
    CHECK_OK(DO(channel, WAIT, .value = 1));
}

TEST(a_copy_that_was_given_to_the_copy_engine_is_diagnosed)
{
    if (!suite.moves_gpu_memory)
        test_skip("the transport does not use the copy engine");
    setenv("FERRY_COPY", "engine", 1);
    setenv("FERRY_STUCK_MS", "200", 1);
    situation = FREE;
    run_ranks(1, NULL, get_stuck_on_the_engine);
}

/* The kernel fills every SM and never calls Ferry, and a CPU thread posts. */
static void put_beside_a_full_gpu(struct rank *rank)
{
    enum { BYTES = 4 << 20, ROUNDS = 20 };
    ferry_channel *channel =
        open_with(rank, 0, (ferry_channel_options){.poster = FERRY_SIDE_HOST, .waiter = FERRY_SIDE_HOST});
    const ferry_port port = ferry_channel_port(channel);
    const struct buffer data = share_data(rank, BYTES);
    const struct buffer host = share_kind(rank, FERRY_HOST, BYTES);
    struct wait_for_copies_arguments arguments = {.state = alloc_host(rank, sizeof(struct wait_state))};
    fill(data.base, BYTES, 1);
    CHECK_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    launch_on(&wait_for_copies_kernel, harness_gpu_resident_blocks(&wait_for_copies_kernel, 32), 32,
              &arguments, stream);
    while (!ferry_acquire_sys(&arguments.state->started))
        test_sleep_ms(1);
    test_sleep_ms(20);
    int status = FERRY_OK;
    for (int round = 0; round < ROUNDS && status == FERRY_OK; round++) {
        memset(host.base, 0, BYTES);
        status = ferry_put_signal(&port, host.ref, 0, data.ref, 0, BYTES);
        status = status == FERRY_OK ? ferry_wait(&port, 1) : status;
    }
    const bool was_running = !ferry_acquire_sys(&arguments.state->over);
    ferry_store_sys(&arguments.state->go, 1);
    CHECK_CUDA(cudaStreamSynchronize(stream));
    CHECK_OK(status);
    CHECK(was_running && holds(host.base, BYTES, 1, 0));
}

TEST(the_copy_engine_makes_a_put_to_the_host_while_no_sm_is_free_and_no_kernel_waits)
{
    run_ranks(1, NULL, put_beside_a_full_gpu);
}

static void race(struct rank *rank)
{
    enum { ROUNDS = 3000, LONGEST_BUSY_NS = 600000 };
    const struct buffer data = share_data(rank, sizeof(struct race_memory));
    struct race_with_launch_arguments arguments = {.port = ferry_channel_port(open_to(rank, 0)),
                                                   .data = data.ref,
                                                   .memory = (struct race_memory *)data.base,
                                                   .errors = alloc_host(rank, sizeof(ferry_u64))};
    const unsigned blocks = harness_gpu_resident_blocks(&race_with_launch_kernel, 32);
    CHECK_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    for (arguments.round = 1; arguments.round <= ROUNDS && *arguments.errors == 0; arguments.round++) {
        arguments.busy_ns = arguments.round * 7919 * 1009 % LONGEST_BUSY_NS;
        launch_on(&race_with_launch_kernel, blocks, 32, &arguments, stream);
        CHECK_CUDA(cudaStreamSynchronize(stream));
    }
    CHECK_EQUAL(*arguments.errors, 0);
}

TEST(a_takeover_that_races_with_the_late_launch_does_everything_once)
{
    if (!suite.moves_gpu_memory)
        test_skip("the kernel checks GPU memory that is shared without staging");
    run_ranks(1, NULL, race);
}
