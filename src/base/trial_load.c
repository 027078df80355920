#include "base/trial_load.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <gnu/lib-names.h>
#include <link.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/socket.h"

#define ARGUMENT "--ferry-trial-load="

/* A library may be on a slow file system. If it hangs, that shows when it is loaded in earnest. */
#define PATIENCE_NS (20 * FERRY_SECOND)
#define POLL_NS (50 * FERRY_MS)

/* The child writes these among the library's own words. */
enum { BEGINS = '\002', SURVIVED = '\003' };

/* ---- The child ---- */

void ferry_trial_load_take_over(const struct ferry_trial_load *trial, int count, char **words)
{
    if (count != 2 || !words[1] || strncmp(words[1], ARGUMENT, strlen(ARGUMENT)) != 0 ||
        strcmp(words[1] + strlen(ARGUMENT), trial->soname) != 0 || getauxval(AT_SECURE))
        return;
    prctl(PR_SET_DUMPABLE, 0); /* no core file */
    if (write(STDOUT_FILENO, &(char){BEGINS}, 1) != 1)
        _exit(1);
    void *library = dlopen(trial->soname, RTLD_NOW | RTLD_LOCAL);
    if (library)
        trial->load_plug_ins(library);
    _exit(write(STDOUT_FILENO, &(char){SURVIVED}, 1) != 1);
}

/* ---- The parent ---- */

struct child {
    pid_t pid;
    bool has_begun, has_survived, has_ended;
    int wait_status; /* -1 if the application has taken it */
    char words[160]; /* its first line */
    bool has_line;
};

/* Returns an errno value, as posix_spawn() does. */
static int spawn(const struct ferry_trial_load *trial, int output, pid_t *pid)
{
    char argument[80];
    Dl_info own;
    Dl_info linker;
    Dl_info program;
    snprintf(argument, sizeof(argument), ARGUMENT "%s", trial->soname);
    /* NOLINTBEGIN(performance-no-int-to-ptr) */
    if (getauxval(AT_SECURE) || !dladdr(trial, &own) || !dladdr((void *)getauxval(AT_PHDR), &program))
        return ENOSYS;
    const bool is_in_program = own.dli_fbase == program.dli_fbase;
    if (!is_in_program && !dladdr((void *)_r_debug.r_ldbase, &linker))
        return ENOSYS;
    /* NOLINTEND(performance-no-int-to-ptr) */
    /* The linker needs a program, and libm is sure to be there. It would crash if the preload failed. */
    if (!is_in_program && (strpbrk(own.dli_fname, " :") || access(own.dli_fname, R_OK) != 0))
        return ENOENT;
    const char *words[] = {is_in_program ? "/proc/self/exe" : linker.dli_fname,
                           is_in_program ? argument : "--preload",
                           is_in_program ? NULL : own.dli_fname,
                           LIBM_SO,
                           argument,
                           NULL};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    int error = posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    if (error == 0)
        error = posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
    if (error == 0)
        error = posix_spawn(pid, words[0], &actions, NULL, (char **)words, environ);
    posix_spawn_file_actions_destroy(&actions);
    return error;
}

static void take_letter(struct child *child, char letter)
{
    const size_t length = strlen(child->words);
    if (letter == BEGINS)
        child->has_begun = true;
    else if (letter == SURVIVED)
        child->has_survived = true;
    else if (letter == '\n')
        child->has_line = length > 0;
    else if (child->has_begun && !child->has_line && letter >= ' ' && length + 1 < sizeof(child->words))
        child->words[length] = letter;
}

static void reap(struct child *child, int flags)
{
    pid_t ended = 0;
    while ((ended = waitpid(child->pid, &child->wait_status, flags)) < 0 && errno == EINTR)
        continue;
    child->has_ended = ended != 0;
    if (ended < 0)
        child->wait_status = -1;
}

/* Returns whether the child has ended by itself. What it has started may keep the socket open after that. */
static bool follow(struct child *child, int fd)
{
    const uint64_t deadline = ferry_deadline(PATIENCE_NS);
    while (!ferry_expired(deadline)) {
        char letters[256];
        const ssize_t count = ferry_socket_receive(fd, letters, sizeof(letters), NULL);
        for (ssize_t i = 0; i < count; i++)
            take_letter(child, letters[i]);
        if (count > 0)
            continue;
        if (child->has_ended)
            return true;
        reap(child, child->has_survived ? 0 : WNOHANG);
        if (!child->has_ended && count == FERRY_AGAIN)
            ferry_socket_await(fd, POLLIN, ferry_deadline(POLL_NS));
        else if (!child->has_ended)
            ferry_sleep(FERRY_MS);
    }
    if (!child->has_ended)
        kill(child->pid, SIGKILL);
    /* It may be stuck in the kernel, and then stays a zombie. */
    for (int tries = 0; !child->has_ended && tries < 20; tries++) {
        ferry_sleep(POLL_NS);
        reap(child, WNOHANG);
    }
    return false;
}

static int judge(const struct child *child, const char *soname)
{
    char how[40] = "ends";
    const int signal =
        child->wait_status != -1 && WIFSIGNALED(child->wait_status) ? WTERMSIG(child->wait_status) : 0;
    const bool is_from_outside = signal == SIGKILL || signal == SIGTERM || signal == SIGINT ||
                                 signal == SIGHUP || signal == SIGUSR1 || signal == SIGUSR2;
    if (!child->has_begun || child->has_survived || is_from_outside)
        return FERRY_OK;
    if (signal != 0)
        snprintf(how, sizeof(how), "kills, with signal %d,", signal);
    else if (child->wait_status != -1)
        snprintf(how, sizeof(how), "ends, with status %d,", WEXITSTATUS(child->wait_status));
    return ferry_fail(FERRY_ERR_UNSUPPORTED, "%s is passed over, since it %s a process that loads it%s%s",
                      soname, how, child->words[0] ? ": " : "", child->words);
}

static int make_trial(struct ferry_trial_load *trial)
{
    struct child child = {0};
    int ends[2] = {-1, -1};
    ends[0] =
        FERRY_NEW_DESCRIPTOR(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0 ? ends[0] : -1);
    ends[1] = ferry_descriptor_above_standard(ends[1]);
    const bool has_spawned = ends[0] >= 0 && ends[1] >= 0 && fcntl(ends[0], F_SETFL, O_NONBLOCK) == 0 &&
                             spawn(trial, ends[1], &child.pid) == 0;
    ferry_close(&ends[1]);
    const bool has_ended = has_spawned && follow(&child, ends[0]);
    ferry_close(&ends[0]);
    trial->has_passed = has_ended && child.has_survived;
    if (!has_ended || !child.has_begun)
        ferry_log(FERRY_LOG_DEBUG, "%s could not be tried in a child process", trial->soname);
    return has_ended ? judge(&child, trial->soname) : FERRY_OK;
}

int ferry_trial_load(struct ferry_trial_load *trial)
{
    if (!trial->has_passed && trial->verdict.status == FERRY_OK &&
        !dlopen(trial->soname, RTLD_LAZY | RTLD_NOLOAD)) {
        ferry_error_keep(&trial->verdict, make_trial(trial));
        if (trial->verdict.status != FERRY_OK)
            ferry_log(FERRY_LOG_WARN, "%s", trial->verdict.reason);
    }
    return ferry_error_raise(&trial->verdict);
}
