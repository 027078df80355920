/* Ferry's log raises no signal, and is written to no file but the real standard error. */
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "test/process/support.h"

static int saved_stderr = -1;

static void run_and_log(void)
{
    setenv("FERRY_LOG", "debug", 1);
    setenv("FERRY_NO_SUCH_SETTING", "1", 1);
    run_alone();
}

static void log_to(int fd)
{
    saved_stderr = dup(STDERR_FILENO);
    CHECK(dup2(fd, STDERR_FILENO) == STDERR_FILENO);
    run_and_log();
    dup2(saved_stderr, STDERR_FILENO);
}

static off_t size_of(int fd)
{
    struct stat about;
    CHECK(fstat(fd, &about) == 0);
    return about.st_size;
}

TEST(the_log_follows_a_redirection)
{
    const int file = fileno(tmpfile());
    log_to(file);
    CHECK(size_of(file) > 0);
}

TEST(a_log_that_nobody_reads_raises_no_sigpipe)
{
    int ends[2];
    CHECK(pipe(ends) == 0 && close(ends[0]) == 0);
    log_to(ends[1]);
}

TEST(a_log_at_the_file_size_limit_raises_no_sigxfsz)
{
    enum { LIMIT = 4 << 20 };
    const int file = fileno(tmpfile());
    CHECK(lseek(file, LIMIT, SEEK_SET) == LIMIT);
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){LIMIT, LIMIT}) == 0);
    log_to(file);
    CHECK_EQUAL(size_of(file), 0);
}

/* The lowest free number goes to a file of data. */
static void log_beside_data(int flags)
{
    CHECK_EQUAL(open("data", O_RDWR | O_CREAT | flags, 0600), STDERR_FILENO);
    run_and_log();
    CHECK_EQUAL(size_of(STDERR_FILENO), 0);
}

static void fill_lower_descriptors(void)
{
    for (int fd = 0; fd < STDERR_FILENO; fd++)
        CHECK(fcntl(fd, F_GETFD) >= 0 || open("/dev/null", O_RDWR) == fd);
}

TEST(the_log_is_not_written_to_a_file_that_has_reused_descriptor_2)
{
    enter_new_folder();
    fill_lower_descriptors();
    close(STDERR_FILENO);
    log_beside_data(O_CLOEXEC);
}

static void start_again_without_stderr(void *name)
{
    setenv("TEST_HAS_NO_STDERR", "1", 1);
    CHECK(dup2(open("/dev/null", O_WRONLY), STDOUT_FILENO) == STDOUT_FILENO);
    fill_lower_descriptors();
    close(STDERR_FILENO);
    execl("/proc/self/exe", "process-output", name, NULL);
    _exit(1);
}

TEST(a_program_that_starts_without_standard_error_keeps_its_first_file)
{
    if (getenv("TEST_HAS_NO_STDERR")) {
        log_beside_data(0);
        return;
    }
    enter_new_folder();
    CHECK_EQUAL(test_wait(test_fork(start_again_without_stderr, (void *)__func__)), 0);
}
