/*
 * ThreadSanitizer records what sendmsg() has read only once the call returns. By then the peer may have seen
 * a signal behind that data, and this rank may rightly have reused the source. So the linker puts this in its
 * place, and those reads go unrecorded.
 */
#include <sys/socket.h>

void AnnotateIgnoreReadsBegin(const char *file, int line);
void AnnotateIgnoreReadsEnd(const char *file, int line);
ssize_t __real_sendmsg(int fd, const struct msghdr *message, int flags);
ssize_t __wrap_sendmsg(int fd, const struct msghdr *message, int flags);

ssize_t __wrap_sendmsg(int fd, const struct msghdr *message, int flags)
{
    AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
    const ssize_t moved = __real_sendmsg(fd, message, flags);
    AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
    return moved;
}
