/* The one libfabric endpoint of a context, the objects around it, and its registered memory. */
#ifndef FERRY_TRANSPORT_NET_OFI_ENDPOINT_H
#define FERRY_TRANSPORT_NET_OFI_ENDPOINT_H

#include "transport/net/ofi/library.h"

enum { FERRY_OFI_ADDRESS_BYTES = 256 };

/* A later library than the headers may take its structs to be longer. */
enum { FERRY_OFI_ROOM_TO_GROW = 256 };

struct ferry_ofi_mr {
    struct fid_mr *handle; /* NULL if it needs no registration, or has lost it */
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
    int events;            /* the completion queue's descriptor, or -1 if it has to be polled */
    char address[FERRY_OFI_ADDRESS_BYTES];
    size_t address_bytes;
    struct ferry_ofi_mr *mrs;
    unsigned polls, warnings;
};

/* Takes over `info`. After a failure too, the endpoint has to be closed. */
int ferry_ofi_endpoint_open(struct ferry_ofi_endpoint *endpoint, struct fi_info *info,
                            enum ferry_ofi_gpu_use gpu_use);

/* From now on nothing arrives, and no request completes. */
void ferry_ofi_endpoint_shut(struct ferry_ofi_endpoint *endpoint);

/* Its memory has been deregistered. */
void ferry_ofi_endpoint_close(struct ferry_ofi_endpoint *endpoint);

/* `gpu` is FERRY_NONE for host memory. For local `access`, it registers only if the provider needs it. */
int ferry_ofi_register(struct ferry_ofi_endpoint *endpoint, void *base, size_t bytes, uint64_t access,
                       int gpu, struct ferry_ofi_mr *mr);
void ferry_ofi_deregister(struct ferry_ofi_mr *mr);

#endif
