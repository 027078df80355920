/*
 * Proving that a NIC reaches the GPU's memory. A registration does not show that: an IOMMU or a root complex
 * may still refuse the NIC's accesses, drop them or send them elsewhere.
 */
#ifndef FERRY_TRANSPORT_NET_GPU_PROBE_H
#define FERRY_TRANSPORT_NET_GPU_PROBE_H

#include "transport/transport.h"

/* GPU memory of Ferry's own. It is filled when the communicator starts, so that a proof needs no copy. */
struct ferry_gpu_probe {
    uint64_t pattern;        /* FERRY_GPU_PROBE_PATTERN */
    unsigned char marks[56]; /* one for each iface to write */
};

#define FERRY_GPU_PROBE_PATTERN 0x6a09e667f3bcc908U

/* How a network moves up to 8 bytes between `word` and the probe, on a path that no link uses. */
struct ferry_gpu_prober {
    const char *nic;
    uint64_t *word; /* in host memory */
    int (*transfer)(const struct ferry_gpu_prober *prober, bool writes, size_t offset, size_t bytes);
    uint64_t deadline; /* ferry_gpu_probe_run() sets it */
};

/* Reads the pattern, and then writes one byte and reads it back. A failure is logged, too. */
int ferry_gpu_probe_run(const struct ferry_transport_host *host, struct ferry_gpu_prober *prober);

/* For a transfer that is not complete yet: pauses, or fails at the deadline. */
int ferry_gpu_probe_pause(const struct ferry_gpu_prober *prober);

#endif
