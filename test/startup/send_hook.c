/* Implements send_hook.h. */
#include "test/startup/send_hook.h"

#include <sys/socket.h>
#include <sys/syscall.h>

_Thread_local void (*before_send)(void);

__attribute__((visibility("default"))) ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
    if (before_send)
        before_send();
    return syscall(SYS_sendmsg, fd, message, flags);
}
