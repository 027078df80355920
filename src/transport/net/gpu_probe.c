#include "transport/net/gpu_probe.h"

/* The transfers stay within the node, but a provider may first have to connect to itself. */
#define PROOF_NS (5 * FERRY_SECOND)
#define POLL_NS (20 * FERRY_US)

int ferry_gpu_probe_pause(const struct ferry_gpu_prober *prober)
{
    if (ferry_expired(prober->deadline))
        return ferry_fail(FERRY_ERR_TIMEOUT, "a transfer has not completed");
    ferry_sleep(POLL_NS);
    return FERRY_OK;
}

static int read_pattern(const struct ferry_gpu_prober *prober)
{
    *prober->word = 0;
    const int status =
        prober->transfer(prober, false, offsetof(struct ferry_gpu_probe, pattern), sizeof(uint64_t));
    if (status == FERRY_OK && *prober->word != FERRY_GPU_PROBE_PATTERN)
        return ferry_fail(FERRY_ERR_SYSTEM, "a read has brought other bytes than the GPU holds");
    return status;
}

/* An earlier proof may have left any value there. */
static int change_mark(const struct ferry_gpu_prober *prober, size_t offset)
{
    unsigned char *byte = (unsigned char *)prober->word;
    int status = prober->transfer(prober, false, offset, 1);
    if (status != FERRY_OK)
        return status;
    const unsigned char mark = ++*byte;
    status = prober->transfer(prober, true, offset, 1);
    if (status != FERRY_OK)
        return status;
    --*byte;
    status = prober->transfer(prober, false, offset, 1);
    if (status == FERRY_OK && *byte != mark)
        return ferry_fail(FERRY_ERR_SYSTEM, "a write has not arrived");
    return status;
}

int ferry_gpu_probe_run(const struct ferry_transport_host *host, struct ferry_gpu_prober *prober)
{
    prober->deadline = ferry_deadline(PROOF_NS);
    int status = read_pattern(prober);
    if (status == FERRY_OK)
        status = change_mark(prober, offsetof(struct ferry_gpu_probe, marks) + host->iface);
    if (status == FERRY_OK)
        return FERRY_OK;
    status = ferry_fail(FERRY_ERR_UNSUPPORTED, "%s registers GPU memory, but does not reach it: %s",
                        prober->nic, ferry_last_error());
    ferry_log(FERRY_LOG_WARN, "%s; check the IOMMU and PCIe's ACS", ferry_last_error());
    return status;
}
