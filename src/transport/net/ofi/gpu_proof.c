/* The proof of GPUDirect, by RMA from a new endpoint to itself. Nothing else is posted to it yet. */
#include <stdlib.h>

#include "transport/net/gpu_probe.h"
#include "transport/net/ofi/ctx.h"

struct loop {
    struct ferry_gpu_prober prober; /* first, so that a transfer leads back here */
    const struct ferry_ofi_endpoint *endpoint;
    fi_addr_t self;
    struct ferry_ofi_mr word_mr, probe_mr;
    uint64_t probe_address; /* as RMA names it */
    struct fi_context2 *context;
};

static long post(const struct loop *loop, bool writes, size_t offset, size_t bytes)
{
    void *descriptor = loop->word_mr.descriptor;
    const struct iovec local = {loop->prober.word, bytes};
    const struct fi_rma_iov remote = {loop->probe_address + offset, bytes, loop->probe_mr.key};
    const struct fi_msg_rma message = {.msg_iov = &local,
                                       .desc = &descriptor,
                                       .iov_count = 1,
                                       .addr = loop->self,
                                       .rma_iov = &remote,
                                       .rma_iov_count = 1,
                                       .context = loop->context};
    const uint64_t flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
    return writes ? fi_writemsg(loop->endpoint->handle, &message, flags)
                  : fi_readmsg(loop->endpoint->handle, &message, flags);
}

static long read_failure(const struct ferry_ofi_endpoint *endpoint)
{
    union {
        struct fi_cq_err_entry entry;
        char room[FERRY_OFI_ROOM_TO_GROW];
    } failure = {.room = ""};
    const bool is_known = fi_cq_readerr(endpoint->cq, &failure.entry, 0) > 0 && failure.entry.err != 0;
    return is_known ? -labs(failure.entry.err) : -FI_EOTHER;
}

static int transfer(const struct ferry_gpu_prober *prober, bool writes, size_t offset, size_t bytes)
{
    const struct loop *loop = (const struct loop *)prober;
    struct fi_cq_msg_entry entry;
    int status = FERRY_OK;
    for (long posted = -FI_EAGAIN; status == FERRY_OK; status = ferry_gpu_probe_pause(prober)) {
        posted = posted == -FI_EAGAIN ? post(loop, writes, offset, bytes) : 0;
        const long count =
            posted == 0 || posted == -FI_EAGAIN ? fi_cq_read(loop->endpoint->cq, &entry, 1) : posted;
        if (count > 0)
            break;
        if (count < 0 && count != -FI_EAGAIN)
            return ferry_fail(
                FERRY_ERR_SYSTEM, "a %s ended with \"%s\"", writes ? "write" : "read",
                ferry_fi.strerror((int)-(count == -FI_EAVAIL ? read_failure(loop->endpoint) : count)));
    }
    return status;
}

static int prepare(struct ferry_ofi_endpoint *endpoint, const struct ferry_transport_host *host,
                   struct loop *loop)
{
    const int count = fi_av_insert(endpoint->av, endpoint->address, 1, &loop->self, 0, NULL);
    if (count != 1)
        return ferry_ofi_fail(endpoint->provider, count < 0 ? count : -FI_EADDRNOTAVAIL,
                              "cannot take its own address on %s", endpoint->nic);
    if (endpoint->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR)
        loop->probe_address = (uintptr_t)host->gpu_probe;
    const int status = ferry_ofi_register(endpoint, loop->prober.word, sizeof(uint64_t), FI_READ | FI_WRITE,
                                          FERRY_NONE, &loop->word_mr);
    if (status != FERRY_OK)
        return status;
    return ferry_ofi_register(endpoint, host->gpu_probe, sizeof(*host->gpu_probe),
                              FI_REMOTE_READ | FI_REMOTE_WRITE, host->gpu, &loop->probe_mr);
}

/* Its own address stays in the vector, since EFA would lose count of the messages to it. */
int ferry_ofi_prove_gpu_direct(struct ferry_ofi_endpoint *endpoint, const struct ferry_transport_host *host)
{
    struct ferry_error error = {FERRY_OK, ""};
    struct fi_context2 context;
    uint64_t word = 0;
    struct loop loop = {{endpoint->nic, &word, transfer, 0}, endpoint, .context = &context};
    const int status = prepare(endpoint, host, &loop);
    ferry_error_keep(&error, status == FERRY_OK ? ferry_gpu_probe_run(host, &loop.prober) : status);
    /* Nothing else takes back a transfer that has not completed. */
    if (error.status != FERRY_OK)
        ferry_ofi_endpoint_shut(endpoint);
    ferry_ofi_deregister(&loop.probe_mr);
    ferry_ofi_deregister(&loop.word_mr);
    return ferry_error_raise(&error);
}
