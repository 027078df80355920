#include "core/comm/addresses.h"

#include <stdlib.h>
#include <string.h>

#include "base/interface.h"
#include "core/bootstrap/allgather.h"

/* If a probe is too short, the ranks only keep listeners that they do not need. */
#define PROBE_NS FERRY_SECOND

static bool are_on_one_node(const ferry_comm *comm, int one, int other)
{
    return ferry_token_equal(comm->peer_infos[one].locality.node, comm->peer_infos[other].locality.node);
}

/* The lowest rank that is not on rank 0's node, or the size. */
static int first_remote_rank(const ferry_comm *comm)
{
    int rank = 1;
    while (rank < comm->size && are_on_one_node(comm, 0, rank))
        rank++;
    return rank;
}

void ferry_addresses_learn(ferry_comm *comm, struct ferry_oob *rendezvous)
{
    const int peer = comm->rank == 0 ? first_remote_rank(comm) : 0;
    if (peer < comm->size)
        ferry_oob_socket_ends(rendezvous, peer, &comm->lifecycle->proven, NULL);
}

static int name_interface(const struct ferry_address_list *addresses, ferry_rank_info *info)
{
    const struct ferry_address first = ferry_address_list_at(addresses, 0);
    memset(info->nic, 0, sizeof(info->nic));
    return ferry_interface_of(&first, info->nic, sizeof(info->nic));
}

/* The ranks of a split or a shrink have reached each other before, so they need no other addresses. */
static bool inherit(const ferry_comm *comm, const ferry_comm *parent, struct ferry_address_list *addresses)
{
    if (!parent || strcmp(parent->options.socket_ifname, comm->options.socket_ifname) != 0 ||
        comm->lifecycle->proven.length > 0)
        return false;
    const struct ferry_address_list *theirs = &parent->peer_infos[parent->rank].network_addresses;
    for (int index = 0; index < ferry_address_list_count(theirs); index++)
        ferry_address_list_add(addresses, ferry_address_with_port(ferry_address_list_at(theirs, index), 0));
    return ferry_address_list_count(addresses) > 0;
}

int ferry_addresses_listen(ferry_comm *comm, const ferry_comm *parent)
{
    struct ferry_peer_info *self = &comm->peer_infos[comm->rank];
    struct ferry_address_list *addresses = &self->network_addresses;
    int status =
        inherit(comm, parent, addresses)
            ? FERRY_OK
            : ferry_interface_addresses(comm->options.socket_ifname, &comm->lifecycle->proven, addresses);
    if (status == FERRY_OK)
        status = ferry_listeners_open(&comm->lifecycle->listeners, addresses);
    return status == FERRY_OK ? name_interface(addresses, &self->info) : status;
}

struct ferry_address_list ferry_addresses_of(const ferry_comm *comm, int peer)
{
    const struct ferry_peer_info *peer_info = &comm->peer_infos[peer];
    return are_on_one_node(comm, comm->rank, peer) ? ferry_address_list_of(peer_info->local_address)
                                                   : peer_info->network_addresses;
}

/* ---- Settling on a network ---- */

/* Of a rank's socket to rank 0: where its two ends are in the two ranks' lists, or -1. */
struct way {
    int8_t own, rank_0s;
};

struct verdict {
    uint8_t reaches_next;
    char nic[sizeof(((ferry_rank_info *)NULL)->nic)];
};

static bool has_choices(const ferry_comm *comm)
{
    for (int rank = 0; rank < comm->size; rank++)
        if (ferry_address_list_count(&comm->peer_infos[rank].network_addresses) > 1)
            return true;
    return false;
}

static struct way find_way(const ferry_comm *comm)
{
    struct ferry_address own;
    struct ferry_address remote;
    ferry_oob_socket_ends(comm->oob, 0, &own, &remote);
    return (struct way){
        (int8_t)ferry_address_list_find(&comm->peer_infos[comm->rank].network_addresses, &own),
        (int8_t)ferry_address_list_find(&comm->peer_infos[0].network_addresses, &remote)};
}

/* Puts each rank's proven address first. Returns whether all have come to rank 0 at the same address. */
static bool prefer_proven(ferry_comm *comm, const struct way *ways)
{
    const int8_t usual = ways[first_remote_rank(comm) % comm->size].rank_0s;
    const struct ferry_address of_rank_0 =
        ferry_address_list_at(&comm->peer_infos[0].network_addresses, usual);
    bool is_the_same = true;
    for (int rank = 0; rank < comm->size; rank++) {
        struct ferry_address_list *addresses = &comm->peer_infos[rank].network_addresses;
        const bool is_beside_rank_0 = are_on_one_node(comm, 0, rank);
        is_the_same &= is_beside_rank_0 || ways[rank].rank_0s == usual;
        ferry_address_list_prefer(addresses, is_beside_rank_0 ? ferry_address_list_find(addresses, &of_rank_0)
                                                              : ways[rank].own);
    }
    return is_the_same;
}

/* The probes make a ring through all nodes, so they cross any border between two networks. */
static bool reaches_next(const ferry_comm *comm)
{
    const int next = (comm->rank + 1) % comm->size;
    const struct ferry_address address = ferry_address_list_at(&comm->peer_infos[next].network_addresses, 0);
    int fd = -1;
    if (are_on_one_node(comm, comm->rank, next))
        return true;
    const int status =
        ferry_socket_connect(&address, ferry_deadline(MIN(PROBE_NS, comm->timeout_ns / 4)), &fd);
    ferry_close(&fd);
    return status == FERRY_OK;
}

static void apply(ferry_comm *comm, const struct verdict *verdicts)
{
    bool is_one_network = true;
    for (int rank = 0; rank < comm->size; rank++)
        is_one_network &= verdicts[rank].reaches_next != 0;
    for (int rank = 0; rank < comm->size; rank++) {
        struct ferry_peer_info *peer_info = &comm->peer_infos[rank];
        if (is_one_network)
            peer_info->network_addresses =
                ferry_address_list_of(ferry_address_list_at(&peer_info->network_addresses, 0));
        memcpy(peer_info->info.nic, verdicts[rank].nic, sizeof(verdicts[rank].nic) - 1);
        ferry_oob_set_addresses(comm->oob, rank, ferry_addresses_of(comm, rank));
    }
    if (is_one_network)
        ferry_oob_listen_only_at(comm->oob, &comm->peer_infos[comm->rank].network_addresses);
    else if (comm->rank == 0)
        ferry_log(FERRY_LOG_INFO,
                  "no one network joins all nodes, so the ranks keep listening at all their addresses");
}

int ferry_addresses_settle(ferry_comm *comm, int status, bool *has_agreed)
{
    struct ferry_peer_info *self = &comm->peer_infos[comm->rank];
    *has_agreed = has_choices(comm);
    if (!*has_agreed)
        return status;
    /* A rank that cannot reach rank 0 cannot tell it so either. */
    const int reached = comm->rank > 0 && status == FERRY_OK
                            ? ferry_oob_reach(comm->oob, 0, ferry_deadline(comm->timeout_ns))
                            : FERRY_OK;
    if (reached == FERRY_ERR_TIMEOUT)
        return reached;
    void *all = calloc((size_t)comm->size, sizeof(struct verdict));
    if (!all)
        return ferry_oob_allgather(comm->oob, ferry_fail_memory("a communicator"), NULL, NULL, 0);
    const struct way way = find_way(comm);
    status = ferry_oob_allgather(comm->oob, status == FERRY_OK ? reached : status, &way, all, sizeof(way));
    if (status == FERRY_OK) {
        struct verdict verdict = {.reaches_next = prefer_proven(comm, all) && reaches_next(comm)};
        status = name_interface(&self->network_addresses, &self->info);
        memcpy(verdict.nic, self->info.nic, sizeof(verdict.nic));
        status = ferry_oob_allgather(comm->oob, status, &verdict, all, sizeof(verdict));
    }
    if (status == FERRY_OK)
        apply(comm, all);
    free(all);
    return status;
}
