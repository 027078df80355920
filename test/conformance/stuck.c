/*
 * Tests a kernel that waits for a copy while the application makes one ordinary CUDA call. Each entry of the
 * table in docs/contracts.md runs in a process of its own, because CUDA reads its settings once.
 */
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "test/conformance/memory_kinds.h"
#include "test/conformance/stuck_kernels.h"

#define CHECK_CUDA(call) CHECK_EQUAL(call, cudaSuccess)

enum situation { FIRST_LAUNCH, PAGEABLE_COPY, FULL_QUEUE, FREE, FULL_GPU };

/* What the error has to say. */
static const char *const names[] = {"CUDA_MODULE_LOADING=EAGER", "pageable copy", "full queue", "cudaFree",
                                    "every SM"};

static struct entry {
    enum situation situation;
    const char *context;
    int kind;
    uint64_t bytes;
    bool must_work;
} entry;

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
    if (entry.situation == FIRST_LAUNCH)
        launch_on(&never_launched_kernel, 1, 1, &nothing, cudaStreamPerThread);
    if (entry.situation == PAGEABLE_COPY)
        CHECK_CUDA(cudaMemcpy(pageable, other_buffer, sizeof(pageable), cudaMemcpyDeviceToHost));
    for (int i = 0; i < 5000 && entry.situation == FULL_QUEUE; i++)
        launch_on(&queued_kernel, 1, 1, &nothing, stream);
    if (entry.situation == FREE)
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

static void check_result(const struct wait_state *state, ferry_channel *channel, const unsigned char *data)
{
    printf("# context %s, %s, %d bytes, %s: %s\n", entry.context,
           entry.kind == FERRY_GPU ? "ferry_alloc" : memory_kind_names[entry.kind], (int)entry.bytes,
           names[entry.situation], ferry_status_name(state->status));
    CHECK_OK(state->bare_status);
    if (state->status == FERRY_OK) {
        CHECK(entry.bytes == 8 ? word_at(data + 8) == 7 : holds(data + entry.bytes, entry.bytes, 1, 0));
        return;
    }
    CHECK(!entry.must_work);
    CHECK_STATUS(state->status, FERRY_ERR_STUCK);
    CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_STUCK, names[entry.situation]);
    CHECK(strstr(ferry_last_error(), "ferry_alloc memory") != NULL);
}

static void run_situation(struct rank *rank)
{
    const struct buffer data = share_kind(rank, entry.kind, 2 * entry.bytes);
    ferry_channel *channel = open_to(rank, 0);
    struct wait_for_copy_arguments arguments = {ferry_channel_port(open_to(rank, 0)),
                                                ferry_channel_port(channel), data.ref, entry.bytes,
                                                alloc_host(rank, sizeof(struct wait_state))};
    const bool fills = entry.situation == FULL_GPU;
    pthread_t application;
    fill(data.base, entry.bytes, 1);
    other_buffer = harness_memory_alloc(MEMORY_PLAIN, 64 << 20);
    if (entry.situation != PAGEABLE_COPY)
        CHECK_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    launch_on(&queued_kernel, 1, 1, &arguments, stream);
    launch_on(&wait_for_copy_kernel, fills ? harness_gpu_resident_blocks(&wait_for_copy_kernel, 32) : 1, 32,
              &arguments, stream);
    while (!ferry_acquire_sys(&arguments.state->started))
        test_sleep_ms(1);
    CHECK(pthread_create(&application, NULL, call_cuda, NULL) == 0);
    test_sleep_ms(100);
    ferry_store_sys(&arguments.state->go, 1);
    const bool is_reported = reports_stuck_driver(rank->comm, arguments.state);
    CHECK(pthread_join(application, NULL) == 0);
    CHECK_CUDA(cudaStreamSynchronize(stream));
    check_result(arguments.state, channel, data.base);
    CHECK(is_reported || arguments.state->status == FERRY_OK);

    /* Once the kernel is gone, all is well again. */
    channel = open_to(rank, 0);
    CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, entry.bytes, 0, entry.bytes));
    CHECK_OK(DO(channel, WAIT, .value = 1));
}

static void run_entry(void *unused)
{
    ferry_options options = suite_options();
    (void)unused;
    setenv("CUDA_MODULE_LOADING", "LAZY", 1);
    if (entry.situation == FULL_QUEUE)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    CHECK_OK(ferry_options_set(&options, "FERRY_CONTEXT", entry.context));
    options.stuck_ms = entry.must_work ? FERRY_AUTO : 200;
    run_ranks(1, &options, run_situation);
}

static void run_column(enum situation situation)
{
    const bool has_free_sm = situation != FULL_GPU;
    const struct entry entries[] = {
        {situation, "shared", FERRY_GPU, 8, situation != FIRST_LAUNCH && situation != FULL_QUEUE},
        {situation, "shared", FERRY_GPU, 1024, false},
        {situation, "own", FERRY_GPU, 8, true},
        {situation, "own", FERRY_GPU, 1024, has_free_sm},
        {situation, "own", MEMORY_POOL, 1024, has_free_sm},
        {situation, "own", MEMORY_PLAIN, 1024, false},
    };
    for (size_t i = 0; i < sizeof(entries) / sizeof(entries[0]); i++) {
        entry = entries[i];
        CHECK_EQUAL(test_wait(test_fork(run_entry, NULL)), 0);
    }
}

TEST(a_first_launch_beside_a_waiting_kernel_works_or_is_diagnosed)
{
    run_column(FIRST_LAUNCH);
}

TEST(a_pageable_copy_beside_a_waiting_kernel_works_or_is_diagnosed)
{
    run_column(PAGEABLE_COPY);
}

TEST(a_full_launch_queue_beside_a_waiting_kernel_works_or_is_diagnosed)
{
    run_column(FULL_QUEUE);
}

TEST(a_free_beside_a_waiting_kernel_works_or_is_diagnosed)
{
    run_column(FREE);
}

TEST(a_waiting_kernel_that_fills_every_sm_works_or_is_diagnosed)
{
    run_column(FULL_GPU);
}
