/* Wire-up of a network link, which goes one way: from the poster to a passive endpoint at the peer. */
#ifndef FERRY_CORE_CONNECTION_WIREUP_H
#define FERRY_CORE_CONNECTION_WIREUP_H

#include "core/connection/connection.h"

struct ferry_connect_request {
    char transport[24];
    uint32_t is_named;           /* by the sender's user */
    uint32_t number;             /* of the sender's connection */
    char nic[64];                /* that its channel has named, or empty */
    char rail[FERRY_RAIL_BYTES]; /* of its NIC, or empty */
    uint64_t keeps_rail;         /* the receiver is to take its NIC on that rail */
    struct ferry_blob conn_info;
};

static_assert(sizeof(struct ferry_connect_request) <= FERRY_MAX_REQUEST, "a peer must take the request");

/*
 * Gives the connection a link to the peer, and proves that it works. Some networks join only the NICs of one
 * rail, so the peer's own choice of NIC and its NIC on this one's rail are both tried. A failure may leave a
 * link.
 */
int ferry_wireup_connect(ferry_comm *comm, struct ferry_connection *connection, uint64_t deadline);

/* Gets the key to a region of the peer's, or with a `region` of 0 to the handle's whole buffer. */
int ferry_wireup_attach(ferry_comm *comm, const struct ferry_connection *connection,
                        const struct ferry_mem_handle *mem_handle, uint32_t region, uint64_t deadline,
                        struct ferry_memory *memory);

/* What a failed link has sent may still be on its way, so the peer is told to shut it out. */
void ferry_wireup_report_break(void *comm, struct ferry_proxy_connection *connection);

/* Waits until the links that peers have reported so far are shut out. Under no lock. */
int ferry_wireup_settle(ferry_comm *comm, uint64_t deadline);

/* Shuts out all links of one peer. After a failure, that goes on in the background. */
int ferry_passive_eps_shut_out(ferry_comm *comm, int peer, uint64_t deadline);

/* Whether that works without the peer's help. */
bool ferry_passive_eps_can_shut_out(ferry_comm *comm, int peer);

/*
 * Asks the peer to close, revoke or drop, which it answers once it writes no more. A peer that has exited
 * gives FERRY_OK with `has_gone`, which may be NULL. FERRY_ERR_PEER_GONE means that the peer has aborted, and
 * may still write.
 */
int ferry_request_end(ferry_comm *comm, int peer, enum ferry_request_kind kind, uint32_t id,
                      uint64_t deadline, bool *has_gone);

/* On the service thread, for the end of a communicator. */
void ferry_passive_eps_free(ferry_comm *comm);

ferry_service_fn ferry_serve_connect, ferry_serve_dismiss, ferry_serve_broken;

#endif
