#include "core/bootstrap/ancestors.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "base/shortage.h"
#include "base/status.h"
#include "base/text.h"

static int fail_if_shortage(const char *path)
{
    return ferry_errno_is_shortage() ? ferry_fail_errno("cannot read %s", path) : FERRY_OK;
}

int ferry_process_has_variable(pid_t pid, const char *variable, bool *has)
{
    const size_t length = strlen(variable);
    const char end = strchr(variable, '=') ? '\0' : '=';
    char path[40];
    char *entry = NULL;
    size_t capacity = 0;
    *has = false;
    snprintf(path, sizeof(path), "/proc/%d/environ", (int)pid);
    ferry_descriptors_reserve_standard();
    FILE *file = fopen(path, "re");
    if (!file)
        return fail_if_shortage(path);
    errno = 0;
    while (!*has && getdelim(&entry, &capacity, '\0', file) > 0)
        *has = strncmp(entry, variable, length) == 0 && entry[length] == end;
    const int status = *has ? FERRY_OK : fail_if_shortage(path);
    free(entry);
    fclose(file);
    return status;
}

/* 0 if it has none, or has exited. */
static int find_parent(pid_t pid, pid_t *parent)
{
    char path[40];
    char line[160]; /* "pid (name) state parent ..." */
    *parent = 0;
    snprintf(path, sizeof(path), "/proc/%d/stat", (int)pid);
    errno = 0;
    if (!ferry_read_line(path, line, sizeof(line)))
        return fail_if_shortage(path);
    const char *after_name = strrchr(line, ')');
    if (after_name && strlen(after_name) > 4)
        *parent = (pid_t)strtol(after_name + 4, NULL, 10);
    return FERRY_OK;
}

int ferry_ancestor_without(const char *variable, pid_t *ancestor)
{
    int status = FERRY_OK;
    for (*ancestor = getppid(); status == FERRY_OK && *ancestor > 0;) {
        bool has = false;
        status = ferry_process_has_variable(*ancestor, variable, &has);
        if (!has)
            break;
        status = find_parent(*ancestor, ancestor);
    }
    return status;
}

/* Neither end of a pair has a name. */
static bool is_unnamed(const struct sockaddr_storage *address, socklen_t length)
{
    return length == sizeof(sa_family_t) && address->ss_family == AF_UNIX;
}

bool ferry_socket_pair_maker(int fd, pid_t *maker)
{
    struct sockaddr_storage near = {0}, far = {0};
    socklen_t near_length = sizeof(near), far_length = sizeof(far);
    struct ucred credentials;
    if (getsockname(fd, (struct sockaddr *)&near, &near_length) != 0 || !is_unnamed(&near, near_length) ||
        getpeername(fd, (struct sockaddr *)&far, &far_length) != 0 || !is_unnamed(&far, far_length) ||
        getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &(socklen_t){sizeof(credentials)}) != 0)
        return false;
    *maker = credentials.pid;
    return *maker != getpid();
}
