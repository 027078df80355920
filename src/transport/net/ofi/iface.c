#include "transport/net/ofi/iface.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

/* A provider's connections do not all show on its descriptor, so a sleeping thread looks now and then. */
#define BUSY_SLEEP_NS FERRY_MS
#define IDLE_SLEEP_NS (100 * FERRY_MS)

/* ---- The worker's calls ---- */

static bool progress(struct ferry_progress_thread *worker)
{
    struct ferry_ofi_iface *iface = (struct ferry_ofi_iface *)worker;
    if (!iface->endpoint.handle)
        return false;
    const bool moved = ferry_ofi_endpoint_poll(&iface->endpoint);
    const long code = ferry_ofi_mail_repost(&iface->office);
    if (code != 0 && code != -FI_EAGAIN)
        ferry_ofi_endpoint_warn(&iface->endpoint, code, "fi_recv");
    return moved;
}

static uint64_t arm(struct ferry_progress_thread *worker)
{
    const struct ferry_ofi_endpoint *endpoint = &((struct ferry_ofi_iface *)worker)->endpoint;
    worker->events = endpoint->handle ? endpoint->events : -1;
    if (!endpoint->handle)
        return IDLE_SLEEP_NS;
    const int code = worker->events < 0
                         ? -FI_ENOSYS
                         : fi_trywait(endpoint->fabric, &(struct fid *){&endpoint->cq->fid}, 1);
    if (code == 0)
        return worker->busy ? BUSY_SLEEP_NS : IDLE_SLEEP_NS;
    worker->events = -1;
    return code == -FI_EAGAIN ? 0 : ferry_backoff_sleep_ns(&worker->backoff);
}

/* ---- Beginning and end ---- */

struct opening {
    struct ferry_ofi_iface *iface;
    const char *provider;
};

/* On the worker, so that a provider's threads inherit its blocked signals and its place. */
static int open_iface(void *argument)
{
    static const struct ferry_progress_ops ops = {progress, arm};
    const struct opening *opening = argument;
    struct ferry_ofi_handlers handlers;
    ferry_ofi_save_handlers(&handlers);
    const int status = ferry_ofi_iface_open_endpoint(opening->iface, opening->provider);
    ferry_ofi_restore_handlers(&handlers);
    opening->iface->worker.ops = &ops;
    return status;
}

static int close_iface(void *argument)
{
    struct ferry_ofi_iface *iface = argument;
    ferry_ofi_iface_close_endpoint(iface);
    for (struct ferry_ofi_peer *peer; (peer = iface->peers); free(peer))
        iface->peers = peer->next;
    return FERRY_OK;
}

int ferry_ofi_iface_start(const struct ferry_transport_host *host, const char *provider,
                          struct ferry_ofi_iface **iface)
{
    struct ferry_error error = {FERRY_OK, ""};
    int status = ferry_ofi_load();
    if (status != FERRY_OK)
        return status;
    struct ferry_ofi_iface *made = aligned_alloc(alignof(struct ferry_ofi_iface), sizeof(*made));
    if (!made)
        return ferry_fail_memory("libfabric");
    memset(made, 0, offsetof(struct ferry_ofi_iface, office.contents));
    made->host = *host;
    status = ferry_progress_start(&made->worker, "ferry-libfabric", host->backoff_config);
    if (status != FERRY_OK) {
        free(made);
        return status;
    }
    ferry_error_keep(&error,
                     ferry_progress_call(&made->worker, open_iface, &(struct opening){made, provider}));
    if (error.status == FERRY_OK)
        *iface = made;
    else
        ferry_ofi_iface_destroy(made);
    return ferry_error_raise(&error);
}

void ferry_ofi_iface_destroy(struct ferry_ofi_iface *iface)
{
    ferry_progress_end(&iface->worker, close_iface, iface);
    free(iface);
}

void ferry_ofi_iface_describe(const struct ferry_ofi_iface *iface, char *text, size_t capacity)
{
    const uint32_t version = ferry_fi.version();
    snprintf(text, capacity, "libfabric %u.%u, %s on %s", FI_MAJOR(version), FI_MINOR(version),
             iface->endpoint.provider, iface->endpoint.nic);
    if (iface->endpoint.gpu_use != FERRY_OFI_NO_GPU)
        ferry_append(text, capacity, ", GPU memory direct");
    else if (iface->host.gpu >= 0)
        ferry_append(text, capacity, ", GPU memory staged (%s)", iface->not_direct.reason);
}
