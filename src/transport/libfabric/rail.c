#include "transport/libfabric/rail.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

/* A provider's connections do not all show on its descriptor, so a sleeping thread looks now and then. */
#define BUSY_SLEEP_NS FERRY_MS
#define IDLE_SLEEP_NS (100 * FERRY_MS)

/* ---- The worker's calls ---- */

static bool progress(struct ferry_worker *worker)
{
    struct ferry_ofi_rail *rail = (struct ferry_ofi_rail *)worker;
    if (!rail->endpoint.handle)
        return false;
    const bool moved = ferry_ofi_endpoint_poll(&rail->endpoint);
    const long code = ferry_ofi_mail_repost(&rail->office);
    if (code != 0 && code != -FI_EAGAIN)
        ferry_ofi_endpoint_complain(&rail->endpoint, code, "fi_recv");
    return moved;
}

static uint64_t arm(struct ferry_worker *worker)
{
    const struct ferry_ofi_endpoint *endpoint = &((struct ferry_ofi_rail *)worker)->endpoint;
    worker->events = endpoint->handle ? endpoint->events : -1;
    if (!endpoint->handle)
        return IDLE_SLEEP_NS;
    const int code = worker->events < 0
                         ? -FI_ENOSYS
                         : fi_trywait(endpoint->fabric, &(struct fid *){&endpoint->completions->fid}, 1);
    if (code == 0)
        return worker->busy ? BUSY_SLEEP_NS : IDLE_SLEEP_NS;
    worker->events = -1;
    return code == -FI_EAGAIN ? 0 : ferry_idler_sleep_ns(&worker->idler);
}

/* ---- Choosing a provider ---- */

static void close_endpoint(struct ferry_ofi_rail *rail)
{
    ferry_ofi_endpoint_shut(&rail->endpoint);
    ferry_ofi_deregister(&rail->office.region);
    ferry_ofi_endpoint_close(&rail->endpoint);
}

static int try_provider(struct ferry_ofi_rail *rail, const char *provider, enum ferry_ofi_gpu_use gpu_use)
{
    struct ferry_outcome outcome = {FERRY_OK, ""};
    struct fi_info *info = NULL;
    int status = ferry_ofi_choose_nic(provider, &rail->host, gpu_use != FERRY_OFI_NO_GPU, &info);
    if (status != FERRY_OK)
        return status;
    status = ferry_ofi_endpoint_open(&rail->endpoint, info, gpu_use);
    ferry_outcome_keep(&outcome,
                       status == FERRY_OK ? ferry_ofi_mail_expect(&rail->office, &rail->endpoint) : status);
    if (outcome.status != FERRY_OK)
        close_endpoint(rail);
    return ferry_outcome_raise(&outcome);
}

static int check_gpu(const struct ferry_transport_host *host)
{
    if (host->gpu < 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "this rank has no GPU");
    if (host->options->gpu_direct == FERRY_GPU_DIRECT_NO)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "FERRY_GPU_DIRECT is no");
    /* libfabric has no call that makes a get show in such a GPU. */
    if (host->options->gpu_direct == FERRY_AUTO && !ferry_gpu_rdma_abilities(host->gpu).orders_writes)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "this GPU's kernels may see a NIC's writes late");
    return ferry_gpu_adopt_thread(host->gpu);
}

struct search {
    struct ferry_ofi_rail *rail;
    const char *only;
    struct ferry_ofi_providers providers;
    struct ferry_outcome not_direct[FERRY_OFI_MOST_PROVIDERS];
    struct ferry_outcome failure; /* the one that tells most */
};

static int try_with_gpu(struct search *search, unsigned index)
{
    struct ferry_ofi_rail *rail = search->rail;
    const char *provider = search->providers.names[index];
    if (rail->not_direct.status != FERRY_OK)
        return ferry_outcome_raise(&rail->not_direct);
    if (ferry_ofi_uses_sockets(provider))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "sockets do not reach it");
    return try_provider(rail, provider,
                        rail->host.options->gpu_direct == FERRY_AUTO ? FERRY_OFI_GPU_BY_NIC
                                                                     : FERRY_OFI_GPU_BY_ANY_MEANS);
}

/* Returns whether it works. A provider that has no device here says least. */
static bool try_without_gpu(struct search *search, unsigned index)
{
    const int status = try_provider(search->rail, search->providers.names[index], FERRY_OFI_NO_GPU);
    if (status == FERRY_OK) {
        search->rail->not_direct = search->not_direct[index];
        return true;
    }
    const bool is_broken = status == FERRY_ERR_MEMORY || status == FERRY_ERR_SYSTEM;
    ferry_log(is_broken && !search->only ? FERRY_LOG_WARN : FERRY_LOG_INFO, "libfabric passes over %s",
              ferry_last_error());
    if (is_broken && search->failure.status == FERRY_ERR_UNSUPPORTED)
        search->failure.status = FERRY_OK;
    if (status != FERRY_OFI_ABSENT || search->only)
        ferry_outcome_keep(&search->failure, status == FERRY_OFI_ABSENT ? FERRY_ERR_UNSUPPORTED : status);
    return false;
}

static bool is_candidate(const struct search *search, unsigned index, enum ferry_ofi_tier tier)
{
    const char *provider = search->providers.names[index];
    return ferry_ofi_tier_of(provider) == tier && (!search->only || strcmp(search->only, provider) == 0);
}

/* Within a tier, one that reaches GPU memory wins. */
static bool try_tier(struct search *search, enum ferry_ofi_tier tier)
{
    for (unsigned i = 0; i < search->providers.count; i++) {
        if (!is_candidate(search, i, tier))
            continue;
        ferry_outcome_keep(&search->not_direct[i], try_with_gpu(search, i));
        if (search->not_direct[i].status == FERRY_OK)
            return true;
    }
    for (unsigned i = 0; i < search->providers.count; i++)
        if (is_candidate(search, i, tier) && try_without_gpu(search, i))
            return true;
    return false;
}

static int choose(struct search *search)
{
    const char *wish = getenv("FI_PROVIDER");
    const int status = ferry_ofi_list_providers(&search->providers);
    if (status != FERRY_OK)
        return status;
    ferry_outcome_keep(&search->rail->not_direct, check_gpu(&search->rail->host));
    /* One that is there and has failed may be replaced by tcp, but by nothing worse. */
    for (enum ferry_ofi_tier tier = 0;
         tier < FERRY_OFI_TIERS && (tier <= FERRY_OFI_TCP || search->failure.status == FERRY_OK); tier++)
        if (try_tier(search, tier))
            return FERRY_OK;
    if (search->failure.status != FERRY_OK)
        return ferry_outcome_raise(&search->failure);
    return ferry_fail(FERRY_ERR_UNSUPPORTED,
                      "libfabric has no provider%s%.60s that finds a device: %s; ferry-info lists them",
                      wish ? " for FI_PROVIDER=" : "", wish ? wish : "", ferry_fi.strerror(FI_ENODATA));
}

/* ---- Beginning and end ---- */

/* On the worker, so that a provider's threads inherit its blocked signals and its place. */
static int open_rail(void *argument)
{
    static const struct ferry_worker_calls calls = {progress, arm};
    struct search *search = argument;
    struct ferry_ofi_handlers handlers;
    ferry_ofi_note_handlers(&handlers);
    const int status = choose(search);
    ferry_ofi_restore_handlers(&handlers);
    search->rail->worker.calls = &calls;
    return status;
}

static int close_rail(void *argument)
{
    struct ferry_ofi_rail *rail = argument;
    close_endpoint(rail);
    for (struct ferry_ofi_peer *peer; (peer = rail->peers); free(peer))
        rail->peers = peer->next;
    return FERRY_OK;
}

int ferry_ofi_rail_start(const struct ferry_transport_host *host, const char *provider,
                         struct ferry_ofi_rail **rail)
{
    struct ferry_outcome opening = {FERRY_OK, ""};
    int status = ferry_ofi_load();
    if (status != FERRY_OK)
        return status;
    struct ferry_ofi_rail *made = aligned_alloc(alignof(struct ferry_ofi_rail), sizeof(*made));
    if (!made)
        return ferry_fail_memory("libfabric");
    memset(made, 0, offsetof(struct ferry_ofi_rail, office.contents));
    made->host = *host;
    status = ferry_worker_start(&made->worker, "ferry-libfabric", host->pace);
    if (status != FERRY_OK) {
        free(made);
        return status;
    }
    ferry_outcome_keep(&opening,
                       ferry_worker_call(&made->worker, open_rail,
                                         &(struct search){made, provider, .failure.status = FERRY_OK}));
    if (opening.status == FERRY_OK)
        *rail = made;
    else
        ferry_ofi_rail_destroy(made);
    return ferry_outcome_raise(&opening);
}

void ferry_ofi_rail_destroy(struct ferry_ofi_rail *rail)
{
    ferry_worker_end(&rail->worker, close_rail, rail);
    free(rail);
}

void ferry_ofi_rail_describe(const struct ferry_ofi_rail *rail, char *text, size_t capacity)
{
    const uint32_t version = ferry_fi.version();
    snprintf(text, capacity, "libfabric %u.%u, %s on %s", FI_MAJOR(version), FI_MINOR(version),
             rail->endpoint.provider, rail->endpoint.nic);
    if (rail->endpoint.gpu_use != FERRY_OFI_NO_GPU)
        ferry_append(text, capacity, ", GPU memory direct");
    else if (rail->host.gpu >= 0)
        ferry_append(text, capacity, ", GPU memory staged (%s)", rail->not_direct.reason);
}

/* ---- Peers ---- */

static bool is_at(const struct ferry_ofi_peer *peer, const struct ferry_ofi_address *address)
{
    return peer->address.bytes == address->bytes &&
           memcmp(peer->address.data, address->data, address->bytes) == 0;
}

static int add_peer(struct ferry_ofi_rail *rail, int rank, const struct ferry_ofi_address *address,
                    struct ferry_ofi_peer **peer)
{
    const struct ferry_ofi_endpoint *endpoint = &rail->endpoint;
    struct ferry_ofi_peer *made = malloc(sizeof(*made));
    if (!made)
        return ferry_fail_memory("a peer's address");
    *made = (struct ferry_ofi_peer){.address = *address, .rank = rank, .next = rail->peers};
    const int count = fi_av_insert(endpoint->addresses, made->address.data, 1, &made->handle, 0, NULL);
    if (count != 1) {
        free(made);
        return ferry_ofi_fail(endpoint->provider, count < 0 ? count : -FI_EADDRNOTAVAIL,
                              "cannot take the address of rank %d on %s", rank, endpoint->nic);
    }
    *peer = rail->peers = made;
    return FERRY_OK;
}

int ferry_ofi_peer_hold(struct ferry_ofi_rail *rail, int rank, const struct ferry_ofi_address *address,
                        struct ferry_ofi_peer **peer)
{
    struct ferry_ofi_peer *held = rail->peers;
    while (held && !is_at(held, address))
        held = held->next;
    const int status = held ? FERRY_OK : add_peer(rail, rank, address, &held);
    if (status != FERRY_OK)
        return status;
    /* It has just spoken, or is a new process at an old address. */
    atomic_store(&held->lost_ns, 0);
    atomic_store(&held->is_silent, false);
    held->rank = rank;
    held->users++;
    *peer = held;
    return FERRY_OK;
}

void ferry_ofi_peer_release(struct ferry_ofi_rail *rail, struct ferry_ofi_peer *peer)
{
    struct ferry_ofi_peer **place = &rail->peers;
    /* EFA numbers the messages to each entry, so a new one is out of step with a peer that kept its own. */
    if (--peer->users > 0 || ferry_ofi_tier_of(rail->endpoint.provider) == FERRY_OFI_HARDWARE)
        return;
    while (*place != peer)
        place = &(*place)->next;
    *place = peer->next;
    if (rail->endpoint.handle)
        fi_av_remove(rail->endpoint.addresses, &peer->handle, 1, 0);
    free(peer);
}
