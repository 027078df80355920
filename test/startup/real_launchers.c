/*
 * Runs rank.c under the launchers that are installed. Meson passes its paths in RANK_PROGRAM and
 * RANK_PROGRAM_MPI.
 */
#include <sys/socket.h>

#include "test/startup/job.h"

static void execute(void *command)
{
    execl("/bin/sh", "sh", "-c", (const char *)command, (char *)NULL);
    _exit(127);
}

static bool succeeds(const char *command)
{
    return test_wait(test_fork(execute, (void *)command)) == 0;
}

static void check_three_ranks(const char *command)
{
    capture_begin(STDOUT_FILENO);
    const bool succeeded = succeeds(command);
    const char *output = capture_end();
    fputs(output, stderr);
    CHECK(succeeded);
    CHECK_EQUAL(occurrences(output, "rank 0 of 3"), 1);
    CHECK_EQUAL(occurrences(output, "rank 1 of 3"), 1);
    CHECK_EQUAL(occurrences(output, "rank 2 of 3"), 1);
}

static void run_under_mpirun(const char *program)
{
    if (!succeeds("mpirun --version 2>/dev/null | grep -q 'Open MPI'"))
        test_skip("Open MPI's mpirun is not on PATH");
    CHECK(program);
    setenv("PROGRAM", program, 1);
    /* In a shared folder, another test's job that ends can remove what this one is making. */
    char folder[] = "/tmp/ferry-mpi-XXXXXX";
    CHECK(mkdtemp(folder));
    setenv("OMPI_MCA_orte_tmpdir_base", folder, 1);
    check_three_ranks(
        "exec mpirun --allow-run-as-root --oversubscribe --bind-to none -np 3"
        " --mca plm_rsh_agent false --mca oob_tcp_if_include lo"
        " --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo \"$PROGRAM\" </dev/null");
    rmdir(folder);
}

TEST(starts_from_mpiruns_variables)
{
    run_under_mpirun(getenv("RANK_PROGRAM"));
}

TEST(starts_from_an_mpi_communicator)
{
    if (!getenv("RANK_PROGRAM_MPI"))
        test_skip("built without MPI");
    /* Open MPI leaks, and takes its locks in both orders. */
    setenv("ASAN_OPTIONS", "detect_leaks=0", 1);
    setenv("TSAN_OPTIONS", "detect_deadlocks=0:ignore_noninstrumented_modules=1", 1);
    run_under_mpirun(getenv("RANK_PROGRAM_MPI"));
}

TEST(starts_under_torchrun)
{
    if (!succeeds("command -v torchrun >/dev/null"))
        test_skip("torchrun is not on PATH");
    const struct port port = port_reserve(AF_INET);
    close(port.fd);
    set_number("PORT", port.number);
    check_three_ranks(
        "exec torchrun --nnodes 1 --nproc-per-node 3 --master-addr 127.0.0.1 --master-port $PORT"
        " --no-python \"$RANK_PROGRAM\" </dev/null");
}
