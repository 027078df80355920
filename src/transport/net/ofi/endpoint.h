/*
 * An iface's one endpoint, with the objects around it and its completions. Only the iface's worker calls
 * libfabric, so all of this is for that thread.
 */
#ifndef FERRY_TRANSPORT_NET_OFI_ENDPOINT_H
#define FERRY_TRANSPORT_NET_OFI_ENDPOINT_H

#include "transport/net/ofi/library.h"

enum { FERRY_OFI_ADDRESS_BYTES = 256 };

struct ferry_ofi_address {
    uint64_t bytes;
    char data[FERRY_OFI_ADDRESS_BYTES];
};

/* The context of an operation. The provider has it until `end` is called, or the endpoint is closed. */
struct ferry_ofi_request {
    struct fi_context2 context;
    /* `bytes` have been received. Unless `code` is 0, `words` has the provider's own for it, or is empty. */
    void (*end)(struct ferry_ofi_request *request, size_t bytes, long code, const char *words);
};

/* Registered memory. */
struct ferry_ofi_mr {
    struct fid_mr *handle; /* NULL if there is no need, or no more */
    void *descriptor;
    uint64_t key;
    struct ferry_ofi_mr *next, **place;
};

enum ferry_ofi_gpu_use {
    FERRY_OFI_NO_GPU,
    FERRY_OFI_GPU_BY_NIC,      /* the provider has promised to make no CUDA call */
    FERRY_OFI_GPU_BY_ANY_MEANS /* it may copy by the driver, and so be held up */
};

struct ferry_ofi_endpoint {
    struct fi_info *info;
    const char *provider, *nic; /* in `info` */
    enum ferry_ofi_gpu_use gpu_use;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_eq *eq;     /* or NULL */
    struct fid_ep *handle; /* NULL once it is shut */
    int events;            /* the completions' descriptor, or -1 if they have to be polled */
    struct ferry_ofi_address address;
    struct ferry_ofi_mr *mrs;
    unsigned polls, warnings;
};

/* Takes over `info`. After a failure too, the endpoint has to be closed. */
int ferry_ofi_endpoint_open(struct ferry_ofi_endpoint *endpoint, struct fi_info *info,
                            enum ferry_ofi_gpu_use gpu_use);

/* From now on nothing lands, and no request ends. */
void ferry_ofi_endpoint_shut(struct ferry_ofi_endpoint *endpoint);

/* Its regions have been deregistered. */
void ferry_ofi_endpoint_close(struct ferry_ofi_endpoint *endpoint);

/* Lets the provider work, and ends requests. Returns whether any ended. */
bool ferry_ofi_endpoint_poll(struct ferry_ofi_endpoint *endpoint);

/* Logs one of the first few failures that no link can be blamed for. */
void ferry_ofi_endpoint_warn(struct ferry_ofi_endpoint *endpoint, long code, const char *what);

/* `gpu` is FERRY_NONE for host memory. For local `access`, it registers only if the provider needs it. */
int ferry_ofi_register(struct ferry_ofi_endpoint *endpoint, void *base, size_t bytes, uint64_t access,
                       int gpu, struct ferry_ofi_mr *mr);
void ferry_ofi_deregister(struct ferry_ofi_mr *mr);

#endif
