#include "transport/net/verbs/port.h"

#include <arpa/inet.h>
#include <errno.h>
#include <string.h>

#include "base/shortage.h"
#include "base/text.h"

/* A queue pair's index into the table has 8 bits. */
enum { MAX_ENTRIES = 256, IPV4_AT = 12 };

/* Tables have holes, and a container cannot read the entries of other network namespaces. */
static struct ferry_gid read_gid(struct ibv_context *context, uint8_t port, int index)
{
    static const uint8_t zeros[16];
    struct ibv_gid_entry entry;
    struct ferry_gid gid = {.index = (uint8_t)index};
    unsigned tries = 0;
    int error = 0;
    /* A lack of memory must not be mistaken for a hole. */
    do
        error = ferry_ibv.query_gid(context, port, (uint32_t)index, &entry, 0, sizeof(entry));
    while (error == ENOMEM && ferry_should_retry(FERRY_ERR_MEMORY, &tries));
    if (error != 0)
        return gid;
    memcpy(gid.raw, entry.gid.raw, sizeof(gid.raw));
    gid.type = (uint8_t)entry.gid_type;
    gid.exists = memcmp(gid.raw, zeros, sizeof(zeros)) != 0;
    return gid;
}

static enum ferry_gid_family family_of(const struct ferry_gid *gid)
{
    static const uint8_t mapped[IPV4_AT] = {[10] = 0xff, [11] = 0xff};
    return memcmp(gid->raw, mapped, sizeof(mapped)) == 0 ? FERRY_GID_IPV4 : FERRY_GID_IPV6;
}

static bool is_routable(const struct ferry_gid *gid)
{
    const bool is_link_local = family_of(gid) == FERRY_GID_IPV4
                                   ? gid->raw[IPV4_AT] == 169 && gid->raw[IPV4_AT + 1] == 254
                                   : gid->raw[0] == 0xfe && (gid->raw[1] & 0xc0) == 0x80;
    return gid->exists && gid->type == IBV_GID_TYPE_ROCE_V2 && !is_link_local;
}

void ferry_verbs_show_gid(const struct ferry_gid *gid, char *text, size_t capacity)
{
    char address[INET6_ADDRSTRLEN] = "";
    const bool is_ipv4 = family_of(gid) == FERRY_GID_IPV4;
    const char *type = gid->type == IBV_GID_TYPE_ROCE_V2   ? "RoCE v2"
                       : gid->type == IBV_GID_TYPE_ROCE_V1 ? "RoCE v1"
                                                           : "InfiniBand";
    inet_ntop(is_ipv4 ? AF_INET : AF_INET6, gid->raw + (is_ipv4 ? IPV4_AT : 0), address, sizeof(address));
    ferry_append(text, capacity, "GID %u (%s, %s)", gid->index, type, address);
}

/* The table comes last, because a long one is truncated. */
static int fail_with_table(struct ibv_context *context, int entries, uint8_t port)
{
    char table[FERRY_REASON_BYTES] = "";
    for (int index = 0; index < entries; index++) {
        const struct ferry_gid gid = read_gid(context, port, index);
        if (!gid.exists)
            continue;
        ferry_append(table, sizeof(table), "%s", table[0] ? ", " : "");
        ferry_verbs_show_gid(&gid, table, sizeof(table));
    }
    return ferry_fail(FERRY_ERR_UNSUPPORTED, "%s; its table has %s", ferry_last_error(),
                      table[0] ? table : "no entry");
}

static int take_gid(struct ibv_context *context, int entries, int index, struct ferry_verbs_port *port)
{
    const struct ferry_gid gid = read_gid(context, port->number, index);
    port->gids[family_of(&gid)] = gid;
    if (gid.exists)
        return FERRY_OK;
    ferry_set_error("%s has no GID %d: change FERRY_IB_GID_INDEX", port->name, index);
    return fail_with_table(context, entries, port->number);
}

int ferry_verbs_choose_gids(struct ibv_context *context, int entries, int64_t requested,
                            struct ferry_verbs_port *port)
{
    entries = MIN(entries, MAX_ENTRIES);
    if (requested != FERRY_AUTO || !port->is_roce)
        return take_gid(context, entries, requested == FERRY_AUTO ? 0 : (int)requested, port);
    for (int index = 0; index < entries; index++) {
        const struct ferry_gid gid = read_gid(context, port->number, index);
        if (is_routable(&gid) && !port->gids[family_of(&gid)].exists)
            port->gids[family_of(&gid)] = gid;
    }
    if (port->gids[FERRY_GID_IPV4].exists || port->gids[FERRY_GID_IPV6].exists)
        return FERRY_OK;
    ferry_set_error("%s has no routable RoCE v2 GID: give its interface an IP address, or set "
                    "FERRY_IB_GID_INDEX",
                    port->name);
    return fail_with_table(context, entries, port->number);
}
