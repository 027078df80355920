#include "transport/net/verbs/link.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/rounding.h"

/* A longer put gains nothing from a run, because the NIC takes far longer over it than the proxy. */
enum { LONGEST_IN_RUN = 16 << 10 };

/* The NIC may wait long before it resends a lost packet. A further probe makes the peer ask for it. */
enum { MAX_PROBES = 4 };
#define PROBE_INTERVAL FERRY_SECOND

enum { SOFT_ROCE_VENDOR = 0xffffff };

static void add_to_list(struct ferry_verbs_link *verbs)
{
    struct ferry_verbs_nic *nic = verbs->nic;
    pthread_mutex_lock(&nic->lock);
    verbs->next = nic->links;
    verbs->place = &nic->links;
    if (nic->links)
        nic->links->place = &verbs->next;
    nic->links = verbs;
    pthread_mutex_unlock(&nic->lock);
}

static void remove_from_list(struct ferry_verbs_link *verbs)
{
    pthread_mutex_lock(&verbs->nic->lock);
    if (verbs->place)
        *verbs->place = verbs->next;
    if (verbs->next)
        verbs->next->place = verbs->place;
    pthread_mutex_unlock(&verbs->nic->lock);
}

static int make_values(struct ferry_verbs_link *verbs)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const size_t bytes = verbs->depth * sizeof(uint64_t);
    verbs->values = aligned_alloc(page, ferry_round_up(bytes, page));
    if (!verbs->values)
        return ferry_fail_memory("a connection");
    return ferry_verbs_register_host(verbs->nic, verbs->values, bytes, 0, &verbs->values_mr);
}

/* After an error every request completes, signalled or not, so the completion queue is as deep. */
static int make_queues(struct ferry_verbs_link *verbs)
{
    const struct ferry_verbs_nic *nic = verbs->nic;
    verbs->cq = ferry_ibv.create_cq(nic->context, (int)verbs->depth, NULL, NULL, 0);
    if (!verbs->cq)
        return ferry_ibv_fail(nic->port.name, "make a completion queue", errno);
    const int status = ferry_verbs_create_qp(nic, verbs->cq, verbs->depth, &verbs->qp, &verbs->inline_bytes);
    if (status != FERRY_OK)
        return ferry_fail(status, "with FERRY_IB_QUEUE_DEPTH at %u, %s", verbs->depth, ferry_last_error());
    return verbs->inline_bytes < sizeof(uint64_t) ? make_values(verbs) : FERRY_OK;
}

int ferry_verbs_connect(void *state, const struct ferry_locality *here, const struct ferry_locality *there,
                        struct ferry_link **link)
{
    struct ferry_verbs_nic *nic = state;
    const uint32_t depth = (uint32_t)MIN((uint32_t)nic->options.ib_queue_depth,
                                         MIN((uint32_t)nic->limits.max_qp_wr, (uint32_t)nic->limits.max_cqe));
    const uint32_t count = (uint32_t)MIN(depth, FERRY_CHAIN_REQUESTS);
    struct ferry_verbs_link *verbs = calloc(1, sizeof(*verbs) + count * sizeof(verbs->requests[0]));
    if (!verbs)
        return ferry_fail_memory("a connection");
    verbs->nic = nic;
    verbs->peer = there->rank;
    verbs->loops_back = here->rank == there->rank && ferry_token_equal(here->node, there->node);
    /* Soft-RoCE stalls for good if it has to resend a fenced request with a read or an add behind it. */
    verbs->avoids_fences = nic->limits.vendor_id == SOFT_ROCE_VENDOR;
    verbs->depth = verbs->credits = depth;
    for (struct ferry_verbs_request *request = verbs->requests; request < verbs->requests + count; request++)
        request->work =
            (struct ibv_send_wr){.next = &request[1].work, .sg_list = &request->piece, .num_sge = 1};
    const int status = make_queues(verbs);
    if (status != FERRY_OK) {
        ferry_verbs_disconnect(&verbs->link);
        return ferry_fail(status, "for rank %d, %s", there->rank, ferry_last_error());
    }
    ferry_verbs_write_conn_info(nic, verbs->qp, &verbs->conn_info);
    verbs->link.conn_info = (struct ferry_packed){&verbs->conn_info, sizeof(verbs->conn_info)};
    add_to_list(verbs);
    *link = &verbs->link;
    return FERRY_OK;
}

static int post_probe(const struct ferry_verbs_link *verbs)
{
    const struct ferry_verbs_nic *nic = verbs->nic;
    struct ibv_sge piece = {(uintptr_t)&nic->scratch->source, sizeof(nic->scratch->source),
                            nic->scratch_mr->lkey};
    struct ibv_send_wr *refused = NULL;
    struct ibv_send_wr write = {
        .sg_list = &piece,
        .num_sge = 1,
        .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = {verbs->remote_scratch + offsetof(struct ferry_verbs_scratch, sink),
                    verbs->remote_scratch_key}};
    return ibv_post_send(verbs->qp, &write, &refused);
}

static void back_off(uint64_t spent)
{
    if (spent > 100 * FERRY_US)
        ferry_sleep(spent < 10 * FERRY_MS ? spent / 10 : FERRY_MS);
}

static int probe(const struct ferry_verbs_link *verbs, const struct ferry_wait_limit *limit)
{
    const uint64_t start = ferry_now_ns();
    unsigned posted = 0;
    unsigned done = 0;
    int status = FERRY_OK;
    while ((done == 0 || done < posted) && (status = ferry_wait_limit_check(limit)) == FERRY_OK) {
        struct ibv_wc completion;
        const uint64_t spent = ferry_now_ns() - start;
        const bool is_due = done == 0 && posted < MAX_PROBES && spent >= posted * PROBE_INTERVAL;
        const int error = is_due ? post_probe(verbs) : 0;
        posted += is_due && error == 0;
        const int count = ibv_poll_cq(verbs->cq, 1, &completion);
        if (count < 0 || (error != 0 && error != ENOMEM))
            return ferry_ibv_fail(verbs->nic->port.name, "make a first write", count < 0 ? EIO : error);
        if (count > 0 && completion.status != IBV_WC_SUCCESS)
            return ferry_verbs_fail_request(verbs, &completion);
        if (count == 0 && (spent > MAX_PROBES * PROBE_INTERVAL || ferry_expired(limit->deadline)))
            return ferry_fail(FERRY_ERR_TIMEOUT,
                              "a write %s had no completion within %u ms; check the network, FERRY_NIC and "
                              "FERRY_IB_GID_INDEX",
                              verbs->path, (unsigned)(spent / FERRY_MS));
        done += (unsigned)count;
        if (count == 0)
            back_off(spent);
    }
    return status;
}

int ferry_verbs_establish(struct ferry_link *link, const struct ferry_blob *reply,
                          const struct ferry_wait_limit *limit)
{
    struct ferry_verbs_link *verbs = (struct ferry_verbs_link *)link;
    const struct ferry_verbs_nic *nic = verbs->nic;
    struct ferry_verbs_conn_info remote;
    const int status = ferry_verbs_read_conn_info(reply, verbs->peer, &remote);
    if (status != FERRY_OK)
        return status;
    const int family =
        ferry_verbs_connect_qp(nic, verbs->qp, verbs->conn_info.first_psn, &remote, verbs->peer);
    if (family < 0)
        return family;
    ferry_verbs_show_path(&nic->port, &remote.port, verbs->peer, family, verbs->path, sizeof(verbs->path));
    verbs->max_bytes = (uint32_t)MIN(nic->port.max_bytes, remote.port.max_bytes);
    link->longest_in_run = (uint32_t)MIN(verbs->max_bytes, LONGEST_IN_RUN);
    verbs->remote_scratch = remote.scratch;
    verbs->remote_scratch_key = remote.scratch_key;
    verbs->peer_has_gpu = remote.has_gpu;
    verbs->reserve = verbs->peer_has_gpu;
    verbs->reserve += (nic->has_dmabuf || nic->has_peermem) && nic->gpu_mem_kind & FERRY_VERBS_UNORDERED;
    return probe(verbs, limit);
}

void ferry_verbs_disconnect(struct ferry_link *link)
{
    struct ferry_verbs_link *verbs = (struct ferry_verbs_link *)link;
    remove_from_list(verbs);
    ferry_verbs_log_events(verbs->nic);
    if (verbs->qp)
        ferry_ibv.destroy_qp(verbs->qp);
    if (verbs->cq)
        ferry_ibv.destroy_cq(verbs->cq);
    if (verbs->values_mr)
        ferry_ibv.dereg_mr(verbs->values_mr);
    free(verbs->values);
    free(verbs);
}

void ferry_verbs_stop(void *state)
{
    struct ferry_verbs_nic *nic = state;
    pthread_mutex_lock(&nic->lock);
    for (const struct ferry_verbs_link *verbs = nic->links; verbs; verbs = verbs->next)
        ferry_verbs_halt_qp(verbs->qp);
    pthread_mutex_unlock(&nic->lock);
}

/* ---- The passive endpoint, which is just a queue pair ---- */

int ferry_verbs_accept(void *state, int peer, const struct ferry_blob *request, struct ferry_blob *reply,
                       void **passive_ep)
{
    const struct ferry_verbs_nic *nic = state;
    struct ferry_verbs_conn_info own;
    struct ferry_verbs_conn_info remote;
    struct ibv_qp *qp = NULL;
    uint32_t inline_bytes = 0;
    int status = ferry_verbs_read_conn_info(request, peer, &remote);
    if (status == FERRY_OK)
        status = ferry_verbs_create_qp(nic, nic->idle_cq, 0, &qp, &inline_bytes);
    if (status == FERRY_OK) {
        ferry_verbs_write_conn_info(nic, qp, &own);
        ferry_blob_set(reply, &(struct ferry_packed){&own, sizeof(own)});
        status = ferry_verbs_connect_qp(nic, qp, own.first_psn, &remote, peer);
    }
    if (status < 0 && qp)
        ferry_ibv.destroy_qp(qp);
    *passive_ep = status < 0 ? NULL : qp;
    return status < 0 ? status : FERRY_OK;
}

void ferry_verbs_dismiss(void *state, void *passive_ep, bool by_force)
{
    (void)by_force;
    ferry_verbs_log_events(state);
    ferry_ibv.destroy_qp(passive_ep);
}
