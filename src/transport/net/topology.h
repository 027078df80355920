/* Which NIC is near which GPU, from sysfs. */
#ifndef FERRY_TRANSPORT_NET_TOPOLOGY_H
#define FERRY_TRANSPORT_NET_TOPOLOGY_H

#include <stdbool.h>

#include <ferry/ferry.h>

enum { FERRY_MAX_NICS = 128 };

struct ferry_nic_params {
    const char *sysfs;   /* "/sys" */
    const char *gpu_pci; /* empty without a GPU */
    unsigned local_rank;
    unsigned nic_index;
    bool includes_far_nics; /* `nic_index` goes on to the others after the nearest */
};

/*
 * The index of one of 1 to FERRY_MAX_NICS RDMA or Slingshot devices, or a failure. A device may be listed
 * once for each port. All processes of a node work out the same shares, whichever GPUs they can see.
 */
int ferry_nic_nearest(const struct ferry_nic_params *params, const char *const *devices, unsigned count);

enum ferry_distance ferry_nic_distance(const struct ferry_nic_params *params, const char *device);

/* Fails if the device is too far from the GPU to be given GPU memory. The flag is ferry_gpu_rdma's. */
int ferry_nic_check_distance(const struct ferry_nic_params *params, const char *device,
                             const ferry_options *options, bool is_gpu_coherent);

/*
 * The speed up to which a node's ports are better left unused: half that of the best. It is 0 if those ports
 * carry more than the others together, since they are then the job's network.
 */
uint64_t ferry_nic_slow_speed(const uint64_t *speeds, unsigned count);

/* The parameters for a rank's transport. */
#define FERRY_NIC_PARAMS(host, includes_far)                                                   \
    (&(struct ferry_nic_params){"/sys", (host)->gpu_pci, (unsigned)MAX((host)->local_rank, 0), \
                                (host)->nic_index,                                             \
                                (includes_far) && (host)->options->nic_count != FERRY_AUTO})

#endif
