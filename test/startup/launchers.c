/*
 * Starting from the variables that launchers set. Jobs of "several nodes" have loopback addresses as hosts.
 */
#include <sys/socket.h>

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

static void run_torchrun_at(const char *host, struct port port)
{
    spans_nodes = true;
    setenv("MASTER_ADDR", host, 1);
    set_number("MASTER_PORT", port.number - 1);
    run_under(torchrun);
}

TEST(torchrun_nodes_rendezvous_at_the_port_after_the_masters)
{
    run_torchrun_at("127.0.0.1", port_reserve(AF_INET));
}

TEST(torchrun_may_give_a_bare_ipv6_address)
{
    const struct port port = port_reserve(AF_INET6);
    if (port.fd < 0)
        test_skip("no IPv6 loopback");
    run_torchrun_at("::1", port);
}

/* The port follows from the job's id, so look for an id at whose port rank 0 can listen. */
static void find_job_with_free_port(void)
{
    ferry_options options;
    CHECK_OK(ferry_options_init(&options));
    options.timeout_ms = 1;
    job_size = 3;
    for (job_id = getpid();; job_id++) {
        ferry_comm *comm = NULL;
        srun(0);
        if (ferry_comm_create(&options, &comm) == FERRY_ERR_TIMEOUT)
            return;
        CHECK(strstr(ferry_last_error(), "cannot listen at 127.0.0.1:"));
    }
}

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
    setenv("SLURM_STEP_NODELIST", "127.0.0.1", 1);
    find_job_with_free_port();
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
        {"MASTER_PORT", "http", "MASTER_PORT is \"http\"; allowed: 1 to 65534"},
        {"MASTER_PORT", "65535", "MASTER_PORT is \"65535\"; allowed: 1 to 65534"},
        {"MASTER_PORT", "", "MASTER_PORT is \"\""},
    };
    const struct port port = port_reserve(AF_INET);
    spans_nodes = true;
    job_size = 2;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        torchrun(0);
        setenv("MASTER_ADDR", "127.0.0.1", 1);
        set_number("MASTER_PORT", port.number - 1);
        setenv(cases[i].variable, cases[i].value, 1);
        check_refused(cases[i].message);
    }
}
