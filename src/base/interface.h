/* Choosing among this node's network interfaces. `filter` is FERRY_SOCKET_IFNAME. */
#ifndef FERRY_BASE_INTERFACE_H
#define FERRY_BASE_INTERFACE_H

#include "base/address_list.h"

/*
 * The addresses that may lead here from another node, with port 0. A container's bridge, loopback and an
 * unplugged interface each count only if there is nothing better. `proven` may be NULL. It is an address that
 * has carried a connection, and comes first if its interface passes the filter.
 */
int ferry_interface_addresses(const char *filter, const struct ferry_address *proven,
                              struct ferry_address_list *addresses);

/* The first of those, and the name of its interface. */
int ferry_address_of_interface(const char *filter, struct ferry_address *address, char *name,
                               size_t capacity);

/* The name of the interface that has the address, or "" if this node does not have it. */
int ferry_interface_of(const struct ferry_address *address, char *name, size_t capacity);

/* Where to listen for those who were told `text`, which resolves to `address` on this node. */
struct ferry_address_list ferry_interface_addresses_for(const char *text, struct ferry_address address,
                                                        const char *filter);

#endif
