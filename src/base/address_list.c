#include "base/address_list.h"

#include <errno.h>
#include <string.h>

#include "base/status.h"

/* An entry is a length, and then a port and a host. With any other length it holds a whole socket address. */
enum { PORT_BYTES = 2, V4_BYTES = PORT_BYTES + 4, V6_BYTES = PORT_BYTES + 16 };

/* Where the entry begins, or else where the list ends. */
static size_t offset_of(const struct ferry_address_list *list, int index, int *passed)
{
    size_t offset = 0;
    for (*passed = 0; *passed < MIN(index, FERRY_MAX_ADDRESSES) && offset < sizeof(list->bytes); ++*passed) {
        const size_t length = list->bytes[offset];
        if (length == 0 || length > sizeof(((struct ferry_address *)NULL)->room) ||
            offset + 1 + length > sizeof(list->bytes))
            break;
        offset += 1 + length;
    }
    return offset;
}

struct ferry_address_list ferry_address_list_of(struct ferry_address address)
{
    struct ferry_address_list list = {{0}};
    ferry_address_list_add(&list, address);
    return list;
}

int ferry_address_list_count(const struct ferry_address_list *list)
{
    int count = 0;
    offset_of(list, FERRY_MAX_ADDRESSES, &count);
    return count;
}

struct ferry_address ferry_address_list_at(const struct ferry_address_list *list, int index)
{
    struct ferry_address address = {.room = {0}};
    if (index < 0 || index >= ferry_address_list_count(list))
        return address;
    const uint8_t *entry = list->bytes + offset_of(list, index, &(int){0});
    const size_t length = *entry++;
    if (length != V4_BYTES && length != V6_BYTES) {
        memcpy(address.room, entry, length);
        address.length = (socklen_t)length;
        return address;
    }
    const bool is_v4 = length == V4_BYTES;
    address.any.sa_family = is_v4 ? AF_INET : AF_INET6;
    address.length = is_v4 ? sizeof(address.v4) : sizeof(address.v6);
    memcpy(&address.v4.sin_port, entry, PORT_BYTES); /* in the same place in both families */
    memcpy(is_v4 ? (void *)&address.v4.sin_addr : &address.v6.sin6_addr, entry + PORT_BYTES,
           length - PORT_BYTES);
    return address;
}

int ferry_address_list_find(const struct ferry_address_list *list, const struct ferry_address *host)
{
    for (int index = 0; index < ferry_address_list_count(list); index++) {
        const struct ferry_address entry = ferry_address_list_at(list, index);
        if (ferry_address_same_host(&entry, host))
            return index;
    }
    return -1;
}

void ferry_address_list_add(struct ferry_address_list *list, struct ferry_address address)
{
    const bool is_v4 = address.any.sa_family == AF_INET;
    const bool is_v6 = address.any.sa_family == AF_INET6 && address.v6.sin6_scope_id == 0;
    const size_t length = is_v4 ? V4_BYTES : is_v6 ? V6_BYTES : MIN(address.length, sizeof(address.room));
    int count = 0;
    const size_t offset = offset_of(list, FERRY_MAX_ADDRESSES, &count);
    if (count == FERRY_MAX_ADDRESSES || offset + 1 + length > sizeof(list->bytes) ||
        ferry_address_list_find(list, &address) >= 0)
        return;
    uint8_t *entry = list->bytes + offset;
    *entry++ = (uint8_t)length;
    if (is_v4 || is_v6) {
        memcpy(entry, &address.v4.sin_port, PORT_BYTES);
        memcpy(entry + PORT_BYTES, is_v4 ? (void *)&address.v4.sin_addr : &address.v6.sin6_addr,
               length - PORT_BYTES);
    } else {
        memcpy(entry, address.room, length);
    }
}

void ferry_address_list_prefer(struct ferry_address_list *list, int index)
{
    const int count = ferry_address_list_count(list);
    if (index <= 0 || index >= count)
        return;
    struct ferry_address_list sorted = ferry_address_list_of(ferry_address_list_at(list, index));
    for (int other = 0; other < count; other++)
        if (other != index)
            ferry_address_list_add(&sorted, ferry_address_list_at(list, other));
    *list = sorted;
}

int ferry_listeners_open(struct ferry_listeners *listeners, struct ferry_address_list *addresses)
{
    const int before = listeners->count;
    struct ferry_address_list bound = {{0}};
    int status = FERRY_OK;
    bool is_fatal = false;
    for (int index = 0; index < ferry_address_list_count(addresses) && !is_fatal &&
                        listeners->count < (int)FERRY_COUNT(listeners->fds);
         index++) {
        struct ferry_address address = ferry_address_list_at(addresses, index);
        status = ferry_socket_listen(&address, &listeners->fds[listeners->count]);
        /* A new IPv6 address cannot be bound until the kernel has checked that it is unique. */
        is_fatal = status != FERRY_OK && errno != EADDRNOTAVAIL && errno != EAFNOSUPPORT;
        if (status == FERRY_OK) {
            listeners->count++;
            ferry_address_list_add(&bound, address);
        }
    }
    while (is_fatal && listeners->count > before)
        ferry_close(&listeners->fds[--listeners->count]);
    if (listeners->count == before)
        return status;
    *addresses = bound;
    return FERRY_OK;
}

void ferry_listeners_close(struct ferry_listeners *listeners)
{
    while (listeners->count > 0)
        ferry_close(&listeners->fds[--listeners->count]);
}

struct ferry_listeners ferry_listeners_take(struct ferry_listeners *listeners)
{
    const struct ferry_listeners taken = *listeners;
    listeners->count = 0;
    return taken;
}
