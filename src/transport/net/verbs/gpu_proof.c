/* The proof of GPUDirect, over a queue pair that is connected to itself. A failure ends only that one. */
#include <errno.h>

#include "transport/net/gpu_probe.h"
#include "transport/net/verbs/queue_pair.h"

struct loop {
    struct ferry_gpu_prober prober; /* first, so that a transfer leads back here */
    const struct ferry_verbs_nic *nic;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ferry_gpu_probe *probe;
    uint32_t rkey;
};

static int transfer(const struct ferry_gpu_prober *prober, bool writes, size_t offset, size_t bytes)
{
    const struct loop *loop = (const struct loop *)prober;
    struct ibv_sge piece = {(uintptr_t)prober->word, (uint32_t)bytes, loop->nic->scratch_mr->lkey};
    struct ibv_send_wr request = {.sg_list = &piece,
                                  .num_sge = 1,
                                  .opcode = writes ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ,
                                  .send_flags = IBV_SEND_SIGNALED,
                                  .wr.rdma = {(uintptr_t)loop->probe + offset, loop->rkey}};
    struct ibv_send_wr *refused = NULL;
    struct ibv_wc completion;
    int status = FERRY_OK;
    for (int error = ENOMEM; status == FERRY_OK; status = ferry_gpu_probe_pause(prober)) {
        error = error == ENOMEM ? ibv_post_send(loop->qp, &request, &refused) : 0;
        const int count = ibv_poll_cq(loop->cq, 1, &completion);
        if (count < 0 || (error != 0 && error != ENOMEM))
            return ferry_ibv_fail(prober->nic, "make a transfer", count < 0 ? EIO : error);
        if (count > 0 && completion.status != IBV_WC_SUCCESS)
            return ferry_fail(FERRY_ERR_SYSTEM, "a %s ended with \"%s\"", writes ? "write" : "read",
                              ferry_ibv.wc_status_str(completion.status));
        if (count > 0)
            break;
    }
    return status;
}

static int connect_loop(struct loop *loop)
{
    const struct ferry_verbs_nic *nic = loop->nic;
    struct ferry_verbs_conn_info own;
    uint32_t inline_bytes = 0;
    loop->cq = ferry_ibv.create_cq(nic->context, 1, NULL, NULL, 0);
    if (!loop->cq)
        return ferry_ibv_fail(nic->port.name, "make a completion queue", errno);
    int status = ferry_verbs_create_qp(nic, loop->cq, 0, &loop->qp, &inline_bytes);
    if (status != FERRY_OK)
        return status;
    ferry_verbs_write_conn_info(nic, loop->qp, &own);
    status = ferry_verbs_connect_qp(nic, loop->qp, own.first_psn, &own, FERRY_NONE);
    return status < 0 ? status : FERRY_OK;
}

int ferry_verbs_prove_gpu_direct(const struct ferry_verbs_nic *nic, const struct ferry_transport_host *host,
                                 const struct ibv_mr *probe_mr)
{
    struct loop loop = {{nic->port.name, &nic->scratch->sink, transfer, 0},
                        nic,
                        .probe = host->gpu_probe,
                        .rkey = probe_mr->rkey};
    int status = connect_loop(&loop);
    if (status == FERRY_OK)
        status = ferry_gpu_probe_run(host, &loop.prober);
    if (loop.qp)
        ferry_ibv.destroy_qp(loop.qp);
    if (loop.cq)
        ferry_ibv.destroy_cq(loop.cq);
    return status;
}
