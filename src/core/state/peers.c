#include "core/state/comm.h"

bool ferry_is_added_peer(const ferry_comm *comm, int peer)
{
    return peer >= comm->size;
}

bool ferry_is_on_this_node(const ferry_comm *comm, int peer)
{
    return ferry_token_equal(comm->peer_infos[peer].locality.node,
                             comm->peer_infos[comm->rank].locality.node);
}

bool ferry_peer_is_present(const ferry_comm *comm, int peer)
{
    return !ferry_is_added_peer(comm, peer) || comm->peers[peer].added_state == FERRY_ADDED_PEER_PRESENT;
}

int ferry_fail_peer_gone(const ferry_comm *comm, int peer)
{
    return ferry_fail(FERRY_ERR_PEER_GONE, "rank %d has %s", peer,
                      ferry_is_added_peer(comm, peer) ? "exited, aborted or dropped this rank"
                                                      : "exited or aborted");
}

int ferry_added_peer_of_mac(ferry_comm *comm, const void *data, size_t bytes, struct ferry_token mac)
{
    int found = FERRY_NONE;
    pthread_mutex_lock(&comm->adding);
    for (int peer = comm->size; peer < comm->peer_count && found == FERRY_NONE; peer++)
        if (ferry_peer_is_present(comm, peer) &&
            ferry_token_equal(mac, ferry_token_mac(comm->peers[peer].secret, data, bytes)))
            found = peer;
    pthread_mutex_unlock(&comm->adding);
    return found;
}
