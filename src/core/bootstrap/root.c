/*
 * The bootstrap root, for an id whose maker need not be rank 0. A thread in the maker's process learns where
 * rank 0 listens, and tells the other ranks. It ends once all have asked, or one has left without its answer.
 */
#include <stdlib.h>
#include <string.h>

#include "base/settings.h"
#include "base/shortage.h"
#include "base/thread.h"
#include "core/bootstrap/rendezvous.h"

/* The root cannot know the job's size, so it has room for any. It is peer 0, and rank r is peer r + 1. */
enum { ROOT_PEERS = FERRY_MAX_RANKS + 1 };

struct root_request {
    int32_t size;
    struct ferry_address address; /* from rank 0 */
};

/* Only the control thread uses the fields after `oob`. */
struct root {
    struct ferry_oob *_Atomic oob;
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
    if (root->is_answered[peer])
        return ferry_fail(FERRY_ERR_DENIED, "rank %d has used this id before", peer - 1);
    if (peer == 1)
        root->from_rank_0 = asked;
    if (root->from_rank_0.size == 0)
        return FERRY_AGAIN;
    if (asked.size != root->from_rank_0.size)
        return ferry_fail(FERRY_ERR_DENIED, "rank 0's job has %d ranks, and this is rank %d of %d",
                          root->from_rank_0.size, peer - 1, asked.size);
    root->is_answered[peer] = true;
    reply->bytes = sizeof(root->from_rank_0.address);
    memcpy(reply->data, &root->from_rank_0.address, reply->bytes);
    return FERRY_OK;
}

static void on_peer_gone(void *context, int peer, bool has_hung_up)
{
    struct root *root = context;
    if (!has_hung_up || peer < 1 || peer >= ROOT_PEERS || root->has_left[peer])
        return;
    root->has_left[peer] = true;
    /* `oob` is set by now, since the id is handed out only afterwards. */
    if (!root->is_answered[peer] || ++root->departures == root->from_rank_0.size)
        ferry_oob_abort(root->oob);
}

/* The root sends itself nothing, so this wait lasts until the abort. */
static void *run(void *argument)
{
    struct root *root = argument;
    struct ferry_message *none = NULL;
    ferry_oob_receive(root->oob, 0, &(struct ferry_header){.type = FERRY_MESSAGE_USER}, FERRY_FOREVER, &none);
    ferry_message_destroy(none);
    ferry_oob_destroy(root->oob);
    free(root);
    return NULL;
}

static struct ferry_oob_config config_of(int peer, struct ferry_token key, const ferry_options *options)
{
    return (struct ferry_oob_config){
        .self = {peer, ROOT_PEERS, ferry_token_with_secret(key, options->secret)},
        .abort_key = key,
        .timeout_ns = ferry_options_timeout_ns(options),
        .keepalive_ns = ferry_options_keepalive_ns(options),
        .listeners = {-1, -1}};
}

int ferry_bootstrap_root_start(int listener, struct ferry_token key, const ferry_options *options)
{
    struct ferry_oob *oob = NULL;
    pthread_t thread;
    struct root *root = calloc(1, sizeof(*root));
    if (!root) {
        ferry_close(&listener);
        return ferry_fail_memory("an id");
    }
    struct ferry_oob_config config = config_of(0, key, options);
    config.listeners[0] = listener;
    config.callbacks = (struct ferry_oob_callbacks){serve_request, on_peer_gone, root};
    int status = ferry_oob_create(&config, &oob);
    root->oob = oob;
    if (status == FERRY_OK)
        status = ferry_thread_start(&thread, "ferry-root", run, root);
    if (status == FERRY_OK) {
        pthread_detach(thread);
        return FERRY_OK;
    }
    if (oob)
        ferry_oob_destroy(oob);
    free(root);
    return status;
}

static int explain(int status, const struct ferry_address *root_address)
{
    const struct ferry_address_text where = ferry_address_show(root_address);
    if (status == FERRY_ERR_PEER_GONE)
        return ferry_fail(
            status, "the id's maker at %s has exited, or the id was used or aborted, or a rank has left",
            where.text);
    if (status == FERRY_ERR_TIMEOUT)
        return ferry_fail(status,
                          "rank 0, or the id's maker at %s, was absent until the deadline (FERRY_TIMEOUT_MS)",
                          where.text);
    return status;
}

static int listen_for_ranks(const ferry_options *options, struct ferry_address *address, int *listener)
{
    const int status = ferry_address_of_interface(options->socket_ifname, address, NULL, 0);
    return status == FERRY_OK ? ferry_socket_listen(address, listener) : status;
}

int ferry_bootstrap_root_ask(struct ferry_rendezvous *rendezvous, const ferry_options *options)
{
    const struct ferry_oob_config config =
        config_of(rendezvous->self.rank + 1, rendezvous->self.key, options);
    const struct ferry_address root_address = rendezvous->address;
    struct root_request own = {.size = rendezvous->self.size};
    const struct ferry_request request = {.data = &own,
                                          .bytes = sizeof(own),
                                          .reply = &rendezvous->address,
                                          .reply_bytes = sizeof(rendezvous->address)};
    struct ferry_oob *oob = NULL;
    unsigned tries = 0;
    int status = FERRY_OK;
    do {
        const bool must_listen = rendezvous->self.rank == 0 && rendezvous->listener < 0;
        status = must_listen ? listen_for_ranks(options, &own.address, &rendezvous->listener) : FERRY_OK;
        if (status == FERRY_OK)
            status = ferry_oob_create(&config, &oob);
    } while (ferry_should_retry(status, &tries));
    if (status == FERRY_OK) {
        ferry_oob_set_address(oob, 0, root_address);
        status =
            explain(ferry_oob_request(oob, 0, &request, ferry_deadline(config.timeout_ns)), &root_address);
        ferry_oob_destroy(oob);
    }
    if (status == FERRY_OK && rendezvous->address.length > sizeof(rendezvous->address.room))
        status = ferry_fail(FERRY_ERR_DENIED, "the answer of the id's maker is malformed");
    if (status != FERRY_OK)
        ferry_close(&rendezvous->listener);
    return status;
}
