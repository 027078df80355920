/* Where the key of a launcher's job across nodes comes from without FERRY_SECRET. */
#include <limits.h>
#include <pwd.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "test/startup/job.h"

#define DIGITS "0123456789abcdef0123456789abcdef\n"

static char path[PATH_MAX];
static struct port port;

static void launch(int rank, int size)
{
    set_number("SLURM_PROCID", rank);
    set_number("SLURM_STEP_NUM_TASKS", size);
    set_number("SLURM_STEP_NUM_NODES", size);
}

static void prepare(void)
{
    snprintf(path, sizeof(path), "%s/.ferry-key", getenv("HOME"));
    set_number("SLURM_JOB_ID", getpid());
    set_number("SLURM_STEP_ID", 0);
    setenv("SLURM_STEP_NODELIST", "127.0.0.1", 1);
}

static void write_file(const char *text, mode_t mode)
{
    FILE *file = fopen(path, "w");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0 && chmod(path, mode) == 0);
}

static void read_file(char text[64])
{
    FILE *file = fopen(path, "r");
    CHECK(file && fgets(text, 64, file) && fclose(file) == 0);
}

static void start(int rank)
{
    ferry_comm *comm = NULL;
    launch(rank, job_size);
    CHECK_OK(ferry_comm_create(NULL, &comm));
    job_finish(comm, rank);
}

static void start_at_once(int rank)
{
    job_sync();
    start(rank);
}

static void make_keys(void)
{
    char first[64], kept[64], second[64];
    struct stat about;
    prepare();
    umask(0);
    job_run_processes(12, start_at_once);
    CHECK(stat(path, &about) == 0);
    CHECK_EQUAL(about.st_mode & 0777, 0600);
    read_file(first);
    job_run_processes(2, start);
    read_file(kept);
    CHECK(unlink(path) == 0);
    job_run_processes(2, start);
    read_file(second);
    CHECK(strcmp(first, kept) == 0 && strcmp(first, second) != 0);
}

TEST(ranks_that_start_at_once_make_one_private_random_key_and_keep_it)
{
    job_use_new_home(make_keys);
}

static void check_refused(int status, const char *words)
{
    ferry_comm *comm = NULL;
    launch(0, 2);
    CHECK_FAILS(ferry_comm_create(NULL, &comm), status, words);
}

static void try_bad_files(void)
{
    static const char *const junk[] = {"", "sesame\n", "0123456789abcdef\n", "0" DIGITS, DIGITS "more"};
    prepare();
    for (mode_t others = 1; others < 0100; others <<= 1) {
        write_file(DIGITS, 0600 | others);
        check_refused(FERRY_ERR_DENIED, "other users have access to the key file");
    }
    for (size_t i = 0; i < COUNT_OF(junk); i++) {
        write_file(junk[i], 0600);
        check_refused(FERRY_ERR_DENIED, "does not hold 32 hexadecimal digits");
    }
    write_file(DIGITS, 0600);
    if (chown(path, geteuid() + 1, (gid_t)-1) == 0) /* only root can */
        check_refused(FERRY_ERR_DENIED, "belongs to another user");
    CHECK(unlink(path) == 0 && mkfifo(path, 0600) == 0);
    check_refused(FERRY_ERR_DENIED, "does not hold 32 hexadecimal digits");
}

TEST(a_key_file_that_is_not_private_or_holds_no_key_is_refused)
{
    job_use_new_home(try_bad_files);
}

TEST(without_a_place_for_the_file_only_a_job_with_a_secret_starts)
{
    setenv("HOME", "/proc/self", 1); /* not even root can write there */
    prepare();
    check_refused(FERRY_ERR_SYSTEM, "cannot make the key file /proc/self/.ferry-key");
    CHECK(strstr(ferry_last_error(), "set the same FERRY_SECRET on all ranks"));
    setenv("PMI_SHARED_SECRET", "17254896314775236841", 1);
    job_run_processes(2, start);
    unsetenv("PMI_SHARED_SECRET");
    setenv("FERRY_SECRET", "sesame", 1);
    job_run_processes(2, start);
}

static char account_home[PATH_MAX]; /* empty if the user has no account, as in many containers */

/* Stands in for the C library's, so that no case touches the real home folder. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
int getpwuid_r(uid_t uid, struct passwd *user, char *strings, size_t capacity, struct passwd **found)
{
    snprintf(strings, capacity, "%s", account_home);
    *user = (struct passwd){.pw_uid = uid, .pw_dir = strings};
    *found = account_home[0] ? user : NULL;
    return 0;
}

static void start_without_the_variable(void)
{
    prepare();
    unsetenv("HOME");
    check_refused(FERRY_ERR_SYSTEM, "there is no home folder for the key file: set HOME, or set the same");
    snprintf(account_home, sizeof(account_home), "%.*s", (int)(strrchr(path, '/') - path), path);
    job_run_processes(2, start);
    CHECK(unlink(path) == 0);
    setenv("HOME", "", 1);
    job_run_processes(2, start);
    CHECK(access(path, R_OK) == 0);
}

TEST(without_the_variable_home_the_file_is_in_the_accounts_folder)
{
    job_use_new_home(start_without_the_variable);
}

TEST(one_node_needs_a_key_too_if_it_listens_at_ferry_address)
{
    ferry_comm *comm = NULL;
    setenv("HOME", "/proc/self", 1);
    setenv("FERRY_ADDRESS", port_reserve(AF_INET).address, 1);
    launch(0, 2);
    set_number("SLURM_STEP_NUM_NODES", 1);
    CHECK_FAILS(ferry_comm_create(NULL, &comm), FERRY_ERR_SYSTEM, "cannot make the key file");
}

/* ---- Rank 1 comes with everything but the key first ---- */

static void (*intrude)(void);

static void start_after_intrusion(int rank)
{
    if (rank == 1) {
        launch(1, 2);
        intrude();
    }
    start(rank);
}

static void run_with_intruder(void (*intruder)(void))
{
    intrude = intruder;
    setenv("FERRY_LOG", "warn", 1);
    capture_begin(STDERR_FILENO);
    job_run_processes(2, start_after_intrusion);
    CHECK_EQUAL(
        occurrences(capture_end(), "claims to be rank 1, and keeps waiting: it holds another secret; "), 1);
}

static void be_denied(void)
{
    ferry_comm *comm = NULL;
    CHECK_FAILS(ferry_comm_create(NULL, &comm), FERRY_ERR_DENIED, "it holds another secret");
}

static void come_from_another_home(void)
{
    job_use_new_home(be_denied);
    CHECK(strstr(ferry_last_error(),
                 "/.ferry-key: give all nodes the same file, or set the same FERRY_SECRET"));
    *strrchr(path, '/') = '\0';
    setenv("HOME", path, 1);
}

static void come_from_another_step(void)
{
    set_number("SLURM_STEP_ID", 1);
    be_denied();
    set_number("SLURM_STEP_ID", 0);
}

static void come_with_another_shared_secret(void)
{
    setenv("PMI_SHARED_SECRET", "2", 1);
    be_denied();
    setenv("PMI_SHARED_SECRET", "1", 1);
}

static void try_intruders(void)
{
    prepare();
    run_with_intruder(come_from_another_home);
    port = port_reserve(AF_INET);
    setenv("FERRY_ADDRESS", port.address, 1);
    run_with_intruder(come_from_another_step);
    setenv("PMI_SHARED_SECRET", "1", 1);
    run_with_intruder(come_with_another_shared_secret);
}

TEST(another_key_is_denied_with_its_cure_and_rank_0_logs_it_and_keeps_waiting)
{
    job_use_new_home(try_intruders);
}
