/* Queues batches of collective calls, and compares their results with the reference. */
#include "test/collective/batch.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "test/collective/kernels.h"

enum { TEXT_BYTES = 400, COMPETITOR_NS = 150000 };

static const char *const kind_names[] = {"allreduce", "reduce", "reduce-scatter", "broadcast", "allgather",
                                         "alltoall",  "gather", "scatter",        "barrier"};
static const char *const place_names[] = {"team", "registered", "plain", "mixed"};

size_t usable_algorithms(const struct fixture *fixture, enum ferry_algorithm algorithms[static 4])
{
    size_t count = 0;
    algorithms[count++] = FERRY_ALGORITHM_ONE_SHOT;
    algorithms[count++] = fixture->info.islands > 1 ? FERRY_ALGORITHM_HIERARCHICAL : FERRY_ALGORITHM_TWO_SHOT;
    if (fixture->info.islands == 1 && fixture->info.has_multicast)
        algorithms[count++] = FERRY_ALGORITHM_MULTICAST;
    algorithms[count++] = FERRY_ALGORITHM_AUTO;
    return count;
}

static bool reduces(const struct test_call *test)
{
    return test->kind <= FERRY_REDUCE_SCATTER;
}

/* What goes to one rank, or comes from one. */
static size_t part_bytes(const struct test_call *test)
{
    return test->count * formats[test->type].bytes;
}

static size_t input_parts(const struct fixture *fixture, const struct test_call *test)
{
    return test->kind == FERRY_REDUCE_SCATTER || test->kind == FERRY_ALLTOALL || test->kind == FERRY_SCATTER
               ? (size_t)fixture->rank->size
               : 1;
}

static size_t output_parts(const struct fixture *fixture, const struct test_call *test)
{
    return test->kind == FERRY_ALLGATHER || test->kind == FERRY_ALLTOALL || test->kind == FERRY_GATHER
               ? (size_t)fixture->rank->size
               : 1;
}

static bool is_from_root(const struct test_call *test)
{
    return test->kind == FERRY_BROADCAST || test->kind == FERRY_SCATTER;
}

static bool has_input(const struct fixture *fixture, const struct test_call *test)
{
    return !is_from_root(test) || fixture->rank->id == test->root;
}

static bool has_output(const struct fixture *fixture, const struct test_call *test)
{
    return (test->kind != FERRY_REDUCE && test->kind != FERRY_GATHER) || fixture->rank->id == test->root;
}

static struct inputs inputs_of(const struct fixture *fixture, const struct test_call *test)
{
    return (struct inputs){test->data, test->type, fixture->rank->size, test->seed};
}

/* A switch adds floats in an order of its own. */
static bool may_be_summed_in_any_order(const struct fixture *fixture, const struct test_call *test)
{
    const bool is_sum = test->reduction == FERRY_SUM || test->reduction >= FERRY_AVERAGE;
    const bool is_forced_elsewhere =
        test->algorithm == FERRY_ALGORITHM_ONE_SHOT || test->algorithm == FERRY_ALGORITHM_TWO_SHOT;
    return fixture->has_any_multicast && reduces(test) && is_float(test->type) && is_sum &&
           !is_forced_elsewhere && !test->is_reproducible && !fixture->setup.is_reproducible;
}

void batch_add(struct batch *batch, struct test_call test)
{
    struct fixture *fixture = batch->fixture;
    const size_t id = (size_t)fixture->rank->id;
    const size_t input_bytes = input_parts(fixture, &test) * part_bytes(&test);
    const size_t output_bytes = output_parts(fixture, &test) * part_bytes(&test);
    const size_t first_bytes = test.in_place && output_bytes > input_bytes ? output_bytes : input_bytes;
    const size_t first_room = span_room(first_bytes);
    const size_t room = first_room + (test.in_place ? 0 : span_room(output_bytes)) + GUARD_BYTES;
    if (batch->count == MOST_CALLS || batch->used + room > ARENA_BYTES)
        batch_run(batch);
    if (test.seed == 0)
        test.seed = ++fixture->seeds;
    if (may_be_summed_in_any_order(fixture, &test))
        test.data = WHOLE_NUMBERS;

    const size_t offset = batch->reuses_buffers ? 0 : batch->used;
    const size_t skew = id * test.rank_skew;
    struct entry entry = {.test = test, .factor_image = batch->used + room - GUARD_BYTES};
    entry.input = span_make(fixture, test.input, offset, batch->used, (test.input_skew + skew) % GUARD_BYTES,
                            first_bytes);
    entry.output = test.in_place
                       ? entry.input
                       : span_make(fixture, test.output, offset + first_room, batch->used + first_room,
                                   (test.output_skew + skew) % GUARD_BYTES, output_bytes);
    entry.input_at = test.in_place && output_bytes > input_bytes ? id * part_bytes(&test) : 0;
    entry.output_at = test.in_place && input_bytes > output_bytes ? id * part_bytes(&test) : 0;
    batch->entries[batch->count++] = entry;
    batch->used += room;
}

void batch_write_inputs(const struct batch *batch)
{
    const struct fixture *fixture = batch->fixture;
    for (const struct entry *entry = batch->entries; entry < batch->entries + batch->count; entry++) {
        const struct test_call *test = &entry->test;
        const struct inputs inputs = inputs_of(fixture, test);
        const uint64_t factor = inputs_factor(&inputs, fixture->rank->id);
        span_clear(fixture, &entry->output);
        inputs_write(&inputs, fixture->rank->id, 0, input_parts(fixture, test) * test->count,
                     span_clear(fixture, &entry->input) + entry->input_at);
        memcpy(fixture->before + entry->factor_image, &factor, sizeof(factor));
    }
}

/* In half of the calls, a buffer that the rank does not use is NULL. */
static ferry_collective call_of(const struct fixture *fixture, const struct entry *entry)
{
    const struct test_call *test = &entry->test;
    const bool passes_null = scramble(test->seed, 0) % 2 == 0;
    const bool passes_input = !passes_null || (test->count > 0 && has_input(fixture, test));
    const bool passes_output = !passes_null || (test->count > 0 && has_output(fixture, test));
    return (ferry_collective){.kind = test->kind,
                              .type = test->type,
                              .reduction = test->reduction,
                              .root = test->root,
                              .input = passes_input ? entry->input.data + entry->input_at : NULL,
                              .output = passes_output ? entry->output.data + entry->output_at : NULL,
                              .count = test->count,
                              .factor = fixture->before + entry->factor_image,
                              .factor_on_stream = test->has_factor_on_stream,
                              .algorithm = test->algorithm,
                              .blocks = test->blocks,
                              .reproducible = test->is_reproducible};
}

static const char *describe(const struct fixture *fixture, const struct entry *entry,
                            char text[static TEXT_BYTES])
{
    const struct test_call *test = &entry->test;
    const ferry_collective call = call_of(fixture, entry);
    ferry_coll_plan plan;
    snprintf(text, TEXT_BYTES, "%s %s %s, %s, count %zu, root %d, blocks %d, seed %" PRIu64 ", input %s+%zu",
             kind_names[test->kind], ferry_datatype_name(test->type), ferry_reduction_name(test->reduction),
             ferry_algorithm_name(test->algorithm), test->count, test->root, test->blocks, test->seed,
             place_names[test->input], entry->input.data_offset - GUARD_BYTES);
    if (test->in_place)
        ferry_append(text, TEXT_BYTES, ", in place");
    else
        ferry_append(text, TEXT_BYTES, ", output %s+%zu", place_names[test->output],
                     entry->output.data_offset - GUARD_BYTES);
    if (ferry_coll_explain(fixture->coll, &call, &plan) == FERRY_OK)
        ferry_append(text, TEXT_BYTES, " (plan: %s, %d blocks, %s scratch)",
                     ferry_algorithm_name(plan.algorithm), plan.blocks,
                     plan.skips_scratch ? "skips" : "through");
    return text;
}

/* Uses the collective's own function where that can express the call, and ferry_coll_run() otherwise. */
static int make_call(const struct fixture *fixture, const ferry_collective *call)
{
    ferry_coll *coll = fixture->coll;
    ferry_cuda_stream stream = fixture->stream.handle;
    if (call->algorithm || call->blocks || call->reproducible || call->reduction == FERRY_PREMULTIPLIED_SUM)
        return ferry_coll_run(coll, call, stream);
    switch (call->kind) {
    case FERRY_ALLREDUCE:
        return ferry_coll_allreduce(coll, call->input, call->output, call->count, call->type, call->reduction,
                                    stream);
    case FERRY_REDUCE:
        return ferry_coll_reduce(coll, call->input, call->output, call->count, call->type, call->reduction,
                                 call->root, stream);
    case FERRY_REDUCE_SCATTER:
        return ferry_coll_reduce_scatter(coll, call->input, call->output, call->count, call->type,
                                         call->reduction, stream);
    case FERRY_BROADCAST:
        return ferry_coll_broadcast(coll, call->input, call->output, call->count, call->type, call->root,
                                    stream);
    case FERRY_ALLGATHER:
        return ferry_coll_allgather(coll, call->input, call->output, call->count, call->type, stream);
    case FERRY_ALLTOALL:
        return ferry_coll_alltoall(coll, call->input, call->output, call->count, call->type, stream);
    case FERRY_GATHER:
        return ferry_coll_gather(coll, call->input, call->output, call->count, call->type, call->root,
                                 stream);
    case FERRY_SCATTER:
        return ferry_coll_scatter(coll, call->input, call->output, call->count, call->type, call->root,
                                  stream);
    default:
        return ferry_coll_barrier(coll, stream);
    }
}

static void copy_spans(const struct fixture *fixture, const struct entry *entry,
                       void (*copy)(const struct fixture *, const struct span *))
{
    copy(fixture, &entry->output);
    if (!entry->test.in_place)
        copy(fixture, &entry->input);
}

static bool is_turn_of_this_rank(const struct fixture *fixture, const struct test_call *test,
                                 uint64_t purpose)
{
    return scramble(test->seed, purpose) % (uint64_t)fixture->rank->size == (uint64_t)fixture->rank->id;
}

static void queue_entry(const struct batch *batch, const struct entry *entry)
{
    const struct fixture *fixture = batch->fixture;
    const ferry_collective call = call_of(fixture, entry);
    struct spin_arguments delay = {(uint64_t)entry->test.delay_us * 1000};
    struct spin_arguments competing_work = {COMPETITOR_NS};
    char text[TEXT_BYTES];
    if (delay.span_ns > 0 && is_turn_of_this_rank(fixture, &entry->test, 1))
        stream_launch(&fixture->stream, &spin_kernel, (struct shape){true, 1, 1}, &delay);
    if (batch->reuses_buffers)
        copy_spans(fixture, entry, span_upload);
    if (batch->competitor && is_turn_of_this_rank(fixture, &entry->test, 2)) {
        const unsigned blocks = harness_gpu_resident_blocks(&spin_kernel, SPINNING_THREADS);
        stream_launch(batch->competitor, &spin_kernel, (struct shape){true, blocks, SPINNING_THREADS},
                      &competing_work);
    }
    const int status = make_call(fixture, &call);
    if (status != FERRY_OK) {
        char reason[TEXT_BYTES];
        snprintf(reason, sizeof(reason), "%s", ferry_last_error());
        test_fail(__FILE__, __LINE__, "rank %d of %d, islands of %d: %s gave %s: %s", fixture->rank->id,
                  fixture->rank->size, fixture->island_size, describe(fixture, entry, text),
                  ferry_status_name(status), reason);
    }
    if (batch->reuses_buffers)
        copy_spans(fixture, entry, span_download);
}

static void queue_group(const struct batch *batch, size_t first)
{
    const struct fixture *fixture = batch->fixture;
    ferry_collective calls[MOST_CALLS];
    struct spin_arguments delay = {0};
    size_t count = 0;
    for (; count < batch->group_calls && first + count < batch->count; count++) {
        const struct entry *entry = &batch->entries[first + count];
        calls[count] = call_of(fixture, entry);
        delay.span_ns += is_turn_of_this_rank(fixture, &entry->test, 1) ? entry->test.delay_us * 1000ULL : 0;
    }
    if (delay.span_ns > 0)
        stream_launch(&fixture->stream, &spin_kernel, (struct shape){true, 1, 1}, &delay);
    CHECK_OK(ferry_coll_run_group(fixture->coll, calls, count, fixture->stream.handle));
}

void batch_queue(const struct batch *batch)
{
    for (size_t i = 0; i < batch->count && !batch->reuses_buffers; i++)
        copy_spans(batch->fixture, &batch->entries[i], span_upload);
    for (size_t i = 0; i < batch->count && batch->group_calls > 0; i += batch->group_calls)
        queue_group(batch, i);
    for (size_t i = 0; i < batch->count && batch->group_calls == 0; i++)
        queue_entry(batch, &batch->entries[i]);
    for (size_t i = 0; i < batch->count && !batch->reuses_buffers; i++)
        copy_spans(batch->fixture, &batch->entries[i], span_download);
}

/* Which element of the ranks' inputs this rank's output starts from. */
static size_t first_index(const struct fixture *fixture, const struct test_call *test)
{
    return input_parts(fixture, test) > 1 ? (size_t)fixture->rank->id * test->count : 0;
}

static void write_wanted(const struct fixture *fixture, const struct test_call *test, unsigned char *wanted)
{
    const struct inputs inputs = inputs_of(fixture, test);
    struct reduction how = {test->type, test->reduction, fixture->rank->size, fixture->island_size, {0}};
    for (int rank = 0; rank < how.ranks; rank++)
        how.factors[rank] = inputs_factor(&inputs, rank);
    if (reduces(test))
        inputs_write_reduced(&inputs, &how, first_index(fixture, test), test->count, wanted);
    for (size_t part = 0; !reduces(test) && part < output_parts(fixture, test); part++)
        inputs_write(&inputs, is_from_root(test) ? test->root : (int)part, first_index(fixture, test),
                     test->count, wanted + part * part_bytes(test));
}

static uint64_t element_at(const struct test_call *test, const unsigned char *elements, size_t index)
{
    uint64_t element = 0;
    memcpy(&element, elements + index * formats[test->type].bytes, formats[test->type].bytes);
    return element;
}

struct wrong {
    uint64_t count, first, last;
    uint64_t got, wanted; /* at the first */
};

static void report_wrong(struct fixture *fixture, const struct test_call *test, const char *what,
                         const struct wrong *wrong)
{
    const struct inputs inputs = inputs_of(fixture, test);
    char terms[TEXT_BYTES] = "";
    for (int rank = 0; reduces(test) && rank < fixture->rank->size; rank++) {
        ferry_append(terms, sizeof(terms), "%s %#" PRIx64, rank == 0 ? "; from" : ",",
                     inputs_element(&inputs, rank, first_index(fixture, test) + wrong->first));
        if (test->reduction == FERRY_PREMULTIPLIED_SUM)
            ferry_append(terms, sizeof(terms), " x %#" PRIx64, inputs_factor(&inputs, rank));
    }
    report_mismatch(fixture,
                    "%s: %" PRIu64 " wrong, from index %" PRIu64 " to %" PRIu64 "; the first is %#" PRIx64
                    ", not %#" PRIx64 "%s",
                    what, wrong->count, wrong->first, wrong->last, wrong->got, wrong->wanted, terms);
}

/*
 * Any NaN matches an expected NaN. Returns a digest of the NaNs' bits, so that they can be compared across
 * ranks.
 */
static uint64_t compare(struct fixture *fixture, const struct test_call *test, const unsigned char *got,
                        const unsigned char *wanted, const char *what)
{
    const size_t count = output_parts(fixture, test) * test->count;
    const size_t bytes = formats[test->type].bytes;
    const size_t period = inputs_period(&(struct inputs){.data = test->data});
    uint64_t digest = 0;
    struct wrong wrong = {.count = 0};
    /* Output that repeats as the inputs do is right if its first period is. */
    const bool repeats =
        reduces(test) && count > period && memcmp(got, got + period * bytes, (count - period) * bytes) == 0;
    if (memcmp(got, wanted, count * bytes) == 0)
        return 0;
    for (size_t i = 0; i < (repeats ? period : count); i++) {
        const uint64_t is = element_at(test, got, i);
        const uint64_t should = element_at(test, wanted, i);
        if (is == should)
            continue;
        if (reduces(test) && is_nan(test->type, is) && is_nan(test->type, should)) {
            digest += scramble(i, is);
            continue;
        }
        if (wrong.count == 0)
            wrong = (struct wrong){.first = i, .got = is, .wanted = should};
        wrong.count++;
        wrong.last = i;
    }
    if (wrong.count > 0)
        report_wrong(fixture, test, what, &wrong);
    return digest;
}

static uint64_t verify_entry(struct fixture *fixture, const struct entry *entry)
{
    const struct test_call *test = &entry->test;
    const struct span *output = &entry->output;
    const size_t bytes = has_output(fixture, test) ? output_parts(fixture, test) * part_bytes(test) : 0;
    char what[TEXT_BYTES];
    describe(fixture, entry, what);
    span_check_untouched(fixture, output, entry->output_at, bytes, what);
    if (!test->in_place)
        span_check_untouched(fixture, &entry->input, 0, 0, what);
    if (bytes == 0)
        return 0;
    unsigned char *wanted = harness_alloc(bytes, 1);
    write_wanted(fixture, test, wanted);
    const uint64_t digest = compare(
        fixture, test, fixture->after + output->image + output->data_offset + entry->output_at, wanted, what);
    free(wanted);
    return digest;
}

/* On a GPU, the first call with a wrong result is the one that failed. */
void batch_verify(const struct batch *batch)
{
    struct fixture *fixture = batch->fixture;
    uint64_t digests[MOST_CALLS] = {0};
    uint64_t all[MOST_RANKS][MOST_CALLS];
    char what[TEXT_BYTES];
    const int result = fixture_result(fixture, FERRY_OK);
    fixture_expect(fixture, "a batch", result, FERRY_OK, NULL);
    const unsigned mismatches = fixture->mismatches;
    for (size_t i = 0; i < batch->count && (result == FERRY_OK || fixture->mismatches == mismatches); i++)
        digests[i] = verify_entry(fixture, &batch->entries[i]);
    CHECK_OK(result);
    CHECK_OK(ferry_allgather(fixture->rank->comm, digests, all, sizeof(digests)));
    for (size_t i = 0; i < batch->count; i++)
        if (batch->entries[i].test.kind == FERRY_ALLREDUCE && digests[i] != all[0][i])
            report_mismatch(fixture, "%s: the NaNs are not rank 0's",
                            describe(fixture, &batch->entries[i], what));
}

void batch_run(struct batch *batch)
{
    batch_write_inputs(batch);
    batch_queue(batch);
    batch_verify(batch);
    batch->count = batch->used = 0;
}

void run_and_check(struct fixture *fixture, struct test_call test)
{
    struct batch batch = {.fixture = fixture};
    batch_add(&batch, test);
    batch_run(&batch);
}
