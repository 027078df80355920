/*
 * The rendezvous of a job that a launcher has started: its key, and where rank 0 is. On one node that is a
 * local socket, which admits only this user. Over TCP the key is all that keeps strangers out, so it comes
 * from FERRY_SECRET, the launcher's secret, PMIx or the key file, and never from the job's name alone.
 */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/interface.h"
#include "base/settings.h"
#include "base/shortage.h"
#include "core/bootstrap/key_file.h"
#include "core/bootstrap/launcher.h"
#include "core/bootstrap/pmix.h"
#include "core/bootstrap/rendezvous.h"

enum { WARN_AFTER_S = 20, RANK_0_AHEAD_S = 4 };

/* What rank 0 says through PMIx. */
struct announcement {
    struct ferry_token key;
    struct ferry_address_list hosts; /* empty if there was no announcement */
};

static_assert(2 * sizeof(struct announcement) < FERRY_PMIX_TEXT_BYTES, "it travels in hexadecimal");

static int write_announcement(const ferry_options *options, char *text)
{
    struct announcement own;
    memset(&own, 0, sizeof(own));
    int status = ferry_token_random(&own.key);
    if (status == FERRY_OK)
        FERRY_RETRY(status, ferry_interface_addresses(options->socket_ifname, NULL, &own.hosts));
    for (size_t at = 0; at < sizeof(own) && status == FERRY_OK; at++)
        snprintf(text + 2 * at, 3, "%02x", ((const uint8_t *)&own)[at]);
    return status;
}

static int read_announcement(const char *text, struct announcement *announcement)
{
    if (strlen(text) != 2 * sizeof(*announcement))
        return ferry_fail(FERRY_ERR_REMOTE, "rank 0 could not make a key, or find an address of its own");
    for (size_t at = 0; at < sizeof(*announcement); at++)
        ((uint8_t *)announcement)[at] =
            (uint8_t)strtoul((char[]){text[2 * at], text[2 * at + 1], '\0'}, NULL, 16);
    return FERRY_OK;
}

static bool is_announced(const struct announcement *announcement)
{
    return ferry_address_list_count(&announcement->hosts) > 0;
}

static bool needs_pmix(const struct ferry_launch *launch, const ferry_options *options)
{
    const bool has_secret = options->secret[0] || launch->secret;
    char path[PATH_MAX];
    struct ferry_token key;
    int status = FERRY_OK;
    if (launch->pmix != FERRY_PMIX_FENCE)
        return launch->pmix != FERRY_PMIX_NONE && !(has_secret && options->address[0]);
    if (!has_secret)
        FERRY_RETRY(status, ferry_key_file_read(path, &key));
    /* A key file that others can read is not passed over in silence. */
    if (status != FERRY_ERR_SYSTEM)
        return false;
    ferry_log(FERRY_LOG_INFO, "rank %d turns to PMIx: %s", launch->rank, ferry_last_error());
    return true;
}

/* A rank 0 that listens at FERRY_ADDRESS long before the broadcast ends has done without PMIx. */
static int await_broadcast(enum ferry_pmix_way way, const struct ferry_rendezvous *rendezvous, char *text,
                           uint64_t deadline)
{
    const int rank = rendezvous->self.rank;
    for (int seconds = 1, ahead = 0;; seconds++) {
        const uint64_t soon = ferry_deadline(FERRY_SECOND);
        const int status = ferry_pmix_broadcast(way, rank, text, MIN(soon, deadline));
        if (status != FERRY_AGAIN)
            return status;
        if (ferry_expired(deadline))
            return ferry_fail(
                FERRY_ERR_TIMEOUT,
                "not all ranks had called PMIx by the deadline (FERRY_TIMEOUT_MS); " FERRY_WITHOUT_PMIX);
        if (rank > 0 && rendezvous->address.length > 0 && ferry_rendezvous_has_rank_0(rendezvous) &&
            ++ahead == RANK_0_AHEAD_S)
            return ferry_fail(FERRY_ERR_UNSUPPORTED, "rank 0 does not use it");
        if (seconds == WARN_AFTER_S)
            ferry_log(FERRY_LOG_WARN,
                      "rank %d is still waiting in PMIx for ranks that are late, lack libpmix, or have other "
                      "settings; " FERRY_WITHOUT_PMIX,
                      rank);
    }
}

/*
 * If rank 0 has no announcement it still takes part, so that the others do not wait for it. `lack` gets the
 * reason if the rank must do without PMIx.
 */
static int share_announcement(enum ferry_pmix_way way, const struct ferry_rendezvous *rendezvous,
                              const ferry_options *options, uint64_t deadline,
                              struct announcement *announcement, struct ferry_error *lack)
{
    char text[FERRY_PMIX_TEXT_BYTES] = "";
    struct ferry_error error = {FERRY_OK, ""};
    if (rendezvous->self.rank == 0)
        ferry_error_keep(&error, write_announcement(options, text));
    const int status = await_broadcast(way, rendezvous, text, deadline);
    if (status == FERRY_ERR_UNSUPPORTED) {
        ferry_error_keep(lack, status);
        ferry_log(FERRY_LOG_INFO, "rank %d starts without PMIx: %s", rendezvous->self.rank, lack->reason);
        return FERRY_OK;
    }
    ferry_error_keep(&error, status == FERRY_OK ? read_announcement(text, announcement) : status);
    return ferry_error_raise(&error);
}

/* ---- Where rank 0 is, unless FERRY_ADDRESS says ---- */

static void use_announced_hosts(const struct announcement *announcement, struct ferry_rendezvous *rendezvous)
{
    rendezvous->hosts = rendezvous->listen_on = announcement->hosts;
    rendezvous->address = ferry_address_list_at(&announcement->hosts, 0);
}

static int use_launchers_host(const struct ferry_launch *launch, const ferry_options *options,
                              uint64_t deadline, const struct ferry_error *pmix_lack,
                              struct ferry_rendezvous *rendezvous)
{
    char at_any_port[sizeof(launch->host) + 2];
    if (!launch->host[0])
        return ferry_fail(
            FERRY_ERR_ARGUMENT,
            "%s does not say where rank 0 is: set FERRY_ADDRESS to its host:port, or start from MPI%s%s",
            launch->launcher, pmix_lack->status != FERRY_OK ? "; PMIx would say, but: " : "",
            pmix_lack->reason);
    snprintf(at_any_port, sizeof(at_any_port), "%s:1", launch->host);
    const int status = ferry_rendezvous_resolve(at_any_port, options, deadline, rendezvous);
    if (status != FERRY_OK)
        return ferry_fail(status, "%s; FERRY_ADDRESS overrides the host that %s gives", ferry_last_error(),
                          launch->launcher);
    rendezvous->hosts = ferry_address_list_of(rendezvous->address);
    return FERRY_OK;
}

/* ---- The key ---- */

static int use_key_file(struct ferry_rendezvous *rendezvous)
{
    char path[PATH_MAX];
    int status = FERRY_OK;
    FERRY_RETRY(status, ferry_key_file_read(path, &rendezvous->self.key));
    if (status == FERRY_OK)
        snprintf(rendezvous->key_advice, sizeof(rendezvous->key_advice),
                 "this rank's key is from %.100s: give all nodes the same file, or set the same FERRY_SECRET "
                 "on all ranks",
                 path);
    return status;
}

/* FERRY_SECRET is left to the caller, which mixes it into every kind of key. */
static int choose_key(const struct ferry_launch *launch, const struct announcement *announcement,
                      const ferry_options *options, struct ferry_rendezvous *rendezvous)
{
    struct ferry_token *key = &rendezvous->self.key;
    const char *port = strrchr(options->address, ':');
    char job[sizeof(launch->job) + 32];
    int status = FERRY_OK;
    /* These two suffice for ranks of separate launches to form a job. */
    if (options->secret[0] && options->address[0])
        return FERRY_OK;
    if (options->secret[0])
        *key = (struct ferry_token){{0, 0}};
    else if (launch->secret)
        *key = ferry_token_of_text(launch->secret);
    else if (is_announced(announcement))
        *key = announcement->key;
    else
        status = use_key_file(rendezvous);
    /* Two jobs of one user must not take each other's ranks. */
    snprintf(job, sizeof(job), "%s %.20s", launch->job, port ? port : "");
    *key = ferry_token_mac(*key, job, strlen(job));
    return status;
}

static int use_tcp(const struct ferry_launch *launch, const ferry_options *options,
                   struct ferry_rendezvous *rendezvous)
{
    const uint64_t deadline = ferry_deadline(ferry_options_timeout_ns(options));
    const bool has_address = options->address[0] != '\0';
    struct announcement announcement = {.hosts = {{0}}};
    struct ferry_error pmix_lack = {FERRY_OK, ""};
    rendezvous->job_name = has_address ? FERRY_ANY_JOB_NAME : ferry_token_of_text(launch->job);
    int status =
        has_address ? ferry_rendezvous_resolve(options->address, options, deadline, rendezvous) : FERRY_OK;
    if (status == FERRY_OK && needs_pmix(launch, options))
        status = share_announcement(launch->pmix, rendezvous, options, deadline, &announcement, &pmix_lack);
    if (status == FERRY_OK && !has_address && is_announced(&announcement))
        use_announced_hosts(&announcement, rendezvous);
    else if (status == FERRY_OK && !has_address)
        status = use_launchers_host(launch, options, deadline, &pmix_lack, rendezvous);
    return status == FERRY_OK ? choose_key(launch, &announcement, options, rendezvous) : status;
}

int ferry_rendezvous_of_launcher(const ferry_options *options, struct ferry_rendezvous *rendezvous)
{
    struct ferry_launch launch;
    const int status = ferry_launcher_read(options->address[0] != '\0', &launch);
    *rendezvous = (struct ferry_rendezvous){.self = {.rank = launch.rank, .size = launch.size}};
    if (status != FERRY_OK || launch.size == 1)
        return status;
    if (launch.uses_tcp)
        return use_tcp(&launch, options, rendezvous);
    rendezvous->self.key = rendezvous->job_name = ferry_token_of_text(launch.job);
    rendezvous->address = ferry_address_local(rendezvous->job_name);
    rendezvous->listen_on = ferry_address_list_of(rendezvous->address);
    return FERRY_OK;
}
