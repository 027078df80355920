#include "base/output.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <unistd.h>

static const int guarded[] = {SIGPIPE, SIGXFSZ};
enum { GUARDED = sizeof(guarded) / sizeof(guarded[0]) };

void ferry_signal_guard_begin(struct ferry_signal_guard *guard)
{
    sigset_t signals;
    sigemptyset(&signals);
    for (int i = 0; i < GUARDED; i++)
        sigaddset(&signals, guarded[i]);
    pthread_sigmask(SIG_BLOCK, &signals, &guard->mask);
    sigpending(&guard->pending);
}

void ferry_signal_guard_end(const struct ferry_signal_guard *guard)
{
    const int error = errno;
    sigset_t ours;
    sigemptyset(&ours);
    for (int i = 0; i < GUARDED; i++)
        if (!sigismember(&guard->pending, guarded[i]))
            sigaddset(&ours, guarded[i]);
    while (sigtimedwait(&ours, NULL, &(struct timespec){0, 0}) > 0)
        continue;
    pthread_sigmask(SIG_SETMASK, &guard->mask, NULL);
    errno = error;
}

static bool was_closed_at_load[STDERR_FILENO + 1];

__attribute__((constructor)) static void record_closed_descriptors(void)
{
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        was_closed_at_load[fd] = fcntl(fd, F_GETFD) < 0;
}

/* A real standard descriptor has come through exec or dup2(), so it never has FD_CLOEXEC. */
static bool is_another_file(int fd)
{
    if (fd < 0 || fd > STDERR_FILENO)
        return false;
    const int flags = fcntl(fd, F_GETFD);
    return was_closed_at_load[fd] || (flags < 0 ? errno == EBADF : (flags & FD_CLOEXEC) != 0);
}

void ferry_print(FILE *stream, const char *format, ...)
{
    struct ferry_signal_guard guard;
    va_list arguments;
    if (is_another_file(fileno(stream)))
        return;
    ferry_signal_guard_begin(&guard);
    va_start(arguments, format);
    vfprintf(stream, format, arguments);
    va_end(arguments);
    fflush(stream);
    ferry_signal_guard_end(&guard);
}
