/*
 * Stream sockets, TCP or local. All are non-blocking, and none raises SIGPIPE. They are closed on exec and on
 * fork: a child, such as a data loader's worker, would keep a dead rank's sockets open, and hide its death.
 */
#ifndef FERRY_BASE_SOCKET_H
#define FERRY_BASE_SOCKET_H

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/types.h>

#include "base/descriptor.h"
#include "base/secret.h"

/* Can be sent to other ranks. A length of 0 means no address. */
struct ferry_address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
        char room[60];
    };
    socklen_t length;
};

struct ferry_address_text {
    char text[80];
};

/* "host:port" or "[ipv6]:port". A host that is unknown is tried again until the deadline. */
int ferry_address_resolve(const char *text, uint64_t deadline, struct ferry_address *address);

/* For IPv4 and IPv6. */
struct ferry_address ferry_address_of_sockaddr(const struct sockaddr *socket_address);

/* The same host, of either family. The port is in host order. */
struct ferry_address ferry_address_with_port(struct ferry_address address, unsigned port);

/* One end of a socket. Its length is 0 if that is not known, or if `fd` is -1. */
struct ferry_address ferry_address_of_socket(int fd, bool is_remote);

/* An abstract Unix socket: it leaves no file behind, and can carry descriptors. */
struct ferry_address ferry_address_local(struct ferry_token name);

bool ferry_address_is_loopback(const struct ferry_address *address);

/* Whatever their ports. False for local sockets. */
bool ferry_address_same_host(const struct ferry_address *one, const struct ferry_address *other);

struct ferry_address_text ferry_address_show(const struct ferry_address *address);

/* Fills in the port, if it was 0. */
int ferry_socket_listen(struct ferry_address *address, int *fd);

/* FERRY_AGAIN if nobody is waiting. A local client of another user is turned away. */
int ferry_socket_accept(int listener, int *fd);

/* FERRY_ERR_PEER_GONE if nobody listens there. */
int ferry_socket_connect(const struct ferry_address *address, uint64_t deadline, int *fd);

/* The same for TCP, without waiting. The second gives FERRY_AGAIN until then. Neither closes the socket. */
int ferry_socket_begin_connect(const struct ferry_address *address, int *fd);
int ferry_socket_finish_connect(const struct ferry_address *address, int fd);

/* Port 0 at the address of this end. For a local socket or none, that is loopback. */
struct ferry_address ferry_socket_own_address(int fd);

/* Has the kernel hang up once the other node has been silent for about that long, and at most 18 hours. */
void ferry_socket_keep_alive(int fd, uint64_t silence_ns);

/* The kernel does that only for an idle socket. This tells the same of one that has something to send. */
bool ferry_socket_is_unanswered(int fd, uint64_t silence_ns);

/* Waits for one of poll()'s events. */
int ferry_socket_await(int fd, short events, uint64_t deadline);

/* Both return the bytes moved, FERRY_AGAIN or FERRY_ERR_PEER_GONE. -1 stands for no descriptor. */
ssize_t ferry_socket_send(int fd, const void *data, size_t bytes, int passed_fd);
ssize_t ferry_socket_receive(int fd, void *data, size_t bytes, int *passed_fd);

int ferry_socket_send_all(int fd, const void *data, size_t bytes, uint64_t deadline);
int ferry_socket_receive_all(int fd, void *data, size_t bytes, uint64_t deadline);

#endif
