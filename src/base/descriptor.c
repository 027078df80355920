#include "base/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/fork.h"
#include "base/status.h"

/* ---- The standard descriptors ---- */

static int open_placeholder(void)
{
    return open("/", O_PATH | O_CLOEXEC);
}

/* dup2() could replace what another thread has just opened, while open() takes the lowest free number. */
void ferry_descriptors_reserve_standard(void)
{
    for (int fd = 0; fd <= STDERR_FILENO; fd++) {
        const int placeholder = fcntl(fd, F_GETFD) < 0 && errno == EBADF ? open_placeholder() : -1;
        if (placeholder > STDERR_FILENO)
            close(placeholder);
    }
}

/* Another thread may have closed a standard descriptor since they were reserved. */
int ferry_descriptor_above_standard(int fd)
{
    if (fd < 0 || fd > STDERR_FILENO)
        return fd;
    const int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    const int error = errno;
    close(fd);
    ferry_descriptors_reserve_standard();
    errno = error;
    return moved;
}

/* ---- Closing on fork, which Linux has no flag for ---- */

/* The kernel's default for fs.nr_open. The flags take memory only as far as they are used. */
enum { MOST_DESCRIPTORS = 1 << 20 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool closes_on_fork[MOST_DESCRIPTORS];
static int highest = -1;

void ferry_descriptors_block_forks(void)
{
    pthread_mutex_lock(&lock);
}

static void unlock(void)
{
    pthread_mutex_unlock(&lock);
}

int ferry_descriptors_unblock_forks(int close_on_fork)
{
    int fd = close_on_fork;
    if (fd >= MOST_DESCRIPTORS) {
        ferry_close(&fd);
        errno = EMFILE;
    } else if (fd >= 0) {
        closes_on_fork[fd] = true;
        highest = fd > highest ? fd : highest;
    }
    unlock();
    return fd;
}

/* The numbers stay taken, or an inherited stdio buffer could be flushed into a file that the child opens. */
static void replace_in_child(void)
{
    int placeholder = -1;
    for (int fd = 0; fd <= highest; fd++) {
        if (!closes_on_fork[fd])
            continue;
        closes_on_fork[fd] = false;
        if (placeholder >= 0) {
            dup3(placeholder, fd, O_CLOEXEC);
            continue;
        }
        /* Closing comes first, since the table may be full. */
        close(fd);
        const int opened = open_placeholder();
        placeholder = opened < 0 || opened == fd ? opened : dup3(opened, fd, O_CLOEXEC);
        if (opened >= 0 && opened != fd)
            close(opened);
    }
    highest = -1;
    unlock();
}

FERRY_AT_FORK(ferry_descriptors_block_forks, unlock, replace_in_child)

void ferry_descriptor_keep_on_fork(int fd)
{
    closes_on_fork[fd] = false;
}

void ferry_close(int *fd)
{
    const bool blocks_forks = *fd >= 0 && *fd < MOST_DESCRIPTORS && closes_on_fork[*fd];
    if (blocks_forks) {
        ferry_descriptors_block_forks();
        ferry_descriptor_keep_on_fork(*fd);
    }
    if (*fd >= 0)
        close(*fd);
    if (blocks_forks)
        unlock();
    *fd = -1;
}

/* ---- The limit ---- */

bool ferry_descriptors_make_room(int newest)
{
    enum { SPARE = 128 };
    struct rlimit limit;
    if (newest < 0 || getrlimit(RLIMIT_NOFILE, &limit) != 0 || (rlim_t)newest + SPARE < limit.rlim_cur)
        return true;
    if (limit.rlim_cur == limit.rlim_max)
        return false;
    ferry_log(FERRY_LOG_INFO, "raising the limit on open files, of which only %d are left", SPARE);
    limit.rlim_cur = limit.rlim_max;
    return setrlimit(RLIMIT_NOFILE, &limit) == 0 && (rlim_t)newest + SPARE < limit.rlim_cur;
}

int ferry_close_on_exec(int status, int fd)
{
    if (status == FERRY_OK && fd >= 0 && fcntl(fd, F_SETFD, FD_CLOEXEC) != 0)
        return ferry_fail_errno("cannot export GPU memory");
    return status;
}
