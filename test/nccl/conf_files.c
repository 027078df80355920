/* Tests NCCL's configuration files. A process reads them once, so each reading is a child's. */
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <unistd.h>

#include "nccl/settings.h"
#include "test/nccl/fixture.h"

static char folder[] = "/tmp/ferry-conf-XXXXXX";

static struct reading {
    ferry_options options;
    char log[4000];
} * reading;

static const char *path_of(const char *name)
{
    static char path[100];
    snprintf(path, sizeof(path), "%s/%s", folder, name);
    return path;
}

static void write_bytes(const char *name, const char *bytes, size_t count)
{
    FILE *file = fopen(path_of(name), "w");
    CHECK(file && fwrite(bytes, 1, count, file) == count && fclose(file) == 0);
}

#define WRITE(name, text) write_bytes(name, text, sizeof(text) - 1)

static void prepare(void)
{
    CHECK(mkdtemp(folder));
    reading = test_shared_memory(sizeof(*reading));
    setenv("HOME", folder, true);
    unsetenv("NCCL_CONF_FILE");
    unsetenv("NCCL_SOCKET_IFNAME");
    unsetenv("FERRY_LOG");
}

static void read_in_child(void *unused)
{
    char **before = environ;
    FILE *log = tmpfile();
    const int saved = dup(STDERR_FILENO);
    (void)unused;
    CHECK(log && dup2(fileno(log), STDOUT_FILENO) >= 0 && dup2(fileno(log), STDERR_FILENO) >= 0);
    const int status = ferry_nccl_read_options(&reading->options);
    CHECK(dup2(saved, STDERR_FILENO) >= 0);
    CHECK_OK(status);
    CHECK(environ == before && !getenv("NCCL_IB_TC") && !getenv("FERRY_FIFO_SIZE"));
    rewind(log);
    reading->log[fread(reading->log, 1, sizeof(reading->log) - 1, log)] = '\0';
}

static const ferry_options *read_options(void)
{
    CHECK_EQUAL(test_wait(test_fork(read_in_child, NULL)), 0);
    return &reading->options;
}

#define CHECK_LOGGED(words)                \
    (strstr(reading->log, words) ? (void)0 \
                                 : test_fail(__FILE__, __LINE__, "no \"%s\" in: %s", words, reading->log))

/* The folder is then /etc too. */
static void prepare_site(void)
{
    if (unshare(CLONE_NEWUSER | CLONE_NEWNS) != 0 && unshare(CLONE_NEWNS) != 0)
        test_skip("no mount namespace, in which to replace /etc");
    if (mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0)
        test_skip("mounts are not allowed");
    prepare();
    CHECK(mount(folder, "/etc", NULL, MS_BIND, NULL) == 0);
}

TEST(the_environment_comes_before_the_users_file_and_that_before_the_sites)
{
    prepare_site();
    WRITE("nccl.conf",
          "NCCL_IB_TC=1\nNCCL_IB_SL=1\nNCCL_IB_TIMEOUT=1\nNCCL_IB_GID_INDEX=1\nNCCL_MAX_CTAS=1\n");
    WRITE(".nccl.conf", "NCCL_IB_TC=2\nNCCL_IB_TC=9\nNCCL_IB_SL=2\nNCCL_IB_TIMEOUT=2\n");
    WRITE("named", "NCCL_IB_TC=3\n");
    setenv("NCCL_IB_TIMEOUT", "4", true);
    setenv("NCCL_MAX_CTAS", "", true);
    const ferry_options *got = read_options();
    CHECK(got->ib_gid_index == 1 && got->ib_traffic_class == 2 && got->ib_service_level == 2);
    CHECK(got->ib_timeout == 4 && got->coll_blocks == 32);
    setenv("NCCL_CONF_FILE", path_of("named"), true);
    got = read_options();
    CHECK(got->ib_traffic_class == 3 && got->ib_service_level == 1 && got->ib_timeout == 4);
    CHECK_EQUAL(reading->log[0], '\0');
    test_remove_tree(folder);
}

TEST(a_file_may_come_from_windows_or_a_job_script)
{
    prepare();
    WRITE(".nccl.conf", "\xef\xbb\xbfNCCL_IB_TC=106\r\n"
                        "\r\n"
                        "  # caf\xe9 NCCL_IB_SL=9\r\n"
                        "export\tNCCL_SOCKET_IFNAME=\"=eth0, eth1\"  # not mgmt0\r"
                        "\tNCCL_IB_HCA = ^=mlx5_2:1 # broken\n"
                        "NCCL_P2P_DISABLE='1'\n"
                        "NCCL_IB_GID_INDEX= # none\n"
                        "OFI_NCCL_PROTOCOL=RDMA\n"
                        "FERRY_SECRET=a#b\n"
                        "FERRY_TIMEOUT_MS=7\n"
                        "FERRY_FIFO_SIZE=4k\n"
                        "NCCL_IB_TIMEOUT=22 ");
    unsetenv("FERRY_TIMEOUT_MS");
    const ferry_options *got = read_options();
    CHECK(got->ib_traffic_class == 106 && got->ib_service_level == 0 && got->ib_timeout == 22);
    CHECK(strcmp(got->socket_ifname, "=eth0, eth1") == 0 && strcmp(got->ib_hca, "^=mlx5_2:1") == 0);
    CHECK(got->p2p_level == FERRY_P2P_LEVEL_NONE && strcmp(got->secret, "a#b") == 0);
    CHECK(got->ib_gid_index == FERRY_AUTO && got->fifo_size == 4096 && got->timeout_ms == 7);
    CHECK_EQUAL(reading->log[0], '\0');
    setenv("NCCL_DEBUG", "INFO", true);
    read_options();
    CHECK_LOGGED(".nccl.conf, line 12: NCCL_IB_TIMEOUT is 22");
    CHECK_LOGGED("FERRY_SECRET is (hidden)");
    test_remove_tree(folder);
}

TEST(a_line_of_the_sites_file_that_cannot_be_used_is_named_and_the_others_count)
{
    prepare_site();
    WRITE("nccl.conf", "[nccl]\r\n"
                       "NCCL_IB_SL: 3\r\n"
                       "NCCL_IB_HCA=\"mlx5\n"
                       "NCCL_SOCKET_IFNAME=\xe2\x80\x9c"
                       "eth0\xe2\x80\x9d\n"
                       "NCCL_IB_TIMEOUT=99\n"
                       "NCCL_P2P_DISABLE=true\n"
                       "FI_EFA_FORK_SAFE=1\n"
                       "FERRY_FIFO=4\n"
                       "NCCL_NET_GDR_LEVEL='PIX' SYS\n"
                       "NCCL_IB_TC=5\n");
    const ferry_options *got = read_options();
    CHECK(got->ib_traffic_class == 5 && got->ib_service_level == 0 && got->ib_timeout == 20);
    CHECK(!got->ib_hca[0] && !got->socket_ifname[0] && got->p2p_level == FERRY_AUTO);
    CHECK_LOGGED("/etc/nccl.conf, line 1 is ignored: it is not of the form NAME=value");
    CHECK_LOGGED("line 2 is ignored: it is not of the form");
    CHECK_LOGGED("line 3 is ignored: its quote is not closed");
    CHECK_LOGGED("line 4 is ignored: its value has a character that is not plain ASCII");
    CHECK_LOGGED("line 5: NCCL_IB_TIMEOUT is ignored: FERRY_IB_TIMEOUT cannot be \"99\"");
    CHECK_LOGGED("line 6: NCCL_P2P_DISABLE is \"true\", which counts as 0");
    CHECK_LOGGED("line 7: FI_EFA_FORK_SAFE is ignored");
    CHECK_LOGGED("line 8: FERRY_FIFO is ignored: FERRY_FIFO is not a setting");
    CHECK_LOGGED("line 9 is ignored: there is text after its closing quote");
    WRITE("nccl.conf", "\xff\xfeN\0C\0C\0L\0");
    read_options();
    CHECK_LOGGED("/etc/nccl.conf is ignored: line 1 has a zero byte");
    test_remove_tree(folder);
}

static void be_refused(void *words)
{
    ncclUniqueId id = {""};
    ncclComm_t comm = NULL;
    INVALID(ncclGetUniqueId(&id), words);
    INVALID(ncclCommInitRank(&comm, 1, id, 0), words);
}

static void check_refused(const char *words)
{
    CHECK_EQUAL(test_wait(test_fork(be_refused, (void *)words)), 0);
}

TEST(a_users_file_that_cannot_be_read_fails_the_start_and_is_named_with_its_line)
{
    prepare();
    setenv("FERRY_LOG", "error", true);
    WRITE(".nccl.conf", "NCCL_IB_TC=1\r\n\r\nNCCL_P2P_DISABLE: 1\r\n");
    check_refused("/.nccl.conf, line 3: it is not of the form NAME=value");
    setenv("NCCL_CONF_FILE", path_of("named"), true);
    check_refused("/named: cannot read it: No such file");
    WRITE("named", "\xff\xfeN\0C\0C\0L\0");
    check_refused("/named: line 1 has a zero byte; save the file as UTF-8");
    setenv("NCCL_CONF_FILE", folder, true);
    check_refused("cannot read it: Is a directory");
    setenv("NCCL_CONF_FILE", "/dev/zero", true);
    check_refused("/dev/zero: line 1");
    test_remove_tree(folder);
}

/* The link stands for a folder that may not be searched, since root may search any. */
TEST(a_home_without_a_file_or_out_of_reach_is_no_fault)
{
    prepare();
    read_options();
    CHECK_EQUAL(reading->log[0], '\0');
    CHECK(symlink("loop", path_of("loop")) == 0);
    setenv("HOME", path_of("loop"), true);
    read_options();
    CHECK_EQUAL(reading->log[0], '\0');
    test_remove_tree(folder);
}

TEST(a_file_may_set_the_log_that_its_own_faults_go_to)
{
    char text[200], log[1000] = "";
    prepare();
    const int length =
        snprintf(text, sizeof(text), "OOPS=1\nNCCL_DEBUG=INFO\nNCCL_DEBUG_FILE=%s\n", path_of("log"));
    write_bytes(".nccl.conf", text, (size_t)length);
    CHECK_EQUAL(read_options()->log, FERRY_LOG_INFO);
    const int fd = open(path_of("log"), O_RDONLY | O_CLOEXEC);
    CHECK(fd >= 0 && read(fd, log, sizeof(log) - 1) > 0 && close(fd) == 0);
    CHECK(strstr(log, "NCCL version") && strstr(log, "line 1: OOPS is ignored") && !reading->log[0]);
    test_remove_tree(folder);
}

TEST(a_shortage_fails_the_call_and_loses_no_setting)
{
    struct rlimit usual;
    ncclUniqueId id;
    ferry_options options;
    prepare();
    setenv("FERRY_LOG", "error", true);
    WRITE(".nccl.conf", "NCCL_P2P_DISABLE=1\n");
    CHECK(getrlimit(RLIMIT_NOFILE, &usual) == 0);
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, usual.rlim_max}) == 0);
    const ncclResult_t result = ncclGetUniqueId(&id);
    CHECK(setrlimit(RLIMIT_NOFILE, &usual) == 0);
    NCCL_GIVES(result, ncclSystemError, ".nccl.conf");
    CHECK_OK(ferry_nccl_read_options(&options));
    CHECK_EQUAL(options.p2p_level, FERRY_P2P_LEVEL_NONE);
    test_remove_tree(folder);
}
