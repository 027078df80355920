/* The workload that count-instructions measures: the proxy drains a FIFO that is full of puts. */
#include "test/conformance/pair.h"
#include "test/verbs/mock/mock.h"

enum { PUTS = 1 << 17, CHANNELS = 16 };

static uint64_t channel_count;

static void scatter(struct rank *rank)
{
    ferry_port ports[CHANNELS];
    for (uint32_t i = 0; i < CHANNELS; i++)
        ports[i] =
            ferry_channel_port(open_with(rank, rank->peer, (ferry_channel_options){.connection = i % 4}));
    const struct buffer data = share_data(rank, PUTS * 8);
    fill(data.base, PUTS * 8, rank->id == 0);
    CHECK_OK(ferry_proxy_stop(rank->comm));
    barrier(rank);
    if (rank->id == 0) {
        for (uint64_t i = 0; i < PUTS; i++) {
            const uint64_t offset = i * 3 % PUTS * 8;
            CHECK_OK(ferry_put(&ports[i % channel_count], data.ref, offset, data.ref, offset, 8));
        }
        CHECK_OK(ferry_proxy_start(rank->comm));
        for (int i = 0; i < CHANNELS; i++)
            CHECK_OK(ferry_flush(&ports[i]));
    }
    barrier(rank);
    CHECK(holds(data.base, PUTS * 8, 1, 0));
}

static void empty_fifo(uint64_t channels)
{
    set("FERRY_FIFO_SIZE", "262144");
    set("FERRY_SPIN_US", "0");
    channel_count = channels;
    run_pair(scatter);
}

TEST(puts_on_one_channel)
{
    empty_fifo(1);
}

TEST(puts_on_16_channels_in_turn)
{
    empty_fifo(CHANNELS);
}
