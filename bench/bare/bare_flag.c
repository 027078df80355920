/* The baseline for a put with a signal: a host thread answers a kernel with a copy, followed by a flag. */
#include "bench/bare/bare.h"
#include "bench/bare/bare_stream.h"
#include "bench/common/buffers.h"
#include "bench/common/round_trips.h"

/*
 * The timeout of one round. If the driver queues the copy behind the waiting kernel, only this ends the
 * round.
 */
#define ROUND_TIMEOUT_NS (5 * FERRY_SECOND)

enum { WORDS = BARE_FLAG_BYTES / sizeof(uint64_t) };

/* In GPU memory. */
struct gpu_words {
    uint64_t source[WORDS], received[WORDS];
    uint64_t flag;
};

static void adopt_stream(const struct round_trips *trips)
{
    bare_stream_adopt(trips->context);
}

static void copy_and_flag(const struct round_trips *trips, uint64_t round)
{
    const struct bare_round_trip_arguments *in = &trips->arguments;
    bare_stream_copy(trips->context, in->received, in->source, BARE_FLAG_BYTES);
    bare_stream_write(trips->context, in->echo, round);
}

static uint64_t body_word(uint64_t run, uint64_t index)
{
    return (run * WORDS + index + 1) * 0x9e3779b97f4a7c15;
}

/* The kernel checks the stamps at both ends in every round, and this function checks the words between them.
 */
static uint64_t run(void *context, uint64_t rounds)
{
    struct round_trips *trips = context;
    const struct bare_round_trip_arguments *in = &trips->arguments;
    const uint64_t number = in->first_round + in->rounds;
    uint64_t words[WORDS];
    for (uint64_t i = 0; i < WORDS; i++)
        words[i] = body_word(number, i);
    harness_copy(true, in->source, words, sizeof(words));
    const uint64_t took_ns = round_trips_run(trips, rounds);
    harness_copy(true, words, in->received, sizeof(words));
    for (uint64_t i = 1; i + 1 < WORDS; i++)
        if (words[i] != body_word(number, i))
            bench_fail(trips->bench, "word %u of the copy ahead of the flag is wrong", (unsigned)i);
    return took_ns;
}

struct bare_times bare_flag_times(const struct bench *bench)
{
    struct gpu_words *on_gpu = buffer_alloc(bench, MEMORY_PLAIN, sizeof(*on_gpu));
    struct bare_stream *stream = bare_stream_create();
    struct round_trips trips;
    round_trips_open(bench, &trips);
    trips.begin = adopt_stream;
    trips.answer = copy_and_flag;
    trips.context = stream;
    trips.arguments.echo = &on_gpu->flag;
    trips.arguments.source = on_gpu->source;
    trips.arguments.received = on_gpu->received;
    trips.arguments.last_word = WORDS - 1;
    trips.arguments.timeout_ns = ROUND_TIMEOUT_NS;
    /* Clears the flag, and has the driver load what it copies with before any kernel waits for that. */
    copy_and_flag(&trips, 0);
    bare_stream_await(stream, ROUND_TIMEOUT_NS);

    run(&trips, bench_calibrate_alone(bench, run, &trips, BARE_TARGET_NS));
    bare_stream_await(stream, ROUND_TIMEOUT_NS);
    bare_stream_destroy(stream);
    round_trips_close(&trips);
    buffer_free(MEMORY_PLAIN, on_gpu, sizeof(*on_gpu));
    return (struct bare_times){trips.p50_us, trips.p99_us};
}
