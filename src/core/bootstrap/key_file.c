#include "core/bootstrap/key_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/status.h"

#define NAME ".ferry-key"
#define OR_SET_SECRET "set the same FERRY_SECRET on all ranks"

/* An NFS client may go on believing for a moment that the file is absent. */
#define APPEARS_WITHIN_NS (2 * FERRY_SECOND)

enum { DIGITS = 32, SUFFIX_BYTES = 18 };

static int find_path(char path[PATH_MAX])
{
    const char *home = getenv("HOME");
    struct passwd user, *found = NULL;
    char strings[4096];
    ferry_descriptors_reserve_standard();
    if ((!home || home[0] != '/') && getpwuid_r(geteuid(), &user, strings, sizeof(strings), &found) == 0 &&
        found)
        home = user.pw_dir;
    if (!home || home[0] != '/' || snprintf(path, PATH_MAX, "%s/" NAME, home) >= PATH_MAX - SUFFIX_BYTES)
        return ferry_fail(FERRY_ERR_SYSTEM,
                          "there is no home folder for the key file: set HOME, or " OR_SET_SECRET);
    return FERRY_OK;
}

static int fail_to(const char *verb, const char *path)
{
    const int status = ferry_fail_errno("cannot %s the key file %.200s", verb, path);
    return ferry_fail(status, "%s; " OR_SET_SECRET, ferry_last_error());
}

/*
 * Ranks on many nodes may do this at once. Each writes a file of its own, and the first link() wins. Unlike
 * O_EXCL, that never shows a file that is still empty, and it is atomic on every version of NFS.
 */
static int make(const char *path)
{
    struct ferry_token key, suffix;
    char own[PATH_MAX + SUFFIX_BYTES];
    char text[DIGITS + 2];
    int status = ferry_token_random(&key);
    if (status == FERRY_OK)
        status = ferry_token_random(&suffix);
    if (status != FERRY_OK)
        return status;
    snprintf(own, sizeof(own), "%s.%016" PRIx64, path, suffix.word[0]);
    snprintf(text, sizeof(text), "%016" PRIx64 "%016" PRIx64 "\n", key.word[0], key.word[1]);
    int fd = FERRY_NEW_DESCRIPTOR(open(own, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (fd < 0)
        return fail_to("make", path);
    errno = ENOSPC; /* for a short write */
    if (pwrite(fd, text, DIGITS + 1, 0) != DIGITS + 1 || fsync(fd) != 0 ||
        (link(own, path) != 0 && errno != EEXIST))
        status = fail_to("make", path);
    ferry_close(&fd);
    unlink(own);
    return status;
}

/* O_NONBLOCK, in case it is a FIFO. */
static int open_for_reading(const char *path)
{
    return FERRY_NEW_DESCRIPTOR(open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC));
}

static int open_or_make(const char *path, int *fd)
{
    *fd = open_for_reading(path);
    if (*fd < 0 && errno == ENOENT) {
        const int status = make(path);
        const uint64_t deadline = ferry_deadline(APPEARS_WITHIN_NS);
        if (status != FERRY_OK)
            return status;
        while ((*fd = open_for_reading(path)) < 0 && (errno == ENOENT || errno == ESTALE) &&
               !ferry_expired(deadline))
            ferry_sleep(50 * FERRY_MS);
    }
    return *fd < 0 ? fail_to("read", path) : FERRY_OK;
}

static int read_key(int fd, const char *path, struct ferry_token *key)
{
    struct stat about;
    char text[DIGITS + 3] = "";
    if (fstat(fd, &about) != 0 || (S_ISREG(about.st_mode) && pread(fd, text, sizeof(text) - 1, 0) < 0))
        return fail_to("read", path);
    if (about.st_uid != geteuid())
        return ferry_fail(FERRY_ERR_DENIED,
                          "the key file %.200s belongs to another user: delete it, or " OR_SET_SECRET, path);
    if (about.st_mode & (S_IRWXG | S_IRWXO))
        return ferry_fail(
            FERRY_ERR_DENIED,
            "other users have access to the key file %.200s: delete it to get a new key, or " OR_SET_SECRET,
            path);
    if (strspn(text, "0123456789abcdef") != DIGITS || (text[DIGITS] && strcmp(text + DIGITS, "\n") != 0))
        return ferry_fail(
            FERRY_ERR_DENIED,
            "the key file %.200s does not hold %d hexadecimal digits: delete it to get a new key", path,
            DIGITS);
    text[DIGITS] = '\0';
    *key = ferry_token_of_text(text);
    return FERRY_OK;
}

int ferry_key_file_read(char path[PATH_MAX], struct ferry_token *key)
{
    int fd = -1;
    int status = find_path(path);
    if (status == FERRY_OK)
        status = open_or_make(path, &fd);
    if (status == FERRY_OK)
        status = read_key(fd, path, key);
    ferry_close(&fd);
    return status;
}
