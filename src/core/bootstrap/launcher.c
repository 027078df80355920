#include "core/bootstrap/launcher.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/shortage.h"
#include "base/text.h"
#include "core/bootstrap/ancestors.h"
#include "core/bootstrap/oob.h"

enum { JOB_VARIABLES = 2 };

struct launcher {
    const char *name;
    /* Names of environment variables. All but the first two may be NULL. */
    const char *rank, *size;
    const char *local_size, *nodes;
    const char *job[JOB_VARIABLES];       /* together they tell this job from others */
    const char *local_job[JOB_VARIABLES]; /* more of those, which may differ between the nodes of a job */
    /* Fills in the host, the secret and the way of PMIx, as far as the launcher has them. */
    int (*read_network)(bool needs_host, struct ferry_launch *launch);
};

static const char *variable(const char *name)
{
    const char *value = name ? getenv(name) : NULL;
    return value && value[0] ? value : NULL;
}

static int read_number(const char *name, int least, int most, int *value)
{
    uint64_t number = 0;
    const char *text = variable(name);
    if (!text || !ferry_parse_number(text, &number) || number < (uint64_t)least || number > (uint64_t)most)
        return ferry_fail(FERRY_ERR_ARGUMENT, "%s is \"%.40s\"; allowed: %d to %d", name, text ? text : "",
                          least, most);
    *value = (int)number;
    return FERRY_OK;
}

static bool is_set_to(const char *name, const char *value)
{
    return variable(name) && strcmp(variable(name), value) == 0;
}

/* False if it is unset, or no number. */
static bool exceeds(const char *name, uint64_t limit)
{
    uint64_t number = 0;
    return variable(name) && ferry_parse_number(variable(name), &number) && number > limit;
}

/* ---- Each launcher's way across nodes ---- */

static int read_torchrun(bool needs_host, struct ferry_launch *launch)
{
    const char *host = variable("MASTER_ADDR");
    int port = 0;
    if (!host || !needs_host)
        return FERRY_OK;
    snprintf(launch->host, sizeof(launch->host), strchr(host, ':') && host[0] != '[' ? "[%s]" : "%s", host);
    return read_number("MASTER_PORT", 1, 65535, &port); /* it may be all that tells the job from others */
}

/* Only version 4 has a job id of this name. Later ones have no random key to put into the other variable. */
static int read_open_mpi(bool needs_host, struct ferry_launch *launch)
{
    (void)needs_host;
    const bool is_version_4 = variable("OMPI_MCA_ess_base_jobid") != NULL;
    if (is_version_4)
        launch->secret = variable("OMPI_MCA_orte_precondition_transports");
    if (variable("PMIX_NAMESPACE") && variable("PMIX_RANK"))
        launch->pmix = is_version_4 ? FERRY_PMIX_PUBLISH_AND_STAY : FERRY_PMIX_PUBLISH;
    return FERRY_OK;
}

/*
 * Hydra's PMI socket is left to the program's MPI. Hydra kills the job if a process that has used the socket
 * exits without finalizing it, and closes it once it is finalized, after which MPI_Init() would fail.
 */
static int read_hydra(bool needs_host, struct ferry_launch *launch)
{
    (void)needs_host;
    launch->secret = variable("PMI_SHARED_SECRET");
    return FERRY_OK;
}

/* The first host of a list such as "gpu[03-08,11]-ib,cpu1". */
static void read_first_host(const char *list, char *host, size_t capacity)
{
    while (list && *list && *list != ',') {
        const bool range = *list == '[';
        const size_t length = strcspn(list + range, range ? "-,]" : "[,");
        ferry_append(host, capacity, "%.*s", (int)length, list + range);
        list += range ? strcspn(list, "]") : length;
        list += range && *list;
    }
}

static int read_srun(bool needs_host, struct ferry_launch *launch)
{
    char own_namespace[80] = "";
    if (variable("SLURM_JOB_ID") && variable("SLURM_STEP_ID"))
        ferry_append(own_namespace, sizeof(own_namespace), "slurm.pmix.%s.%s", variable("SLURM_JOB_ID"),
                     variable("SLURM_STEP_ID"));
    launch->pmix = is_set_to("PMIX_NAMESPACE", own_namespace) ? FERRY_PMIX_FENCE : FERRY_PMIX_NONE;
    launch->secret = variable("PMI_SHARED_SECRET");
    if (needs_host)
        read_first_host(variable("SLURM_STEP_NODELIST"), launch->host, sizeof(launch->host));
    /* The list is sorted, so with --distribution=arbitrary it need not start with rank 0's node. */
    if (launch->rank == 0 && exceeds("SLURM_NODEID", 0))
        launch->host[0] = '\0';
    return FERRY_OK;
}

/* ---- Which launcher it is ---- */

enum { TORCHRUN, OPEN_MPI, HYDRA, SRUN };

/*
 * Launchers nest, so the innermost comes first. A Slurm batch script has a rank too, but no step size. Each
 * of torchrun's agents counts only the restarts that its own workers caused.
 */
static const struct launcher launchers[] = {
    [TORCHRUN] = {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE",
                  .job = {"MASTER_PORT", "TORCHELASTIC_RUN_ID"},
                  .local_job = {"MASTER_ADDR", "TORCHELASTIC_RESTART_COUNT"}, .read_network = read_torchrun},
    [OPEN_MPI] = {"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE",
                  .job = {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}, .read_network = read_open_mpi},
    [HYDRA] = {"Hydra", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", .read_network = read_hydra},
    [SRUN] = {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", .nodes = "SLURM_STEP_NUM_NODES",
              .job = {"SLURM_JOB_ID", "SLURM_STEP_ID"}, .read_network = read_srun},
};

/* The first from that index on whose variables are set, or NULL. */
static const struct launcher *detect(size_t first)
{
    for (size_t i = first; i < FERRY_COUNT(launchers); i++) {
        const struct launcher *launcher = &launchers[i];
        /* srun's PMI-2 plug-in sets Hydra's rank and size, and nothing else of Hydra's. */
        const bool is_mimicked = i == HYDRA && !variable(launcher->local_size) && variable("SLURM_STEP_ID");
        if (variable(launcher->rank) && variable(launcher->size) && !is_mimicked)
            return launcher;
    }
    return NULL;
}

/* Such a process is one of several, and must not take itself for a job of one rank, or for srun's task. */
static int check_size_is_known(const struct launcher *launcher)
{
    static const char *const ranks[] = {"PMIX_RANK", "PMI_RANK", "PALS_RANKID"};
    if ((!launcher || launcher == &launchers[SRUN]) && variable("PMI_PORT") &&
        (exceeds("PMI_ID", 0) || exceeds("MPI_LOCALNRANKS", 1)))
        return ferry_fail(FERRY_ERR_ARGUMENT, "with -pmi-port, Hydra does not say how many ranks there are: "
                                              "leave that option out, or start from MPI");
    for (size_t i = 0; i < FERRY_COUNT(ranks) && !launcher; i++)
        if (exceeds(ranks[i], 0))
            return ferry_fail(FERRY_ERR_ARGUMENT,
                              "%s is %.20s, but the launcher does not say how many ranks there are: set RANK "
                              "and WORLD_SIZE, or start from MPI",
                              ranks[i], variable(ranks[i]));
    return FERRY_OK;
}

/*
 * A job of one rank is right if its launcher runs within another launcher's task. If its variables were only
 * inherited, as RANK=0 and WORLD_SIZE=1 often are, each of the other launcher's ranks would run alone.
 */
static int check_is_alone(const struct launcher *launcher)
{
    const struct launcher *other = launcher;
    char entry[80] = "";
    pid_t origin = 0;
    bool is_within_other = false;
    do
        other = detect((size_t)(other - launchers) + 1);
    while (other && !exceeds(other->size, 1));
    if (!other)
        return FERRY_OK;
    ferry_append(entry, sizeof(entry), "%s=%s", launcher->size, variable(launcher->size));
    int status = ferry_ancestor_without(entry, &origin);
    if (status == FERRY_OK)
        status = ferry_process_has_variable(origin, other->rank, &is_within_other);
    if (status != FERRY_OK || is_within_other)
        return status;
    return ferry_fail(FERRY_ERR_ARGUMENT,
                      "%s is 1, but %s has started %.20s ranks, which would each run alone: unset %s and %s "
                      "for one job, or %s for separate ones",
                      launcher->size, other->name, variable(other->size), launcher->rank, launcher->size,
                      other->size);
}

/* ---- The job ---- */

static void append_values(const char *const names[JOB_VARIABLES], struct ferry_launch *launch)
{
    for (int i = 0; i < JOB_VARIABLES; i++)
        if (variable(names[i]))
            ferry_append(launch->job, sizeof(launch->job), " %s", variable(names[i]));
}

/* Hydra has no job id but the process id of its proxy, which need not be the rank's parent. */
static int find_hydras_proxy(pid_t *proxy)
{
    uint64_t fd = 0;
    if (variable("PMI_FD") && ferry_parse_number(variable("PMI_FD"), &fd) && fd <= INT32_MAX &&
        ferry_socket_pair_maker((int)fd, proxy))
        return FERRY_OK;
    /* A wrapper or MPI_Finalize() has closed the socket. */
    return ferry_ancestor_without(launchers[HYDRA].local_size, proxy);
}

static int describe_local_job(const struct launcher *launcher, struct ferry_launch *launch)
{
    pid_t proxy = 0;
    int status = FERRY_OK;
    if (launcher == &launchers[HYDRA])
        FERRY_RETRY(status, find_hydras_proxy(&proxy));
    append_values(launcher->local_job, launch);
    ferry_append(launch->job, sizeof(launch->job), " %d %d", (int)geteuid(), (int)proxy);
    return status;
}

/* A launcher that does not say is taken to span several nodes. */
static int check_one_node(const struct launcher *launcher, int size, bool *is_one)
{
    const char *name = launcher->nodes ? launcher->nodes : launcher->local_size;
    int number = 0;
    int status = variable(name) ? read_number(name, 1, size, &number) : FERRY_OK;
    *is_one = number == (launcher->nodes ? 1 : size);
    return status;
}

int ferry_launcher_read(bool has_address, struct ferry_launch *launch)
{
    const struct launcher *launcher = detect(0);
    bool is_on_one_node = false;
    *launch = (struct ferry_launch){.rank = 0, .size = 1};
    int status = check_size_is_known(launcher);
    if (status != FERRY_OK || !launcher)
        return status;
    status = read_number(launcher->size, 1, FERRY_MAX_RANKS, &launch->size);
    if (status == FERRY_OK)
        status = read_number(launcher->rank, 0, launch->size - 1, &launch->rank);
    if (status == FERRY_OK)
        status = launch->size == 1 ? check_is_alone(launcher)
                                   : check_one_node(launcher, launch->size, &is_on_one_node);
    if (status != FERRY_OK || launch->size == 1)
        return status;

    launch->launcher = launcher->name;
    launch->uses_tcp = has_address || !is_on_one_node;
    ferry_append(launch->job, sizeof(launch->job), "%s", launcher->name);
    append_values(launcher->job, launch);
    return launch->uses_tcp ? launcher->read_network(!has_address, launch)
                            : describe_local_job(launcher, launch);
}
