#include "transport/net/ofi/link.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "transport/mapped/watchdog.h"
#include "transport/net/ofi/passive_ep.h"
#include "transport/net/ofi/txq.h"

struct ofi_link {
    struct ferry_link link;
    struct ferry_ofi_iface *iface;
    struct ferry_ofi_lane *lane;
    struct ferry_watchdog watchdog;
};

/* ---- The handshake ---- */

/* A greeting and an answer are both this. */
struct card {
    char provider[FERRY_OFI_NAME_BYTES];
    uint32_t address_format;
    uint32_t polls; /* its worker cannot sleep until RMA comes */
    struct ferry_ofi_address address;
    struct ferry_token mailbox;
    uint64_t beacon;
    struct ferry_ofi_peer_key beacon_key;
};

static void write_card(const struct ferry_ofi_iface *iface, struct ferry_token mailbox,
                       struct ferry_blob *blob)
{
    const struct ferry_ofi_endpoint *endpoint = &iface->endpoint;
    struct card card = {.address_format = endpoint->info->addr_format,
                        .polls = endpoint->events < 0,
                        .address = endpoint->address,
                        .mailbox = mailbox,
                        .beacon = (uintptr_t)&iface->beacon,
                        .beacon_key = iface->beacon_key->published};
    snprintf(card.provider, sizeof(card.provider), "%s", endpoint->provider);
    memcpy(blob->data, &card, sizeof(card));
    blob->bytes = sizeof(card);
}

static int read_card(const struct ferry_ofi_iface *iface, const struct ferry_blob *blob, int peer,
                     struct card *card)
{
    const struct ferry_ofi_endpoint *endpoint = &iface->endpoint;
    memcpy(card, blob->data, sizeof(*card));
    card->provider[sizeof(card->provider) - 1] = card->address.data[sizeof(card->address.data) - 1] = '\0';
    if (blob->bytes != sizeof(*card) || card->address.bytes == 0 ||
        card->address.bytes >= sizeof(card->address.data))
        return ferry_fail(FERRY_ERR_REMOTE, "rank %d has sent no libfabric address", peer);
    if (strcmp(card->provider, endpoint->provider) != 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "rank %d has the provider %s and its peer %s; set the same FI_PROVIDER", peer,
                          card->provider, endpoint->provider);
    if (card->address_format != endpoint->info->addr_format)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "provider %s: rank %d has another kind of address than %s; set FERRY_NIC",
                          endpoint->provider, peer, endpoint->nic);
    return FERRY_OK;
}

int ferry_ofi_connect(void *state, const struct ferry_locality *here, const struct ferry_locality *there,
                      struct ferry_link **link)
{
    struct ferry_ofi_iface *iface = state;
    if (ferry_ofi_tier_of(iface->endpoint.provider) == FERRY_OFI_ONE_NODE &&
        !ferry_token_equal(here->node, there->node))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "provider %s does not reach another node",
                          iface->endpoint.provider);
    struct ofi_link *made = calloc(1, sizeof(*made));
    if (!made)
        return ferry_fail_memory("a connection");
    made->iface = iface;
    if (iface->endpoint.gpu_use == FERRY_OFI_GPU_BY_ANY_MEANS)
        made->watchdog = ferry_watchdog_for(&iface->host);
    const int status = ferry_ofi_lane_create(iface, there->rank, &made->lane);
    if (status == FERRY_OK)
        *link = &made->link;
    else
        free(made);
    return status;
}

void ferry_ofi_disconnect(struct ferry_link *link)
{
    ferry_ofi_lane_destroy(((struct ofi_link *)link)->lane);
    free(link);
}

int ferry_ofi_greet(struct ferry_link *link, struct ferry_blob *greeting)
{
    const struct ofi_link *own = (struct ofi_link *)link;
    write_card(own->iface, own->lane->mailbox.addressee.key, greeting);
    return FERRY_OK;
}

int ferry_ofi_accept(void *state, int peer, const struct ferry_blob *greeting, struct ferry_blob *answer,
                     void **passive_ep)
{
    struct ferry_ofi_passive_ep *made = NULL;
    struct ferry_token mailbox;
    struct card card;
    int status = read_card(state, greeting, peer, &card);
    if (status == FERRY_OK)
        status = ferry_ofi_passive_ep_create(state, peer, &card.address, card.mailbox, &mailbox, &made);
    if (status != FERRY_OK)
        return status;
    write_card(state, mailbox, answer);
    *passive_ep = made;
    return FERRY_OK;
}

int ferry_ofi_establish(struct ferry_link *link, const struct ferry_blob *answer,
                        const struct ferry_wait_limit *limit)
{
    struct ofi_link *own = (struct ofi_link *)link;
    const struct ferry_ofi_endpoint *endpoint = &own->iface->endpoint;
    struct card card;
    int status = read_card(own->iface, answer, own->lane->rank, &card);
    if (status == FERRY_OK)
        status = ferry_ofi_lane_direct(own->lane, &card.address, card.mailbox, card.polls != 0);
    if (status != FERRY_OK)
        return status;
    own->lane->beacon_key = card.beacon_key;
    status = ferry_submit_queue_prove(&own->lane->submit_queue, &own->lane->beacon_key, card.beacon, limit);
    if (status != FERRY_ERR_TIMEOUT)
        return status;
    return ferry_fail(
        status, "provider %s: rank %d does not answer over %s; check routes and firewalls, or set FERRY_NIC",
        endpoint->provider, own->lane->rank, endpoint->nic);
}

void ferry_ofi_dismiss(void *state, void *passive_ep, bool by_force)
{
    (void)state;
    ferry_ofi_passive_ep_destroy(passive_ep, by_force);
}

void ferry_ofi_abort_link(struct ferry_link *link)
{
    struct ferry_ofi_lane *lane = ((struct ofi_link *)link)->lane;
    if (lane->route.peer)
        ferry_ofi_peer_lose(lane->route.peer);
    ferry_submit_queue_abort_link(&lane->submit_queue);
}

/* ---- The peer's memory ---- */

int ferry_ofi_attach(struct ferry_link *link, const struct ferry_blob *blob, struct ferry_memory *memory)
{
    struct ferry_ofi_peer_key *key = NULL;
    const int status = ferry_ofi_peer_key_create(blob, &key);
    if (status != FERRY_OK)
        return status;
    memory->key = key;
    memory->lacks_atomics =
        key->is_on_gpu || ((struct ofi_link *)link)->iface->host.options->nic_atomics == 0;
    return FERRY_OK;
}

void ferry_ofi_detach(struct ferry_link *link, void *key)
{
    (void)link;
    free(key);
}

/* ---- The data path ---- */

int ferry_ofi_submit(struct ferry_link *link, struct ferry_op *op)
{
    const struct ofi_link *own = (struct ofi_link *)link;
    if (op->bytes == 0)
        return FERRY_OK;
    struct ferry_net_desc *job = ferry_submit_queue_add(&own->lane->submit_queue, op);
    if (!job)
        return FERRY_AGAIN;
    const struct ferry_ofi_own_key *ours = ferry_op_own_key(op, own->iface->host.iface);
    job->is_on_gpu = ours && ours->published.is_on_gpu;
    job->local_handle = ours ? ours->mr.descriptor : NULL;
    return FERRY_IN_FLIGHT;
}

bool ferry_ofi_progress(struct ferry_link *link, struct ferry_op_queue *completed)
{
    struct ofi_link *own = (struct ofi_link *)link;
    const bool has_ops = ferry_submit_queue_progress(&own->lane->submit_queue, completed, &link->failure);
    if (own->iface->endpoint.gpu_use == FERRY_OFI_GPU_BY_ANY_MEANS)
        ferry_watchdog_watch(&own->watchdog, has_ops ? &own->iface->worker : NULL, &link->stall);
    return completed->first != NULL;
}
