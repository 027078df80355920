/*
 * Cuts a socket's stream into messages. Short ones come through a buffer, many in one system call. The rest
 * of a long put or get goes from the socket straight to its place.
 */
#include <errno.h>
#include <string.h>

#include "base/shortage.h"
#include "transport/net/tcp/ep.h"

/* From this size on, a system call for each message costs less than a copy out of the buffer. */
enum { LONG_PAYLOAD = 16 << 10 };

/*
 * One bulk message tends to follow another, with a signal and a few ACKs between them. Reads then take only
 * enough for those into the buffer, so that the next payload is not copied twice.
 */
enum { BULK_PAYLOAD = 24 << 10, READ_AHEAD = 1 << 10 };

/* The messages of one turn share a poll, and their ACKs a system call. */
enum { TURN_BYTES = 256 << 10 };

static bool may_be_placed(const struct ferry_tcp_frame *frame)
{
    return frame->bytes >= LONG_PAYLOAD &&
           (frame->header.kind == FERRY_AM_PUT || frame->header.kind == FERRY_AM_DATA);
}

/* Looked up for each read, as the memory may be released or the link end meanwhile. NULL means to discard. */
static char *next_place(const struct ferry_tcp_ep *ep)
{
    char *start = ferry_am_locate(ep->am.ctx, &ep->placing.header, ep->placing.bytes);
    return start ? start + (ep->placing.bytes - ep->missing) : NULL;
}

static void count_placed(struct ferry_tcp_ep *ep, size_t bytes)
{
    ep->missing -= bytes;
    if (ep->missing == 0)
        ferry_am_receive(ep->am.ctx, &ep->placing.header, sizeof(ep->placing.header), NULL,
                         ep->placing.bytes);
}

/* Takes a message, or a part of one that is being placed. Returns the bytes, or 0 if it needs more. */
static size_t take(struct ferry_tcp_ep *ep, const char *data, size_t bytes)
{
    struct ferry_tcp_frame frame;
    if (ep->missing > 0) {
        char *place = next_place(ep);
        bytes = MIN(bytes, ep->missing);
        if (place)
            memcpy(place, data, bytes);
        count_placed(ep, bytes);
        return bytes;
    }
    if (bytes < sizeof(frame))
        return 0;
    memcpy(&frame, data, sizeof(frame));
    if (frame.bytes > (may_be_placed(&frame) ? FERRY_TCP_MAX_PAYLOAD : FERRY_TCP_PACKED_BYTES)) {
        ferry_tcp_fail(ep, ferry_fail(FERRY_ERR_REMOTE, "that rank has sent a malformed message"));
        return 0;
    }
    if (may_be_placed(&frame)) {
        ep->placing = frame;
        ep->missing = frame.bytes;
        ep->expects_long = frame.bytes >= BULK_PAYLOAD;
        return sizeof(frame);
    }
    if (bytes - sizeof(frame) < frame.bytes)
        return 0;
    ferry_am_receive(ep->am.ctx, &frame.header, sizeof(frame.header), data + sizeof(frame), frame.bytes);
    return sizeof(frame) + frame.bytes;
}

/* Answering a message can fail the endpoint, and then nothing more is applied. */
static void take_buffered(struct ferry_tcp_ep *ep)
{
    size_t at = 0;
    for (size_t taken = 1; taken > 0 && at < ep->buffered && ep->in_fd >= 0; at += taken)
        taken = take(ep, ep->buffer + at, ep->buffered - at);
    ep->buffered -= at;
    memmove(ep->buffer, ep->buffer + at, ep->buffered);
}

/* Adds what it has read to `total`. Returns whether the socket may have more. */
static bool read_once(struct ferry_tcp_ep *ep, size_t *total)
{
    char *place = ep->missing > 0 ? next_place(ep) : NULL;
    const size_t wanted = place ? ep->missing : 0;
    const size_t ahead = place || ep->expects_long ? READ_AHEAD : FERRY_TCP_BUFFER_BYTES - ep->buffered;
    struct iovec pieces[] = {{place, wanted}, {ep->buffer + ep->buffered, ahead}};
    const ssize_t moved = place ? recvmsg(ep->in_fd, &(struct msghdr){.msg_iov = pieces, .msg_iovlen = 2}, 0)
                                : recv(ep->in_fd, ep->buffer + ep->buffered, ahead, 0);
    if (moved < 0 && (errno == EAGAIN || errno == EINTR || ferry_errno_is_shortage()))
        return false;
    if (moved <= 0) {
        ferry_tcp_fail_socket(ep, moved < 0 ? errno : 0);
        return false;
    }
    const bool is_filled = (size_t)moved == wanted + ahead;
    const size_t placed = MIN((size_t)moved, wanted);
    *total += (size_t)moved;
    if (place)
        count_placed(ep, placed);
    ep->buffered += (size_t)moved - placed;
    ep->expects_long &= !is_filled; /* unless the buffer has the next one's frame */
    take_buffered(ep);
    return is_filled && ep->in_fd >= 0;
}

bool ferry_tcp_receive(struct ferry_tcp_ep *ep)
{
    size_t total = 0;
    while (read_once(ep, &total) && total < TURN_BYTES)
        continue;
    return total > 0 || ep->in_fd < 0;
}
