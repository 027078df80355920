/* A NIC's port: its attributes (port.c), its addresses (gid.c), and which one a rank takes (select.c). */
#ifndef FERRY_TRANSPORT_NET_VERBS_PORT_H
#define FERRY_TRANSPORT_NET_VERBS_PORT_H

#include "transport/net/verbs/library.h"
#include "transport/transport.h"

/* Best first. InfiniBand and RoCE v1 addresses count as IPv6 unless they look like IPv4. */
enum ferry_gid_family { FERRY_GID_IPV4, FERRY_GID_IPV6, FERRY_GID_FAMILIES };

enum { FERRY_PORT_NAME_BYTES = 80, FERRY_GID_TEXT_BYTES = 80 };

struct ferry_gid {
    uint8_t raw[16];
    uint8_t exists, index;
    uint8_t type; /* an ibv_gid_type */
};

/* Sent to peers too. */
struct ferry_verbs_port {
    char name[FERRY_PORT_NAME_BYTES];          /* "mlx5_0 port 1" */
    struct ferry_gid gids[FERRY_GID_FAMILIES]; /* two ends use the best family that both have */
    uint32_t max_bytes;                        /* in one request */
    uint32_t mbit;                             /* per second; 1 if it does not say */
    uint16_t lid, pkey, pkey_index;
    uint8_t number;
    uint8_t mtu; /* an ibv_mtu */
    uint8_t is_roce, needs_gid;
};

/* Fails, with what to change, if the port cannot be used. */
int ferry_verbs_read_port(struct ibv_context *context, uint8_t number, const ferry_options *options,
                          struct ferry_verbs_port *port);

/* Fails if it is no longer active. */
int ferry_verbs_check_port(struct ibv_context *context, const struct ferry_verbs_port *port);

/* The family in which two ports can talk, or why they cannot. */
int ferry_verbs_match_ports(const struct ferry_verbs_port *own, const struct ferry_verbs_port *remote,
                            int peer);

/* Fills in `gids`, from a table of that many entries. */
int ferry_verbs_choose_gids(struct ibv_context *context, int entries, int64_t requested,
                            struct ferry_verbs_port *port);

/* Appends "GID 3 (RoCE v2, 192.0.2.1)". */
void ferry_verbs_show_gid(const struct ferry_gid *gid, char *text, size_t capacity);

/* Opens the device that the host asks for. */
int ferry_verbs_choose_port(const struct ferry_transport_host *host, struct ibv_context **context,
                            struct ferry_verbs_port *port);

static inline unsigned ferry_verbs_mtu_bytes(uint8_t mtu)
{
    return 128U << mtu;
}

#endif
