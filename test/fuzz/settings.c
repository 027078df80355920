/* Fuzzes the settings, as variables, as text and as a struct, and the launchers' variables. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/settings.h"
#include "core/bootstrap/launcher.h"
#include "core/bootstrap/oob.h"
#include "test/fuzz/fuzz.h"

enum { VARIABLES = 24, VALUE_BYTES = 640 };

/* A launcher's are set together, or the fuzzer would take long to find its rank and size. */
static const char *const launchers[][8] = {
    {"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID",
     "TORCHELASTIC_RESTART_COUNT"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE",
     "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_ID", "PMI_FD", "PMI_PORT", "PMI_ID"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES", "SLURM_STEP_NODELIST", "SLURM_JOB_ID",
     "SLURM_STEP_ID", "SLURM_NODEID"},
};

static char entries[VARIABLES][VALUE_BYTES + 64];
static char *variables[VARIABLES + 1];
static size_t variable_count;

/* A number, or a line, which may go on with a long run of one character. */
static void take_text(struct input *input, char text[VALUE_BYTES])
{
    const uint8_t form = take_byte(input);
    size_t length = 0;
    if (form < 128) {
        snprintf(text, VALUE_BYTES, "%llu", (unsigned long long)take_number(input));
        return;
    }
    for (char next; length < VALUE_BYTES / 2 && (next = (char)take_byte(input)) && next != '\n';)
        text[length++] = next;
    const size_t run = form >= 224 ? (form - 224U) * 10 : 0;
    memset(text + length, run ? take_byte(input) : 0, run);
    text[length + run] = '\0';
}

static void add_variable(const char *name, const char *value)
{
    if (variable_count == VARIABLES)
        return;
    snprintf(entries[variable_count], sizeof(entries[0]), "%s=%s", name, value);
    variables[variable_count] = entries[variable_count];
    variables[++variable_count] = NULL;
}

/* What is shown of a setting can be set again, and means the same. */
static void check_round_trip(const ferry_options *options, int index)
{
    ferry_setting_info before, after;
    ferry_options again = *options;
    REQUIRE_OK(ferry_setting_query(options, index, &before));
    REQUIRE_OK(ferry_options_set(&again, before.name, before.value));
    REQUIRE_OK(ferry_setting_query(&again, index, &after));
    REQUIRE(strcmp(before.value, after.value) == 0);
}

static void try_setting(struct input *input, ferry_options *options)
{
    char value[VALUE_BYTES], name[VALUE_BYTES];
    ferry_setting_info info;
    const uint8_t which = take_byte(input);
    const int index = which % ferry_setting_count();
    const ferry_options before = *options;
    REQUIRE_OK(ferry_setting_query(options, index, &info));
    if (which >= 240)
        take_text(input, name);
    take_text(input, value);
    add_variable(info.name, value);
    if (ferry_options_set(options, which >= 240 ? name : info.name, value) == FERRY_OK)
        check_round_trip(options, index);
    else
        REQUIRE(memcmp(options, &before, sizeof(before)) == 0);
}

static void try_launcher(struct input *input, const ferry_options *options)
{
    struct ferry_launch launch;
    const uint8_t present = take_byte(input);
    const char *const *names = launchers[take_byte(input) % COUNT_OF(launchers)];
    for (int i = 0; names[i]; i++) {
        char value[VALUE_BYTES];
        if (present >> i & 1)
            continue;
        take_text(input, value);
        add_variable(names[i], value);
    }
    const int status = ferry_launcher_read(options->address[0] != '\0', &launch);
    REQUIRE(status == FERRY_OK || status == FERRY_ERR_ARGUMENT);
    REQUIRE(status != FERRY_OK || (launch.rank >= 0 && launch.rank < launch.size &&
                                   launch.size <= FERRY_MAX_RANKS && (launch.size == 1 || launch.job[0])));
}

void fuzz(struct input *input)
{
    char **saved = environ;
    ferry_options options, resolved;
    const uint8_t counts = take_byte(input);
    ferry_log_set_level(FERRY_LOG_ERROR);
    variables[variable_count = 0] = NULL;
    environ = variables;
    REQUIRE_OK(ferry_options_init(&options));
    for (int i = 0; i < counts % 4; i++)
        try_setting(input, &options);
    for (int i = 0; i < counts / 4 % 3; i++)
        try_launcher(input, &options);
    for (int i = 0; i < counts / 64; i++)
        apply_edit(take_edit(input), &options, sizeof(options));
    /* Whatever is refused falls back, so that a rank can go on to tell the others. */
    const int status = ferry_options_resolve(counts & 32 ? NULL : &options, &resolved);
    REQUIRE(status == FERRY_OK || status == FERRY_ERR_ARGUMENT);
    REQUIRE_OK(ferry_options_resolve(&resolved, &options));
    environ = saved;
}
