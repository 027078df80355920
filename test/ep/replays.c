/* Runs many steps without waiting for the stream, on a GPU as replays of one graph, and checks each. */
#include "test/ep/fixture.h"
#include "test/ep/kernels.h"

/* Their number is prime, so that what an earlier step left in a buffer is never the right data. */
enum { VARIANTS = 7 };

static const ferry_ep_shape shape = {.max_tokens = 6, .hidden = 128, .experts = 5, .top_k = 3};

/* The first batch's images before and after each variant of a step. */
struct variants {
    struct fixture *fixture;
    size_t bytes;
    unsigned char *memory;
    ferry_u64 *wrong;
};

static unsigned char *image_of(const struct variants *variants, uint64_t variant, bool is_after)
{
    return variants->memory + (2 * (variant % VARIANTS) + is_after) * variants->bytes;
}

/* A graph has its arguments built in, so the variants differ only in what the arrays hold. */
static void make_variants(struct variants *variants, enum ferry_ep_format format)
{
    const struct fixture *fixture = variants->fixture;
    struct batch *batch = &variants->fixture->batches[0];
    for (uint64_t i = 0; i < VARIANTS; i++) {
        batch_load(batch, (struct plan){shape, format, (enum routing)(i % ROUTINGS), .seed = i}, 0);
        variants->bytes = batch->layout.total;
        apply_dispatch(&batch->layout, batch->expected, 0);
        apply_combine(&batch->layout, batch->expected, 0);
        stream_copy(&fixture->stream, image_of(variants, i, false), batch->memory, variants->bytes);
        stream_copy(&fixture->stream, image_of(variants, i, true), batch->expected, variants->bytes);
        stream_finish(&fixture->stream);
    }
}

/* It has an odd number of calls, so that each replay starts on other buffers than the last. */
static void queue_step(const struct fixture *fixture)
{
    const struct batch *batch = &fixture->batches[0];
    ferry_cuda_stream stream = fixture->stream.handle;
    ferry_ticket ticket;
    CHECK_OK(ferry_ep_dispatch(fixture->ep, &batch->dispatch, stream));
    CHECK_OK(ferry_ep_combine_send(fixture->ep, &batch->combine, &ticket, stream));
    CHECK_OK(ferry_ep_barrier(fixture->ep, stream));
    CHECK_OK(ferry_ep_receive(fixture->ep, ticket, stream));
}

static void run_steps(const struct variants *variants, uint64_t steps)
{
    const struct fixture *fixture = variants->fixture;
    const struct stream *stream = &fixture->stream;
    unsigned char *memory = fixture->batches[0].memory;
    stream_graph graph = NULL;
    if (suite.gpu_posts) {
        stream_begin_capture(stream);
        queue_step(fixture);
        graph = stream_end_capture(stream);
    }
    fixture_barrier(fixture);
    for (uint64_t i = 0; i < steps; i++) {
        struct count_differences_arguments check = {(void *)memory, (void *)image_of(variants, i, true),
                                                    variants->bytes / sizeof(ferry_u64), variants->wrong};
        stream_copy(stream, memory, image_of(variants, i, false), variants->bytes);
        /* Direct calls may come between replays, at other steps on each rank. */
        if (graph && (i + (uint64_t)fixture->id) % 100 != 50)
            stream_replay(stream, graph);
        else
            queue_step(fixture);
        stream_launch(stream, &count_differences_kernel, (struct shape){true, 1, 256}, &check);
    }
    CHECK_OK(result_of(fixture, FERRY_OK));
    fixture_barrier(fixture);
    CHECK_EQUAL(word_at(variants->wrong), 0);
    stream_graph_destroy(graph);
}

static void replay(const struct rank *rank, struct setup setup, enum ferry_ep_format format, uint64_t steps)
{
    struct fixture fixture;
    setup.largest = shape;
    CHECK(fixture_open(&fixture, rank, setup));
    const size_t bytes = fixture.capacity * 2 * VARIANTS;
    struct variants variants = {&fixture, 0, side_alloc(bytes), side_alloc(sizeof(ferry_u64))};
    fill(variants.wrong, sizeof(ferry_u64), 0);
    make_variants(&variants, format);
    run_steps(&variants, suite.is_slow_machine ? steps / 10 : steps);
    side_free(variants.memory, bytes);
    side_free(variants.wrong, sizeof(ferry_u64));
    fixture_close(&fixture);
}

/* There are fewer where ranks take turns on a GPU. */
TEST_RANKS(a_thousand_replays_are_exact_while_the_counts_change, 3)
{
    replay(rank, (struct setup){.ranks = 0}, FERRY_EP_BF16, 2 * rank->rounds);
    replay(rank, (struct setup){.island_size = 2}, FERRY_EP_FP8, rank->rounds / 2);
}

static void replay_halves(struct rank *rank)
{
    struct fixture fixture;
    struct batch *batch = &fixture.batches[0];
    const struct stream *stream = &fixture.stream;
    ferry_ticket ticket;
    CHECK(fixture_open(&fixture, rank, (struct setup){.ranks = 0}));
    batch_load(batch, (struct plan){small_shape, .seed = 1}, 0);
    stream_begin_capture(stream);
    batch_dispatch(batch, &ticket);
    stream_graph send = stream_end_capture(stream);
    stream_begin_capture(stream);
    CHECK_OK(ferry_ep_receive(fixture.ep, ticket, stream->handle));
    stream_graph receive = stream_end_capture(stream);
    fixture_barrier(&fixture);
    for (int i = 0; i < 3; i++) {
        stream_replay(stream, send);
        stream_replay(stream, receive);
        batch_check(batch);
    }
    stream_replay(stream, receive);
    CHECK_FAILS(result_of(&fixture, FERRY_OK), FERRY_ERR_ARGUMENT, "without its send");
    batch_check_failed_dispatch(batch);
    stream_graph_destroy(send);
    stream_graph_destroy(receive);
    fixture_close(&fixture);
}

TEST(halves_replay_from_two_graphs_and_a_receive_too_many_is_an_error)
{
    if (!suite.gpu_posts)
        test_skip("only a GPU has graphs");
    run_ranks(2, NULL, replay_halves);
}
