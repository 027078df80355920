/* The mock libibverbs' queue pairs, with their state transitions and asynchronous events. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "test/verbs/mock/internal.h"

enum { MOST_RECORDS = 64, NUMBERS = 1 << 24 };

struct queue_pair *queue_pairs;

static struct verbs_pair_record records[MOST_RECORDS];
static unsigned record_count;

EXPORTED struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    static uint32_t last_number;
    const struct ibv_qp_init_attr *wanted = qp_init_attr;
    HOLD_LOCK;
    if (wanted->qp_type != IBV_QPT_RC || !wanted->send_cq || !wanted->recv_cq ||
        wanted->cap.max_send_wr < 1 || wanted->cap.max_send_wr > MOST_REQUESTS ||
        wanted->cap.max_send_sge > 1 || wanted->cap.max_inline_data > device_of(pd->context)->most_inline)
        return refuse(EINVAL);
    struct completions *sending = (struct completions *)wanted->send_cq;
    struct queue_pair *pair = mock_alloc(sizeof(*pair));
    /* Another process's numbers mean nothing here. */
    last_number = ((last_number ? last_number : (uint32_t)getpid() << 12) + 1) % NUMBERS;
    *pair = (struct queue_pair){.qp = {.context = pd->context,
                                       .pd = pd,
                                       .send_cq = wanted->send_cq,
                                       .recv_cq = wanted->recv_cq,
                                       .qp_num = last_number,
                                       .state = IBV_QPS_RESET,
                                       .qp_type = IBV_QPT_RC},
                                .attributes.cap = wanted->cap,
                                .next = queue_pairs,
                                .next_sender = sending->senders,
                                .signals_all = wanted->sq_sig_all,
                                .ring = mock_alloc(wanted->cap.max_send_wr * sizeof(struct request))};
    queue_pairs = sending->senders = pair;
    sending->users++;
    ((struct completions *)wanted->recv_cq)->users++;
    ((struct domain *)pd)->children++;
    counts.objects++;
    return &pair->qp;
}

static void unlink_queue_pair(const struct queue_pair *pair)
{
    struct completions *sending = (struct completions *)pair->qp.send_cq;
    struct queue_pair **link = &queue_pairs;
    while (*link != pair)
        link = &(*link)->next;
    *link = pair->next;
    for (link = &sending->senders; *link != pair;)
        link = &(*link)->next_sender;
    *link = pair->next_sender;
    for (int i = 0; i < sending->cq.cqe; i++)
        sending->ring[i].pair = sending->ring[i].pair == pair ? NULL : sending->ring[i].pair;
}

EXPORTED int ibv_destroy_qp(struct ibv_qp *qp)
{
    struct queue_pair *pair = (struct queue_pair *)qp;
    HOLD_LOCK;
    if (pair->unacknowledged > 0)
        violation("destroying a queue pair blocks for ever on an event that was not acknowledged");
    drain_writes(pair);
    unlink_queue_pair(pair);
    for (uint64_t number = pair->completed; number < pair->posted; number++)
        free(request_at(pair, number)->inlined);
    ((struct completions *)qp->send_cq)->users--;
    ((struct completions *)qp->recv_cq)->users--;
    ((struct domain *)qp->pd)->children--;
    counts.objects--;
    free(pair->ring);
    free(pair);
    return 0;
}

/* ---- States. Each step takes just the attributes that it requires. ---- */

static bool to_init(struct queue_pair *pair, const struct ibv_qp_attr *wanted, int mask)
{
    const struct device *device = device_of(pair->qp.context);
    if (pair->qp.state != IBV_QPS_RESET ||
        mask != (IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) ||
        wanted->port_num < 1 || wanted->port_num > device->ports || wanted->pkey_index >= MOST_PKEYS ||
        (wanted->qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC && device->atomics == IBV_ATOMIC_NONE))
        return false;
    pair->attributes.port_num = wanted->port_num;
    pair->attributes.pkey_index = wanted->pkey_index;
    pair->attributes.qp_access_flags = wanted->qp_access_flags;
    return true;
}

static bool is_address(const struct queue_pair *pair, const struct ibv_ah_attr *address)
{
    const struct device *device = device_of(pair->qp.context);
    if (address->port_num != pair->attributes.port_num || address->sl > 15)
        return false;
    if (!address->is_global)
        return !device->is_roce;
    return address->grh.sgid_index < MOST_GIDS && device->gid_errors[address->grh.sgid_index] == 0 &&
           address->grh.hop_limit > 0;
}

static bool to_receiving(struct queue_pair *pair, const struct ibv_qp_attr *wanted, int mask)
{
    if (pair->qp.state != IBV_QPS_INIT ||
        mask != (IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) ||
        !is_address(pair, &wanted->ah_attr) || wanted->path_mtu < IBV_MTU_256 ||
        wanted->path_mtu > device_of(pair->qp.context)->mtu || wanted->rq_psn >= NUMBERS ||
        wanted->max_dest_rd_atomic > MOST_READS || wanted->min_rnr_timer > 31)
        return false;
    pair->attributes.ah_attr = wanted->ah_attr;
    pair->attributes.path_mtu = wanted->path_mtu;
    pair->attributes.dest_qp_num = wanted->dest_qp_num;
    pair->attributes.rq_psn = wanted->rq_psn;
    pair->attributes.max_dest_rd_atomic = wanted->max_dest_rd_atomic;
    return true;
}

static bool to_sending(struct queue_pair *pair, const struct ibv_qp_attr *wanted, int mask)
{
    if (pair->qp.state != IBV_QPS_RTR ||
        mask != (IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT |
                 IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT) ||
        wanted->sq_psn >= NUMBERS || wanted->max_rd_atomic > MOST_READS || wanted->retry_cnt > 7 ||
        wanted->rnr_retry > 7 || wanted->timeout > 31)
        return false;
    pair->attributes.sq_psn = wanted->sq_psn;
    pair->attributes.max_rd_atomic = wanted->max_rd_atomic;
    pair->attributes.retry_cnt = wanted->retry_cnt;
    pair->attributes.timeout = wanted->timeout;
    if (record_count < MOST_RECORDS) {
        memcpy(records[record_count].device, pair->qp.context->device->name, IBV_SYSFS_NAME_MAX);
        records[record_count++].attributes = pair->attributes;
    }
    return true;
}

EXPORTED int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    struct queue_pair *pair = (struct queue_pair *)qp;
    HOLD_LOCK;
    const bool allowed = attr->qp_state == IBV_QPS_INIT  ? to_init(pair, attr, attr_mask)
                         : attr->qp_state == IBV_QPS_RTR ? to_receiving(pair, attr, attr_mask)
                         : attr->qp_state == IBV_QPS_RTS
                             ? to_sending(pair, attr, attr_mask)
                             : attr->qp_state == IBV_QPS_ERR && attr_mask == IBV_QP_STATE;
    if (!allowed)
        return EINVAL;
    qp->state = attr->qp_state;
    drain_writes(pair);
    return 0;
}

bool verbs_mock_pair(unsigned index, struct verbs_pair_record *record)
{
    HOLD_LOCK;
    if (index < record_count)
        *record = records[index];
    return index < record_count;
}

/* ---- Events ---- */

void verbs_mock_lose_pairs(const char *device)
{
    HOLD_LOCK;
    for (struct queue_pair *pair = queue_pairs; pair; pair = pair->next)
        if (strcmp(pair->qp.context->device->name, device) == 0)
            pair->is_lost = pair->has_event = true;
}

EXPORTED int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    HOLD_LOCK;
    for (struct queue_pair *pair = queue_pairs; pair; pair = pair->next)
        if (pair->qp.context == context && pair->has_event) {
            pair->has_event = false;
            pair->unacknowledged++;
            *event = (struct ibv_async_event){.element.qp = &pair->qp, .event_type = IBV_EVENT_QP_FATAL};
            return 0;
        }
    if (!(fcntl(context->async_fd, F_GETFL) & O_NONBLOCK))
        violation("reading an event blocks for ever");
    errno = EAGAIN;
    return -1;
}

EXPORTED void ibv_ack_async_event(struct ibv_async_event *event)
{
    HOLD_LOCK;
    ((struct queue_pair *)event->element.qp)->unacknowledged--;
}
