/*
 * socket-compare SIZE...: Ferry's puts and signals over tcp, beside a bare socket on loopback, and beside ucx
 * if that works. The bare socket never sleeps, as Ferry's threads do not while they have work.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include <ferry/device.h>

#include "base/clock.h"
#include "base/socket.h"
#include "base/status.h"
#include "bench/compare/network/puts.h"

enum { PINGS = 4000 };

static struct comparison comparison;
static int fd = -1;

static void open_socket(void)
{
    struct ferry_address own = ferry_socket_own_address(-1), both[2];
    int listener = -1;
    must(ferry_socket_listen(&own, &listener), "listening");
    must(ferry_allgather(comparison.comm, &own, both, sizeof(own)), "exchanging addresses");
    if (comparison.rank == 0)
        must(ferry_socket_connect(&both[1], FERRY_FOREVER, &fd),
             "connecting; both ranks must be on one node");
    must(ferry_barrier(comparison.comm), "connecting");
    if (comparison.rank == 1)
        must(ferry_socket_accept(listener, &fd), "accepting");
    ferry_close(&listener);
}

static void transfer(bool sends, unsigned char *data, size_t bytes)
{
    for (size_t done = 0; done < bytes;) {
        const ssize_t moved = sends ? send(fd, data + done, bytes - done, MSG_NOSIGNAL)
                                    : recv(fd, data + done, bytes - done, 0);
        if (moved == 0 || (moved < 0 && errno != EAGAIN && errno != EINTR))
            must(ferry_fail_errno("the bare socket has closed"), "transferring");
        done += (size_t)MAX(moved, 0);
    }
}

static void bare_write(void *unused, struct writes writes)
{
    const bool sends = comparison.rank == 0;
    (void)unused;
    for (uint64_t n = 0; n < writes.count; n++) {
        const uint64_t slot = n & (writes.slots - 1);
        transfer(sends, comparison.memory + (sends ? slot * writes.bytes : destination_of(writes, slot)),
                 writes.bytes);
    }
}

/* Without a channel, it is 8 bytes over the bare socket. */
static void pass_on(ferry_channel *channel, const ferry_port *port, bool sends)
{
    if (!channel)
        transfer(sends, comparison.memory, sizeof(uint64_t));
    else
        must(sends ? ferry_signal(port) : ferry_wait(port, 1), "signalling");
}

/* The median of half a round trip, in microseconds. */
static double ping(ferry_channel *channel)
{
    static double halves_us[PINGS];
    const ferry_port port = ferry_channel_port(channel ? channel : comparison.channels[0]);
    comparison_settle(&comparison);
    for (int i = 0; i < PINGS; i++) {
        const uint64_t start = ferry_now_ns();
        pass_on(channel, &port, comparison.rank == 0);
        pass_on(channel, &port, comparison.rank == 1);
        halves_us[i] = (double)(ferry_now_ns() - start) / 2e3;
    }
    return median_of(halves_us, PINGS);
}

static void measure_signals(void)
{
    double latencies_us[MAX_CHANNELS + 1][ROUNDS];
    const int count = comparison.channel_count;
    for (int round = 0; round < ROUNDS; round++)
        for (int i = 0; i <= count; i++)
            latencies_us[i][round] = ping(i < count ? comparison.channels[i] : NULL);
    if (comparison.rank != 0)
        return;
    printf("%9s", "signal us");
    for (int i = 0; i <= count; i++)
        printf(" %12.2f %9s", median_of(latencies_us[i], ROUNDS), "");
    printf(" %6.2f\n", median_of(latencies_us[0], ROUNDS) / median_of(latencies_us[count], ROUNDS));
}

int main(int argc, char **argv)
{
    char text[400];
    comparison = comparison_begin(argc, argv, "tcp");
    const bool has_ucx = ferry_transport_describe(comparison.comm, "ucx", text, sizeof(text)) == FERRY_OK;
    if (comparison.rank == 0)
        puts(has_ucx ? text : ferry_last_error());
    if (has_ucx)
        comparison_add_channel(&comparison, "ucx");
    open_socket();
    comparison.bare_write = bare_write;
    comparison_measure(&comparison, argc, argv);
    measure_signals();
    ferry_close(&fd);
    comparison_end(&comparison);
    return EXIT_SUCCESS;
}
