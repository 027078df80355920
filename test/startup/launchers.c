/*
 * Starting from the variables that launchers set. Jobs of "several nodes" have loopback addresses as hosts.
 */
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "test/startup/job.h"

/* Where the job's name goes, so that test runs at the same time do not connect to each other. */
static long job_id;
static bool spans_nodes;
static void (*launch)(int rank);

static void torchrun(int rank)
{
    set_number("RANK", rank);
    set_number("WORLD_SIZE", job_size);
    set_number("LOCAL_WORLD_SIZE", spans_nodes ? 1 : job_size);
    set_number("TORCHELASTIC_RUN_ID", job_id);
}

static void open_mpi(int rank)
{
    set_number("OMPI_COMM_WORLD_RANK", rank);
    set_number("OMPI_COMM_WORLD_SIZE", job_size);
    set_number("OMPI_COMM_WORLD_LOCAL_SIZE", spans_nodes ? 1 : job_size);
    set_number("PMIX_NAMESPACE", job_id);
}

static void hydra(int rank)
{
    set_number("PMI_RANK", rank);
    set_number("PMI_SIZE", job_size);
    set_number("MPI_LOCALNRANKS", spans_nodes ? 1 : job_size);
}

static void srun(int rank)
{
    set_number("SLURM_PROCID", rank);
    set_number("SLURM_STEP_NUM_TASKS", job_size);
    set_number("SLURM_STEP_NUM_NODES", spans_nodes ? job_size : 1);
    set_number("SLURM_JOB_ID", job_id);
    set_number("SLURM_STEP_ID", 0);
}

/* Twice, because a program may make a second communicator from the same variables. */
static void start_twice(int rank)
{
    launch(rank);
    for (int round = 0; round < 2; round++) {
        ferry_comm *comm = NULL;
        CHECK_OK(ferry_comm_create(NULL, &comm));
        job_finish(comm, rank);
    }
}

static void run_under(void (*launcher)(int rank))
{
    job_id = job_id ? job_id : getpid();
    launch = launcher;
    job_run_processes(3, start_twice);
}

static void check_refused(const char *words)
{
    ferry_comm *comm = NULL;
    CHECK_FAILS(ferry_comm_create(NULL, &comm), FERRY_ERR_ARGUMENT, words);
}

TEST(every_launcher_starts_one_node_with_no_settings)
{
    run_under(torchrun);
    run_under(open_mpi);
    run_under(hydra);
    run_under(srun);
}

TEST(every_launcher_starts_several_nodes_at_ferry_address)
{
    spans_nodes = true;
    setenv("FERRY_ADDRESS", port_reserve(AF_INET).address, 1);
    setenv("FERRY_SECRET", "sesame", 1);
    run_under(torchrun);
    run_under(open_mpi);
    run_under(hydra);
    run_under(srun);
}

static void span_nodes_from(const char *master)
{
    spans_nodes = true;
    job_id = getpid();
    setenv("FERRY_SECRET", "sesame", 1);
    setenv("MASTER_ADDR", master, 1);
    setenv("MASTER_PORT", "29500", 1);
}

static void torchrun_after_restarts(int rank)
{
    torchrun(rank);
    set_number("TORCHELASTIC_RESTART_COUNT", rank);
    setenv("MASTER_ADDR", rank == 0 ? "localhost" : "127.0.0.1", 1);
}

TEST(torchrun_nodes_may_differ_in_their_restart_counts_and_their_names_for_the_master)
{
    span_nodes_from("127.0.0.1");
    run_under(torchrun_after_restarts);
}

TEST(torchrun_may_give_a_bare_ipv6_address)
{
    if (port_reserve(AF_INET6).fd < 0)
        test_skip("no IPv6 loopback");
    span_nodes_from("::1");
    run_under(torchrun);
}

/* ---- The ports that follow from the job ---- */

enum { PORTS = 4 };

/* The error of a rank that finds no rank 0 names them. */
static void find_ports(long ports[PORTS])
{
    static const char *const before[PORTS] = {"127.0.0.1:", "ports ", ", ", " and "};
    ferry_options options;
    ferry_comm *comm = NULL;
    CHECK_OK(ferry_options_init(&options));
    options.timeout_ms = 1;
    job_size = 3;
    torchrun(1);
    CHECK_FAILS(ferry_comm_create(&options, &comm), FERRY_ERR_TIMEOUT, "rank 0 is absent");
    CHECK(strstr(ferry_last_error(), "set FERRY_ADDRESS"));
    char *at = (char *)ferry_last_error();
    for (int i = 0; i < PORTS; i++) {
        CHECK(strstr(at, before[i]));
        ports[i] = strtol(strstr(at, before[i]) + strlen(before[i]), &at, 10);
        CHECK(ports[i] >= 20000 && ports[i] < 29000);
    }
}

static int occupy(long port)
{
    const struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons((uint16_t)port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    const int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (bind(fd, (const struct sockaddr *)&address, sizeof(address)) != 0 || listen(fd, 100) != 0)
        test_skip("another program has the job's port");
    return fd;
}

static void start_once(int rank)
{
    ferry_comm *comm = NULL;
    torchrun(rank);
    CHECK_OK(ferry_comm_create(NULL, &comm));
    job_finish(comm, rank);
}

TEST(a_port_that_another_program_has_is_passed_over_and_is_sent_nothing)
{
    long ports[PORTS];
    int clients = 0;
    span_nodes_from("127.0.0.1");
    find_ports(ports);
    const int other = occupy(ports[0]);
    job_run_processes(3, start_once);
    for (int fd; (fd = accept(other, NULL, NULL)) >= 0; clients++)
        CHECK_EQUAL(read(fd, &(char){0}, 1), 0);
    CHECK(clients >= 3);
}

static char other_address[32];

/* Ranks 3 and 4 are a job with the same secret, whose rank 0 has the first port until the others are done. */
static void start_beside_another_job(int rank)
{
    ferry_comm *comm = NULL;
    if (rank == 0)
        CHECK_FAILS(ferry_comm_create_address(other_address, "wrong", 1, 2, NULL, &comm), FERRY_ERR_DENIED,
                    "another secret");
    if (rank < 3) {
        torchrun(rank);
        set_number("WORLD_SIZE", 3);
        CHECK_OK(ferry_comm_create(NULL, &comm));
        CHECK_EQUAL(ferry_comm_size(comm), 3);
    }
    if (rank != 3)
        job_sync();
    if (rank >= 3)
        CHECK_OK(ferry_comm_create_address(other_address, "sesame", rank - 3, 2, NULL, &comm));
    CHECK_OK(ferry_barrier(comm));
    CHECK_OK(ferry_comm_destroy(comm));
}

static void leave_rank_3_out_of_syncs(int rank)
{
    job_size = 4;
    start_beside_another_job(rank);
}

TEST(a_port_that_another_job_has_is_passed_over)
{
    long ports[PORTS];
    span_nodes_from("127.0.0.1");
    find_ports(ports);
    close(occupy(ports[0]));
    snprintf(other_address, sizeof(other_address), "127.0.0.1:%ld", ports[0]);
    job_run_processes(5, leave_rank_3_out_of_syncs);
}

STRESS;
TEST(rank_0_says_what_to_set_if_all_its_ports_are_in_use)
{
    long ports[PORTS];
    ferry_comm *comm = NULL;
    span_nodes_from("127.0.0.1");
    find_ports(ports);
    for (int i = 0; i < PORTS; i++)
        occupy(ports[i]);
    torchrun(0);
    CHECK_FAILS(ferry_comm_create(NULL, &comm), FERRY_ERR_SYSTEM, "nor on 3 other ports: set FERRY_ADDRESS");
}

/* ---- Two claims to one rank ---- */

static int claimed_twice;
static useconds_t listen_delay_us;

/* Replaces libc's, so that a rival can find an address bound and not yet listening. */
__attribute__((visibility("default"))) int listen(int fd, int n)
{
    usleep(listen_delay_us);
    return (int)syscall(SYS_listen, fd, n);
}

/* Processes 0 to 2 have their own ranks. Rank 2 comes once process 3 or its rival has been refused. */
static void claim(int process)
{
    const int rank = process < 3 ? process : claimed_twice;
    ferry_comm *comm = NULL;
    job_size = 3;
    torchrun(rank);
    job_size = 2;
    if (rank == 2)
        job_sync();
    const int status = ferry_comm_create(NULL, &comm);
    if (status != FERRY_OK) {
        CHECK_EQUAL(rank, claimed_twice);
        CHECK_FAILS(status, FERRY_ERR_DENIED, " is taken");
        job_sync();
        return;
    }
    job_size = 3;
    job_finish(comm, rank);
}

static void claim_on_one_node_and_on_several(void)
{
    job_id = getpid();
    for (claimed_twice = 0; claimed_twice < 2; claimed_twice++)
        job_run_processes(4, claim);
    span_nodes_from("127.0.0.1");
    for (claimed_twice = 0; claimed_twice < 2; claimed_twice++)
        job_run_processes(4, claim);
}

TEST(a_second_claim_to_a_rank_is_told_so_and_the_job_starts)
{
    claim_on_one_node_and_on_several();
}

TEST(a_second_rank_0_is_told_so_even_before_the_first_listens)
{
    listen_delay_us = 20000;
    claim_on_one_node_and_on_several();
}

/* ---- The launchers' variables ---- */

/* Each rank spells the list differently, and they connect only if all read the same host out of it. */
static void srun_with_node_list(int rank)
{
    static const char *const lists[] = {"127.0.0.[1-3]", "127.0.[0,4].[1,7-8],127.0.0.9",
                                        "127.0.0.1,127.0.0.[2-3]"};
    srun(rank);
    setenv("SLURM_STEP_NODELIST", lists[rank], 1);
}

TEST(srun_nodes_rendezvous_at_the_first_host_of_the_list)
{
    spans_nodes = true;
    setenv("FERRY_SECRET", "sesame", 1);
    run_under(srun_with_node_list);
}

TEST(several_nodes_without_an_address_are_told_what_to_set)
{
    spans_nodes = true;
    job_size = 2;
    hydra(1);
    check_refused("Hydra does not say where rank 0 is: set FERRY_ADDRESS");
    open_mpi(1);
    check_refused("Open MPI does not say where rank 0 is: set FERRY_ADDRESS");
}

TEST(the_innermost_launcher_wins)
{
    /* Each outer launcher started one task of its own, which all the ranks inherit. */
    void (*const outermost_first[])(int) = {srun, hydra, open_mpi, torchrun};
    for (size_t i = 1; i < COUNT_OF(outermost_first); i++) {
        job_size = 5;
        outermost_first[i - 1](4);
        run_under(outermost_first[i]);
    }
}

static void srun_with_pmi2(int rank)
{
    srun(rank);
    set_number("PMI_RANK", rank);
    set_number("PMI_SIZE", job_size);
}

TEST(sruns_pmi_variables_are_not_taken_for_hydra)
{
    run_under(srun_with_pmi2);
}

TEST(a_batch_script_without_srun_is_one_rank)
{
    ferry_comm *comm = NULL;
    set_number("SLURM_PROCID", 0);
    set_number("SLURM_NTASKS", 8);
    CHECK_OK(ferry_comm_create(NULL, &comm));
    job_finish(comm, 0);
}

TEST(inherited_variables_of_one_rank_do_not_split_a_job)
{
    static const struct {
        void (*launcher)(int rank);
        const char *message;
    } cases[] = {{srun, "WORLD_SIZE is 1, but srun has started 4 ranks"},
                 {hydra, "WORLD_SIZE is 1, but Hydra has started 4 ranks"},
                 {open_mpi, "unset RANK and WORLD_SIZE for one job, or OMPI_COMM_WORLD_SIZE for separate"}};
    job_size = 1;
    torchrun(0);
    job_size = 4;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        cases[i].launcher(0);
        check_refused(cases[i].message);
    }
}

TEST(one_rank_by_every_launcher_is_one_rank)
{
    ferry_comm *comm = NULL;
    torchrun(0);
    open_mpi(0);
    srun(0);
    CHECK_OK(ferry_comm_create(NULL, &comm));
    job_finish(comm, 0);
}

TEST(one_of_several_ranks_whose_number_is_unknown_is_refused)
{
    set_number("PMIX_RANK", 1);
    check_refused("PMIX_RANK is 1, but the launcher does not say how many ranks there are");
    setenv("PMI_PORT", "localhost:1", 1);
    set_number("PMI_ID", 0);
    set_number("MPI_LOCALNRANKS", 2);
    check_refused("with -pmi-port, Hydra does not say");
}

TEST(a_malformed_variable_is_named)
{
    static const struct {
        const char *variable, *value, *message;
    } cases[] = {
        {"RANK", "first", "RANK is \"first\"; allowed: 0 to 1"},
        {"RANK", "-1", "RANK is \"-1\"; allowed: 0 to 1"},
        {"RANK", "2", "RANK is \"2\"; allowed: 0 to 1"},
        {"WORLD_SIZE", "0", "WORLD_SIZE is \"0\"; allowed: 1 to 16384"},
        {"WORLD_SIZE", "2x", "WORLD_SIZE is \"2x\"; allowed: 1 to 16384"},
        {"WORLD_SIZE", "99999999999999999999", "allowed: 1 to 16384"},
        {"LOCAL_WORLD_SIZE", "all", "LOCAL_WORLD_SIZE is \"all\"; allowed: 1 to 2"},
        {"MASTER_PORT", "http", "MASTER_PORT is \"http\"; allowed: 1 to 65535"},
        {"MASTER_PORT", "65536", "MASTER_PORT is \"65536\"; allowed: 1 to 65535"},
        {"MASTER_PORT", "", "MASTER_PORT is \"\""},
    };
    spans_nodes = true;
    job_size = 2;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        torchrun(0);
        setenv("MASTER_ADDR", "127.0.0.1", 1);
        set_number("MASTER_PORT", 29500);
        setenv(cases[i].variable, cases[i].value, 1);
        check_refused(cases[i].message);
    }
}
