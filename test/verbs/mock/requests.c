/*
 * Executes the mock's work requests. Each starts as early as it may, and takes effect as late:
 *   - a write fetches its source at once, and its packets arrive when a later read or add, or its completion,
 *     demands it. Later packets may arrive first, even for the same bytes;
 *   - on the host it becomes visible just before it completes, and in GPU memory only when the same queue
 * pair reads GPU memory;
 *   - a read or an add is answered when a fence, the limit on open ones or its completion demands it. A later
 *     one may be answered first, but no read passes an add.
 */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "test/verbs/mock/internal.h"

enum { MOST_HELD_BYTES = 32 << 20, PARTITION = 0x7fff };

/* ---- Finding the other end ---- */

static bool is_addressed(const struct queue_pair *from, const struct queue_pair *to)
{
    const struct device *own = device_of(from->qp.context);
    const struct device *remote = device_of(to->qp.context);
    const struct ibv_ah_attr *address = &from->attributes.ah_attr;
    if (from->attributes.dest_qp_num != to->qp.qp_num || from->attributes.sq_psn != to->attributes.rq_psn ||
        own->states[address->port_num - 1] != IBV_PORT_ACTIVE ||
        (!own->is_roce && address->dlid != remote->lid))
        return false;
    if (!address->is_global)
        return !to->attributes.ah_attr.is_global;
    const struct ibv_gid_entry *gid = &remote->gids[to->attributes.ah_attr.grh.sgid_index];
    return memcmp(&gid->gid, &address->grh.dgid, sizeof(gid->gid)) == 0 &&
           gid->gid_type == own->gids[address->grh.sgid_index].gid_type;
}

/* NULL if packets get no answer. */
static struct queue_pair *peer_of(const struct queue_pair *pair)
{
    struct queue_pair *peer = queue_pairs;
    while (peer && peer->qp.qp_num != pair->attributes.dest_qp_num)
        peer = peer->next;
    if (!peer || peer->is_lost || (peer->qp.state != IBV_QPS_RTR && peer->qp.state != IBV_QPS_RTS))
        return NULL;
    const struct device *own = device_of(pair->qp.context);
    const struct device *remote = device_of(peer->qp.context);
    if (own->network != remote->network || own->network == UINT64_MAX || own->is_roce != remote->is_roce ||
        (own->pkeys[pair->attributes.pkey_index] ^ remote->pkeys[peer->attributes.pkey_index]) & PARTITION ||
        !is_addressed(pair, peer) || !is_addressed(peer, pair))
        return NULL;
    if (pair->attributes.path_mtu != peer->attributes.path_mtu)
        violation("the two ends of a connection have different MTUs");
    if (pair->attributes.max_rd_atomic > peer->attributes.max_dest_rd_atomic)
        violation("a queue pair may have more reads open than its peer can serve");
    return peer;
}

/* ---- Requests ---- */

struct ends {
    const struct region *own, *peers; /* an inline request has none of its own */
    uint64_t address;                 /* the peer's */
};

static enum ibv_wc_status find_ends(const struct queue_pair *pair, const struct request *request,
                                    struct ends *ends)
{
    const struct ibv_send_wr *work = &request->work;
    const uint64_t bytes = request->piece.length;
    const bool adds = work->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    const bool writes = work->opcode == IBV_WR_RDMA_WRITE;
    const int right = adds     ? IBV_ACCESS_REMOTE_ATOMIC
                      : writes ? IBV_ACCESS_REMOTE_WRITE
                               : IBV_ACCESS_REMOTE_READ;
    const struct queue_pair *peer = peer_of(pair);
    *ends = (struct ends){.address = adds ? work->wr.atomic.remote_addr : work->wr.rdma.remote_addr};
    if (bytes > device_of(pair->qp.context)->most_bytes || (adds && bytes != sizeof(uint64_t)))
        return IBV_WC_LOC_LEN_ERR;
    if (!request->inlined)
        ends->own = region_find(pair->qp.pd, request->piece.lkey, false, request->piece.addr, bytes,
                                writes ? 0 : IBV_ACCESS_LOCAL_WRITE);
    if (!request->inlined && !ends->own)
        return IBV_WC_LOC_PROT_ERR;
    if (!peer)
        return IBV_WC_RETRY_EXC_ERR;
    if (bytes > device_of(peer->qp.context)->most_bytes || (adds && ends->address % sizeof(uint64_t) != 0) ||
        !(peer->attributes.qp_access_flags & (unsigned)right))
        return IBV_WC_REM_INV_REQ_ERR;
    ends->peers = region_find(peer->qp.pd, adds ? work->wr.atomic.rkey : work->wr.rdma.rkey, true,
                              ends->address, bytes, right);
    if (!ends->peers)
        return IBV_WC_REM_ACCESS_ERR;
    if (ends->own && ends->own->gpu && device_of(pair->qp.context)->gpu_access == GPU_FAILS)
        return IBV_WC_LOC_PROT_ERR;
    if (ends->peers->gpu && device_of(peer->qp.context)->gpu_access == GPU_FAILS)
        return IBV_WC_REM_OP_ERR;
    const bool is_pcie_atomic = adds && device_of(peer->qp.context)->atomics == IBV_ATOMIC_GLOB;
    return is_pcie_atomic && ends->peers->gpu ? IBV_WC_REM_OP_ERR : IBV_WC_SUCCESS;
}

static enum place place_of(const struct region *peers)
{
    return peers->gpu ? PEERS_GPU : PEERS_HOST;
}

static void send_bytes(struct queue_pair *pair, const struct request *request, const struct ends *ends,
                       uint64_t first, uint64_t bytes)
{
    void *data = hold(pair, place_of(ends->peers), ends->peers, ends->address + first, bytes, pair->started);
    if (request->inlined)
        memcpy(data, (const char *)request->inlined + first, bytes);
    else
        region_read(ends->own, request->piece.addr + first, data, bytes);
}

/* The last packet travels by itself, and the others together. */
static void send_write(struct queue_pair *pair, const struct request *request, const struct ends *ends)
{
    const uint64_t mtu = 128U << pair->attributes.path_mtu;
    const uint64_t last = (request->piece.length - 1) / mtu * mtu;
    if (last > 0)
        send_bytes(pair, request, ends, 0, last);
    send_bytes(pair, request, ends, last, request->piece.length - last);
}

static void start(struct queue_pair *pair)
{
    struct request *request = request_at(pair, pair->started);
    struct ends ends;
    if (request->work.opcode != IBV_WR_RDMA_WRITE) {
        request->is_open = true;
        pair->open++;
    } else if ((request->status = find_ends(pair, request, &ends)) == IBV_WC_SUCCESS) {
        if (ends.own && ends.own->gpu && make_visible(pair, OWN_GPU))
            return;
        send_write(pair, request, &ends);
    }
    pair->started++;
}

static void deliver(struct queue_pair *pair, const struct request *request, const struct ends *ends,
                    uint64_t number)
{
    const struct ibv_sge own = request->piece;
    const bool is_late = ends->own->gpu && !device_of(pair->qp.context)->orders_gpu;
    void *data =
        is_late ? hold(pair, OWN_GPU, ends->own, own.addr, own.length, number) : mock_alloc(own.length);
    if (request->work.opcode == IBV_WR_RDMA_READ) {
        region_read(ends->peers, ends->address, data, own.length);
    } else {
        const uint64_t before = region_add(ends->peers, ends->address, request->work.wr.atomic.compare_add);
        memcpy(data, &before, sizeof(before));
    }
    if (is_late)
        return;
    region_write(ends->own, own.addr, data, own.length);
    free(data);
}

static uint64_t choose_open(struct queue_pair *pair)
{
    uint64_t oldest = pair->completed;
    while (!request_at(pair, oldest)->is_open)
        oldest++;
    if (pair->open == 1 || coin_flip(pair))
        return oldest;
    uint64_t next = oldest + 1;
    while (!request_at(pair, next)->is_open)
        next++;
    const bool may_pass = request_at(pair, oldest)->work.opcode == IBV_WR_RDMA_READ ||
                          request_at(pair, next)->work.opcode != IBV_WR_RDMA_READ;
    return may_pass ? next : oldest;
}

/* A step towards answering an open request. What has arrived for its kind of memory shows first. */
static void answer(struct queue_pair *pair)
{
    const uint64_t number = choose_open(pair);
    struct request *request = request_at(pair, number);
    struct ends ends;
    request->status = find_ends(pair, request, &ends);
    if (request->status == IBV_WC_SUCCESS &&
        (make_visible(pair, place_of(ends.peers)) || arrive(pair, coin_flip(pair) ? number : pair->started)))
        return;
    if (request->status == IBV_WC_SUCCESS && ends.own)
        deliver(pair, request, &ends, number);
    request->is_open = false;
    pair->open--;
}

uint64_t now_ns(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static bool has_given_up(struct queue_pair *pair)
{
    const uint64_t now = now_ns();
    if (pair->gives_up_at == 0)
        pair->gives_up_at =
            now + (pair->attributes.retry_cnt + 1U) * ((uint64_t)4096 << pair->attributes.timeout);
    return now >= pair->gives_up_at;
}

/* A step towards completing the oldest request. */
static bool finish(struct queue_pair *pair)
{
    const struct request *request = request_at(pair, pair->completed);
    if (request->is_open) {
        answer(pair);
        return true;
    }
    if ((request->unseen > 0 && make_visible(pair, PEERS_HOST)) || arrive(pair, pair->completed + 1))
        return true;
    if (request->status == IBV_WC_RETRY_EXC_ERR && !has_given_up(pair))
        return false;
    if (request->status != IBV_WC_SUCCESS) {
        pair->qp.state = IBV_QPS_ERR;
        drain_writes(pair);
    }
    complete(pair, request->status);
    return true;
}

static bool must_wait_for_answer(const struct queue_pair *pair, const struct ibv_send_wr *work)
{
    return pair->open > 0 &&
           (work->send_flags & IBV_SEND_FENCE ||
            (work->opcode != IBV_WR_RDMA_WRITE && pair->open >= pair->attributes.max_rd_atomic));
}

bool advance_requests(struct queue_pair *pair)
{
    if (pair->completed == pair->posted)
        return false;
    if (pair->qp.state == IBV_QPS_ERR) {
        complete(pair, IBV_WC_WR_FLUSH_ERR);
        return true;
    }
    if (pair->held_bytes > MOST_HELD_BYTES)
        return make_any_visible(pair);
    const bool has_failed =
        pair->started > pair->completed && request_at(pair, pair->started - 1)->status != IBV_WC_SUCCESS;
    if (pair->started == pair->posted || has_failed)
        return finish(pair);
    if (must_wait_for_answer(pair, &request_at(pair, pair->started)->work))
        answer(pair);
    else
        start(pair);
    return true;
}
