/* What the networks share about a node's NICs. topology.h has their distances. */
#ifndef FERRY_TRANSPORT_NET_NICS_H
#define FERRY_TRANSPORT_NET_NICS_H

#include "transport/transport.h"

/* Fails unless the node has an InfiniBand, RoCE, EFA or Slingshot device. It fits `check_default`. */
int ferry_check_rdma_devices(void);

/* Finds such a device that has an active port. Slingshot does not tell, so its devices always count. */
bool ferry_find_working_rdma_device(char *name, size_t capacity);

enum { FERRY_MAX_NICS_OF_A_RANK = 8 };

/*
 * What FERRY_NIC_COUNT=auto means: how many of the ports that this rank would choose among are nearest to the
 * GPU. It is 1 without a GPU or a port.
 */
unsigned ferry_count_nearest_nics(const char *sysfs, const char *gpu_pci, const ferry_options *options);

/* Whether FERRY_NIC, or else FERRY_IB_HCA, lets this rank use a port such as "mlx5_0:1". */
bool ferry_port_is_allowed(const ferry_options *options, const char *port);

/* The NIC that a channel has named, or else this rank's entry of a list. False if there is neither. */
bool ferry_pick_nic(const struct ferry_transport_host *host, const char *list, char *name, size_t capacity);

#endif
