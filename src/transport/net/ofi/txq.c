#include "transport/net/ofi/txq.h"

#include <stdlib.h>
#include <string.h>

/*
 * Requests cannot be taken back, and ops should fail only once the provider has let go of their memory. But
 * it may keep them for ever: a peer that has exited gets the first of these times, and a link that has failed
 * the second.
 */
#define GRACE_AFTER_EXIT_NS (250 * FERRY_MS)
#define GRACE_NS (10 * FERRY_SECOND)

/* A transfer to a rank that has just exited may fail before the control socket tells of that. */
#define NEWS_NS (100 * FERRY_MS)

static struct ferry_ofi_batch *batch_with(struct ferry_ofi_lane *lane, uint64_t serial)
{
    return &lane->batches[serial % FERRY_OFI_SLOTS];
}

static bool works(const struct ferry_ofi_lane *lane)
{
    return lane->route.failure.status == FERRY_OK;
}

static bool receive(struct ferry_ofi_mailbox *mailbox, const struct ferry_ofi_message *message, size_t bytes)
{
    struct ferry_ofi_lane *lane = FERRY_CONTAINER_OF(mailbox, struct ferry_ofi_lane, mailbox);
    const struct ferry_ofi_letter *letter = &message->letter;
    if (bytes != sizeof(*letter) || !lane->route.peer)
        return false;
    if (letter->kind == FERRY_OFI_DISMISSAL) {
        ferry_error_keep(&lane->route.failure,
                         ferry_fail(FERRY_ERR_PEER_GONE, "provider %s: rank %d has ended the link over %s",
                                    lane->route.iface->endpoint.provider, lane->rank,
                                    lane->route.iface->endpoint.nic));
        lane->has_parted = false; /* a farewell may have been lost */
        ferry_progress_activate(lane->submit_queue.thread, &lane->submit_queue.callback);
        return true;
    }
    const bool is_answer = letter->kind == FERRY_OFI_RECEIPT || letter->kind == FERRY_OFI_REFUSAL;
    if (is_answer && letter->serial > lane->done && letter->serial <= lane->sent)
        ferry_ofi_batch_take_answer(batch_with(lane, letter->serial), letter);
    return is_answer;
}

/* ---- After a failure ---- */

/* Returns false if it should be tried again. A peer that has hung up may live, so it gets one try. */
static bool say_farewell(struct ferry_ofi_lane *lane)
{
    const struct ferry_ofi_route *route = &lane->route;
    lane->has_parted = lane->has_parted || !route->peer ||
                       ferry_ofi_mail_letter(
                           &route->iface->office, route->peer->handle,
                           (struct ferry_ofi_letter){.to = route->passive_ep, .kind = FERRY_OFI_FAREWELL}) ||
                       atomic_load(&route->peer->lost_ns) != 0;
    return lane->has_parted;
}

/* Returns whether there is more to do. */
static bool wind_down(struct ferry_ofi_lane *lane, uint64_t published)
{
    const bool has_exited = atomic_load_explicit(&lane->submit_queue.aborted, memory_order_relaxed);
    if (lane->failed_ns == 0)
        lane->failed_ns = ferry_now_ns();
    const bool is_late = ferry_expired(lane->failed_ns + (has_exited ? GRACE_AFTER_EXIT_NS : GRACE_NS));
    struct ferry_error *failure = &lane->route.failure;
    const bool is_unexplained = failure->status == FERRY_ERR_SYSTEM && !lane->has_reported;
    if (is_unexplained && has_exited)
        failure->status = FERRY_ERR_PEER_GONE;
    else if (is_unexplained && !ferry_expired(lane->failed_ns + NEWS_NS))
        return true;
    if (lane->route.requests > 0 && !is_late)
        return true;
    lane->has_reported = true;
    ferry_submit_queue_end(&lane->submit_queue, published, false);
    return lane->route.requests == 0 && !say_farewell(lane) && !is_late;
}

/* ---- The data path ---- */

static bool retire(struct ferry_ofi_lane *lane)
{
    const uint64_t before = lane->done;
    bool is_oldest = true;
    for (uint64_t serial = before + 1; serial <= lane->sent && works(lane); serial++) {
        is_oldest &= ferry_ofi_batch_tend(batch_with(lane, serial));
        lane->done += is_oldest && works(lane);
    }
    if (lane->done != before)
        ferry_submit_queue_end(&lane->submit_queue, batch_with(lane, lane->done)->jobs, true);
    return lane->done != before;
}

static bool serve(struct ferry_progress_cb *callback, bool *moved)
{
    struct ferry_ofi_lane *lane = FERRY_CONTAINER_OF(callback, struct ferry_ofi_lane, submit_queue.callback);
    struct ferry_submit_queue *submit_queue = &lane->submit_queue;
    const uint64_t published = ferry_submit_queue_published(submit_queue);
    *moved |= retire(lane);
    if (works(lane) && atomic_load_explicit(&submit_queue->aborted, memory_order_relaxed))
        ferry_error_keep(&lane->route.failure,
                         ferry_fail(FERRY_ERR_PEER_GONE, "rank %d has exited", lane->rank));
    if (!works(lane))
        return wind_down(lane, published);
    if (submit_queue->taken != published && lane->sent - lane->done < FERRY_OFI_SLOTS) {
        struct ferry_ofi_batch *batch = batch_with(lane, lane->sent + 1);
        batch->serial = lane->sent + 1;
        const bool has_sent = ferry_ofi_batch_send(batch, submit_queue, published);
        lane->sent += has_sent;
        *moved |= has_sent;
    }
    return submit_queue->taken != published || lane->done != lane->sent;
}

/* ---- Beginning ---- */

static int begin(void *argument)
{
    struct ferry_ofi_lane *lane = argument;
    struct ferry_ofi_iface *iface = lane->route.iface;
    int status = ferry_ofi_mailbox_open(&iface->office, &lane->mailbox, receive);
    if (status == FERRY_OK)
        status = ferry_ofi_register(&iface->endpoint, lane->scratches, sizeof(lane->scratches),
                                    FI_SEND | FI_READ | FI_WRITE, FERRY_NONE, &lane->route.mr);
    if (status != FERRY_OK) {
        ferry_directory_unlist(&iface->office.directory, &lane->mailbox.addressee);
        return status;
    }
    lane->next = iface->lanes;
    lane->place = &iface->lanes;
    if (lane->next)
        lane->next->place = &lane->next;
    iface->lanes = lane;
    return FERRY_OK;
}

static void end(struct ferry_deferred_call *chore);

static void discard(void *argument, bool has_begun)
{
    struct ferry_ofi_lane *lane = argument;
    if (has_begun)
        end(&lane->ending);
    else
        free(lane);
}

int ferry_ofi_lane_create(struct ferry_ofi_iface *iface, int rank, struct ferry_ofi_lane **lane)
{
    struct ferry_ofi_lane *made = aligned_alloc(alignof(struct ferry_ofi_lane), sizeof(*made));
    if (!made)
        return ferry_fail_memory("a connection");
    ferry_submit_queue_init(&made->submit_queue, &iface->worker, &made->route.failure, serve);
    memset(&made->mailbox, 0,
           offsetof(struct ferry_ofi_lane, batches) - offsetof(struct ferry_ofi_lane, mailbox));
    made->rank = rank;
    made->route.iface = iface;
    for (int i = 0; i < FERRY_OFI_SLOTS; i++) {
        made->batches[i].route = &made->route;
        made->batches[i].scratch = &made->scratches[i];
    }
    const int status = ferry_progress_try(&iface->worker, &iface->host, begin, discard, made);
    if (status == FERRY_OK)
        *lane = made;
    return status;
}

static int follow(void *argument)
{
    struct ferry_ofi_lane *lane = argument;
    return ferry_ofi_peer_hold(lane->route.iface, lane->rank, &lane->address, &lane->route.peer);
}

int ferry_ofi_lane_direct(struct ferry_ofi_lane *lane, const struct ferry_ofi_address *address,
                          struct ferry_token passive_ep, bool wakes_target)
{
    lane->address = *address;
    lane->route.passive_ep = passive_ep;
    lane->route.wakes_target = wakes_target;
    return ferry_progress_try(lane->submit_queue.thread, &lane->route.iface->host, follow, NULL, lane);
}

/* ---- End ---- */

/* Frees the lanes that have no link any more, once the provider cannot touch them. */
static void free_orphans(struct ferry_ofi_iface *iface)
{
    for (struct ferry_ofi_lane *lane, **place = &iface->orphans; (lane = *place);) {
        if (lane->route.requests > 0 && iface->endpoint.handle) {
            place = &lane->next;
            continue;
        }
        *place = lane->next;
        ferry_ofi_deregister(&lane->route.mr);
        if (lane->route.peer)
            ferry_ofi_peer_release(iface, lane->route.peer);
        free(lane);
    }
}

static void give_up(struct ferry_ofi_lane *lane)
{
    ferry_error_keep(&lane->route.failure,
                     ferry_fail(FERRY_ERR_CLOSED, "the link to rank %d was given up", lane->rank));
    if (lane->route.requests == 0)
        say_farewell(lane);
}

static void end(struct ferry_deferred_call *chore)
{
    struct ferry_ofi_lane *lane = FERRY_CONTAINER_OF(chore, struct ferry_ofi_lane, ending);
    struct ferry_ofi_iface *iface = lane->route.iface;
    give_up(lane);
    ferry_progress_remove(&iface->worker, &lane->submit_queue.callback);
    ferry_directory_unlist(&iface->office.directory, &lane->mailbox.addressee);
    *lane->place = lane->next;
    if (lane->next)
        lane->next->place = lane->place;
    lane->next = iface->orphans;
    iface->orphans = lane;
    free_orphans(iface);
}

void ferry_ofi_lane_destroy(struct ferry_ofi_lane *lane)
{
    ferry_progress_defer(lane->submit_queue.thread, &lane->ending, end);
}

static int stop(void *argument)
{
    struct ferry_ofi_iface *iface = argument;
    for (struct ferry_ofi_lane *lane = iface->lanes; lane; lane = lane->next)
        give_up(lane);
    ferry_progress_drain(&iface->worker);
    ferry_ofi_endpoint_shut(&iface->endpoint);
    for (struct ferry_ofi_lane *lane = iface->lanes; lane; lane = lane->next)
        lane->route.requests = 0;
    free_orphans(iface);
    return FERRY_OK;
}

void ferry_ofi_lanes_stop(struct ferry_ofi_iface *iface)
{
    ferry_progress_call(&iface->worker, stop, iface);
}
