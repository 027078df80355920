/* Runs a scenario once for each call that can fail, and reports the runs that break a rule. */
#include "test/faults/sweep.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "test/faults/scenarios.h"

enum { MOST_TRIED = 1 << 16, MOST_BROKEN = 8 };

/* A thread that polls makes its calls as often as the clock allows. */
enum { MOST_OCCURRENCES = 64 };

struct totals {
    unsigned runs, errors, fallbacks, missed, broken;
};

static uint64_t *tried; /* a hash table that the cases share */
static int depth;       /* 0 for all */

void sweeps_prepare(void)
{
    const char *setting = getenv("FAULTS_DEPTH");
    depth = setting ? (int)strtol(setting, NULL, 10) : 2;
    CHECK((depth > 0 && depth <= MOST_FRAMES) || (setting && strcmp(setting, "all") == 0));
    tried = test_shared_memory(MOST_TRIED * sizeof(*tried));
}

static uint64_t number_of(const struct call_site *site, int frames)
{
    uint64_t hash = 1;
    for (const char *letter = site->call; *letter; letter++)
        hash = (hash ^ (uint64_t)*letter) * 0x100000001b3;
    for (int i = 0; i < frames; i++)
        hash = (hash ^ site->frames[i]) * 0x100000001b3;
    return hash;
}

static uint64_t *place_in_tried(uint64_t number)
{
    uint64_t slot = number % MOST_TRIED;
    while (tried[slot] != 0 && tried[slot] != number)
        slot = (slot + 1) % MOST_TRIED;
    return &tried[slot];
}

static bool is_chosen(const struct scenario *scenario, const struct call_site *site)
{
    const char *only = getenv("FAULTS_ONLY");
    return !site->is_skipped && !(site->kind == FAULT_OF_SOCKET && scenario->skips_socket_faults) &&
           (!only || strstr(site->call, only) || strtoull(only, NULL, 16) == number_of(site, MOST_FRAMES));
}

static void show_stack(void *argument)
{
    const struct call_site *site = argument;
    char program[32];
    char addresses[MOST_FRAMES][16];
    char *arguments[MOST_FRAMES + 4] = {"addr2line", "-fisp", "-e", program};
    snprintf(program, sizeof(program), "/proc/%d/exe", (int)getppid());
    for (int i = 0; i < MOST_FRAMES - 1 && site->frames[i] != 0; i++) {
        snprintf(addresses[i], sizeof(addresses[i]), "%x", site->frames[i] - 1);
        arguments[4 + i] = addresses[i];
    }
    dup2(STDERR_FILENO, STDOUT_FILENO);
    execvp(arguments[0], arguments);
}

/* Returns whether the fault struck, without breaking a rule. */
static bool try_fault(int victim, struct fault fault, struct totals *totals)
{
    struct run_result result;
    const bool passed = run_with_fault(&fault, &result);
    totals->runs++;
    ++*(!passed                ? &totals->broken
        : !result.was_injected ? &totals->missed
        : result.has_failed    ? &totals->errors
                               : &totals->fallbacks);
    if (passed)
        return result.was_injected;
    fprintf(stderr, "That was after %s failed on rank %d%s, at occurrence %u of FAULTS_ONLY=%llx:\n",
            fault.site.call, victim, fault.lasts ? " for good" : "", fault.occurrence,
            (unsigned long long)number_of(&fault.site, MOST_FRAMES));
    test_wait(test_fork(show_stack, &fault.site));
    return false;
}

static void try_site(const struct scenario *scenario, int victim, const struct call_site *site,
                     struct totals *totals)
{
    uint64_t *mark = place_in_tried(number_of(site, depth));
    const unsigned occurrences = depth > 0 ? *mark == 0 : site->count;
    const unsigned broken = totals->broken;
    for (unsigned n = 0; n < occurrences && n < MOST_OCCURRENCES && totals->broken == broken; n++) {
        if ((try_fault(victim, (struct fault){*site, n, false}, totals) || totals->broken > broken) &&
            depth > 0)
            *mark = number_of(site, depth);
        if (site->kind == FAULT_OF_HEAP && !scenario->skips_lasting_heap_faults && totals->broken == broken)
            try_fault(victim, (struct fault){*site, n, true}, totals);
    }
}

static void apply_settings(const char *settings)
{
    char words[400];
    char *rest = NULL;
    snprintf(words, sizeof(words), "%s", settings);
    for (char *word = strtok_r(words, " ", &rest); word; word = strtok_r(NULL, " ", &rest)) {
        char *value = strchr(word, '=');
        CHECK(value);
        *value++ = '\0';
        setenv(word, value, 1);
    }
}

void sweep(const struct scenario *scenario)
{
    struct totals totals = {0, 0, 0, 0, 0};
    char folder[] = "/tmp/ferry-faults-XXXXXX"; /* for traces */
    setenv("FERRY_TIMEOUT_MS", "20000", 0);
    apply_settings("FERRY_SOCKET_IFNAME=lo FERRY_SPIN_US=0 FERRY_SLEEP_US=500 FERRY_FIFO_SIZE=64 "
                   "FERRY_STAGING_SIZE=16k FERRY_COLL_BLOCKS=1 FERRY_GPU=none FERRY_TRACE_EVENTS=64 "
                   "UCX_TLS=tcp UCX_NET_DEVICES=lo");
    /* The mock libibverbs joins only threads. */
    setenv("VERBS_DEVICES", scenario->as_threads ? "nic0" : "", 1);
    apply_settings(scenario->settings);
    starts_prepare();
    CHECK(mkdtemp(folder) && chdir(folder) == 0);
    for (int victim = 1; victim >= 0; victim--) {
        const struct plan *plan = run_dry(scenario, victim);
        CHECK(plan->site_count > 0);
        for (unsigned i = 0; i < plan->site_count && totals.broken < MOST_BROKEN; i++)
            if (is_chosen(scenario, &plan->sites[i]))
                try_site(scenario, victim, &plan->sites[i], &totals);
    }
    test_remove_tree(folder);
    printf("# %s: %u runs: %u errors, %u fallbacks, %u calls that did not come again, %u broke a rule\n",
           scenario->name, totals.runs, totals.errors, totals.fallbacks, totals.missed, totals.broken);
    fflush(stdout);
    CHECK_EQUAL(totals.broken, 0);
}
