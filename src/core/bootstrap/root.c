/*
 * The bootstrap root, for an id whose maker need not be rank 0. In the maker's process it learns where rank 0
 * listens, and tells the other ranks. It ends once all have asked, or one has left without its answer.
 */
#include <stdlib.h>
#include <string.h>

#include "base/interface.h"
#include "base/settings.h"
#include "base/shortage.h"
#include "core/bootstrap/rendezvous.h"
#include "core/bootstrap/root_listener.h"

/* The root cannot know the job's size, so it has room for any. It is peer 0, and rank r is peer r + 1. */
enum { ROOT_PEERS = FERRY_MAX_RANKS + 1 };

struct root_request {
    int32_t size;
    struct ferry_address_list addresses; /* from rank 0 */
};

/* Only the control thread uses the fields after `oob`. */
struct root {
    struct ferry_root_entry *entry;
    struct ferry_oob *oob;
    struct root_request from_rank_0; /* its size is 0 until that has come */
    int departures;
    bool is_answered[ROOT_PEERS], has_left[ROOT_PEERS];
};

static int serve_request(void *context, const struct ferry_message *request, struct ferry_reply *reply)
{
    struct root *root = context;
    struct root_request asked;
    const int peer = request->peer;
    if (request->header.bytes != sizeof(asked) || peer < 1 || peer >= ROOT_PEERS)
        return ferry_fail(FERRY_ERR_DENIED, "the request is malformed");
    memcpy(&asked, request->data, sizeof(asked));
    if (peer == 1)
        root->from_rank_0 = asked;
    if (root->from_rank_0.size == 0)
        return FERRY_AGAIN;
    if (asked.size != root->from_rank_0.size)
        return ferry_fail(FERRY_ERR_DENIED, "rank 0's job has %d ranks, and this is rank %d of %d",
                          root->from_rank_0.size, peer - 1, asked.size);
    root->is_answered[peer] = true;
    reply->bytes = sizeof(root->from_rank_0.addresses);
    memcpy(reply->data, &root->from_rank_0.addresses, reply->bytes);
    return FERRY_OK;
}

static void on_peer_gone(void *context, int peer, bool has_hung_up)
{
    struct root *root = context;
    if (!has_hung_up || peer < 1 || peer >= ROOT_PEERS || root->has_left[peer])
        return;
    root->has_left[peer] = true;
    if (!root->is_answered[peer] || ++root->departures == root->from_rank_0.size)
        ferry_root_listener_end(root->entry);
}

static int open_root(struct ferry_root_entry *entry, struct ferry_oob_config config, void **opened,
                     struct ferry_oob **oob)
{
    struct root *root = calloc(1, sizeof(*root));
    if (!root)
        return ferry_fail_memory("a bootstrap root");
    root->entry = entry;
    config.callbacks = (struct ferry_oob_callbacks){serve_request, on_peer_gone, root};
    const int status = ferry_oob_create(&config, &root->oob);
    if (status != FERRY_OK) {
        free(root);
        return status;
    }
    *opened = root;
    *oob = root->oob;
    return FERRY_OK;
}

static void close_root(void *opened)
{
    struct root *root = opened;
    ferry_oob_destroy(root->oob);
    free(root);
}

static struct ferry_oob_config config_of(int peer, struct ferry_token key, const ferry_options *options)
{
    return (struct ferry_oob_config){
        .self = {peer, ROOT_PEERS, ferry_token_with_secret(key, options->secret)},
        .abort_key = key,
        .timeout_ns = ferry_options_timeout_ns(options),
        .keepalive_ns = ferry_options_keepalive_ns(options),
        .refuses_second_claims = peer == 0,
        .asks_bootstrap_root = peer > 0};
}

int ferry_bootstrap_root_start(struct ferry_token key, const ferry_options *options,
                               struct ferry_address_list *addresses)
{
    static const struct ferry_root_ops ops = {open_root, close_root};
    const struct ferry_oob_config config = config_of(0, key, options);
    return ferry_root_listener_add(&ops, &config, options->socket_ifname, addresses);
}

/* ---- The ranks' side ---- */

static int explain(struct ferry_oob *oob, int status, bool has_reached)
{
    const struct ferry_attempts_text where = ferry_oob_show_addresses(oob, 0);
    if (status == FERRY_ERR_PEER_GONE && has_reached)
        return ferry_fail(status, "the id was aborted, or its maker has exited, or a rank has left");
    if (status == FERRY_ERR_PEER_GONE)
        return ferry_fail(
            status, "the id was used or aborted, or its maker is out of reach or gone: tried %s", where.text);
    if (status == FERRY_ERR_TIMEOUT && has_reached)
        return ferry_fail(status, "rank 0 was absent until the deadline (FERRY_TIMEOUT_MS)");
    if (status == FERRY_ERR_TIMEOUT)
        return ferry_fail(status, "the id's maker was absent until the deadline (FERRY_TIMEOUT_MS): tried %s",
                          where.text);
    return status;
}

/* What has reached the root is the most likely to be reached by the ranks. */
static int listen_for_ranks(struct ferry_oob *oob, const ferry_options *options,
                            struct ferry_address_list *addresses, struct ferry_listeners *listeners)
{
    struct ferry_address proven;
    ferry_oob_socket_ends(oob, 0, &proven, NULL);
    const int status = ferry_interface_addresses(options->socket_ifname, &proven, addresses);
    return status == FERRY_OK ? ferry_listeners_open(listeners, addresses) : status;
}

static int ask(struct ferry_oob *oob, struct ferry_rendezvous *rendezvous, const ferry_options *options)
{
    const uint64_t deadline = ferry_deadline(ferry_options_timeout_ns(options));
    struct root_request own = {.size = rendezvous->self.size};
    const struct ferry_request request = {.data = &own,
                                          .bytes = sizeof(own),
                                          .reply = &rendezvous->id_addresses,
                                          .reply_bytes = sizeof(rendezvous->id_addresses)};
    ferry_oob_set_addresses(oob, 0, rendezvous->id_addresses);
    int status = ferry_oob_reach(oob, 0, deadline);
    if (status != FERRY_OK)
        return explain(oob, status, false);
    if (rendezvous->self.rank == 0)
        FERRY_RETRY(status, listen_for_ranks(oob, options, &own.addresses, &rendezvous->listeners));
    return status == FERRY_OK ? explain(oob, ferry_oob_request(oob, 0, &request, deadline), true) : status;
}

int ferry_bootstrap_root_ask(struct ferry_rendezvous *rendezvous, const ferry_options *options)
{
    const struct ferry_oob_config config =
        config_of(rendezvous->self.rank + 1, rendezvous->self.key, options);
    struct ferry_oob *oob = NULL;
    int status = FERRY_OK;
    FERRY_RETRY(status, ferry_oob_create(&config, &oob));
    if (status != FERRY_OK)
        return status;
    status = ask(oob, rendezvous, options);
    ferry_oob_destroy(oob);
    if (status != FERRY_OK)
        ferry_listeners_close(&rendezvous->listeners);
    return ferry_rendezvous_explain(rendezvous, status);
}
