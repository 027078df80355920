/* Host memory within a node, copied by the proxy thread itself. */
#include "transport/transport.h"

#include <stdlib.h>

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
    shm->budget = FERRY_CPU_SLICE;
    *link = &shm->link;
    return FERRY_OK;
}

static int shm_attach(struct ferry_link *link, const struct ferry_mem_handle *mem_handle,
                      const struct ferry_segment_source *segment_source, struct ferry_memory *memory)
{
    (void)link;
    return ferry_memory_attach(mem_handle, segment_source, FERRY_NONE, memory);
}

static int shm_submit(struct ferry_link *link, struct ferry_op *op)
{
    struct shm_link *shm = (struct shm_link *)link;
    op->mark = 0;
    if (!shm->queue.first && ferry_op_advance_on_cpu(op, &shm->budget))
        return FERRY_OK;
    ferry_op_queue_push(&shm->queue, op);
    return FERRY_IN_FLIGHT;
}

static bool shm_progress(struct ferry_link *link, struct ferry_op_queue *completed)
{
    struct shm_link *shm = (struct shm_link *)link;
    bool had_work = shm->queue.first != NULL;
    shm->budget = FERRY_CPU_SLICE;
    while (shm->queue.first && ferry_op_advance_on_cpu(shm->queue.first, &shm->budget))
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
