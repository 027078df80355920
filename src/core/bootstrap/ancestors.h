/* Finds a launcher's process among this one's ancestors, through any wrappers between them. */
#ifndef FERRY_CORE_BOOTSTRAP_ANCESTORS_H
#define FERRY_CORE_BOOTSTRAP_ANCESTORS_H

#include <stdbool.h>
#include <sys/types.h>

/*
 * Whether the process was started with that variable, which is "NAME" or "NAME=value". One that cannot be
 * read, such as another user's, has none. This and the next fail only for want of memory or descriptors.
 */
int ferry_process_has_variable(pid_t pid, const char *variable, bool *has);

/* The nearest ancestor that was started without the variable, and so has set it. */
int ferry_ancestor_without(const char *variable, pid_t *ancestor);

/* False unless `fd` is one end of a socketpair() that another process has made. */
bool ferry_socket_pair_maker(int fd, pid_t *maker);

#endif
