/* The addresses at which one process listens, and the sockets that listen there. */
#ifndef FERRY_BASE_ADDRESS_LIST_H
#define FERRY_BASE_ADDRESS_LIST_H

#include "base/socket.h"

enum { FERRY_MAX_ADDRESSES = 13 };

/*
 * The best comes first. It is packed to fit in an id: 13 IPv4 addresses, or 4 of IPv6. Zeros are the empty
 * list, and any bytes from a peer are safe to read.
 */
struct ferry_address_list {
    uint8_t bytes[92];
};

struct ferry_address_list ferry_address_list_of(struct ferry_address address);
int ferry_address_list_count(const struct ferry_address_list *list);

/* Its length is 0 if there is no such entry. */
struct ferry_address ferry_address_list_at(const struct ferry_address_list *list, int index);

/* The entry with the same host, whatever its port, or -1. */
int ferry_address_list_find(const struct ferry_address_list *list, const struct ferry_address *host);

/* Does nothing if the list has that host already, or has no room. */
void ferry_address_list_add(struct ferry_address_list *list, struct ferry_address address);

/* Moves an entry to the front, if there is one at `index`. */
void ferry_address_list_prefer(struct ferry_address_list *list, int index);

struct ferry_listeners {
    int count;
    int fds[FERRY_MAX_ADDRESSES + 1]; /* the one more is for a local socket */
};

/*
 * Adds a listener at each address, and fills in the ports that were 0. An address that is not usable yet is
 * taken off the list, unless none is. After a failure, the listeners are as they were.
 */
int ferry_listeners_open(struct ferry_listeners *listeners, struct ferry_address_list *addresses);
void ferry_listeners_close(struct ferry_listeners *listeners);

/* Leaves `listeners` empty. */
struct ferry_listeners ferry_listeners_take(struct ferry_listeners *listeners);

#endif
