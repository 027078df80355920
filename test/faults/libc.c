/*
 * Wrappers that the library calls in place of the C library: imports.py redirects its import of NAME to
 * faulty_NAME. Each can fail as it would when a resource runs out, and counts the resources that it hands
 * out.
 */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <pwd.h>
#include <sched.h>
#include <search.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "test/faults/injector.h"
#include "test/faults/libraries.h"
#include "test/faults/resources.h"
#include "test/faults/run.h"

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

#define FAILS(call, error) (SHOULD_FAIL(call, FAULT_OF_CALL, strerrordesc_np(error)) && (errno = (error)))
#define LACKS_MEMORY(call) (SHOULD_FAIL(call, FAULT_OF_HEAP, "out of memory") && (errno = ENOMEM))

/* For those that return -1. */
#define FAULTY(name, error, parameters, arguments)        \
    int faulty_##name parameters                          \
    {                                                     \
        return FAILS(#name, error) ? -1 : name arguments; \
    }

/* ---- The heap ---- */

static void *held(void *block)
{
    resource_add(HEAP_BLOCKS, block != NULL);
    return block;
}

static int held_unless(int error)
{
    resource_add(HEAP_BLOCKS, error == 0);
    return error;
}

static void *given_back(void *block)
{
    resource_add(HEAP_BLOCKS, -(block != NULL));
    return block;
}

void *faulty_malloc(size_t bytes)
{
    return LACKS_MEMORY("malloc") ? NULL : held(malloc(bytes));
}

void *faulty_calloc(size_t count, size_t bytes)
{
    return LACKS_MEMORY("calloc") ? NULL : held(calloc(count, bytes));
}

void *faulty_realloc(void *block, size_t bytes)
{
    return LACKS_MEMORY("realloc") ? NULL : held(realloc(given_back(block), bytes));
}

void *faulty_aligned_alloc(size_t alignment, size_t bytes)
{
    return LACKS_MEMORY("aligned_alloc") ? NULL : held(aligned_alloc(alignment, bytes));
}

char *faulty_strdup(const char *text)
{
    return LACKS_MEMORY("strdup") ? NULL : held(strdup(text));
}

void faulty_free(void *block)
{
    free(given_back(block));
}

void *faulty_tsearch(const void *key, void **tree, comparison_fn_t compare)
{
    void *found = tfind(key, tree, compare);
    return found ? found : LACKS_MEMORY("tsearch") ? NULL : held(tsearch(key, tree, compare));
}

void *faulty_tdelete(const void *key, void **tree, comparison_fn_t compare)
{
    return given_back(tdelete(key, tree, compare));
}

/* ---- Mappings and threads ---- */

void *faulty_mmap(void *at, size_t bytes, int access, int flags, int fd, off_t offset)
{
    void *pages = FAILS("mmap", ENOMEM) ? MAP_FAILED : mmap(at, bytes, access, flags, fd, offset);
    resource_add(MAPPED_BYTES, pages == MAP_FAILED ? 0 : (long)bytes);
    return pages;
}

int faulty_munmap(void *pages, size_t bytes)
{
    const int result = munmap(pages, bytes);
    resource_add(MAPPED_BYTES, result == 0 ? -(long)bytes : 0);
    return FAILS("munmap", ENOMEM) ? -1 : result;
}

struct thread_start {
    void *(*run)(void *);
    void *argument;
    bool is_victim;
};

static void *launch_thread(void *argument)
{
    const struct thread_start start = *(struct thread_start *)argument;
    free(argument);
    is_victim = start.is_victim;
    void *result = start.run(start.argument);
    resource_add(RUNNING_THREADS, -1);
    return result;
}

int faulty_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *argument)
{
    if (FAILS("pthread_create", EAGAIN))
        return EAGAIN;
    struct thread_start *start = malloc(sizeof(*start));
    CHECK(start);
    *start = (struct thread_start){run, argument, is_victim};
    resource_add(THREADS, 1);
    resource_add(RUNNING_THREADS, 1);
    CHECK_EQUAL(pthread_create(thread, attributes, launch_thread, start), 0);
    return 0;
}

int faulty_atexit(void (*handler)(void))
{
    return FAILS("atexit", ENOMEM) ? -1 : atexit(handler);
}

int faulty_pthread_join(pthread_t thread, void **result)
{
    CHECK_EQUAL(pthread_join(thread, result), 0);
    resource_add(THREADS, -1);
    return 0;
}

int faulty_pthread_detach(pthread_t thread)
{
    CHECK_EQUAL(pthread_detach(thread), 0);
    resource_add(THREADS, -1);
    return 0;
}

int faulty_pthread_setname_np(pthread_t thread, const char *name)
{
    return FAILS("pthread_setname_np", EMFILE) ? EMFILE : pthread_setname_np(thread, name);
}

/* The library calls only mbind, and gettid, which ignores the arguments. */
long faulty_syscall(long number, long a, long b, long c, long d, long e, long f)
{
    return number == SYS_mbind && FAILS("mbind", ENOMEM) ? -1 : syscall(number, a, b, c, d, e, f);
}

/* clang-format off */
FAULTY(madvise, ENOMEM, (void *pages, size_t bytes, int advice), (pages, bytes, advice))
FAULTY(memfd_create, EMFILE, (const char *name, unsigned flags), (name, flags))
FAULTY(ftruncate, ENOSPC, (int fd, off_t bytes), (fd, bytes))
FAULTY(sched_getaffinity, EINVAL, (pid_t pid, size_t bytes, cpu_set_t *cpus), (pid, bytes, cpus))
FAULTY(sched_setaffinity, EINVAL, (pid_t pid, size_t bytes, const cpu_set_t *cpus), (pid, bytes, cpus))
FAULTY(getrlimit, EPERM, (unsigned which, struct rlimit *limit), (which, limit))
FAULTY(setrlimit, EPERM, (unsigned which, const struct rlimit *limit), (which, limit))
FAULTY(getrusage, EPERM, (int who, struct rusage *usage), (who, usage))
FAULTY(gethostname, EPERM, (char *name, size_t capacity), (name, capacity))
/* clang-format on */

ssize_t faulty_getrandom(void *to, size_t bytes, unsigned flags)
{
    return FAILS("getrandom", ENOSYS) ? -1 : getrandom(to, bytes, flags);
}

/* ---- Files ---- */

int faulty_close(int fd)
{
    CHECK(close(fd) == 0); /* or it was closed twice */
    return FAILS("close", EIO) ? -1 : 0;
}

/* clang-format off */
FAULTY(fcntl, EMFILE, (int fd, int command, void *argument), (fd, command, argument))
FAULTY(ioctl, ENOMEM, (int fd, unsigned long request, void *argument), (fd, request, argument))
FAULTY(fstat, ENOMEM, (int fd, struct stat *about), (fd, about))
FAULTY(open, EMFILE, (const char *path, int flags, mode_t mode), (path, flags, mode))
FAULTY(fflush, ENOSPC, (FILE *file), (file))
FAULTY(fsync, ENOSPC, (int fd), (fd))
FAULTY(link, ENOSPC, (const char *from, const char *to), (from, to))
FAULTY(unlink, ENOMEM, (const char *path), (path))
FAULTY(access, ENOMEM, (const char *path, int mode), (path, mode))
/* clang-format on */

/* Ferry tells nodes apart by their network namespaces. */
int faulty_stat(const char *path, struct stat *about)
{
    const int result = FAILS("stat", ENOMEM) ? -1 : stat(path, about);
    if (result == 0 && strstr(path, "/ns/net"))
        about->st_ino += (ino_t)this_node;
    return result;
}

FILE *faulty_fopen(const char *path, const char *mode)
{
    return FAILS("fopen", EMFILE) ? NULL : held(fopen(path, mode));
}

FILE *faulty_fdopen(int fd, const char *mode)
{
    return FAILS("fdopen", ENOMEM) ? NULL : held(fdopen(fd, mode));
}

/* Its text is one more block. */
FILE *faulty_open_memstream(char **text, size_t *bytes)
{
    return FAILS("open_memstream", ENOMEM) ? NULL : held(held(open_memstream(text, bytes)));
}

int faulty_fclose(FILE *file)
{
    const int result = fclose(given_back(file));
    return FAILS("fclose", ENOMEM) ? EOF : result;
}

char *faulty_fgets(char *line, int capacity, FILE *file)
{
    return FAILS("fgets", ENOMEM) ? NULL : fgets(line, capacity, file);
}

ssize_t faulty_pread(int fd, void *to, size_t bytes, off_t offset)
{
    return FAILS("pread", EIO) ? -1 : pread(fd, to, bytes, offset);
}

ssize_t faulty_pwrite(int fd, const void *from, size_t bytes, off_t offset)
{
    return FAILS("pwrite", ENOSPC) ? -1 : pwrite(fd, from, bytes, offset);
}

int faulty_getpwuid_r(uid_t uid, struct passwd *user, char *strings, size_t capacity, struct passwd **found)
{
    *found = NULL;
    return FAILS("getpwuid_r", ENOMEM) ? ENOMEM : getpwuid_r(uid, user, strings, capacity, found);
}

int faulty_ferror(FILE *file)
{
    return FAILS("ferror", ENOSPC) || ferror(file);
}

ssize_t faulty_getdelim(char **line, size_t *capacity, int end, FILE *file)
{
    if (FAILS("getline", ENOMEM))
        return -1;
    given_back(*line);
    const ssize_t length = getdelim(line, capacity, end, file);
    held(*line);
    return length;
}

char *faulty_getcwd(char *path, size_t capacity)
{
    return FAILS("getcwd", ENOMEM) ? NULL : getcwd(path, capacity);
}

char *faulty_realpath(const char *path, char *real)
{
    CHECK(real);
    return FAILS("realpath", ENOMEM) ? NULL : realpath(path, real);
}

int faulty_scandir(const char *path, struct dirent ***entries, int (*filter)(const struct dirent *),
                   int (*compare)(const struct dirent **, const struct dirent **))
{
    const int count = FAILS("scandir", ENOMEM) ? -1 : scandir(path, entries, filter, compare);
    resource_add(HEAP_BLOCKS, count > 0 ? count + 1 : 0);
    return count;
}

int faulty_glob(const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *found)
{
    *found = (glob_t){.gl_pathv = NULL};
    const int result = FAILS("glob", ENOMEM) ? GLOB_NOSPACE : glob(pattern, flags, on_error, found);
    held(found->gl_pathv);
    return result;
}

void faulty_globfree(glob_t *found)
{
    given_back(found->gl_pathv);
    globfree(found);
}

/* ---- Sockets ---- */

/* clang-format off */
FAULTY(socket, EMFILE, (int family, int type, int protocol), (family, type, protocol))
FAULTY(bind, ENOMEM, (int fd, const struct sockaddr *address, socklen_t length), (fd, address, length))
FAULTY(listen, ENOMEM, (int fd, int backlog), (fd, backlog))
FAULTY(accept4, EMFILE, (int fd, struct sockaddr *address, socklen_t *length, int flags), (fd, address, length, flags))
FAULTY(connect, ENOMEM, (int fd, const struct sockaddr *address, socklen_t length), (fd, address, length))
FAULTY(getpeername, ENOBUFS, (int fd, struct sockaddr *address, socklen_t *length), (fd, address, length))
FAULTY(getsockname, ENOBUFS, (int fd, struct sockaddr *address, socklen_t *length), (fd, address, length))
FAULTY(getsockopt, ENOMEM, (int fd, int level, int name, void *to, socklen_t *length), (fd, level, name, to, length))
FAULTY(setsockopt, ENOMEM, (int fd, int level, int name, const void *value, socklen_t length),
       (fd, level, name, value, length))
FAULTY(poll, ENOMEM, (struct pollfd *entries, nfds_t count, int ms), (entries, count, ms))
FAULTY(ppoll, ENOMEM, (struct pollfd *entries, nfds_t count, const struct timespec *span, const sigset_t *mask), (entries, count, span, mask))
FAULTY(epoll_create1, EMFILE, (int flags), (flags))
FAULTY(epoll_ctl, ENOMEM, (int set, int change, int fd, struct epoll_event *event), (set, change, fd, event))
FAULTY(epoll_wait, EINTR, (int set, struct epoll_event *events, int most, int ms), (set, events, most, ms))
FAULTY(eventfd, EMFILE, (unsigned start, int flags), (start, flags))
/* clang-format on */

ssize_t faulty_sendmsg(int fd, const struct msghdr *message, int flags)
{
    if (SHOULD_FAIL("sendmsg, as its socket breaks,", FAULT_OF_SOCKET, ""))
        shutdown(fd, SHUT_RDWR);
    return FAILS("sendmsg", ENOBUFS) ? -1 : sendmsg(fd, message, flags);
}

ssize_t faulty_recv(int fd, void *to, size_t bytes, int flags)
{
    return FAILS("recv", ENOMEM) ? -1 : recv(fd, to, bytes, flags);
}

/* The kernel drops a descriptor for which the process has no number left. */
ssize_t faulty_recvmsg(int fd, struct msghdr *message, int flags)
{
    const ssize_t moved = FAILS("recvmsg", ENOMEM) ? -1 : recvmsg(fd, message, flags);
    struct cmsghdr *passed = moved > 0 ? CMSG_FIRSTHDR(message) : NULL;
    if (passed && SHOULD_FAIL("recvmsg of a descriptor", FAULT_OF_CALL, "descriptor")) {
        close(*(const int *)CMSG_DATA(passed));
        memset(passed, 0, message->msg_controllen);
        message->msg_controllen = 0;
        message->msg_flags |= MSG_CTRUNC;
    }
    return moved;
}

int faulty_getaddrinfo(const char *host, const char *port, const struct addrinfo *hints,
                       struct addrinfo **found)
{
    return SHOULD_FAIL("getaddrinfo", FAULT_OF_CALL, gai_strerror(EAI_MEMORY))
               ? EAI_MEMORY
               : held_unless(getaddrinfo(host, port, hints, found));
}

void faulty_freeaddrinfo(struct addrinfo *found)
{
    freeaddrinfo(given_back(found));
}

int faulty_getifaddrs(struct ifaddrs **all)
{
    return FAILS("getifaddrs", ENOMEM) ? -1 : held_unless(getifaddrs(all));
}

void faulty_freeifaddrs(struct ifaddrs *all)
{
    freeifaddrs(given_back(all));
}

/* ---- Libraries. Asking for a name that does not exist sets dlerror(). ---- */

FAULTY(socketpair, EMFILE, (int family, int type, int protocol, int ends[2]), (family, type, protocol, ends))

int faulty_posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                       const posix_spawnattr_t *attributes, char *const words[], char *const variables[])
{
    return FAILS("posix_spawn", EAGAIN) ? EAGAIN
                                        : posix_spawn(pid, path, actions, attributes, words, variables);
}

void *faulty_dlopen(const char *name, int flags)
{
    return dlopen(SHOULD_FAIL("dlopen", FAULT_OF_CALL, "made-to-fail") ? "/made-to-fail" : name, flags);
}

static void *substitute_for(const struct substitute *entry, const char *symbol, void *address)
{
    while (entry->symbol && strcmp(entry->symbol, symbol) != 0)
        entry++;
    if (entry->symbol && address) {
        memcpy(entry->real, &address, sizeof(address));
        if (entry->function)
            memcpy(&address, &entry->function, sizeof(address));
    }
    return address;
}

void *faulty_dlsym(void *library, const char *symbol)
{
    void *address = dlsym(library, SHOULD_FAIL("dlsym", FAULT_OF_CALL, "") ? "made-to-fail" : symbol);
    return substitute_for(ucx_substitutes, symbol, substitute_for(verbs_substitutes, symbol, address));
}
