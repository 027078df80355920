/*
 * A kernel waits for a copy while the application does one ordinary thing. Each cell of the table in
 * docs/contracts.md is a run, in a process of its own, since CUDA reads its settings once.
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

static struct cell {
    enum situation situation;
    const char *context;
    int kind;
    uint64_t bytes;
    bool must_work;
} cell;

static cudaStream_t stream;
static void *doomed;

static void launch_on(const struct kernel *kernel, unsigned blocks, unsigned threads, void *arguments,
                      cudaStream_t on)
{
    CHECK_CUDA(
        cudaLaunchKernel(*kernel->on_gpu, (dim3){blocks, 1, 1}, (dim3){threads, 1, 1}, &arguments, 0, on));
}

static void *do_ordinary_thing(void *unused)
{
    static char pageable[1 << 20];
    int nothing = 0;
    if (cell.situation == FIRST_LAUNCH)
        launch_on(&never_launched_kernel, 1, 1, &nothing, cudaStreamPerThread);
    if (cell.situation == PAGEABLE_COPY)
        CHECK_CUDA(cudaMemcpy(pageable, doomed, sizeof(pageable), cudaMemcpyDeviceToHost));
    for (int i = 0; i < 5000 && cell.situation == FULL_QUEUE; i++)
        launch_on(&queued_kernel, 1, 1, &nothing, stream);
    if (cell.situation == FREE)
        CHECK_CUDA(cudaFree(doomed));
    return unused;
}

static bool reports_stuck_driver(ferry_comm *comm, const struct ordeal *ordeal)
{
    bool is_reported = false;
    while (!ferry_far_acquire(&ordeal->over)) {
        char *text = NULL;
        CHECK_OK(ferry_hang_report(comm, &text));
        is_reported |= strstr(text, "its proxy is stuck in the driver") != NULL;
        free(text);
        test_sleep_ms(10);
    }
    return is_reported;
}

static void judge(const struct ordeal *ordeal, ferry_channel *channel, const unsigned char *data)
{
    printf("# context %s, %s, %d bytes, %s: %s\n", cell.context,
           cell.kind == FERRY_GPU ? "ferry_alloc" : memory_kind_names[cell.kind], (int)cell.bytes,
           names[cell.situation], ferry_status_name(ordeal->status));
    CHECK_OK(ordeal->bare_status);
    if (ordeal->status == FERRY_OK) {
        CHECK(cell.bytes == 8 ? word_at(data + 8) == 7 : holds(data + cell.bytes, cell.bytes, 1, 0));
        return;
    }
    CHECK(!cell.must_work);
    CHECK_STATUS(ordeal->status, FERRY_ERR_STUCK);
    CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_STUCK, names[cell.situation]);
    CHECK(strstr(ferry_last_error(), "ferry_alloc memory") != NULL);
}

static void undergo(struct rank *rank)
{
    const struct buffer data = share_kind(rank, cell.kind, 2 * cell.bytes);
    ferry_channel *channel = open_to(rank, 0);
    struct wait_for_copy_arguments arguments = {ferry_channel_port(open_to(rank, 0)),
                                                ferry_channel_port(channel), data.ref, cell.bytes,
                                                alloc_host(rank, sizeof(struct ordeal))};
    const bool fills = cell.situation == FULL_GPU;
    pthread_t application;
    fill(data.base, cell.bytes, 1);
    doomed = harness_memory_alloc(MEMORY_PLAIN, 64 << 20);
    if (cell.situation != PAGEABLE_COPY)
        CHECK_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    launch_on(&queued_kernel, 1, 1, &arguments, stream);
    launch_on(&wait_for_copy_kernel, fills ? harness_gpu_resident_blocks(&wait_for_copy_kernel, 32) : 1, 32,
              &arguments, stream);
    while (!ferry_far_acquire(&arguments.ordeal->started))
        test_sleep_ms(1);
    CHECK(pthread_create(&application, NULL, do_ordinary_thing, NULL) == 0);
    test_sleep_ms(100);
    ferry_far_store(&arguments.ordeal->go, 1);
    const bool is_reported = reports_stuck_driver(rank->comm, arguments.ordeal);
    CHECK(pthread_join(application, NULL) == 0);
    CHECK_CUDA(cudaStreamSynchronize(stream));
    judge(arguments.ordeal, channel, data.base);
    CHECK(is_reported || arguments.ordeal->status == FERRY_OK);

    /* Once the kernel is gone, all is well again. */
    channel = open_to(rank, 0);
    CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, cell.bytes, 0, cell.bytes));
    CHECK_OK(DO(channel, WAIT, .value = 1));
}

static void run_cell(void *unused)
{
    ferry_options options = suite_options();
    (void)unused;
    setenv("CUDA_MODULE_LOADING", "LAZY", 1);
    if (cell.situation == FULL_QUEUE)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    CHECK_OK(ferry_options_set(&options, "FERRY_CONTEXT", cell.context));
    options.stuck_ms = cell.must_work ? FERRY_AUTO : 200;
    run_ranks(1, &options, undergo);
}

static void run_column(enum situation situation)
{
    const bool has_free_sm = situation != FULL_GPU;
    const struct cell cells[] = {
        {situation, "shared", FERRY_GPU, 8, situation != FIRST_LAUNCH && situation != FULL_QUEUE},
        {situation, "shared", FERRY_GPU, 1024, false},
        {situation, "own", FERRY_GPU, 8, true},
        {situation, "own", FERRY_GPU, 1024, has_free_sm},
        {situation, "own", MEMORY_POOL, 1024, has_free_sm},
        {situation, "own", MEMORY_PLAIN, 1024, false},
    };
    for (size_t i = 0; i < sizeof(cells) / sizeof(cells[0]); i++) {
        cell = cells[i];
        CHECK_EQUAL(test_wait(test_fork(run_cell, NULL)), 0);
    }
}

TEST(a_first_launch_beside_a_waiting_kernel_works_or_is_named)
{
    run_column(FIRST_LAUNCH);
}

TEST(a_pageable_copy_beside_a_waiting_kernel_works_or_is_named)
{
    run_column(PAGEABLE_COPY);
}

TEST(a_full_launch_queue_beside_a_waiting_kernel_works_or_is_named)
{
    run_column(FULL_QUEUE);
}

TEST(a_free_beside_a_waiting_kernel_works_or_is_named)
{
    run_column(FREE);
}

TEST(a_waiting_kernel_that_fills_every_sm_works_or_is_named)
{
    run_column(FULL_GPU);
}
