/* Times back-to-back copies by memcpy or the driver, over more memory than any cache holds. */
#include <string.h>

#include "base/settings.h"
#include "bench/bare/bare.h"
#include "bench/bare/bare_stream.h"
#include "bench/common/buffers.h"
#include "bench/common/verifiers.h"
#include "bench/put/put_kernels.h"

struct copy_buffer {
    int kind;
    unsigned char *base;
    struct verifiers verifiers;
};

struct direction {
    struct copy_buffer from, to;
    struct bare_stream *stream; /* NULL for memcpy */
};

struct copies {
    const struct bench *bench;
    const struct bare_copy_set *copy_set;
    uint64_t bytes, slots;
    uint64_t run, count; /* of the last run */
    struct direction directions[BARE_MAX_DIRECTIONS];
};

static struct copy_buffer copy_buffer_create(const struct copies *copies, int kind)
{
    const struct bench *bench = copies->bench;
    return (struct copy_buffer){
        kind, buffer_alloc(bench, kind, copies->slots * copies->bytes),
        verifiers_create(bench, buffer_is_on_gpu(bench, kind), verifiers_cpu_threads())};
}

static void copy_buffer_destroy(const struct copies *copies, struct copy_buffer *buffer)
{
    buffer_free(buffer->kind, buffer->base, copies->slots * copies->bytes);
    verifiers_destroy(&buffer->verifiers);
}

/* Goes over the slots that the run reaches. */
static void run_verifiers(const struct copies *copies, const struct copy_buffer *buffer, enum slot_step step)
{
    const uint64_t slots = copies->count < copies->slots ? copies->count : copies->slots;
    const struct slot_verifier_arguments in = {
        .step = step,
        .plan = {.op = PUT_OP_ADJACENT, .bytes = copies->bytes, .blocks = 1, .slots = slots},
        .base = buffer->base,
        .run = copies->run,
        .copies = copies->count,
        .wrong = buffer->verifiers.wrong};
    launch_run(&slot_verifier_kernel, buffer->verifiers.shape, &in);
}

static void copy(const struct direction *direction, uint64_t offset, uint64_t bytes)
{
    if (direction->stream)
        bare_stream_copy(direction->stream, direction->to.base + offset, direction->from.base + offset,
                         bytes);
    else
        memcpy(direction->to.base + offset, direction->from.base + offset, bytes);
}

static uint64_t time_copies(const struct copies *copies)
{
    const unsigned directions = copies->copy_set->directions;
    const uint64_t start = ferry_now_ns();
    for (uint64_t n = 0, slot = 0; n < copies->count; n++, slot = slot + 1 < copies->slots ? slot + 1 : 0)
        for (unsigned i = 0; i < directions; i++)
            copy(&copies->directions[i], slot * copies->bytes, copies->bytes);
    for (unsigned i = 0; i < directions; i++)
        if (copies->directions[i].stream)
            bare_stream_await(copies->directions[i].stream,
                              ferry_options_timeout_ns(&copies->bench->options));
    return ferry_now_ns() - start;
}

static uint64_t run(void *context, uint64_t count)
{
    struct copies *copies = context;
    copies->run++;
    copies->count = count;
    for (unsigned i = 0; i < copies->copy_set->directions; i++) {
        run_verifiers(copies, &copies->directions[i].from, SLOTS_FILL);
        run_verifiers(copies, &copies->directions[i].to, SLOTS_CLEAR);
    }
    const uint64_t took_ns = time_copies(copies);
    for (unsigned i = 0; i < copies->copy_set->directions; i++) {
        run_verifiers(copies, &copies->directions[i].to, SLOTS_CHECK);
        verifiers_require_correct(copies->bench, &copies->directions[i].to.verifiers, "bare copies",
                                  copies->bytes);
    }
    return took_ns;
}

double bare_copies_gb_per_sec(const struct bench *bench, const struct bare_copy_set *copy_set, uint64_t bytes)
{
    struct copies copies = {.bench = bench,
                            .copy_set = copy_set,
                            .bytes = bytes,
                            .slots = bytes < BEYOND_CACHES ? BEYOND_CACHES / bytes : 1};
    for (unsigned i = 0; i < copy_set->directions; i++)
        copies.directions[i] = (struct direction){copy_buffer_create(&copies, copy_set->direction[i].from),
                                                  copy_buffer_create(&copies, copy_set->direction[i].to),
                                                  bare_needs_gpu(copy_set) ? bare_stream_create() : NULL};
    const uint64_t took_ns = run(&copies, bench_calibrate_alone(bench, run, &copies, BARE_TARGET_NS));
    for (unsigned i = 0; i < copy_set->directions; i++) {
        if (copies.directions[i].stream)
            bare_stream_destroy(copies.directions[i].stream);
        copy_buffer_destroy(&copies, &copies.directions[i].from);
        copy_buffer_destroy(&copies, &copies.directions[i].to);
    }
    return (double)bytes * (double)copies.count / (double)(took_ns > 0 ? took_ns : 1);
}
