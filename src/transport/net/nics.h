/* What the networks share about a node's NICs, apart from their distances. */
#ifndef FERRY_TRANSPORT_NET_NICS_H
#define FERRY_TRANSPORT_NET_NICS_H

#include "transport/transport.h"

/* Fails unless the node has an InfiniBand, RoCE, EFA or Slingshot device. It fits `check_default`. */
int ferry_check_rdma_devices(void);

/* Finds such a device that has an active port. Slingshot does not tell, so its devices always count. */
bool ferry_find_working_rdma_device(char *name, size_t capacity);

/* The NIC that a channel has named, or else this rank's entry of a list. False if there is neither. */
bool ferry_pick_nic(const struct ferry_transport_host *host, const char *list, char *name, size_t capacity);

#endif
