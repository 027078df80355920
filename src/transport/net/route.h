/* What the core tells a transport that makes its own sockets to a peer. */
#ifndef FERRY_TRANSPORT_NET_ROUTE_H
#define FERRY_TRANSPORT_NET_ROUTE_H

#include "base/socket.h"

struct ferry_route {
    struct ferry_address
        local;              /* this rank's end of its control socket to the peer, so the peer reaches it */
    struct ferry_token key; /* that both have, and no outsider */
};

#endif
