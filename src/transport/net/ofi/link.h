/* Links: the handshake, and the proxy's side of the data path. The calls are those of the two tables. */
#ifndef FERRY_TRANSPORT_NET_OFI_LINK_H
#define FERRY_TRANSPORT_NET_OFI_LINK_H

#include "transport/net/network.h"

int ferry_ofi_connect(void *state, const struct ferry_locality *here, const struct ferry_locality *there,
                      struct ferry_link **link);
void ferry_ofi_disconnect(struct ferry_link *link);

int ferry_ofi_greet(struct ferry_link *link, struct ferry_blob *greeting);
int ferry_ofi_accept(void *state, int peer, const struct ferry_blob *greeting, struct ferry_blob *answer,
                     void **passive_ep);
int ferry_ofi_establish(struct ferry_link *link, const struct ferry_blob *answer,
                        const struct ferry_wait_limit *limit);
void ferry_ofi_dismiss(void *state, void *passive_ep, bool by_force);
void ferry_ofi_abort_link(struct ferry_link *link);

int ferry_ofi_attach(struct ferry_link *link, const struct ferry_blob *blob, struct ferry_memory *memory);
void ferry_ofi_detach(struct ferry_link *link, void *key);

int ferry_ofi_submit(struct ferry_link *link, struct ferry_op *op);
bool ferry_ofi_progress(struct ferry_link *link, struct ferry_op_queue *completed);

#endif
