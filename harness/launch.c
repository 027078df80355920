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
    struct job *job;
    unsigned id;
};

struct job {
    const struct kernel *kernel;
    struct shape shape;
    void *arguments;
    uint64_t started_ns;
    void *stream;
    unsigned count;
    pthread_barrier_t gate, barrier;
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
    struct job *job = thread->job;
    pthread_barrier_wait(&job->gate);
    job->kernel->on_cpu(job->arguments, (struct worker){thread->id, job->count, &job->barrier});
    return NULL;
}

static void make_threads(struct job *job)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_barrier_init(&job->gate, NULL, job->count + 1);
    pthread_barrier_init(&job->barrier, NULL, job->count);
    for (unsigned id = 0; id < job->count; id++) {
        job->threads[id] = (struct thread){.job = job, .id = id};
        int error = pthread_create(&job->threads[id].handle, &attributes, work, &job->threads[id]);
        if (error != 0)
            harness_die("making a thread for each producer", strerror(error));
    }
    pthread_attr_destroy(&attributes);
}

struct job *job_create(const struct kernel *kernel, struct shape shape, const void *arguments)
{
    const unsigned count = shape.on_gpu ? 0 : shape.blocks * shape.threads;
    struct job *job = harness_alloc(1, sizeof(*job) + count * sizeof(job->threads[0]));
    job->kernel = kernel;
    job->shape = shape;
    job->count = count;
    job->arguments = memcpy(harness_alloc(1, kernel->argument_bytes), arguments, kernel->argument_bytes);
    if (!shape.on_gpu)
        make_threads(job);
    return job;
}

void job_start(struct job *job)
{
    job->started_ns = ferry_now_ns();
    if (job->shape.on_gpu)
        job->stream = gpu_launch(job->kernel, job->shape, job->arguments);
    else
        pthread_barrier_wait(&job->gate);
}

uint64_t job_finish(struct job *job)
{
    if (job->shape.on_gpu)
        gpu_await(job->stream);
    for (unsigned id = 0; id < job->count; id++)
        pthread_join(job->threads[id].handle, NULL);
    const uint64_t elapsed_ns = ferry_now_ns() - job->started_ns;
    if (!job->shape.on_gpu) {
        pthread_barrier_destroy(&job->gate);
        pthread_barrier_destroy(&job->barrier);
    }
    free(job->arguments);
    free(job);
    return elapsed_ns;
}

uint64_t job_run(const struct kernel *kernel, struct shape shape, const void *arguments)
{
    struct job *job = job_create(kernel, shape, arguments);
    job_start(job);
    return job_finish(job);
}
