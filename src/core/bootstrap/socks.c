/* Adds control sockets, writes to them and closes them. */
#include "core/bootstrap/oob_private.h"

#include <sys/epoll.h>

#include "base/shortage.h"

int ferry_socks_watch(struct ferry_oob *oob, int operation, int fd, uint32_t events, void *what)
{
    struct epoll_event event = {.events = events, .data.ptr = what};
    for (unsigned tries = 0; epoll_ctl(oob->epoll_fd, operation, fd, &event) != 0;) {
        const int status = ferry_fail_errno("cannot watch a control socket");
        if (!ferry_should_retry(status, &tries))
            return status;
    }
    return FERRY_OK;
}

int ferry_sock_add(struct ferry_oob *oob, int fd, struct ferry_sock **sock)
{
    *sock = ferry_emergency_alloc(sizeof(**sock));
    int status = *sock ? ferry_socks_watch(oob, EPOLL_CTL_ADD, fd, EPOLLIN, *sock)
                       : ferry_fail_memory("a control socket");
    if (status != FERRY_OK) {
        ferry_emergency_free(*sock);
        ferry_close(&fd);
        return status;
    }
    **sock = (struct ferry_sock){.framer = ferry_framer_on(fd),
                                 .peer = -1,
                                 .unconfirmed_peer = -1,
                                 .next = oob->socks,
                                 .link = &oob->socks};
    if (oob->socks)
        oob->socks->link = &(*sock)->next;
    oob->socks = *sock;
    ferry_socket_keep_alive(fd, oob->config.keepalive_ns);
    ferry_descriptors_make_room(fd); /* rank 0 has a socket to every rank */
    return FERRY_OK;
}

void ferry_sock_assign(struct ferry_oob *oob, struct ferry_sock *sock, int rank)
{
    struct ferry_oob_peer *peer = &oob->peers[rank];
    sock->peer = rank;
    if (!peer->socks && !peer->gone)
        peer->sender = sock;
    sock->next_of_peer = peer->socks;
    peer->socks = sock;
    if (oob->aborted)
        ferry_socks_announce(oob, rank, FERRY_MESSAGE_ABORT);
    if (oob->cancelled_split != 0)
        ferry_socks_announce(oob, rank, FERRY_MESSAGE_SPLIT_CANCEL);
    if (peer->gone)
        shutdown(sock->framer.fd, SHUT_WR); /* it is only read to its end */
    pthread_cond_broadcast(&oob->changed);
}

void ferry_socks_hang_up(struct ferry_oob *oob, int rank)
{
    struct ferry_oob_peer *peer = &oob->peers[rank];
    ferry_log(FERRY_LOG_ERROR, "hanging up on rank %d: out of memory for a control message", rank);
    peer->has_lost_a_message = true;
    for (const struct ferry_sock *sock = peer->socks; sock; sock = sock->next_of_peer)
        shutdown(sock->framer.fd, SHUT_RDWR);
}

void ferry_sock_flush(struct ferry_oob *oob, struct ferry_sock *sock)
{
    if (sock->framer.outgoing.first)
        ferry_framer_flush(&sock->framer, &oob->peers[sock->peer].sent);
    bool wants = sock->framer.outgoing.first != NULL;
    if (wants != sock->wants_to_write &&
        ferry_socks_watch(oob, EPOLL_CTL_MOD, sock->framer.fd, wants ? EPOLLIN | EPOLLOUT : EPOLLIN, sock) !=
            FERRY_OK)
        ferry_socks_hang_up(oob, sock->peer);
    sock->wants_to_write = wants;
}

/* The next send then fails and drops the queue, and the control thread reads the socket to its end. */
static void check_backlog(const struct ferry_sock *sock)
{
    if (sock->framer.backlog <= FERRY_MAX_BACKLOG)
        return;
    ferry_log(FERRY_LOG_ERROR, "hanging up on rank %d: it has left over %d MiB of replies and notices unread",
              sock->peer, FERRY_MAX_BACKLOG >> 20);
    shutdown(sock->framer.fd, SHUT_RDWR);
}

uint64_t ferry_socks_enqueue(struct ferry_oob *oob, int rank, struct ferry_message *message)
{
    struct ferry_oob_peer *peer = &oob->peers[rank];
    const bool others_wait = peer->sent < peer->queued;
    check_backlog(peer->sender);
    peer->sender->framer.backlog += message->weight;
    message->number = ++peer->queued;
    ferry_message_queue_push(&peer->sender->framer.outgoing, message);
    ferry_sock_flush(oob, peer->sender);
    if (others_wait)
        pthread_cond_broadcast(&oob->changed);
    return peer->queued;
}

void ferry_socks_post(struct ferry_oob *oob, int rank, struct ferry_message *message)
{
    if (!oob->peers[rank].sender)
        ferry_message_destroy(message);
    else if (message)
        ferry_socks_enqueue(oob, rank, message);
    else
        ferry_socks_hang_up(oob, rank);
}

/* Only a cancellation is read for its code and tag. */
void ferry_socks_announce(struct ferry_oob *oob, int rank, enum ferry_message_type type)
{
    const struct ferry_header header = {type, oob->cancel_status, oob->cancelled_split, 0};
    if (rank != oob->config.self.rank && oob->peers[rank].sender)
        ferry_socks_post(oob, rank, ferry_message_create(header, NULL));
}

/* Returns whether it was the peer's last socket. */
static bool unassign(struct ferry_oob *oob, const struct ferry_sock *sock)
{
    struct ferry_oob_peer *peer = &oob->peers[sock->peer];
    struct ferry_sock **link = &peer->socks;
    while (*link != sock)
        link = &(*link)->next_of_peer;
    *link = sock->next_of_peer;
    if (peer->sender == sock)
        peer->sender = NULL;
    /* With one socket of two lost, messages would pass in only one direction, so the other ends too. */
    for (const struct ferry_sock *other = peer->socks; other; other = other->next_of_peer)
        shutdown(other->framer.fd, SHUT_WR);
    peer->gone |= !peer->socks;
    oob->has_lost_a_peer |= peer->gone && !ferry_oob_is_added_peer(oob, sock->peer);
    return !peer->socks;
}

int ferry_sock_drop(struct ferry_oob *oob, struct ferry_sock *sock)
{
    const int gone = sock->peer >= 0 && !sock->lingers && unassign(oob, sock) ? sock->peer : -1;
    if (sock->unconfirmed_peer >= 0)
        oob->peers[sock->unconfirmed_peer].unconfirmed--;
    else
        oob->unauthenticated[sock->has_cookie] -= sock->peer < 0;
    *sock->link = sock->next;
    if (sock->next)
        sock->next->link = sock->link;
    epoll_ctl(oob->epoll_fd, EPOLL_CTL_DEL, sock->framer.fd, NULL);
    ferry_holds_take_socket(oob, sock);
    ferry_framer_close(&sock->framer);
    ferry_emergency_free(sock);
    pthread_cond_broadcast(&oob->changed);
    return gone;
}

void ferry_sock_linger(struct ferry_oob *oob, struct ferry_sock *sock)
{
    if (!ferry_framer_linger(&sock->framer))
        ferry_sock_drop(oob, sock);
    else
        ferry_socks_watch(oob, EPOLL_CTL_MOD, sock->framer.fd,
                          sock->framer.outgoing.first ? EPOLLIN | EPOLLOUT : EPOLLIN, sock);
}

void ferry_sock_end(struct ferry_oob *oob, struct ferry_sock *sock)
{
    if (sock->peer < 0 || ferry_framer_is_delivered(&sock->framer)) {
        ferry_sock_drop(oob, sock);
    } else if (!sock->lingers) {
        unassign(oob, sock);
        sock->lingers = true;
        ferry_sock_linger(oob, sock);
    }
}
