/* ferry-check: moves and verifies data between the ranks of a job, over every transport. */
#include "tools/check/check.h"

#include <getopt.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "harness/launch.h"
#include "harness/launcher.h"

enum { EXIT_FAILED = 1, EXIT_USAGE = 2 };
enum { DEADLINE_MS = 20000, LONGEST_DEADLINE_MS = 1000000000 };

/* How many deadlines a rank waits for another, all of whose earlier pairs may be hanging. */
enum { CONTROL_DEADLINES = 2 * MOST_FOR_ALL_PAIRS };

static const char usage[] =
    "Usage: ferry-check [--transport NAME | --death]\n"
    "Moves and verifies data between the ranks over every transport and through a team, and prints\n"
    "a result for each.\n"
    "Run it under mpirun, srun or torchrun, or alone.\n"
    "\n"
    "  --transport NAME  check only this one, which must then work for every pair\n"
    "  --death           check only whether a team's members survive the death of one: each rank\n"
    "                    starts a process, and one of those is killed. With NVLink multicast this\n"
    "                    may fault the GPUs, so run it on idle ones.\n"
    "  -h, --help\n"
    "\n"
    "A wait fails after 20 s, unless FERRY_TIMEOUT_MS is set.\n"
    "Exit status: 0 if all that is usable passed and every pair is reached, 1 if not, 2 for bad usage.\n";

__attribute__((noreturn)) static void refuse(const char *what, const char *why)
{
    fprintf(stderr, "ferry-check: %s%s\n", what, why);
    exit(EXIT_USAGE);
}

static void must(int status, const char *doing)
{
    if (status == FERRY_OK)
        return;
    fprintf(stderr, "ferry-check: %s: %s\n", doing, ferry_last_error());
    _exit(EXIT_FAILED);
}

/* Returns the transport that was named, or NULL. */
static const char *parse(struct check *check, int argc, char **argv)
{
    static const struct option options[] = {{"transport", required_argument, NULL, 't'},
                                            {"death", no_argument, NULL, 'd'},
                                            {"help", no_argument, NULL, 'h'},
                                            {NULL, 0, NULL, 0}};
    const char *transport = NULL;
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        if (option == 'h')
            exit(fputs(usage, stdout) < 0);
        if (option == 'd')
            check->tests_death = true;
        else if (option == 't')
            transport = optarg;
        else
            refuse("allowed: --transport NAME, --death, --help", "");
    }
    if (optind < argc)
        refuse("it takes only --transport NAME, --death and --help, not ", argv[optind]);
    if (transport && check->tests_death)
        refuse("--transport NAME and --death exclude each other", "");
    return transport;
}

/* NULL for "auto", and for a list of transports to exclude. */
static const char *find_transport(const char *wanted)
{
    char names[300];
    const char *name;
    snprintf(names, sizeof(names), "\"%.40s\"; allowed: auto", wanted);
    for (int i = 0; (name = ferry_transport_name(i)); i++) {
        if (strcasecmp(name, wanted) == 0)
            return name;
        snprintf(names + strlen(names), sizeof(names) - strlen(names), ", %s", name);
    }
    if (strcasecmp(wanted, "auto") != 0 && wanted[0] != '^')
        refuse("this build has no transport ", names);
    return NULL;
}

static void choose_options(struct check *check, const char *transport)
{
    ferry_options *options = &check->options;
    const char *deadline = getenv("FERRY_TIMEOUT_MS");
    if (ferry_options_init(options) != FERRY_OK)
        refuse("", ferry_last_error());
    if (transport && ferry_options_set(options, "FERRY_TRANSPORT", transport) != FERRY_OK)
        refuse("--transport: ", ferry_last_error());
    check->only = find_transport(options->transport);
    if (!deadline || !deadline[0])
        options->timeout_ms = DEADLINE_MS;
    options->proxy_autostart = 1;
}

static int gather_by_control(void *control, const void *mine, void *all, size_t bytes)
{
    return ferry_allgather(control, mine, all, bytes) != FERRY_OK;
}

static int create_comm(const struct check *check, ferry_options options, const char *transport,
                       ferry_comm **comm)
{
    must(ferry_options_set(&options, "FERRY_TRANSPORT", transport), "choosing a transport");
    return ferry_comm_create_allgather(gather_by_control, check->control, check->rank, check->size, &options,
                                       comm);
}

/* The FERRY_TRANSPORT that names no transport, and keeps the user's exclusions. */
static const char *any_transport(const struct check *check)
{
    return check->options.transport[0] == '^' ? check->options.transport : "auto";
}

/* Only a communicator knows how many NICs auto comes to. */
static void count_connections(struct check *check, const ferry_comm *comm)
{
    ferry_options options;
    must(ferry_comm_options(comm, &options), "cannot start");
    const unsigned own =
        (unsigned)(options.nic_count > options.proxy_threads ? options.nic_count : options.proxy_threads);
    unsigned *all = harness_alloc((size_t)check->size, sizeof(*all));
    must(ferry_allgather(check->control, &own, all, sizeof(own)), "cannot start");
    for (int rank = 0; rank < check->size; rank++)
        check->connections = all[rank] > check->connections ? all[rank] : check->connections;
    free(all);
}

/* Which GPU each rank takes. This also gets CUDA's slow start out of the way. */
static void query_ranks(struct check *check, ferry_options long_timeout)
{
    ferry_comm *comm = NULL;
    must(create_comm(check, long_timeout, any_transport(check), &comm), "cannot start");
    check->ranks = harness_alloc((size_t)check->size, sizeof(*check->ranks));
    for (int rank = 0; rank < check->size; rank++)
        must(ferry_rank_query(comm, rank, &check->ranks[rank]), "asking about a rank");
    count_connections(check, comm);
    must(ferry_bind_thread(comm), "binding");
    must(ferry_barrier(check->control), "cannot start");
    must(ferry_comm_destroy(comm), "cannot start");
}

/* The control communicator has no GPU, so that its streams do not compete for the hardware queues. */
static void start(struct check *check)
{
    ferry_options long_timeout = check->options;
    if (long_timeout.timeout_ms > 0)
        long_timeout.timeout_ms = long_timeout.timeout_ms < LONGEST_DEADLINE_MS / CONTROL_DEADLINES
                                      ? long_timeout.timeout_ms * CONTROL_DEADLINES
                                      : FERRY_NONE;
    ferry_options control = long_timeout;
    control.gpu = FERRY_NONE;
    must(ferry_options_set(&control, "FERRY_TRANSPORT", "auto"), "choosing a transport");
    must(harness_create_comm(&control, &check->control), "cannot start");
    check->rank = ferry_comm_rank(check->control);
    check->size = ferry_comm_size(check->control);
    if (check->tests_death)
        return; /* the GPU is for the member */
    query_ranks(check, long_timeout);
    schedule_pairs(check);
}

/* Naming a transport fails on all ranks if one cannot use it. The others are still to be checked. */
static bool begin_transport(const struct check *check, struct transport_run *run, struct results *results)
{
    const bool is_excluded = strcasestr(any_transport(check), run->transport) != NULL;
    run->is_default =
        !is_excluded && create_comm(check, check->options, run->transport, &run->comm) == FERRY_OK;
    if (!run->is_default &&
        create_comm(check, check->options, any_transport(check), &run->comm) != FERRY_OK) {
        record_failure(results, "rank %d cannot start: %s", check->rank, ferry_last_error());
        return false;
    }
    char nics[TEXT_BYTES - 100];
    const int status = ferry_transport_describe(run->comm, run->transport, nics, sizeof(nics));
    if (status == FERRY_OK && nics[0])
        snprintf(results->nics, sizeof(results->nics), "rank %d uses %s", check->rank, nics);
    if (status != FERRY_OK)
        record_instance(&results->unusable, "rank %d (%s): %s", check->rank, check->ranks[check->rank].host,
                        ferry_last_error());
    return true;
}

static bool has_rdma_everywhere(const struct check *check)
{
    glob_t found = {0};
    const bool own = glob("/sys/class/{infiniband,cxi}/*", GLOB_BRACE, NULL, &found) == 0;
    bool *all = harness_alloc((size_t)check->size, sizeof(*all));
    must(ferry_allgather(check->control, &own, all, sizeof(own)), "asking for the ranks' devices");
    const bool everywhere = !memchr(all, false, (size_t)check->size);
    globfree(&found);
    free(all);
    return everywhere;
}

/* Without RDMA, these two libraries would open TCP ports to the cluster that ask for no key. */
static bool needs_naming(const struct check *check, const char *transport)
{
    return !check->only && check->ranks[0].local_size < check->size &&
           (strcmp(transport, "ucx") == 0 || strcmp(transport, "libfabric") == 0) &&
           !has_rdma_everywhere(check);
}

static bool check_transport(const struct check *check, const char *transport)
{
    struct transport_run run = {.transport = transport};
    struct results *results = harness_alloc(1, sizeof(*results));
    if (needs_naming(check, transport))
        record_instance(&results->unusable,
                        "a node has no RDMA device; to check it over TCP, pass --transport %s", transport);
    else if (begin_transport(check, &run, results))
        for (int i = 0; i < check->peer_count; i++)
            check_pair(check, &run, &check->peers[i], results);
    const bool passed = report_transport(check, transport, results);
    free(results);
    /* The abort ends what failed pairs have left, so nothing below has more to tell. */
    ferry_barrier(check->control);
    if (run.comm)
        ferry_comm_abort(run.comm);
    ferry_comm_destroy(run.comm);
    return passed;
}

static bool check_multicast(const struct check *check)
{
    ferry_comm *comm = NULL;
    const int status = create_comm(check, check->options, any_transport(check), &comm);
    return check_teams(check, status, comm);
}

/* Every rank gets rank 0's conclusion, and none exits before that has been printed. */
static bool print_conclusion(const struct check *check, bool passed)
{
    if (check->rank == 0)
        printf("\nferry-check: %s\n", passed ? "passed" : "FAILED");
    passed &= fflush(stdout) == 0 && !ferror(stdout);
    bool *all = harness_alloc((size_t)check->size, sizeof(*all));
    passed = ferry_allgather(check->control, &passed, all, sizeof(passed)) == FERRY_OK && all[0];
    free(all);
    return passed;
}

static bool check_all_paths(struct check *check)
{
    start(check);
    if (!check->only && check->ranks[0].local_size < check->size)
        setenv("FI_PROVIDER", "^tcp,net,psm3,mlx", 0); /* for the same reason as in needs_naming() */
    report_header(check);
    bool passed = true;
    const char *name;
    for (int i = 0; (name = ferry_transport_name(i)); i++)
        if (!check->only || strcmp(name, check->only) == 0)
            passed &= check_transport(check, name);
    if (!check->only)
        passed &= check_multicast(check);
    return report_coverage(check) && passed;
}

static bool check_only_death(struct check *check)
{
    const struct member_process member = start_member(&check->options);
    start(check);
    if (check->size < 2)
        refuse("--death needs at least two ranks, so run it under mpirun, srun or torchrun", "");
    if (check->rank == 0)
        printf("Ferry %s: %d ranks\n\n", ferry_version(), check->size);
    return check_death(check, member);
}

int main(int argc, char **argv)
{
    struct check check = {.only = NULL};
    setvbuf(stdout, NULL, _IOLBF, 0);
    choose_options(&check, parse(&check, argc, argv));
    /* Each transport brings new streams, and MPS gives a process only two queues for them. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "8", 0);
    const bool passed =
        print_conclusion(&check, check.tests_death ? check_only_death(&check) : check_all_paths(&check));
    ferry_comm_destroy(check.control);
    free(check.peers);
    free(check.ranks);
    return passed ? 0 : EXIT_FAILED;
}
