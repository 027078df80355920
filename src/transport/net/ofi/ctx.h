/* The state of the libfabric back end, and what its files call in each other. */
#ifndef FERRY_TRANSPORT_NET_OFI_CTX_H
#define FERRY_TRANSPORT_NET_OFI_CTX_H

#include "transport/net/am/backend.h"
#include "transport/net/ofi/endpoint.h"
#include "transport/net/ofi/provider.h"

/* The most that ofi_rxm sends without a rendezvous. */
enum { FERRY_OFI_MESSAGE_BYTES = 16 << 10 };

enum { FERRY_OFI_RX_BUFS = 32, FERRY_OFI_TX_BUFS = 256 };

struct ferry_ofi_ctx {
    struct ferry_am_ctx am;
    struct ferry_ofi_endpoint endpoint;

    /* The receive buffers, and then the send buffers for headers that the provider cannot inject. */
    struct ferry_ofi_buf {
        struct fi_context2 context;
        char *data;
        struct ferry_ofi_buf *next;
    } bufs[FERRY_OFI_RX_BUFS + FERRY_OFI_TX_BUFS], *unposted_rx, *unposted_tx;
    char *buf_memory;
    struct ferry_ofi_mr buf_mr;
};

/* An entry of the address vector. */
struct ferry_ofi_ep {
    struct ferry_am_ep am;
    fi_addr_t handle;
};

/* What a peer needs for RMA to registered memory. */
struct ferry_ofi_rkey {
    uint64_t key;
    uint64_t origin; /* the address in the owner's process that RMA calls 0 */
};

/* ---- search.c ---- */

/* Opens the endpoint of the best provider that works, or of `only` unless that is NULL. */
int ferry_ofi_open_best(struct ferry_ofi_ctx *ofi, const char *only);
void ferry_ofi_close(struct ferry_am_ctx *ctx);

/* ---- gpu_proof.c ---- */

/* Fails unless the new endpoint can read and write the host's `gpu_probe`, and then leaves it shut. */
int ferry_ofi_prove_gpu_direct(struct ferry_ofi_endpoint *endpoint, const struct ferry_transport_host *host);

/* ---- data_path.c ---- */

int ferry_ofi_create_bufs(struct ferry_ofi_ctx *ofi);
bool ferry_ofi_progress(struct ferry_progress_thread *thread);
uint64_t ferry_ofi_arm(struct ferry_progress_thread *thread);
int ferry_ofi_send(struct ferry_am_ep *ep, const struct ferry_am_header *header,
                   struct ferry_am_segment payload, struct ferry_am_request *request);
int ferry_ofi_rma(struct ferry_am_ep *ep, const struct ferry_am_rma *rma, struct ferry_am_request *request);

#endif
