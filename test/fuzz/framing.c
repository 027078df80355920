/*
 * Fuzzes the framing of control messages: a stream that comes in pieces and with descriptors. What is read
 * must be what was sent, within the limits.
 */
#include <string.h>
#include <unistd.h>

#include "base/status.h"
#include "core/bootstrap/framing.h"
#include "test/fuzz/fuzz.h"

static char stream[4096];

static size_t compose(struct input *input)
{
    size_t bytes = 0;
    for (int count = take_byte(input) % 8; count > 0; count--) {
        struct ferry_header header;
        header.type = (uint32_t)take_number(input);
        header.code = (int32_t)take_number(input);
        header.tag = take_number(input);
        header.bytes = take_number(input);
        const size_t present = header.bytes < 512 ? header.bytes : 512;
        memcpy(stream + bytes, &header, sizeof(header));
        memset(stream + bytes + sizeof(header), take_byte(input), present);
        bytes += sizeof(header) + present;
        if (header.type == FERRY_MESSAGE_USER)
            stream[bytes++] = (char)(take_byte(input) % 4 == 3); /* it is cancelled */
    }
    return bytes;
}

/* Moves on to the first message that was not cancelled. The reader has found them all whole. */
static void skip_cancelled(size_t *at)
{
    for (struct ferry_header header;; *at += sizeof(header) + header.bytes + 1) {
        memcpy(&header, stream + *at, sizeof(header));
        if (header.type != FERRY_MESSAGE_USER || !stream[*at + sizeof(header) + header.bytes])
            return;
    }
}

/* Returns false once the framer has refused the stream. */
static bool drain(struct ferry_framer *framer, size_t *at)
{
    struct ferry_message *message = NULL;
    int status;
    while ((status = ferry_framer_read(framer, &message)) == FERRY_OK) {
        const size_t bytes = sizeof(message->header) + message->header.bytes;
        const uint32_t type = message->header.type;
        skip_cancelled(at);
        REQUIRE(memcmp(&message->header, stream + *at, bytes) == 0 && !message->data[message->header.bytes]);
        REQUIRE(type < FERRY_MESSAGE_TYPES);
        REQUIRE(message->fd < 0 || type == FERRY_MESSAGE_REPLY || type == FERRY_MESSAGE_TEAM);
        *at += bytes + (type == FERRY_MESSAGE_USER);
        ferry_message_destroy(message);
    }
    const struct ferry_header *taken = framer->incoming ? &framer->incoming->header : NULL;
    const bool may_be_long =
        framer->header.type == FERRY_MESSAGE_USER || framer->header.type == FERRY_MESSAGE_COLLECTIVE;
    REQUIRE(!taken || taken->bytes <= (may_be_long ? FERRY_MAX_MESSAGE : FERRY_MAX_SPLIT));
    REQUIRE(status == FERRY_AGAIN || status == FERRY_ERR_DENIED ||
            (status == FERRY_ERR_MEMORY && may_be_long));
    return status == FERRY_AGAIN;
}

void fuzz(struct input *input)
{
    int fds[2];
    const int descriptors = count_descriptors();
    const size_t bytes = compose(input);
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0);
    struct ferry_framer framer = ferry_framer_on(fds[0]);
    for (size_t sent = 0, read = 0; drain(&framer, &read) && sent < bytes;) {
        const uint8_t how = take_byte(input);
        const size_t piece = how / 2 > 0 && how / 2U < bytes - sent ? how / 2U : bytes - sent;
        REQUIRE(ferry_socket_send(fds[1], stream + sent, piece, how % 2 ? STDERR_FILENO : -1) ==
                (ssize_t)piece);
        sent += piece;
    }
    ferry_framer_close(&framer);
    ferry_close(&fds[1]);
    REQUIRE(count_descriptors() == descriptors);
}
