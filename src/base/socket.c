#include "base/socket.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/shortage.h"
#include "base/status.h"

union descriptor_message {
    struct cmsghdr header;
    char room[CMSG_SPACE(sizeof(int))];
};

static void enable(int fd, int level, int option)
{
    const int on = 1;
    setsockopt(fd, level, option, &on, sizeof(on));
}

/* The peer's kernel answers the probes, so a stopped process stays alive. */
void ferry_socket_keep_alive(int fd, uint64_t silence_ns)
{
    enum { MOST_S = 32767, PROBES = 5 };
    const uint64_t silence_s =
        silence_ns / FERRY_SECOND < 2 * MOST_S ? silence_ns / FERRY_SECOND : 2 * MOST_S;
    const int idle_s = (int)silence_s / 2;
    const int probes = idle_s < PROBES ? idle_s : PROBES;
    /* The first fails on a local socket, which needs none. */
    if (silence_ns == FERRY_FOREVER || probes == 0 ||
        setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &idle_s, sizeof(int)) != 0)
        return;
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &(int){idle_s / probes}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &probes, sizeof(int));
    enable(fd, SOL_SOCKET, SO_KEEPALIVE);
}

/* TCP_USER_TIMEOUT would do this, but it also hangs up on a stopped process whose buffer is full. */
bool ferry_socket_is_unanswered(int fd, uint64_t silence_ns)
{
    enum { TRIES = 2 };
    struct tcp_info info;
    socklen_t bytes = sizeof(info);
    return getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &bytes) == 0 &&
           (info.tcpi_retransmits >= TRIES || info.tcpi_probes >= TRIES) &&
           info.tcpi_last_ack_recv * FERRY_MS >= silence_ns &&
           info.tcpi_last_data_recv * FERRY_MS >= silence_ns;
}

int ferry_socket_await(int fd, short events, uint64_t deadline)
{
    struct pollfd entry = {.fd = fd, .events = events};
    while (poll(&entry, 1, ferry_ms_until(deadline)) <= 0)
        if (ferry_expired(deadline))
            return ferry_fail(FERRY_ERR_TIMEOUT, "no answer before the deadline (FERRY_TIMEOUT_MS)");
    return FERRY_OK;
}

static int open_socket(const struct ferry_address *address, int *fd)
{
    *fd = -1;
    if (address->length > sizeof(address->room))
        return ferry_fail(FERRY_ERR_DENIED, "its address is malformed");
    *fd = FERRY_CLOSE_ON_FORK(socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (*fd < 0)
        return ferry_fail_errno("cannot make a socket");
    if (address->any.sa_family != AF_UNIX) {
        enable(*fd, SOL_SOCKET, SO_REUSEADDR);
        enable(*fd, IPPROTO_TCP, TCP_NODELAY); /* accepted sockets inherit it */
    }
    return FERRY_OK;
}

int ferry_socket_listen(struct ferry_address *address, int *fd)
{
    int status = open_socket(address, fd);
    if (status != FERRY_OK)
        return status;
    if (bind(*fd, &address->any, address->length) == 0 && listen(*fd, SOMAXCONN) == 0 &&
        getsockname(*fd, &address->any, &address->length) == 0)
        return FERRY_OK;
    status = ferry_fail_errno("cannot listen at %s", ferry_address_show(address).text);
    ferry_close(fd);
    return status;
}

/* Abstract sockets have no permissions, so both ends ask who the other is. */
static bool is_another_user(int fd)
{
    struct ferry_address own = {.length = sizeof(own.room)};
    struct ucred peer;
    socklen_t length = sizeof(peer);
    if (getsockname(fd, &own.any, &own.length) == 0 && own.any.sa_family != AF_UNIX)
        return false;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0 || peer.uid != geteuid();
}

int ferry_socket_accept(int listener, int *fd)
{
    *fd = FERRY_CLOSE_ON_FORK(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (*fd < 0 && ferry_errno_is_shortage())
        return ferry_fail_errno("cannot accept a connection");
    if (*fd >= 0 && is_another_user(*fd))
        ferry_close(fd);
    return *fd < 0 ? FERRY_AGAIN : FERRY_OK;
}

/* If nobody listens yet and the ephemeral port equals the destination's, TCP connects a socket to itself. */
static bool is_talking_to_itself(int fd, const struct ferry_address *address)
{
    const struct ferry_address own = ferry_address_of_socket(fd, false);
    return own.length == address->length && memcmp(own.room, address->room, own.length) == 0;
}

/* These two return 0 or an errno value. */
static int pending_error(int fd)
{
    int error = 0;
    socklen_t length = sizeof(error);
    return getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &length) == 0 ? error : errno;
}

static int try_connect(int fd, const struct ferry_address *address, uint64_t deadline)
{
    while (connect(fd, &address->any, address->length) != 0) {
        if (errno == EINPROGRESS)
            return ferry_socket_await(fd, POLLOUT, deadline) == FERRY_OK ? pending_error(fd) : ETIMEDOUT;
        /* A local listener's backlog is full. */
        if (errno != EAGAIN && errno != EINTR)
            return errno;
        if (ferry_expired(deadline))
            return ETIMEDOUT;
        ferry_sleep(FERRY_MS);
    }
    return is_another_user(fd) ? EACCES : 0;
}

static int fail_connect(const struct ferry_address *address, int error)
{
    errno = error;
    const int status = ferry_fail_errno("cannot connect to %s", ferry_address_show(address).text);
    if (error == ECONNREFUSED || error == ECONNRESET || error == ENOENT)
        return FERRY_ERR_PEER_GONE;
    return error == ETIMEDOUT ? FERRY_ERR_TIMEOUT : status;
}

int ferry_socket_connect(const struct ferry_address *address, uint64_t deadline, int *fd)
{
    const int status = open_socket(address, fd);
    int error = status == FERRY_OK ? try_connect(*fd, address, deadline) : 0;
    if (status == FERRY_OK && error == 0 && is_talking_to_itself(*fd, address))
        error = ECONNREFUSED;
    if (error == 0)
        return status;
    ferry_close(fd);
    return fail_connect(address, error);
}

int ferry_socket_begin_connect(const struct ferry_address *address, int *fd)
{
    const int status = open_socket(address, fd);
    if (status != FERRY_OK || connect(*fd, &address->any, address->length) == 0 || errno == EINPROGRESS)
        return status;
    return fail_connect(address, errno);
}

int ferry_socket_finish_connect(const struct ferry_address *address, int fd)
{
    if (poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, 0) <= 0)
        return FERRY_AGAIN;
    const int error = pending_error(fd);
    return error == 0 ? FERRY_OK : fail_connect(address, error);
}

struct ferry_address ferry_socket_own_address(int fd)
{
    const struct ferry_address own = ferry_address_of_socket(fd, false);
    if (own.length > 0 && own.any.sa_family != AF_UNIX)
        return ferry_address_with_port(own, 0);
    return ferry_address_of_sockaddr(
        (struct sockaddr *)&(struct sockaddr_in){AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}});
}

static ssize_t transfer_result(ssize_t moved)
{
    if (moved > 0)
        return moved;
    /* The last three are shortages in the kernel, and leave the stream as it was. */
    if (moved < 0 &&
        (errno == EAGAIN || errno == EINTR || errno == ENOMEM || errno == ENOBUFS || errno == ETOOMANYREFS))
        return FERRY_AGAIN;
    return ferry_fail(FERRY_ERR_PEER_GONE, "the connection was closed");
}

ssize_t ferry_socket_send(int fd, const void *data, size_t bytes, int passed_fd)
{
    union descriptor_message control = {
        .header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    struct iovec piece = {(void *)data, bytes};
    struct msghdr message = {.msg_iov = &piece, .msg_iovlen = 1};
    if (passed_fd >= 0) {
        memcpy(control.room + CMSG_LEN(0), &passed_fd, sizeof(int));
        message.msg_control = &control;
        message.msg_controllen = sizeof(control);
    }
    return transfer_result(sendmsg(fd, &message, MSG_NOSIGNAL));
}

ssize_t ferry_socket_receive(int fd, void *data, size_t bytes, int *passed_fd)
{
    union descriptor_message control = {.room = {0}};
    struct iovec piece = {data, bytes};
    struct msghdr message = {.msg_iov = &piece, .msg_iovlen = 1};
    /* The kernel closes the descriptors that there is no room for. */
    if (passed_fd && *passed_fd < 0) {
        message.msg_control = &control;
        message.msg_controllen = CMSG_LEN(sizeof(int));
        ferry_descriptors_reserve_standard();
    }
    ssize_t moved = recvmsg(fd, &message, MSG_CMSG_CLOEXEC);
    if (moved > 0 && passed_fd && control.header.cmsg_type == SCM_RIGHTS &&
        control.header.cmsg_len == CMSG_LEN(sizeof(int))) {
        memcpy(passed_fd, control.room + CMSG_LEN(0), sizeof(int));
        *passed_fd = ferry_descriptor_above_standard(*passed_fd);
    }
    return transfer_result(moved);
}

static int transfer_all(int fd, char *data, size_t bytes, short direction, uint64_t deadline)
{
    while (bytes > 0) {
        ssize_t moved = direction == POLLOUT ? ferry_socket_send(fd, data, bytes, -1)
                                             : ferry_socket_receive(fd, data, bytes, NULL);
        if (moved == FERRY_AGAIN)
            moved = ferry_socket_await(fd, direction, deadline);
        if (moved < 0)
            return (int)moved;
        data += moved;
        bytes -= (size_t)moved;
    }
    return FERRY_OK;
}

int ferry_socket_send_all(int fd, const void *data, size_t bytes, uint64_t deadline)
{
    return transfer_all(fd, (char *)data, bytes, POLLOUT, deadline);
}

int ferry_socket_receive_all(int fd, void *data, size_t bytes, uint64_t deadline)
{
    return transfer_all(fd, data, bytes, POLLIN, deadline);
}
