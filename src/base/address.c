#include "base/socket.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/un.h>

/* An abstract name starts after a zero byte. */
#define LOCAL_NAME_AT (offsetof(struct sockaddr_un, sun_path) + 1)

struct ferry_address ferry_address_of_sockaddr(const struct sockaddr *socket_address)
{
    struct ferry_address address = {.room = {0}};
    address.length = socket_address->sa_family == AF_INET ? sizeof(address.v4) : sizeof(address.v6);
    memcpy(address.room, socket_address, address.length);
    return address;
}

struct ferry_address ferry_address_with_port(struct ferry_address address, unsigned port)
{
    address.v4.sin_port = htons((uint16_t)port); /* in the same place in both families */
    return address;
}

struct ferry_address ferry_address_of_socket(int fd, bool is_remote)
{
    struct ferry_address end = {.length = sizeof(end.room)};
    if (fd < 0 ||
        (is_remote ? getpeername(fd, &end.any, &end.length) : getsockname(fd, &end.any, &end.length)) != 0)
        return (struct ferry_address){.room = {0}};
    return end;
}

struct ferry_address ferry_address_local(struct ferry_token name)
{
    struct ferry_address address = {.room = {0}};
    address.any.sa_family = AF_UNIX;
    int length = snprintf(address.room + LOCAL_NAME_AT, sizeof(address.room) - LOCAL_NAME_AT,
                          "ferry-%016" PRIx64 "%016" PRIx64, name.word[0], name.word[1]);
    address.length = (socklen_t)(LOCAL_NAME_AT + (size_t)length);
    return address;
}

bool ferry_address_is_loopback(const struct ferry_address *address)
{
    if (address->any.sa_family == AF_INET)
        return ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    return address->any.sa_family == AF_INET6 && IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

bool ferry_address_same_host(const struct ferry_address *one, const struct ferry_address *other)
{
    if (one->any.sa_family != other->any.sa_family)
        return false;
    if (one->any.sa_family == AF_INET)
        return one->v4.sin_addr.s_addr == other->v4.sin_addr.s_addr;
    return one->any.sa_family == AF_INET6 && IN6_ARE_ADDR_EQUAL(&one->v6.sin6_addr, &other->v6.sin6_addr);
}

struct ferry_address_text ferry_address_show(const struct ferry_address *address)
{
    struct ferry_address_text shown;
    char host[INET6_ADDRSTRLEN];
    if (address->any.sa_family == AF_INET)
        snprintf(shown.text, sizeof(shown.text), "%s:%u",
                 inet_ntop(AF_INET, &address->v4.sin_addr, host, sizeof(host)), ntohs(address->v4.sin_port));
    else if (address->any.sa_family == AF_INET6)
        snprintf(shown.text, sizeof(shown.text), "[%s]:%u",
                 inet_ntop(AF_INET6, &address->v6.sin6_addr, host, sizeof(host)),
                 ntohs(address->v6.sin6_port));
    else
        snprintf(shown.text, sizeof(shown.text), "the local socket @%.40s", address->room + LOCAL_NAME_AT);
    return shown;
}
