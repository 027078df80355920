#include "transport/net/verbs/port.h"

#include <endian.h>

#include "base/shortage.h"
#include "base/text.h"

/* The top bit of a partition key says that the port is a full member. */
enum { PARTITION = 0x7fff, MAX_REQUEST_BYTES = 1 << 30 };

static int choose_pkey(struct ibv_context *context, uint16_t entries, int64_t requested,
                       struct ferry_verbs_port *port)
{
    char table[160] = "";
    entries = requested == FERRY_AUTO ? 1 : entries;
    for (uint16_t index = 0; index < entries; index++) {
        uint16_t entry = 0;
        if (ferry_ibv.query_pkey(context, port->number, index, &entry) != 0 && ferry_errno_is_shortage())
            return ferry_fail_errno("%s cannot read its partition keys", port->name);
        if (!(be16toh(entry) & PARTITION))
            continue;
        const uint16_t pkey = be16toh(entry);
        ferry_append(table, sizeof(table), " %u (%#x)", pkey, pkey);
        if ((requested == FERRY_AUTO || (pkey & PARTITION) == (requested & PARTITION)) && pkey > port->pkey) {
            port->pkey = pkey;
            port->pkey_index = index;
        }
    }
    if (port->pkey != 0 || requested == FERRY_AUTO)
        return FERRY_OK;
    return ferry_fail(FERRY_ERR_UNSUPPORTED, "%s is not in partition %#x: change FERRY_IB_PKEY; it has%s",
                      port->name, (unsigned)requested, table[0] ? table : " none");
}

static int choose_mtu(enum ibv_mtu active, int64_t requested, struct ferry_verbs_port *port)
{
    port->mtu = (uint8_t)active;
    if (requested > ferry_verbs_mtu_bytes(port->mtu))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "%s has an MTU of %u, not %d: lower FERRY_IB_MTU",
                          port->name, ferry_verbs_mtu_bytes(port->mtu), (int)requested);
    while (requested != FERRY_AUTO && port->mtu > IBV_MTU_256 && ferry_verbs_mtu_bytes(port->mtu) > requested)
        port->mtu--;
    return FERRY_OK;
}

static int check_state(enum ibv_port_state state, const struct ferry_verbs_port *port)
{
    if (state == IBV_PORT_ACTIVE || state == IBV_PORT_ACTIVE_DEFER)
        return FERRY_OK;
    if (state == IBV_PORT_INIT || state == IBV_PORT_ARMED)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "%s is not active yet: check the subnet manager",
                          port->name);
    return ferry_fail(FERRY_ERR_UNSUPPORTED, "%s is down: check its cable and interface", port->name);
}

int ferry_verbs_check_port(struct ibv_context *context, const struct ferry_verbs_port *port)
{
    struct ibv_port_attr attributes = {.state = IBV_PORT_ACTIVE};
    ferry_ibv.query_port(context, port->number, (struct _compat_ibv_port_attr *)&attributes);
    return check_state(attributes.state, port);
}

/* Speed and width each have exactly one bit set. */
static uint32_t mbit_of(const struct ibv_port_attr *attributes)
{
    static const uint32_t of_lane[8] = {2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000};
    static const uint32_t lanes[8] = {1, 4, 8, 12, 2, 1, 1, 1};
    if (attributes->active_speed == 0 || attributes->active_width == 0)
        return 1;
    return of_lane[__builtin_ctz(attributes->active_speed)] * lanes[__builtin_ctz(attributes->active_width)];
}

int ferry_verbs_read_port(struct ibv_context *context, uint8_t number, const ferry_options *options,
                          struct ferry_verbs_port *port)
{
    struct ibv_port_attr attributes = {.state = IBV_PORT_NOP};
    *port = (struct ferry_verbs_port){.number = number};
    ferry_append(port->name, sizeof(port->name), "%s port %u", context->device->name, number);
    const int error = ferry_ibv.query_port(context, number, (struct _compat_ibv_port_attr *)&attributes);
    if (error != 0)
        return ferry_ibv_fail(port->name, "be queried", error);
    port->lid = attributes.lid;
    port->mbit = mbit_of(&attributes);
    port->is_roce = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
    port->needs_gid =
        port->is_roce || attributes.flags & IBV_QPF_GRH_REQUIRED || options->ib_gid_index != FERRY_AUTO;
    port->max_bytes = attributes.max_msg_sz > 0 && attributes.max_msg_sz < MAX_REQUEST_BYTES
                          ? attributes.max_msg_sz
                          : MAX_REQUEST_BYTES;
    int status = check_state(attributes.state, port);
    if (status == FERRY_OK)
        status = choose_mtu(attributes.active_mtu, options->ib_mtu, port);
    if (status == FERRY_OK)
        status = choose_pkey(context, attributes.pkey_tbl_len, options->ib_pkey, port);
    if (status == FERRY_OK)
        status = ferry_verbs_choose_gids(context, attributes.gid_tbl_len, options->ib_gid_index, port);
    return status;
}

static int fail_for_gids(const struct ferry_verbs_port *own, const struct ferry_verbs_port *remote, int peer)
{
    char ours[FERRY_GID_TEXT_BYTES] = "";
    char theirs[FERRY_GID_TEXT_BYTES] = "";
    ferry_verbs_show_gid(&own->gids[!own->gids[0].exists], ours, sizeof(ours));
    ferry_verbs_show_gid(&remote->gids[!remote->gids[0].exists], theirs, sizeof(theirs));
    return ferry_fail(FERRY_ERR_UNSUPPORTED,
                      "%s has %s and rank %d's %s has %s: choose GIDs of one kind with FERRY_IB_GID_INDEX",
                      own->name, ours, peer, remote->name, theirs);
}

int ferry_verbs_match_ports(const struct ferry_verbs_port *own, const struct ferry_verbs_port *remote,
                            int peer)
{
    if (own->is_roce != remote->is_roce)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "%s is %s and rank %d's %s is %s: choose NICs of one kind with FERRY_NIC",
                          own->name, own->is_roce ? "RoCE" : "InfiniBand", peer, remote->name,
                          remote->is_roce ? "RoCE" : "InfiniBand");
    if ((own->pkey ^ remote->pkey) & PARTITION)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "%s is in partition %#x and rank %d's %s in %#x: choose one with FERRY_IB_PKEY",
                          own->name, own->pkey, peer, remote->name, remote->pkey);
    for (int family = 0; family < FERRY_GID_FAMILIES; family++)
        if (own->gids[family].exists && remote->gids[family].exists &&
            own->gids[family].type == remote->gids[family].type)
            return family;
    return fail_for_gids(own, remote, peer);
}
