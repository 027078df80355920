#include "base/interface.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>

#include "base/status.h"
#include "base/text.h"

/* IFF_LOWER_UP, whose header clashes with the C library's. IFF_RUNNING follows it up to a second later. */
enum { HAS_CARRIER = 1 << 16 };

/* From the best to the worst. Those up to LINK_LOCAL are used together, and each of the others alone. */
enum tier { IPV4, IPV6, ON_LOOPBACK, LINK_LOCAL, CONTAINER, LOOPBACK, UNPLUGGED, UNUSABLE };

/* One with another name only costs its peers a failed attempt. */
static bool leads_to_containers(const char *name)
{
    static const char names[] = "docker,podman,virbr,lxcbr,lxdbr,incusbr,cni,flannel,cilium_,weave,kube-,"
                                "nodelocaldns,tunl,vxlan.calico";
    enum { DOCKER_ID_DIGITS = 12 };
    return ferry_filter_passes(names, name, 0) ||
           (strncmp(name, "br-", 3) == 0 && strspn(name + 3, "0123456789abcdef") == DOCKER_ID_DIGITS);
}

static bool has_address(const struct ifaddrs *interface)
{
    return interface->ifa_addr &&
           (interface->ifa_addr->sa_family == AF_INET || interface->ifa_addr->sa_family == AF_INET6);
}

static enum tier tier_of(const struct ifaddrs *interface, const char *filter)
{
    if (!has_address(interface) || !(interface->ifa_flags & IFF_UP) ||
        !ferry_filter_passes(filter, interface->ifa_name, 0))
        return UNUSABLE;
    const struct ferry_address address = ferry_address_of_sockaddr(interface->ifa_addr);
    const bool is_v4 = address.any.sa_family == AF_INET;
    /* Such an address means nothing without the number of an interface of the node that connects. */
    if (!is_v4 && IN6_IS_ADDR_LINKLOCAL(&address.v6.sin6_addr))
        return UNUSABLE;
    if (ferry_address_is_loopback(&address))
        return LOOPBACK;
    if (!(interface->ifa_flags & (IFF_RUNNING | HAS_CARRIER)))
        return UNPLUGGED;
    if (leads_to_containers(interface->ifa_name))
        return CONTAINER;
    if (is_v4 && ntohl(address.v4.sin_addr.s_addr) >> 16 == (169 << 8 | 254))
        return LINK_LOCAL;
    /* Where the nodes take part in routing, each has its address on the loopback interface. */
    return interface->ifa_flags & IFF_LOOPBACK ? ON_LOOPBACK : is_v4 ? IPV4 : IPV6;
}

/* freeifaddrs() releases it. */
static int list_interfaces(struct ifaddrs **all)
{
    ferry_descriptors_reserve_standard();
    return getifaddrs(all) == 0 ? FERRY_OK : ferry_fail_errno("cannot list the network interfaces");
}

static const struct ifaddrs *find(const struct ifaddrs *all, const struct ferry_address *wanted)
{
    for (; all; all = all->ifa_next) {
        if (!has_address(all))
            continue;
        const struct ferry_address address = ferry_address_of_sockaddr(all->ifa_addr);
        if (ferry_address_same_host(&address, wanted))
            break;
    }
    return all;
}

/* An interface may have hundreds of addresses, and its first of a tier leads there as well as any. */
static bool is_first(const struct ifaddrs *all, const struct ifaddrs *interface, enum tier tier)
{
    while (all && (strcmp(all->ifa_name, interface->ifa_name) != 0 || tier_of(all, "") != tier))
        all = all->ifa_next;
    return all == interface;
}

static void add_best(const struct ifaddrs *all, const char *filter, struct ferry_address_list *addresses)
{
    for (enum tier tier = 0;
         tier < UNUSABLE && (tier <= LINK_LOCAL || ferry_address_list_count(addresses) == 0); tier++)
        for (const struct ifaddrs *interface = all; interface; interface = interface->ifa_next)
            if (tier_of(interface, filter) == tier && is_first(all, interface, tier))
                ferry_address_list_add(addresses, ferry_address_of_sockaddr(interface->ifa_addr));
}

/* The first entry of that name that the error should suggest, or NULL. */
static const struct ifaddrs *find_usable(const struct ifaddrs *all, const char *name)
{
    while (all && (strcmp(all->ifa_name, name) != 0 || tier_of(all, "") >= UNPLUGGED))
        all = all->ifa_next;
    return all;
}

static int fail_filter(const struct ifaddrs *all, const char *filter)
{
    char usable[160] = "";
    for (const struct ifaddrs *interface = all; interface; interface = interface->ifa_next)
        if (find_usable(all, interface->ifa_name) == interface)
            ferry_append(usable, sizeof(usable), " %s", interface->ifa_name);
    return ferry_fail(FERRY_ERR_ARGUMENT, "FERRY_SOCKET_IFNAME \"%s\" matches no interface; usable:%s",
                      filter, usable);
}

int ferry_interface_addresses(const char *filter, const struct ferry_address *proven,
                              struct ferry_address_list *addresses)
{
    struct ifaddrs *all = NULL;
    int status = list_interfaces(&all);
    if (status != FERRY_OK)
        return status;
    const struct ifaddrs *first = proven && !ferry_address_is_loopback(proven) ? find(all, proven) : NULL;
    *addresses = (struct ferry_address_list){{0}};
    if (first && tier_of(first, filter) != UNUSABLE)
        ferry_address_list_add(addresses, ferry_address_of_sockaddr(first->ifa_addr));
    add_best(all, filter, addresses);
    if (ferry_address_list_count(addresses) == 0)
        status = fail_filter(all, filter);
    freeifaddrs(all);
    return status;
}

int ferry_address_of_interface(const char *filter, struct ferry_address *address, char *name, size_t capacity)
{
    struct ferry_address_list addresses;
    const int status = ferry_interface_addresses(filter, NULL, &addresses);
    if (status != FERRY_OK)
        return status;
    *address = ferry_address_list_at(&addresses, 0);
    return ferry_interface_of(address, name, capacity);
}

int ferry_interface_of(const struct ferry_address *address, char *name, size_t capacity)
{
    struct ifaddrs *all = NULL;
    const int status = list_interfaces(&all);
    if (status != FERRY_OK)
        return status;
    const struct ifaddrs *interface = find(all, address);
    snprintf(name, capacity, "%s", interface ? interface->ifa_name : "");
    freeifaddrs(all);
    return FERRY_OK;
}

static bool is_wildcard(const struct ferry_address *address)
{
    return address->any.sa_family == AF_INET ? address->v4.sin_addr.s_addr == htonl(INADDR_ANY)
                                             : IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr);
}

struct ferry_address_list ferry_interface_addresses_for(const char *text, struct ferry_address address,
                                                        const char *filter)
{
    struct ferry_address_list addresses = ferry_address_list_of(address);
    struct ferry_address_list others;
    char name[IF_NAMESIZE] = "";
    if (is_wildcard(&address) || strncmp(text, "127.", 4) == 0 || strncmp(text, "localhost:", 10) == 0 ||
        strncmp(text, "[::1]", 5) == 0)
        return addresses;
    /*
     * The others will come by another address if this one is a loopback address, to which a host's name often
     * resolves on that host alone, or if it belongs to something that forwards to this node.
     */
    const bool is_the_way_in = !ferry_address_is_loopback(&address) &&
                               ferry_interface_of(&address, name, sizeof(name)) == FERRY_OK && name[0];
    if ((is_the_way_in && ferry_filter_passes(filter, name, 0)) ||
        ferry_interface_addresses(filter, NULL, &others) != FERRY_OK)
        return addresses;
    const unsigned port = ntohs(address.v4.sin_port); /* in the same place in both families */
    for (int index = 0; index < ferry_address_list_count(&others); index++)
        ferry_address_list_add(&addresses,
                               ferry_address_with_port(ferry_address_list_at(&others, index), port));
    return addresses;
}
