/* Reads a rendezvous from a launcher's environment. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "core/bootstrap/rendezvous.h"

enum { JOB_VARIABLES = 4 };

struct launcher {
    const char *name;
    /* Names of environment variables. */
    const char *rank, *size;
    const char *local_size, *nodes, *secret; /* each may be NULL */
    const char *job[JOB_VARIABLES];          /* together they tell this job from others */
    /* Where rank 0 listens in a job of several nodes. Leaves it empty if the launcher does not say. */
    int (*find_address)(struct ferry_token job, char *address, size_t capacity);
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

/* torchrun's own store has MASTER_PORT, so take the next. */
static int torchrun_address(struct ferry_token job, char *address, size_t capacity)
{
    const char *host = variable("MASTER_ADDR");
    int port = 0;
    (void)job;
    if (!host)
        return FERRY_OK;
    int status = read_number("MASTER_PORT", 1, 65534, &port);
    snprintf(address, capacity, strchr(host, ':') && host[0] != '[' ? "[%s]:%d" : "%s:%d", host, port + 1);
    return status;
}

/* The first host of a list such as "gpu[03-08,11]-ib,cpu1", at a port below the ephemeral ones. */
static int slurm_address(struct ferry_token job, char *address, size_t capacity)
{
    const char *list = variable("SLURM_STEP_NODELIST");
    while (list && *list && *list != ',') {
        const bool range = *list == '[';
        const size_t length = strcspn(list + range, range ? "-,]" : "[,");
        ferry_append(address, capacity, "%.*s", (int)length, list + range);
        list += range ? strcspn(list, "]") : length;
        list += range && *list;
    }
    if (address[0])
        ferry_append(address, capacity, ":%d", 20000 + (int)(job.word[0] % 10000));
    return FERRY_OK;
}

/* Launchers nest, so the innermost comes first. A Slurm batch script has a rank too, but no step size. */
static const struct launcher launchers[] = {
    {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", .find_address = torchrun_address,
     .job = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}},
    {"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE",
     .secret = "OMPI_MCA_orte_precondition_transports", .job = {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}},
    {"Hydra", "PMI_RANK", "PMI_SIZE", .local_size = "MPI_LOCALNRANKS"},
    {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", .nodes = "SLURM_STEP_NUM_NODES",
     .job = {"SLURM_JOB_ID", "SLURM_STEP_ID"}, .find_address = slurm_address},
};

static const struct launcher *detect(void)
{
    for (size_t i = 0; i < FERRY_COUNT(launchers); i++) {
        const struct launcher *launcher = &launchers[i];
        /* srun's PMI-2 plug-in sets Hydra's rank and size, and nothing else of Hydra's. */
        bool is_mimicked = !launcher->job[0] && !variable(launcher->local_size) && variable("SLURM_STEP_ID");
        if (variable(launcher->rank) && variable(launcher->size) && !is_mimicked)
            return launcher;
    }
    return NULL;
}

static void describe_job(const struct launcher *launcher, char *job, size_t capacity)
{
    snprintf(job, capacity, "%s %d", launcher->name, (int)geteuid());
    for (int i = 0; i < JOB_VARIABLES; i++)
        if (variable(launcher->job[i]))
            ferry_append(job, capacity, " %s", variable(launcher->job[i]));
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

static int use_tcp(const struct launcher *launcher, const ferry_options *options, const char *job,
                   const char *secret, struct ferry_rendezvous *rendezvous)
{
    char address[sizeof(options->address)];
    int status = FERRY_OK;
    snprintf(address, sizeof(address), "%s", options->address);
    if (!address[0] && launcher->find_address)
        status = launcher->find_address(ferry_token_of_text(job), address, sizeof(address));
    if (status != FERRY_OK)
        return status;
    if (!address[0])
        return ferry_fail(
            FERRY_ERR_ARGUMENT,
            "%s does not say where rank 0 is: set FERRY_ADDRESS to its host:port, or start from MPI",
            launcher->name);
    if (!secret && rendezvous->self.rank == 0)
        ferry_log(FERRY_LOG_WARN,
                  "%s gives no secret, so whoever knows the job's id can join it at %s; set "
                  "FERRY_SECRET",
                  launcher->name, address);
    return ferry_rendezvous_at(address, secret ? secret : job, rendezvous->self.rank, rendezvous->self.size,
                               options, rendezvous);
}

int ferry_rendezvous_of_launcher(const ferry_options *options, struct ferry_rendezvous *rendezvous)
{
    const struct launcher *launcher = detect();
    struct ferry_identity *self = &rendezvous->self;
    *rendezvous = (struct ferry_rendezvous){.self = {.rank = 0, .size = 1}};
    if (!launcher)
        return FERRY_OK;
    bool is_on_one_node = false;
    int status = read_number(launcher->size, 1, FERRY_MAX_RANKS, &self->size);
    if (status == FERRY_OK)
        status = read_number(launcher->rank, 0, self->size - 1, &self->rank);
    if (status == FERRY_OK && self->size > 1)
        status = check_one_node(launcher, self->size, &is_on_one_node);
    if (status != FERRY_OK || self->size == 1)
        return status;

    char job[512];
    const char *secret = options->secret[0] ? options->secret : variable(launcher->secret);
    describe_job(launcher, job, sizeof(job));
    if (options->address[0] || !is_on_one_node)
        return use_tcp(launcher, options, job, secret, rendezvous);

    /* A local socket needs no port and admits only this user. Hydra's only job id is the parent's pid. */
    if (!launcher->job[0])
        ferry_append(job, sizeof(job), " %d", (int)getppid());
    self->key = ferry_token_of_text(secret ? secret : job);
    rendezvous->address = ferry_address_local(ferry_token_of_text(job));
    rendezvous->listen_on = ferry_address_list_of(rendezvous->address);
    return FERRY_OK;
}
