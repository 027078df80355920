/*
 * Keeps the fuzzers inside their process, although inputs hold addresses and host names. The linker puts
 * these functions in the place of the C library's: Ferry connects only to its own listeners, asks no
 * resolver, and loads no network library.
 */
#include <dlfcn.h>
#include <errno.h>
#include <netdb.h>
#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>

__typeof__(connect) __real_connect;
__typeof__(getaddrinfo) __real_getaddrinfo, __wrap_getaddrinfo;
__typeof__(dlopen) __real_dlopen, __wrap_dlopen;
int __wrap_connect(int fd, const struct sockaddr *address, socklen_t length);
int __wrap_posix_spawn(void);

static bool listens_at(int fd, const struct sockaddr *address, socklen_t length)
{
    struct sockaddr_storage own;
    socklen_t own_length = sizeof(own);
    int listens = 0;
    return getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof(listens)}) == 0 &&
           listens && getsockname(fd, (struct sockaddr *)&own, &own_length) == 0 && own_length == length &&
           memcmp(&own, address, length) == 0;
}

int __wrap_connect(int fd, const struct sockaddr *address, socklen_t length)
{
    /* The kernel would read that much, so the sanitizer is to see it. */
    struct sockaddr_storage copy;
    if (length <= sizeof(copy))
        memcpy(&copy, address, length);
    for (int listener = 0; listener < 128 && length <= sizeof(copy); listener++)
        if (listens_at(listener, (struct sockaddr *)&copy, length))
            return __real_connect(fd, address, length);
    errno = ECONNREFUSED;
    return -1;
}

int __wrap_getaddrinfo(const char *host, const char *service, const struct addrinfo *hints,
                       struct addrinfo **found)
{
    struct addrinfo numeric = *hints;
    numeric.ai_flags |= AI_NUMERICHOST;
    return __real_getaddrinfo(host, service, &numeric, found);
}

int __wrap_posix_spawn(void)
{
    return ENOSYS;
}

/* The mock libibverbs is there already. */
void *__wrap_dlopen(const char *name, int flags)
{
    return __real_dlopen(name, flags | RTLD_NOLOAD);
}
