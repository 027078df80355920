/* Host memory within a node, copied by the proxy thread itself. */
#include "transport/transport.h"

#include <stdlib.h>

/* The most that one call copies, so that a large put does not hold up other connections. */
#define SLICE ((uint64_t)256 << 10)

struct shm_link {
    struct ferry_link link;
    struct ferry_op_queue queue; /* an op's mark is the bytes copied so far */
    uint64_t budget;             /* bytes that submit() may still copy before the next progress() */
};

static int shm_connect(void *state, const struct ferry_locality *here, const struct ferry_locality *there,
                       struct ferry_link **link)
{
    (void)state;
    (void)here;
    (void)there;
    struct shm_link *shm = calloc(1, sizeof(*shm));
    if (!shm)
        return ferry_fail_memory("a connection");
    shm->budget = SLICE;
    *link = &shm->link;
    return FERRY_OK;
}

static int shm_attach(struct ferry_link *link, const struct ferry_mem_handle *mem_handle,
                      const struct ferry_segment_source *segment_source, struct ferry_memory *memory)
{
    (void)link;
    return ferry_memory_attach(mem_handle, segment_source, FERRY_NONE, memory);
}

/* Carries out as much of the op as the budget allows, and returns whether it is complete. */
static bool work_on(struct shm_link *shm, struct ferry_op *op)
{
    uint64_t bytes = ferry_op_bytes(op) - op->mark;
    if (op->from) {
        /* A short block takes as long as a cache line. */
        const uint64_t weight = op->strides.blocks > 0 && op->bytes < 64 ? 64 / op->bytes : 1;
        bytes = bytes * weight < shm->budget ? bytes : shm->budget / weight;
        shm->budget -= bytes * weight;
    }
    ferry_op_execute_on_cpu(op, op->mark, bytes);
    op->mark += bytes;
    return op->mark == ferry_op_bytes(op);
}

static int shm_submit(struct ferry_link *link, struct ferry_op *op)
{
    struct shm_link *shm = (struct shm_link *)link;
    op->mark = 0;
    if (!shm->queue.first && work_on(shm, op))
        return FERRY_OK;
    ferry_op_queue_push(&shm->queue, op);
    return FERRY_IN_FLIGHT;
}

static bool shm_progress(struct ferry_link *link, struct ferry_op_queue *completed)
{
    struct shm_link *shm = (struct shm_link *)link;
    bool had_work = shm->queue.first != NULL;
    shm->budget = SLICE;
    while (shm->queue.first && work_on(shm, shm->queue.first))
        ferry_op_queue_push(completed, ferry_op_queue_pop(&shm->queue));
    return had_work;
}

const struct ferry_transport ferry_shm_transport = {
    .name = "shm",
    .capabilities = FERRY_CAP_ORDERED | FERRY_CAP_MAPS | FERRY_CAP_STRIDES,
    .connect = shm_connect,
    .attach = shm_attach,
    .submit = shm_submit,
    .progress = shm_progress,
};
