#include "core/bootstrap/socks.h"

#include <sys/epoll.h>

#include "base/shortage.h"

int ferry_lines_watch(struct ferry_oob *oob, int operation, int fd, uint32_t events, void *what)
{
    struct epoll_event event = {.events = events, .data.ptr = what};
    for (unsigned tries = 0; epoll_ctl(oob->epoll_fd, operation, fd, &event) != 0;) {
        const int status = ferry_fail_errno("cannot watch a control socket");
        if (!ferry_shortage_may_pass(status, &tries))
            return status;
    }
    return FERRY_OK;
}

int ferry_line_add(struct ferry_oob *oob, int fd, struct ferry_line **line)
{
    *line = ferry_reserve_alloc(sizeof(**line));
    int status = *line ? ferry_lines_watch(oob, EPOLL_CTL_ADD, fd, EPOLLIN, *line)
                       : ferry_fail_memory("a control socket");
    if (status != FERRY_OK) {
        ferry_reserve_free(*line);
        ferry_close(&fd);
        return status;
    }
    **line = (struct ferry_line){
        .wire = ferry_wire_on(fd), .peer = -1, .claimant = -1, .next = oob->lines, .link = &oob->lines};
    if (oob->lines)
        oob->lines->link = &(*line)->next;
    oob->lines = *line;
    ferry_socket_keep_alive(fd, oob->config.keepalive_ns);
    ferry_descriptors_make_room(fd); /* rank 0 has a line to every rank */
    return FERRY_OK;
}

void ferry_line_give_to(struct ferry_oob *oob, struct ferry_line *line, int rank)
{
    struct ferry_oob_peer *peer = &oob->peers[rank];
    line->peer = rank;
    if (!peer->lines && !peer->gone)
        peer->sender = line;
    line->next_of_peer = peer->lines;
    peer->lines = line;
    if (oob->aborted)
        ferry_lines_send_abort(oob, rank);
    if (oob->withdrew_from != 0)
        ferry_lines_send_withdrawal(oob, rank);
    if (peer->gone)
        shutdown(line->wire.fd, SHUT_WR); /* it is only read to its end */
    pthread_cond_broadcast(&oob->changed);
}

int ferry_lines_adopt(struct ferry_oob *oob, int fd, int peer)
{
    struct ferry_line *line = NULL;
    int status = ferry_line_add(oob, fd, &line);
    if (status == FERRY_OK)
        ferry_line_give_to(oob, line, peer);
    return status;
}

void ferry_lines_give_up(struct ferry_oob *oob, int rank)
{
    struct ferry_oob_peer *peer = &oob->peers[rank];
    ferry_log(FERRY_LOG_ERROR, "hanging up on rank %d: out of memory for a control message", rank);
    peer->was_given_up = true;
    for (const struct ferry_line *line = peer->lines; line; line = line->next_of_peer)
        shutdown(line->wire.fd, SHUT_RDWR);
}

void ferry_line_flush(struct ferry_oob *oob, struct ferry_line *line)
{
    if (line->wire.outgoing.first)
        ferry_wire_flush(&line->wire, &oob->peers[line->peer].sent);
    bool wants = line->wire.outgoing.first != NULL;
    if (wants != line->wants_to_write &&
        ferry_lines_watch(oob, EPOLL_CTL_MOD, line->wire.fd, wants ? EPOLLIN | EPOLLOUT : EPOLLIN, line) !=
            FERRY_OK)
        ferry_lines_give_up(oob, line->peer);
    line->wants_to_write = wants;
}

/* Sending then fails, which drops the queue, and the control thread reads the line to its end. */
static void check_backlog(const struct ferry_line *line)
{
    if (line->wire.backlog <= FERRY_MAX_BACKLOG)
        return;
    ferry_log(FERRY_LOG_ERROR, "hanging up on rank %d: it has left over %d MiB of replies and notices unread",
              line->peer, FERRY_MAX_BACKLOG >> 20);
    shutdown(line->wire.fd, SHUT_RDWR);
}

uint64_t ferry_lines_enqueue(struct ferry_oob *oob, int rank, struct ferry_message *message)
{
    struct ferry_oob_peer *peer = &oob->peers[rank];
    const bool others_wait = peer->sent < peer->queued;
    check_backlog(peer->sender);
    peer->sender->wire.backlog += message->weight;
    message->number = ++peer->queued;
    ferry_message_queue_push(&peer->sender->wire.outgoing, message);
    ferry_line_flush(oob, peer->sender);
    if (others_wait)
        pthread_cond_broadcast(&oob->changed);
    return peer->queued;
}

static void send_header(struct ferry_oob *oob, int rank, struct ferry_header header)
{
    if (rank == oob->config.self.rank || !oob->peers[rank].sender)
        return;
    struct ferry_message *message = ferry_message_create(header, NULL);
    if (message)
        ferry_lines_enqueue(oob, rank, message);
    else
        ferry_lines_give_up(oob, rank);
}

void ferry_lines_send_abort(struct ferry_oob *oob, int rank)
{
    send_header(oob, rank, (struct ferry_header){.type = FERRY_MESSAGE_ABORT});
}

void ferry_lines_send_withdrawal(struct ferry_oob *oob, int rank)
{
    send_header(oob, rank,
                (struct ferry_header){
                    .type = FERRY_MESSAGE_WITHDRAWAL, .code = oob->withdrew_for, .tag = oob->withdrew_from});
}

/* Returns whether it was the peer's last. */
static bool take_line_from_peer(struct ferry_oob *oob, const struct ferry_line *line)
{
    struct ferry_oob_peer *peer = &oob->peers[line->peer];
    struct ferry_line **link = &peer->lines;
    while (*link != line)
        link = &(*link)->next_of_peer;
    *link = line->next_of_peer;
    if (peer->sender == line)
        peer->sender = NULL;
    /* Losing one line of two would leave the ranks deaf in one direction. */
    for (const struct ferry_line *other = peer->lines; other; other = other->next_of_peer)
        shutdown(other->wire.fd, SHUT_WR);
    peer->gone |= !peer->lines;
    oob->has_lost_a_peer |= peer->gone && !ferry_oob_is_added_peer(oob, line->peer);
    return !peer->lines;
}

int ferry_line_drop(struct ferry_oob *oob, struct ferry_line *line)
{
    const int gone = line->peer >= 0 && !line->lingers && take_line_from_peer(oob, line) ? line->peer : -1;
    if (line->claimant >= 0)
        oob->peers[line->claimant].arriving--;
    else
        oob->visitors[line->has_knocked] -= line->peer < 0;
    *line->link = line->next;
    if (line->next)
        line->next->link = line->link;
    epoll_ctl(oob->epoll_fd, EPOLL_CTL_DEL, line->wire.fd, NULL);
    ferry_wire_close(&line->wire);
    ferry_reserve_free(line);
    pthread_cond_broadcast(&oob->changed);
    return gone;
}

void ferry_line_linger(struct ferry_oob *oob, struct ferry_line *line)
{
    if (!ferry_wire_linger(&line->wire))
        ferry_line_drop(oob, line);
    else
        ferry_lines_watch(oob, EPOLL_CTL_MOD, line->wire.fd,
                          line->wire.outgoing.first ? EPOLLIN | EPOLLOUT : EPOLLIN, line);
}

void ferry_line_end(struct ferry_oob *oob, struct ferry_line *line)
{
    if (line->peer < 0 || ferry_wire_is_delivered(&line->wire)) {
        ferry_line_drop(oob, line);
    } else if (!line->lingers) {
        take_line_from_peer(oob, line);
        line->lingers = true;
        ferry_line_linger(oob, line);
    }
}
