/* Which of a cuda_ipc connection's copies go by the list kernel. The proxy and the copy thread both ask. */
#ifndef FERRY_TRANSPORT_MAPPED_COPY_POLICY_H
#define FERRY_TRANSPORT_MAPPED_COPY_POLICY_H

#include "transport/transport.h"

/* What goes by the list kernel, besides adds to GPU memory. */
enum ferry_kernel_use {
    FERRY_KERNEL_FOR_NOTHING,
    FERRY_KERNEL_WITHIN_GPU, /* only what would take an SM anyway */
    FERRY_KERNEL_FOR_ALL,
};

/* Whether a connection's copies use the copy engine or the list kernel. */
struct ferry_copy_policy {
    bool same_gpu, own_context;
    uint8_t kernel_use;
};

/* The kind of memory at one end of an op. */
struct ferry_end {
    uint8_t reach, type;
};

static inline struct ferry_end ferry_end_of(const struct ferry_memory *memory)
{
    return (struct ferry_end){(uint8_t)memory->reach, memory->type};
}

/* Kernels and stores reach their own context's memory, and memory of no context. Driver copies reach all. */
static inline bool ferry_context_reaches(bool own_context, uint8_t type)
{
    return !own_context || type == FERRY_TYPE_SHARED || type == FERRY_TYPE_VMM || type == FERRY_TYPE_POOLED;
}

static inline bool ferry_kernel_reaches(struct ferry_copy_policy policy, struct ferry_end end)
{
    return (end.reach == FERRY_REACH_GPU || end.reach == FERRY_REACH_PINNED) &&
           ferry_context_reaches(policy.own_context, end.type);
}

/* Whether a copy goes into a list, unless it is long. */
static inline bool ferry_goes_by_kernel(struct ferry_copy_policy policy, struct ferry_end to,
                                        struct ferry_end from)
{
    return (to.reach == FERRY_REACH_GPU || from.reach == FERRY_REACH_GPU) &&
           ferry_kernel_reaches(policy, to) && ferry_kernel_reaches(policy, from) &&
           (policy.kernel_use == FERRY_KERNEL_FOR_ALL ||
            (policy.kernel_use == FERRY_KERNEL_WITHIN_GPU && to.reach == from.reach));
}

#endif
