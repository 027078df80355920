/* Queue pairs: their states, and their events. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "test/verbs/mock/internal.h"

enum { MOST_RECORDS = 64, NUMBERS = 1 << 24 };

struct pair *pairs;

static struct verbs_pair_record records[MOST_RECORDS];
static unsigned record_count;

EXPORTED struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    static uint32_t last_number;
    const struct ibv_qp_init_attr *wish = qp_init_attr;
    HOLD_LOCK;
    if (wish->qp_type != IBV_QPT_RC || !wish->send_cq || !wish->recv_cq || wish->cap.max_send_wr < 1 ||
        wish->cap.max_send_wr > MOST_REQUESTS || wish->cap.max_send_sge > 1 ||
        wish->cap.max_inline_data > device_of(pd->context)->most_inline)
        return refuse(EINVAL);
    struct completions *sending = (struct completions *)wish->send_cq;
    struct pair *pair = mock_alloc(sizeof(*pair));
    /* Another process's numbers mean nothing here. */
    last_number = ((last_number ? last_number : (uint32_t)getpid() << 12) + 1) % NUMBERS;
    *pair = (struct pair){.qp = {.context = pd->context,
                                 .pd = pd,
                                 .send_cq = wish->send_cq,
                                 .recv_cq = wish->recv_cq,
                                 .qp_num = last_number,
                                 .state = IBV_QPS_RESET,
                                 .qp_type = IBV_QPT_RC},
                          .attributes.cap = wish->cap,
                          .next = pairs,
                          .next_sender = sending->senders,
                          .signals_all = wish->sq_sig_all,
                          .ring = mock_alloc(wish->cap.max_send_wr * sizeof(struct request))};
    pairs = sending->senders = pair;
    sending->users++;
    ((struct completions *)wish->recv_cq)->users++;
    ((struct domain *)pd)->children++;
    counts.objects++;
    return &pair->qp;
}

static void unlink_pair(const struct pair *pair)
{
    struct completions *sending = (struct completions *)pair->qp.send_cq;
    struct pair **link = &pairs;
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
    struct pair *pair = (struct pair *)qp;
    HOLD_LOCK;
    if (pair->unacknowledged > 0)
        violation("destroying a queue pair blocks for ever on an event that was not acknowledged");
    wire_settle(pair);
    unlink_pair(pair);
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

static bool to_init(struct pair *pair, const struct ibv_qp_attr *wish, int mask)
{
    const struct device *device = device_of(pair->qp.context);
    if (pair->qp.state != IBV_QPS_RESET ||
        mask != (IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) ||
        wish->port_num < 1 || wish->port_num > device->ports || wish->pkey_index >= MOST_PKEYS ||
        (wish->qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC && device->atomics == IBV_ATOMIC_NONE))
        return false;
    pair->attributes.port_num = wish->port_num;
    pair->attributes.pkey_index = wish->pkey_index;
    pair->attributes.qp_access_flags = wish->qp_access_flags;
    return true;
}

static bool is_address(const struct pair *pair, const struct ibv_ah_attr *address)
{
    const struct device *device = device_of(pair->qp.context);
    if (address->port_num != pair->attributes.port_num || address->sl > 15)
        return false;
    if (!address->is_global)
        return !device->is_roce;
    return address->grh.sgid_index < MOST_GIDS && device->gid_errors[address->grh.sgid_index] == 0 &&
           address->grh.hop_limit > 0;
}

static bool to_receiving(struct pair *pair, const struct ibv_qp_attr *wish, int mask)
{
    if (pair->qp.state != IBV_QPS_INIT ||
        mask != (IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) ||
        !is_address(pair, &wish->ah_attr) || wish->path_mtu < IBV_MTU_256 ||
        wish->path_mtu > device_of(pair->qp.context)->mtu || wish->rq_psn >= NUMBERS ||
        wish->max_dest_rd_atomic > MOST_READS || wish->min_rnr_timer > 31)
        return false;
    pair->attributes.ah_attr = wish->ah_attr;
    pair->attributes.path_mtu = wish->path_mtu;
    pair->attributes.dest_qp_num = wish->dest_qp_num;
    pair->attributes.rq_psn = wish->rq_psn;
    pair->attributes.max_dest_rd_atomic = wish->max_dest_rd_atomic;
    return true;
}

static bool to_sending(struct pair *pair, const struct ibv_qp_attr *wish, int mask)
{
    if (pair->qp.state != IBV_QPS_RTR ||
        mask != (IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT |
                 IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT) ||
        wish->sq_psn >= NUMBERS || wish->max_rd_atomic > MOST_READS || wish->retry_cnt > 7 ||
        wish->rnr_retry > 7 || wish->timeout > 31)
        return false;
    pair->attributes.sq_psn = wish->sq_psn;
    pair->attributes.max_rd_atomic = wish->max_rd_atomic;
    pair->attributes.retry_cnt = wish->retry_cnt;
    pair->attributes.timeout = wish->timeout;
    if (record_count < MOST_RECORDS) {
        memcpy(records[record_count].device, pair->qp.context->device->name, IBV_SYSFS_NAME_MAX);
        records[record_count++].attributes = pair->attributes;
    }
    return true;
}

EXPORTED int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    struct pair *pair = (struct pair *)qp;
    HOLD_LOCK;
    const bool allowed = attr->qp_state == IBV_QPS_INIT  ? to_init(pair, attr, attr_mask)
                         : attr->qp_state == IBV_QPS_RTR ? to_receiving(pair, attr, attr_mask)
                         : attr->qp_state == IBV_QPS_RTS
                             ? to_sending(pair, attr, attr_mask)
                             : attr->qp_state == IBV_QPS_ERR && attr_mask == IBV_QP_STATE;
    if (!allowed)
        return EINVAL;
    qp->state = attr->qp_state;
    wire_settle(pair);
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
    for (struct pair *pair = pairs; pair; pair = pair->next)
        if (strcmp(pair->qp.context->device->name, device) == 0)
            pair->is_lost = pair->has_event = true;
}

EXPORTED int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    HOLD_LOCK;
    for (struct pair *pair = pairs; pair; pair = pair->next)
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
    ((struct pair *)event->element.qp)->unacknowledged--;
}
