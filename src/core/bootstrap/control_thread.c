#include "core/bootstrap/control_thread.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "base/thread.h"
#include "core/bootstrap/admission.h"
#include "core/bootstrap/inbox.h"
#include "core/bootstrap/serving.h"
#include "core/bootstrap/socks.h"

enum { EVENTS = 64, MESSAGES_PER_TURN = 64 };

static bool answers_a_question(const struct ferry_mesh *mesh, const struct ferry_message *reply)
{
    struct ferry_question *question = mesh->questions;
    while (question && (question->tag != reply->header.tag || question->peer != reply->peer))
        question = question->next;
    if (!question || question->is_answered)
        return false;
    question->is_answered = true;
    return true;
}

static bool is_late(const struct ferry_mesh *mesh, const struct ferry_message *message)
{
    const struct ferry_header *header = &message->header;
    if (header->type == FERRY_MESSAGE_COLLECTIVE)
        return header->tag < mesh->finished && header->tag + 1 != mesh->in_doubt;
    return header->type == FERRY_MESSAGE_REPLY && !answers_a_question(mesh, message);
}

static int sort_in(struct ferry_serving *serving, struct ferry_message *message)
{
    struct ferry_mesh *mesh = serving->mesh;
    struct ferry_peer *peer = &mesh->peers[message->peer];
    const enum ferry_message_type type = message->header.type;
    if (type == FERRY_MESSAGE_ABORT) {
        peer->aborted = true;
        mesh->has_lost_a_peer |= !ferry_mesh_is_guest(mesh, message->peer);
    }
    if (type == FERRY_MESSAGE_WITHDRAWAL) {
        peer->withdrew_from = message->header.tag;
        peer->withdrew_for = message->header.code;
    }
    if (type == FERRY_MESSAGE_COLLECTIVE)
        peer->parts = message->header.tag + 1;
    if (type == FERRY_MESSAGE_WITHDRAWAL || is_late(mesh, message)) {
        ferry_message_destroy(message);
    } else if (type == FERRY_MESSAGE_REQUEST || type == FERRY_MESSAGE_NOTICE || type == FERRY_MESSAGE_ABORT) {
        peer->unanswered++;
        ferry_message_queue_push(&serving->requests, message);
    } else {
        return ferry_inbox_add(peer, message);
    }
    return FERRY_OK;
}

static int read_messages(struct ferry_serving *serving, struct ferry_line *line)
{
    struct ferry_message *message = NULL;
    int status = FERRY_OK;
    for (int i = 0; i < MESSAGES_PER_TURN && status == FERRY_OK; i++) {
        status = ferry_wire_read(&line->wire, &message);
        if (status != FERRY_OK)
            break;
        message->peer = line->peer;
        message->arrived_ns = ferry_now_ns();
        status = sort_in(serving, message);
    }
    if (status == FERRY_ERR_MEMORY)
        ferry_lines_give_up(serving->mesh, line->peer);
    else if (status != FERRY_OK && status != FERRY_AGAIN && status != FERRY_ERR_PEER_GONE)
        ferry_log(FERRY_LOG_ERROR, "hanging up on rank %d: %s", line->peer, ferry_last_error());
    return status;
}

static void attend(struct ferry_serving *serving, struct ferry_line *line)
{
    struct ferry_mesh *mesh = serving->mesh;
    pthread_mutex_lock(&mesh->lock);
    if (line->lingers) {
        ferry_line_linger(mesh, line);
        pthread_mutex_unlock(&mesh->lock);
        return;
    }
    int status = line->peer >= 0 ? read_messages(serving, line) : ferry_admission_continue(mesh, line);
    int gone = -1;
    if (status == FERRY_OK || status == FERRY_AGAIN)
        ferry_line_flush(mesh, line);
    else
        gone = ferry_line_drop(mesh, line);
    pthread_cond_broadcast(&mesh->changed);
    pthread_mutex_unlock(&mesh->lock);
    if (gone >= 0 && mesh->config.service.peer_gone) {
        ferry_serving_answer(serving); /* its last words come before its exit */
        mesh->config.service.peer_gone(mesh->config.service.context, gone, true);
    }
}

static void evict_guests(struct ferry_serving *serving)
{
    struct ferry_mesh *mesh = serving->mesh;
    for (int peer = mesh->config.self.size; peer < mesh->peer_count; peer++) {
        struct ferry_peer *guest = &mesh->peers[peer];
        if (!guest->evicted)
            continue;
        for (struct ferry_line *line = guest->lines, *next; line; line = next) {
            next = line->next_of_peer;
            ferry_line_end(mesh, line);
        }
        ferry_serving_forget(serving, peer);
        guest->gone = true;
        guest->evicted = false;
    }
    mesh->evictions = 0;
    pthread_cond_broadcast(&mesh->changed);
}

static void hang_up(struct ferry_serving *serving)
{
    struct ferry_mesh *mesh = serving->mesh;
    for (int i = 0; i < 2; i++) {
        if (mesh->config.listeners[i] >= 0)
            shutdown(mesh->config.listeners[i], SHUT_RDWR);
        ferry_close(&mesh->config.listeners[i]);
    }
    for (struct ferry_line *line = mesh->lines, *next; line; line = next) {
        next = line->next;
        ferry_line_end(mesh, line);
    }
    ferry_message_queue_clear(&serving->deferred);
}

/* Their lines are then read to the end, like any that has closed. Returns when to look again. */
static uint64_t cut_off_silent_nodes(const struct ferry_mesh *mesh)
{
    const uint64_t silence_ns = mesh->config.keepalive_ns;
    for (const struct ferry_line *line = mesh->lines; line; line = line->next)
        if (ferry_socket_is_unanswered(line->wire.fd, silence_ns))
            shutdown(line->wire.fd, SHUT_RDWR);
    return ferry_deadline(silence_ns / 8);
}

/* No event tells of an acknowledgement, so the lines are looked at every millisecond. */
static void await_delivery(struct ferry_mesh *mesh, uint64_t next_look)
{
    pthread_mutex_lock(&mesh->lock);
    while (mesh->lines && !ferry_expired(mesh->linger_until)) {
        if (ferry_expired(next_look))
            next_look = cut_off_silent_nodes(mesh);
        for (struct ferry_line *line = mesh->lines, *next; line; line = next) {
            next = line->next;
            ferry_line_linger(mesh, line);
        }
        const bool waits = mesh->lines != NULL;
        pthread_mutex_unlock(&mesh->lock);
        epoll_wait(mesh->epoll_fd, &(struct epoll_event){0}, 1, waits);
        pthread_mutex_lock(&mesh->lock);
    }
    while (mesh->lines) {
        mesh->undelivered = mesh->lines->peer;
        ferry_line_drop(mesh, mesh->lines);
    }
    pthread_mutex_unlock(&mesh->lock);
}

static void *run(void *argument)
{
    struct ferry_serving serving = {.mesh = argument};
    struct ferry_mesh *mesh = serving.mesh;
    int *listeners = mesh->config.listeners;
    uint64_t next_look = ferry_deadline(mesh->config.keepalive_ns);
    for (bool closed = false; !closed;) {
        struct epoll_event events[EVENTS];
        bool rings[2] = {false, false};
        bool starved = false;
        const bool retries = serving.deferred.first && serving.retry_at < next_look;
        int count = epoll_wait(mesh->epoll_fd, events, EVENTS,
                               ferry_ms_until(retries ? serving.retry_at : next_look));
        for (int i = 0; i < count; i++) {
            void *what = events[i].data.ptr;
            if (what == &listeners[0] || what == &listeners[1])
                rings[what == &listeners[1]] = true;
            else if (what)
                attend(&serving, what);
            else
                eventfd_read(mesh->wake_fd, &(eventfd_t){0});
        }
        ferry_serving_answer(&serving);

        /* Last, because admitting and evicting may free a line that `events` points to. */
        pthread_mutex_lock(&mesh->lock);
        for (int i = 0; i < 2; i++)
            starved |= rings[i] && !ferry_admission_accept(mesh, listeners[i]);
        if (mesh->evictions > 0)
            evict_guests(&serving);
        if (ferry_expired(next_look))
            next_look = cut_off_silent_nodes(mesh);
        closed = mesh->closed;
        if (closed)
            hang_up(&serving);
        pthread_mutex_unlock(&mesh->lock);
        if (starved)
            ferry_sleep(10 * FERRY_MS);
    }
    epoll_ctl(mesh->epoll_fd, EPOLL_CTL_DEL, mesh->wake_fd, NULL);
    await_delivery(mesh, next_look);
    return NULL;
}

int ferry_switchboard_watch_listener(struct ferry_mesh *mesh, int *listener)
{
    return ferry_lines_watch(mesh, EPOLL_CTL_ADD, *listener, EPOLLIN, listener);
}

int ferry_switchboard_start(struct ferry_mesh *mesh)
{
    mesh->epoll_fd = FERRY_NEW_DESCRIPTOR(epoll_create1(EPOLL_CLOEXEC));
    mesh->wake_fd = FERRY_NEW_DESCRIPTOR(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (mesh->epoll_fd < 0 || mesh->wake_fd < 0)
        return ferry_fail_errno("cannot set up the control thread");
    int status = ferry_lines_watch(mesh, EPOLL_CTL_ADD, mesh->wake_fd, EPOLLIN, NULL);
    for (int *listener = mesh->config.listeners; listener < mesh->config.listeners + 2; listener++)
        if (status == FERRY_OK && *listener >= 0)
            status = ferry_switchboard_watch_listener(mesh, listener);
    return status == FERRY_OK ? ferry_thread_start(&mesh->thread, "ferry-control", run, mesh) : status;
}
