/* Runs a kernel as one GPU launch, or as one CPU thread for each worker. */
#include "harness/launch.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "harness/gpu.h"

enum { STACK_BYTES = 256 << 10 };

struct thread {
    pthread_t handle;
    struct launch *launch;
    unsigned id;
};

struct launch {
    const struct kernel *kernel;
    struct shape shape;
    void *arguments;
    uint64_t started_ns;
    void *stream;
    unsigned count;
    pthread_barrier_t start_barrier, barrier;
    struct thread threads[];
};

void harness_die(const char *what, const char *why)
{
    fprintf(stderr, "%s failed: %s\n", what, why);
    fflush(stdout);
    _exit(1);
}

void *harness_alloc(size_t count, size_t bytes)
{
    void *memory = calloc(count > 0 ? count : 1, bytes);
    if (!memory)
        harness_die("calloc", "out of memory");
    return memory;
}

void harness_load_kernels_eagerly(void)
{
    setenv("CUDA_MODULE_LOADING", "EAGER", 0);
}

void harness_copy(bool has_gpu, void *to, const void *from, size_t bytes)
{
    if (has_gpu)
        gpu_copy(to, from, bytes);
    else
        memcpy(to, from, bytes);
}

void worker_barrier(struct worker self)
{
    pthread_barrier_wait(self.barrier);
}

static void *work(void *argument)
{
    const struct thread *thread = argument;
    struct launch *launch = thread->launch;
    pthread_barrier_wait(&launch->start_barrier);
    launch->kernel->on_cpu(launch->arguments, (struct worker){thread->id, launch->count, &launch->barrier});
    return NULL;
}

static void make_threads(struct launch *launch)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_barrier_init(&launch->start_barrier, NULL, launch->count + 1);
    pthread_barrier_init(&launch->barrier, NULL, launch->count);
    for (unsigned id = 0; id < launch->count; id++) {
        launch->threads[id] = (struct thread){.launch = launch, .id = id};
        int error = pthread_create(&launch->threads[id].handle, &attributes, work, &launch->threads[id]);
        if (error != 0)
            harness_die("making a thread for each producer", strerror(error));
    }
    pthread_attr_destroy(&attributes);
}

struct launch *launch_create(const struct kernel *kernel, struct shape shape, const void *arguments)
{
    const unsigned count = shape.on_gpu ? 0 : shape.blocks * shape.threads;
    struct launch *launch = harness_alloc(1, sizeof(*launch) + count * sizeof(launch->threads[0]));
    launch->kernel = kernel;
    launch->shape = shape;
    launch->count = count;
    launch->arguments = memcpy(harness_alloc(1, kernel->argument_bytes), arguments, kernel->argument_bytes);
    if (!shape.on_gpu)
        make_threads(launch);
    return launch;
}

void launch_start(struct launch *launch)
{
    launch->started_ns = ferry_now_ns();
    if (launch->shape.on_gpu)
        launch->stream = gpu_launch(launch->kernel, launch->shape, launch->arguments);
    else
        pthread_barrier_wait(&launch->start_barrier);
}

uint64_t launch_finish(struct launch *launch)
{
    if (launch->shape.on_gpu)
        gpu_await(launch->stream);
    for (unsigned id = 0; id < launch->count; id++)
        pthread_join(launch->threads[id].handle, NULL);
    const uint64_t elapsed_ns = ferry_now_ns() - launch->started_ns;
    if (!launch->shape.on_gpu) {
        pthread_barrier_destroy(&launch->start_barrier);
        pthread_barrier_destroy(&launch->barrier);
    }
    free(launch->arguments);
    free(launch);
    return elapsed_ns;
}

uint64_t launch_run(const struct kernel *kernel, struct shape shape, const void *arguments)
{
    struct launch *launch = launch_create(kernel, shape, arguments);
    launch_start(launch);
    return launch_finish(launch);
}
