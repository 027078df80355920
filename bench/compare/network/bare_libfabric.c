/* The libfabric baseline: opens an endpoint, and runs a window of fi_write calls. */
#include "bench/compare/network/bare_libfabric.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WINDOW = 128, AT_ONCE = 64 };

struct conn_info {
    char address[256];
    uint64_t key, origin;
};

struct bare {
    int rank;
    char *memory;
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *addresses;
    struct fid_cq *completions;
    struct fid_ep *endpoint;
    struct fid_mr *region;
    struct conn_info conn_infos[2];
    fi_addr_t peer;
    struct fi_context2 contexts[WINDOW];
    void *unused[WINDOW];
    size_t unused_count;
};

#define MUST(call, ...) checked(call(__VA_ARGS__), #call)

static long checked(long code, const char *call)
{
    if (code < 0 && code != -FI_EAGAIN) {
        fprintf(stderr, "libfabric-compare: %s: %s\n", call, fi_strerror((int)-code));
        exit(EXIT_FAILURE);
    }
    return code;
}

static struct fi_info *describe(const char *provider, const char *nic)
{
    struct fi_info *hints = fi_allocinfo();
    struct fi_info *info = NULL;
    if (!hints)
        abort();
    hints->caps = FI_MSG | FI_RMA;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->mr_mode =
        FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
    hints->domain_attr->name = strdup(nic);
    hints->fabric_attr->prov_name = strdup(provider);
    MUST(fi_getinfo, FI_VERSION(1, 17), NULL, NULL, 0, hints, &info);
    fi_freeinfo(hints);
    return info;
}

struct bare *bare_open(ferry_comm *comm, const char *provider, const char *nic, void *memory, size_t bytes)
{
    struct bare *bare = calloc(1, sizeof(*bare));
    struct conn_info own = {.origin = 0};
    if (!bare)
        abort();
    bare->rank = ferry_comm_rank(comm);
    bare->memory = memory;
    bare->info = describe(provider, nic);
    const int demands = bare->info->domain_attr->mr_mode;
    MUST(fi_fabric, bare->info->fabric_attr, &bare->fabric, NULL);
    MUST(fi_domain, bare->fabric, bare->info, &bare->domain, NULL);
    MUST(fi_av_open, bare->domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &bare->addresses, NULL);
    MUST(fi_cq_open, bare->domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &bare->completions,
         NULL);
    MUST(fi_endpoint, bare->domain, bare->info, &bare->endpoint, NULL);
    MUST(fi_ep_bind, bare->endpoint, &bare->addresses->fid, 0);
    MUST(fi_ep_bind, bare->endpoint, &bare->completions->fid, FI_TRANSMIT | FI_RECV);
    MUST(fi_enable, bare->endpoint);
    MUST(fi_mr_reg, bare->domain, memory, bytes, FI_WRITE | FI_READ | FI_SEND | FI_RECV | FI_REMOTE_WRITE, 0,
         1, 0, &bare->region, NULL);
    if (demands & FI_MR_ENDPOINT) {
        MUST(fi_mr_bind, bare->region, &bare->endpoint->fid, 0);
        MUST(fi_mr_enable, bare->region);
    }
    MUST(fi_getname, &bare->endpoint->fid, own.address, &(size_t){sizeof(own.address)});
    own.key = fi_mr_key(bare->region);
    own.origin = demands & FI_MR_VIRT_ADDR ? (uintptr_t)memory : 0;
    checked(ferry_allgather(comm, &own, bare->conn_infos, sizeof(own)) == FERRY_OK ? 0 : -FI_EIO,
            "ferry_allgather");
    MUST(fi_av_insert, bare->addresses, bare->conn_infos[1 - bare->rank].address, 1, &bare->peer, 0, NULL);
    for (; bare->unused_count < WINDOW; bare->unused_count++)
        bare->unused[bare->unused_count] = &bare->contexts[bare->unused_count];
    return bare;
}

void bare_close(struct bare *bare)
{
    struct fid *objects[] = {&bare->region->fid,    &bare->endpoint->fid, &bare->completions->fid,
                             &bare->addresses->fid, &bare->domain->fid,   &bare->fabric->fid};
    for (size_t i = 0; i < sizeof(objects) / sizeof(objects[0]); i++)
        MUST(fi_close, objects[i]);
    fi_freeinfo(bare->info);
    free(bare);
}

static void reap(struct bare *bare)
{
    struct fi_cq_entry entries[AT_ONCE];
    const long count = MUST(fi_cq_read, bare->completions, entries, AT_ONCE);
    for (long i = 0; i < count; i++)
        bare->unused[bare->unused_count++] = entries[i].op_context;
}

static void drain(struct bare *bare)
{
    while (bare->unused_count < WINDOW)
        reap(bare);
}

/* An empty message behind the writes ends the target's polling. */
static void finish(struct bare *bare)
{
    const struct fi_msg message = {.addr = bare->peer, .context = bare->unused[--bare->unused_count]};
    while (bare->rank == 0 ? MUST(fi_sendmsg, bare->endpoint, &message, FI_COMPLETION)
                           : MUST(fi_recvmsg, bare->endpoint, &message, FI_COMPLETION))
        reap(bare);
    drain(bare);
}

void bare_write(void *context, struct writes writes)
{
    struct bare *bare = context;
    const struct conn_info *peers = &bare->conn_infos[1];
    void *descriptor = fi_mr_desc(bare->region);
    for (uint64_t n = 0; n < writes.count && bare->rank == 0;) {
        const uint64_t slot = n & (writes.slots - 1);
        if (bare->unused_count > 0 &&
            MUST(fi_write, bare->endpoint, bare->memory + slot * writes.bytes, writes.bytes, descriptor,
                 bare->peer, peers->origin + destination_of(writes, slot), peers->key,
                 bare->unused[bare->unused_count - 1]) == 0) {
            bare->unused_count--;
            n++;
        } else {
            reap(bare);
        }
    }
    drain(bare);
    finish(bare);
}
