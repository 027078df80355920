/* Tests the host calls that are queued on CUDA streams or captured in graphs. */
#include <cuda_runtime_api.h>
#include <string.h>

#include <ferry/stream.h>

#include "test/conformance/ranks.h"

#define CHECK_CUDA(call) CHECK_EQUAL(call, cudaSuccess)

static cudaStream_t new_stream(void)
{
    cudaStream_t stream = NULL;
    CHECK_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

TEST_RANKS(every_call_has_a_form_on_a_stream, 2)
{
    enum { PART = 1000, SOURCE = 10 * PART, WORDS = 8 * PART };
    const uint64_t theirs = 1 + (uint64_t)rank->peer;
    const ferry_strides strides = {10, PART / 10, PART / 10};
    const ferry_piece pieces[] = {{(uint64_t)5 * PART, SOURCE, PART}, {(uint64_t)6 * PART, SOURCE, PART}};
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, SOURCE + PART);
    const struct buffer list = share(rank, alloc_host(rank, sizeof(pieces)), sizeof(pieces));
    const ferry_ref ref = data.ref;
    cudaStream_t stream = new_stream();
    memcpy(list.base, pieces, sizeof(pieces));
    fill(data.base + SOURCE, PART, 1 + (uint64_t)rank->id);
    barrier(rank);
    CHECK_OK(ferry_put_on_stream(channel, ref, 0, ref, SOURCE, PART, stream));
    CHECK_OK(ferry_put_signal_on_stream(channel, ref, PART, ref, SOURCE, PART, stream));
    CHECK_OK(ferry_get_on_stream(channel, ref, (uint64_t)2 * PART, ref, SOURCE, PART, stream));
    CHECK_OK(ferry_put_strided_on_stream(channel, ref, (uint64_t)3 * PART, ref, SOURCE, PART / 10, strides,
                                         stream));
    CHECK_OK(ferry_get_strided_on_stream(channel, ref, (uint64_t)4 * PART, ref, SOURCE, PART / 10, strides,
                                         stream));
    CHECK_OK(ferry_put_list_on_stream(channel, ref, ref, list.ref, 0, 1, stream));
    CHECK_OK(ferry_get_list_on_stream(channel, ref, ref, list.ref, sizeof(ferry_piece), 1, stream));
    CHECK_OK(ferry_put_inline_on_stream(channel, ref, WORDS, 11, 8, stream));
    CHECK_OK(ferry_put_inline_signal_on_stream(channel, ref, WORDS + 8, 12, 8, stream));
    CHECK_OK(ferry_add_on_stream(channel, ref, WORDS + 16, 13, stream));
    CHECK_OK(ferry_signal_word_on_stream(channel, ref, WORDS + 24, 14, stream));
    CHECK_OK(ferry_signal_set_on_stream(channel, ref, WORDS + 32, 15, stream));
    CHECK_OK(ferry_signal_on_stream(channel, stream));
    CHECK_OK(ferry_flush_on_stream(channel, stream));
    CHECK_OK(ferry_word_wait_on_stream(channel, (const uint64_t *)(data.base + WORDS + 24), 14, stream));
    CHECK_OK(ferry_wait_until_on_stream(channel, 3, stream));
    CHECK_OK(ferry_wait_on_stream(channel, 2, stream));
    CHECK_CUDA(cudaStreamSynchronize(stream));
    CHECK_OK(ferry_status_on_streams(channel));
    for (size_t i = 0; i < 7; i++)
        CHECK(holds(data.base + i * PART, PART, theirs, 0));
    for (size_t i = 0; i < 5; i++)
        CHECK_EQUAL(word_at(data.base + WORDS + 8 * i), 11 + i);
    CHECK_OK(DO(channel, POLL, .value = 1));
    CHECK_STATUS(DO(channel, POLL, .value = 1), FERRY_AGAIN);
    barrier(rank);
    CHECK_OK(rank->id == 0 ? ferry_channel_close(channel) : FERRY_OK);
    barrier(rank);
    CHECK(rank->id == 0 || (ferry_channel_status(channel) == FERRY_ERR_CLOSED &&
                            ferry_status_on_streams(channel) == FERRY_OK));
}

enum { MESSAGE = 4096 };

/* Takes the message from the host, exchanges it, and brings the peer's to the host. */
static void queue_round(ferry_channel *channel, struct buffer data, unsigned char *host, cudaStream_t stream)
{
    CHECK_CUDA(cudaMemcpyAsync(data.base, host, MESSAGE, cudaMemcpyDefault, stream));
    CHECK_OK(ferry_put_signal_on_stream(channel, data.ref, MESSAGE, data.ref, 0, MESSAGE, stream));
    CHECK_OK(ferry_wait_on_stream(channel, 1, stream));
    CHECK_CUDA(cudaMemcpyAsync(host + MESSAGE, data.base + MESSAGE, MESSAGE, cudaMemcpyDefault, stream));
    CHECK_OK(ferry_signal_on_stream(channel, stream));
    CHECK_OK(ferry_wait_on_stream(channel, 1, stream));
}

TEST_RANKS(a_graph_replays_with_new_data_between_direct_calls, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 2 * (size_t)MESSAGE);
    unsigned char *host = alloc_host(rank, 2 * (size_t)MESSAGE);
    cudaStream_t stream = new_stream();
    cudaGraph_t graph = NULL;
    cudaGraphExec_t replay = NULL;
    for (int turn = 0; turn < 2; turn++) { /* a global capture forbids much to the other threads */
        barrier(rank);
        if (turn != rank->id)
            continue;
        CHECK_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        queue_round(channel, data, host, stream);
        CHECK_CUDA(cudaStreamEndCapture(stream, &graph));
        CHECK_CUDA(cudaGraphInstantiateWithFlags(&replay, graph, 0));
        CHECK_CUDA(cudaGraphUpload(replay, stream));
        CHECK_CUDA(cudaStreamSynchronize(stream));
    }
    barrier(rank);
    CHECK_STATUS(DO(channel, POLL, .value = 1), FERRY_AGAIN);
    barrier(rank);
    for (int round = 0; round < 2 * (int)rank->rounds; round++) {
        memset(host, 2 * round + rank->id, MESSAGE);
        if (round % 10 == 9)
            queue_round(channel, data, host, stream);
        else
            CHECK_CUDA(cudaGraphLaunch(replay, stream));
        CHECK_CUDA(cudaStreamSynchronize(stream));
        CHECK_OK(ferry_status_on_streams(channel));
        CHECK(host[MESSAGE] == (unsigned char)(2 * round + rank->peer) &&
              memcmp(host + MESSAGE, host + MESSAGE + 1, MESSAGE - 1) == 0);
    }
}

static void time_out_on_stream(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, 0);
    const struct buffer data = share_data(rank, 8);
    cudaStream_t stream = new_stream();
    CHECK_OK(ferry_wait_on_stream(channel, 1, stream));
    CHECK_OK(ferry_put_inline_on_stream(channel, data.ref, 0, 5, 8, stream));
    CHECK_CUDA(cudaStreamSynchronize(stream));
    CHECK_FAILS(ferry_status_on_streams(channel), FERRY_ERR_TIMEOUT,
                "a call on a stream ended with FERRY_ERR_TIMEOUT");
    CHECK_FAILS(ferry_signal_on_stream(channel, stream), FERRY_ERR_TIMEOUT, "later ones are skipped");
    CHECK_STATUS(DO(channel, FLUSH), FERRY_ERR_TIMEOUT);
    CHECK_EQUAL(word_at(data.base), 0);
}

static void fail_on_stream_while_peer_waits(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    cudaStream_t stream = new_stream();
    if (rank->id == 0) {
        CHECK_OK(ferry_signal_on_stream(channel, stream));
        CHECK_OK(ferry_wait_on_stream(channel, 1, stream));
        CHECK_OK(ferry_signal_on_stream(channel, stream));
        CHECK_CUDA(cudaStreamSynchronize(stream));
        return;
    }
    CHECK_STATUS(DO(channel, WAIT, .value = 2, .timeout_ms = 30000), FERRY_ERR_REMOTE);
    CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_REMOTE, "a call on a stream ended with");
    CHECK_OK(DO(channel, WAIT, .value = 1));
}

TEST(a_failure_on_a_stream_ends_the_peers_waits_after_the_earlier_signals)
{
    ferry_options options = suite_options();
    options.timeout_ms = 4000;
    run_ranks(2, &options, fail_on_stream_while_peer_waits);
}

TEST(a_failure_on_a_stream_is_kept_and_the_later_calls_are_skipped)
{
    ferry_options options = suite_options();
    options.timeout_ms = 1500;
    run_ranks(1, &options, time_out_on_stream);
}

TEST_RANKS(a_call_on_a_stream_names_the_side_that_it_needs, 1)
{
    ferry_channel *host_posts = open_with(rank, 0, (ferry_channel_options){.poster = FERRY_SIDE_HOST});
    ferry_channel *host_waits = open_with(rank, 0, (ferry_channel_options){.waiter = FERRY_SIDE_HOST});
    const ferry_port posting = ferry_channel_port(host_posts);
    const ferry_port waiting = ferry_channel_port(host_waits);
    CHECK_FAILS(ferry_signal_on_stream(host_posts, NULL), FERRY_ERR_PORT, "poster is FERRY_SIDE_KERNEL");
    CHECK_FAILS(ferry_wait_on_stream(host_waits, 1, NULL), FERRY_ERR_PORT, "waiter is FERRY_SIDE_KERNEL");
    CHECK_FAILS(ferry_flush_on_stream(NULL, NULL), FERRY_ERR_ARGUMENT, "channel is NULL");
    CHECK_FAILS(ferry_word_wait_on_stream(host_posts, NULL, 1, NULL), FERRY_ERR_ARGUMENT, "word is NULL");
    CHECK_FAILS(ferry_word_wait_on_stream(host_posts, &rank->rounds, 1, NULL), FERRY_ERR_ARGUMENT,
                "a kernel cannot read");
    CHECK_OK(ferry_wait_on_stream(host_posts, 1, NULL));
    CHECK_OK(ferry_signal_on_stream(host_waits, NULL));
    CHECK_STATUS(ferry_wait_within(&waiting, 1, 50000000), FERRY_ERR_TIMEOUT);
    CHECK_OK(ferry_signal(&posting));
    CHECK_OK(ferry_wait(&waiting, 1));
}
