/* Passes peers' requests to the callbacks, and sends the replies. Only the control thread uses this. */
#include "core/bootstrap/control_thread.h"

#include <string.h>

/* Returns false if the request has to wait. */
static bool answer(struct ferry_oob *oob, const struct ferry_message *request)
{
    const struct ferry_oob_callbacks *callbacks = &oob->config.callbacks;
    struct ferry_reply reply = {.fd = -1};
    if (request->header.type == FERRY_MESSAGE_ABORT) {
        if (callbacks->peer_gone)
            callbacks->peer_gone(callbacks->context, request->peer, false);
        return true;
    }
    int status = callbacks->serve ? callbacks->serve(callbacks->context, request, &reply)
                                  : ferry_fail(FERRY_ERR_UNSUPPORTED, "no requests are taken here");
    /* The oldest makes room: most likely its sender has given up, and has asked again. */
    if (status == FERRY_AGAIN && oob->peers[request->peer].unanswered > FERRY_MAX_UNANSWERED)
        status = ferry_fail(FERRY_ERR_LIMIT, "rank %d keeps at most %d requests of a peer waiting",
                            oob->config.self.rank, FERRY_MAX_UNANSWERED);
    if (status == FERRY_AGAIN || status == FERRY_ANSWERED_LATER)
        return status != FERRY_AGAIN;
    const char *data = status == FERRY_OK ? reply.data : ferry_last_error();
    struct ferry_header header = {FERRY_MESSAGE_REPLY, status, request->header.tag,
                                  status == FERRY_OK ? reply.bytes : strlen(data)};
    if (request->header.type == FERRY_MESSAGE_REQUEST)
        ferry_oob_post(oob, request->peer, header, data, reply.fd);
    else
        ferry_close(&reply.fd);
    return true;
}

static void answer_or_defer(struct ferry_serving *serving, struct ferry_message_queue requests)
{
    for (struct ferry_message *request; (request = ferry_message_queue_take(&requests, NULL));) {
        if (answer(serving->oob, request)) {
            serving->oob->peers[request->peer].unanswered--;
            ferry_message_destroy(request);
        } else {
            ferry_message_queue_push(&serving->deferred, request);
        }
    }
}

static bool is_any_peer_over_limit(const struct ferry_serving *serving)
{
    const struct ferry_message *request = serving->requests.first;
    while (request && serving->oob->peers[request->peer].unanswered <= FERRY_MAX_UNANSWERED)
        request = request->next;
    return request != NULL;
}

/*
 * Deferred requests are retried by the clock, and take at most a ninth of this thread's time. If every new
 * request had them retried, its cost would grow with their number.
 */
void ferry_serving_answer(struct ferry_serving *serving)
{
    const struct ferry_message_queue deferred = serving->deferred;
    if (ferry_expired(serving->retry_at) || is_any_peer_over_limit(serving)) {
        const uint64_t began = deferred.first ? ferry_clock_ns(CLOCK_THREAD_CPUTIME_ID) : 0;
        serving->deferred = (struct ferry_message_queue){NULL, NULL};
        answer_or_defer(serving, deferred);
        const uint64_t pause_ns = deferred.first ? 8 * (ferry_clock_ns(CLOCK_THREAD_CPUTIME_ID) - began) : 0;
        serving->retry_at = ferry_deadline(MAX(pause_ns, FERRY_MS));
    }
    answer_or_defer(serving, serving->requests);
    serving->requests = (struct ferry_message_queue){NULL, NULL};
}

void ferry_serving_forget(struct ferry_serving *serving, int peer)
{
    struct ferry_message_queue kept = {NULL, NULL};
    for (struct ferry_message *request; (request = ferry_message_queue_take(&serving->deferred, NULL));) {
        if (request->peer == peer)
            ferry_message_destroy(request);
        else
            ferry_message_queue_push(&kept, request);
    }
    serving->deferred = kept;
}
