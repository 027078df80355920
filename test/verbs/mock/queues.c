/* The mock libibverbs' posting and polling. A request keeps its slot until its own completion, or a later
 * one, has been polled. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "test/verbs/mock/internal.h"

enum { PAUSE_NS = 100000, PAUSE_INTERVAL_NS = 3000000 };

EXPORTED struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                                      struct ibv_comp_channel *channel, int comp_vector)
{
    HOLD_LOCK;
    if (cqe < 1 || cqe > MOST_REQUESTS || channel || comp_vector != 0)
        return refuse(EINVAL);
    struct completions *queue = mock_alloc(sizeof(*queue));
    queue->cq = (struct ibv_cq){.context = context, .cq_context = cq_context, .cqe = cqe};
    queue->ring = mock_alloc((size_t)cqe * sizeof(*queue->ring));
    device_of(context)->children++;
    counts.objects++;
    return &queue->cq;
}

EXPORTED int ibv_destroy_cq(struct ibv_cq *cq)
{
    struct completions *queue = (struct completions *)cq;
    HOLD_LOCK;
    if (queue->users > 0)
        violation("a completion queue is destroyed before its queue queue_pairs");
    device_of(cq->context)->children--;
    counts.objects--;
    free(queue->ring);
    free(queue);
    return 0;
}

static int check_request(const struct queue_pair *pair, const struct ibv_send_wr *work)
{
    struct device *device = device_of(pair->qp.context);
    const bool adds = work->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    const bool writes = work->opcode == IBV_WR_RDMA_WRITE;
    if ((pair->qp.state != IBV_QPS_RTS && pair->qp.state != IBV_QPS_ERR) || work->num_sge != 1 ||
        (!writes && !adds && work->opcode != IBV_WR_RDMA_READ) ||
        (adds && device->atomics == IBV_ATOMIC_NONE))
        return EINVAL;
    if (work->sg_list->length == 0)
        violation("a request has a length of 0, which some NICs take for 2 GiB");
    if (work->send_flags & IBV_SEND_INLINE &&
        (!writes || work->sg_list->length > pair->attributes.cap.max_inline_data))
        violation("%u bytes cannot be inline in this request", work->sg_list->length);
    if (pair->posted - pair->freed == pair->attributes.cap.max_send_wr)
        violation("a send queue of %u requests overflows", pair->attributes.cap.max_send_wr);
    if (device->fail_posts == 0 || ++device->posts % device->fail_posts != 0)
        return 0;
    counts.refused_posts++;
    return ENOMEM;
}

static void take_request(struct queue_pair *pair, const struct ibv_send_wr *work)
{
    struct request *request = request_at(pair, pair->posted++);
    const struct ibv_sge piece = *work->sg_list;
    *request = (struct request){.work = *work, .piece = piece};
    if (work->send_flags & IBV_SEND_INLINE)
        request->inlined = memcpy(mock_alloc(piece.length), (const void *)piece.addr, piece.length);
    counts.requests++;
    counts.reads += work->opcode == IBV_WR_RDMA_READ;
    counts.atomics += work->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    counts.inlined += request->inlined != NULL;
    counts.fences += (work->send_flags & IBV_SEND_FENCE) != 0;
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *work, struct ibv_send_wr **refused)
{
    HOLD_LOCK;
    counts.doorbells++;
    for (; work; work = work->next) {
        const int error = check_request((struct queue_pair *)qp, work);
        if (error != 0) {
            *refused = work;
            return error;
        }
        take_request((struct queue_pair *)qp, work);
    }
    return 0;
}

void complete(struct queue_pair *pair, enum ibv_wc_status status)
{
    struct completions *queue = (struct completions *)pair->qp.send_cq;
    struct request *request = request_at(pair, pair->completed++);
    free(request->inlined);
    if (status == IBV_WC_SUCCESS && !pair->signals_all && !(request->work.send_flags & IBV_SEND_SIGNALED))
        return;
    if (queue->made - queue->polled == (uint64_t)queue->cq.cqe)
        violation("a completion queue of %d entries overruns", queue->cq.cqe);
    queue->ring[queue->made++ % (uint64_t)queue->cq.cqe] = (struct completion){
        {.wr_id = request->work.wr_id, .status = status, .qp_num = pair->qp.qp_num}, pair, pair->completed};
    counts.completions++;
}

/* Returns whether to give other threads the time to see a word that came early. That is rare, for speed. */
static bool move_requests(const struct completions *queue)
{
    HOLD_LOCK;
    for (struct queue_pair *pair = queue->senders; pair; pair = pair->next_sender)
        for (uint64_t step = 0; step < device_of(queue->cq.context)->steps && advance_requests(pair);
             step++) {
            const bool pauses = pair->shows_early_word && now_ns() >= pair->next_pause_ns;
            pair->shows_early_word = false;
            if (pauses) {
                pair->next_pause_ns = now_ns() + PAUSE_INTERVAL_NS;
                return true;
            }
        }
    return false;
}

int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *completions)
{
    struct completions *queue = (struct completions *)cq;
    int count = 0;
    if (move_requests(queue))
        nanosleep(&(struct timespec){.tv_nsec = PAUSE_NS}, NULL);
    HOLD_LOCK;
    for (; count < most && queue->polled < queue->made; count++) {
        const struct completion *completion = &queue->ring[queue->polled++ % (uint64_t)cq->cqe];
        completions[count] = completion->wc;
        if (completion->pair)
            completion->pair->freed = completion->frees;
    }
    return count;
}
