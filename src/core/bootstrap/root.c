#include "core/bootstrap/root.h"

#include <stdlib.h>
#include <string.h>

#include "base/settings.h"
#include "base/shortage.h"
#include "base/thread.h"

/* The porter cannot know the job's size, so its mesh has room for any. It is 0 there, and rank r is r + 1. */
enum { PLACES = FERRY_MAX_RANKS + 1 };

struct question {
    int32_t size;
    struct ferry_address address; /* from rank 0 */
};

/* The control thread's, apart from the mesh. */
struct porter {
    struct ferry_mesh *_Atomic mesh;
    struct question first_ranks; /* its size is 0 until that has come */
    int departures;
    bool is_answered[PLACES], has_left[PLACES];
};

static int answer(void *context, const struct ferry_message *request, struct ferry_reply *reply)
{
    struct porter *porter = context;
    struct question asked;
    if (request->header.bytes != sizeof(asked) || request->peer < 1 || request->peer >= PLACES)
        return ferry_fail(FERRY_ERR_DENIED, "the question is malformed");
    memcpy(&asked, request->data, sizeof(asked));
    if (porter->is_answered[request->peer])
        return ferry_fail(FERRY_ERR_DENIED, "rank %d has used this id before", request->peer - 1);
    if (request->peer == 1)
        porter->first_ranks = asked;
    if (porter->first_ranks.size == 0)
        return FERRY_AGAIN;
    if (asked.size != porter->first_ranks.size)
        return ferry_fail(FERRY_ERR_DENIED, "rank 0's job has %d ranks, and this is rank %d of %d",
                          porter->first_ranks.size, request->peer - 1, asked.size);
    porter->is_answered[request->peer] = true;
    reply->bytes = sizeof(porter->first_ranks.address);
    memcpy(reply->data, &porter->first_ranks.address, reply->bytes);
    return FERRY_OK;
}

static void see_off(void *context, int peer, bool has_hung_up)
{
    struct porter *porter = context;
    if (!has_hung_up || peer < 1 || peer >= PLACES || porter->has_left[peer])
        return;
    porter->has_left[peer] = true;
    /* Nobody has the id before there is a mesh. */
    if (!porter->is_answered[peer] || ++porter->departures == porter->first_ranks.size)
        ferry_mesh_abort(porter->mesh);
}

/* Nothing comes from itself, so the wait ends with an abort. */
static void *serve(void *argument)
{
    struct porter *porter = argument;
    struct ferry_message *none = NULL;
    ferry_mesh_receive(porter->mesh, 0, &(struct ferry_header){.type = FERRY_MESSAGE_USER}, FERRY_FOREVER,
                       &none);
    ferry_message_destroy(none);
    ferry_mesh_halt(porter->mesh);
    ferry_mesh_destroy(porter->mesh);
    free(porter);
    return NULL;
}

static struct ferry_mesh_config config_of(int place, struct ferry_token key, const ferry_options *options)
{
    return (struct ferry_mesh_config){.self = {place, PLACES, ferry_token_with_secret(key, options->secret)},
                                      .id_key = key,
                                      .timeout_ns = ferry_options_timeout_ns(options),
                                      .keepalive_ns = ferry_options_keepalive_ns(options),
                                      .listeners = {-1, -1}};
}

int ferry_porter_start(int listener, struct ferry_token key, const ferry_options *options)
{
    struct ferry_mesh *mesh = NULL;
    pthread_t thread;
    struct porter *porter = calloc(1, sizeof(*porter));
    if (!porter) {
        ferry_close(&listener);
        return ferry_fail_memory("an id");
    }
    struct ferry_mesh_config config = config_of(0, key, options);
    config.listeners[0] = listener;
    config.service = (struct ferry_mesh_service){answer, see_off, porter};
    int status = ferry_mesh_create(&config, &mesh);
    porter->mesh = mesh;
    if (status == FERRY_OK)
        status = ferry_thread_start(&thread, "ferry-porter", serve, porter);
    if (status == FERRY_OK) {
        pthread_detach(thread);
        return FERRY_OK;
    }
    if (mesh) {
        ferry_mesh_halt(mesh);
        ferry_mesh_destroy(mesh);
    }
    free(porter);
    return status;
}

static int explain(int status, const struct ferry_address *porters)
{
    const struct ferry_address_text where = ferry_address_show(porters);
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
    char interface[32];
    const int status =
        ferry_address_of_interface(options->socket_ifname, address, interface, sizeof(interface));
    return status == FERRY_OK ? ferry_socket_listen(address, listener) : status;
}

int ferry_porter_ask(struct ferry_meeting *meeting, const ferry_options *options)
{
    const struct ferry_mesh_config config = config_of(meeting->self.rank + 1, meeting->self.key, options);
    const struct ferry_address porters = meeting->address;
    struct question question = {.size = meeting->self.size};
    const struct ferry_request request = {
        0, &question, sizeof(question), &meeting->address, sizeof(meeting->address), NULL, false};
    struct ferry_mesh *mesh = NULL;
    unsigned tries = 0;
    int status = FERRY_OK;
    do {
        const bool must_listen = meeting->self.rank == 0 && meeting->listener < 0;
        status = must_listen ? listen_for_ranks(options, &question.address, &meeting->listener) : FERRY_OK;
        if (status == FERRY_OK)
            status = ferry_mesh_create(&config, &mesh);
    } while (ferry_shortage_may_pass(status, &tries));
    if (status == FERRY_OK) {
        ferry_mesh_set_address(mesh, 0, porters);
        status = explain(ferry_mesh_request(mesh, 0, &request, ferry_deadline(config.timeout_ns)), &porters);
        ferry_mesh_halt(mesh);
        ferry_mesh_destroy(mesh);
    }
    if (status == FERRY_OK && meeting->address.length > sizeof(meeting->address.room))
        status = ferry_fail(FERRY_ERR_DENIED, "the answer of the id's maker is malformed");
    if (status != FERRY_OK)
        ferry_close(&meeting->listener);
    return status;
}
