#include "test/collective/batch.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "test/collective/kernels.h"

enum { TEXT_BYTES = 400, RIVAL_NS = 150000 };

static const char *const kind_names[] = {"allreduce", "reduce", "reduce-scatter", "broadcast", "allgather",
                                         "alltoall",  "gather", "scatter",        "barrier"};
static const char *const place_names[] = {"team", "registered", "plain", "mixed"};

size_t usable_algorithms(const struct rig *rig, enum ferry_algorithm algorithms[static 4])
{
    size_t count = 0;
    if (rig->info.islands > 1) {
        algorithms[count++] = FERRY_ALGORITHM_HIERARCHICAL;
    } else {
        algorithms[count++] = FERRY_ALGORITHM_ONE_SHOT;
        algorithms[count++] = FERRY_ALGORITHM_TWO_SHOT;
    }
    if (rig->info.islands == 1 && rig->info.has_multicast)
        algorithms[count++] = FERRY_ALGORITHM_MULTICAST;
    algorithms[count++] = FERRY_ALGORITHM_AUTO;
    return count;
}

static bool reduces(const struct trial *trial)
{
    return trial->kind <= FERRY_REDUCE_SCATTER;
}

/* What goes to one rank, or comes from one. */
static size_t part_bytes(const struct trial *trial)
{
    return trial->count * formats[trial->type].bytes;
}

static size_t input_parts(const struct rig *rig, const struct trial *trial)
{
    return trial->kind == FERRY_REDUCE_SCATTER || trial->kind == FERRY_ALLTOALL ||
                   trial->kind == FERRY_SCATTER
               ? (size_t)rig->rank->size
               : 1;
}

static size_t output_parts(const struct rig *rig, const struct trial *trial)
{
    return trial->kind == FERRY_ALLGATHER || trial->kind == FERRY_ALLTOALL || trial->kind == FERRY_GATHER
               ? (size_t)rig->rank->size
               : 1;
}

static bool is_from_root(const struct trial *trial)
{
    return trial->kind == FERRY_BROADCAST || trial->kind == FERRY_SCATTER;
}

static bool has_input(const struct rig *rig, const struct trial *trial)
{
    return !is_from_root(trial) || rig->rank->id == trial->root;
}

static bool has_output(const struct rig *rig, const struct trial *trial)
{
    return (trial->kind != FERRY_REDUCE && trial->kind != FERRY_GATHER) || rig->rank->id == trial->root;
}

static struct inputs inputs_of(const struct rig *rig, const struct trial *trial)
{
    return (struct inputs){trial->data, trial->type, rig->rank->size, trial->seed};
}

/* A switch adds floats in an order of its own. */
static bool may_be_summed_in_any_order(const struct rig *rig, const struct trial *trial)
{
    const bool is_sum = trial->reduction == FERRY_SUM || trial->reduction >= FERRY_AVERAGE;
    const bool is_forced_elsewhere =
        trial->algorithm == FERRY_ALGORITHM_ONE_SHOT || trial->algorithm == FERRY_ALGORITHM_TWO_SHOT;
    return rig->has_any_multicast && reduces(trial) && is_float(trial->type) && is_sum &&
           !is_forced_elsewhere && !trial->is_reproducible && !rig->setup.is_reproducible;
}

void batch_add(struct batch *batch, struct trial trial)
{
    struct rig *rig = batch->rig;
    const size_t id = (size_t)rig->rank->id;
    const size_t input_bytes = input_parts(rig, &trial) * part_bytes(&trial);
    const size_t output_bytes = output_parts(rig, &trial) * part_bytes(&trial);
    const size_t first_bytes = trial.in_place && output_bytes > input_bytes ? output_bytes : input_bytes;
    const size_t first_room = span_room(first_bytes);
    const size_t room = first_room + (trial.in_place ? 0 : span_room(output_bytes)) + GUARD_BYTES;
    if (batch->count == MOST_TRIALS || batch->used + room > ARENA_BYTES)
        batch_run(batch);
    if (trial.seed == 0)
        trial.seed = ++rig->seeds;
    if (may_be_summed_in_any_order(rig, &trial))
        trial.data = WHOLE_NUMBERS;

    const size_t offset = batch->reuses_buffers ? 0 : batch->used;
    const size_t skew = id * trial.rank_skew;
    struct entry entry = {.trial = trial, .factor_image = batch->used + room - GUARD_BYTES};
    entry.input = span_make(rig, trial.input, offset, batch->used, (trial.input_skew + skew) % GUARD_BYTES,
                            first_bytes);
    entry.output = trial.in_place
                       ? entry.input
                       : span_make(rig, trial.output, offset + first_room, batch->used + first_room,
                                   (trial.output_skew + skew) % GUARD_BYTES, output_bytes);
    entry.input_at = trial.in_place && output_bytes > input_bytes ? id * part_bytes(&trial) : 0;
    entry.output_at = trial.in_place && input_bytes > output_bytes ? id * part_bytes(&trial) : 0;
    batch->entries[batch->count++] = entry;
    batch->used += room;
}

void batch_write_inputs(const struct batch *batch)
{
    const struct rig *rig = batch->rig;
    for (const struct entry *entry = batch->entries; entry < batch->entries + batch->count; entry++) {
        const struct trial *trial = &entry->trial;
        const struct inputs inputs = inputs_of(rig, trial);
        const uint64_t factor = inputs_factor(&inputs, rig->rank->id);
        span_clear(rig, &entry->output);
        inputs_write(&inputs, rig->rank->id, 0, input_parts(rig, trial) * trial->count,
                     span_clear(rig, &entry->input) + entry->input_at);
        memcpy(rig->before + entry->factor_image, &factor, sizeof(factor));
    }
}

/* Half the time, what is not used is NULL. */
static ferry_collective call_of(const struct rig *rig, const struct entry *entry)
{
    const struct trial *trial = &entry->trial;
    const bool is_sparing = scramble(trial->seed, 0) % 2 == 0;
    const bool passes_input = !is_sparing || (trial->count > 0 && has_input(rig, trial));
    const bool passes_output = !is_sparing || (trial->count > 0 && has_output(rig, trial));
    return (ferry_collective){.kind = trial->kind,
                              .type = trial->type,
                              .reduction = trial->reduction,
                              .root = trial->root,
                              .input = passes_input ? entry->input.data + entry->input_at : NULL,
                              .output = passes_output ? entry->output.data + entry->output_at : NULL,
                              .count = trial->count,
                              .factor = rig->before + entry->factor_image,
                              .factor_on_stream = trial->has_factor_on_stream,
                              .algorithm = trial->algorithm,
                              .blocks = trial->blocks,
                              .reproducible = trial->is_reproducible};
}

static const char *describe(const struct rig *rig, const struct entry *entry, char text[static TEXT_BYTES])
{
    const struct trial *trial = &entry->trial;
    const ferry_collective call = call_of(rig, entry);
    ferry_coll_plan plan;
    snprintf(text, TEXT_BYTES, "%s %s %s, %s, count %zu, root %d, blocks %d, seed %" PRIu64 ", input %s+%zu",
             kind_names[trial->kind], ferry_datatype_name(trial->type),
             ferry_reduction_name(trial->reduction), ferry_algorithm_name(trial->algorithm), trial->count,
             trial->root, trial->blocks, trial->seed, place_names[trial->input],
             entry->input.lead - GUARD_BYTES);
    if (trial->in_place)
        ferry_append(text, TEXT_BYTES, ", in place");
    else
        ferry_append(text, TEXT_BYTES, ", output %s+%zu", place_names[trial->output],
                     entry->output.lead - GUARD_BYTES);
    if (ferry_coll_explain(rig->coll, &call, &plan) == FERRY_OK)
        ferry_append(text, TEXT_BYTES, " (plan: %s, %d blocks, %s scratch)",
                     ferry_algorithm_name(plan.algorithm), plan.blocks,
                     plan.skips_scratch ? "skips" : "through");
    return text;
}

/* By the short form, where that can say it all. */
static int make_call(const struct rig *rig, const ferry_collective *call)
{
    ferry_coll *coll = rig->coll;
    ferry_cuda_stream stream = rig->stream.handle;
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

static void move(const struct rig *rig, const struct entry *entry,
                 void (*way)(const struct rig *, const struct span *))
{
    way(rig, &entry->output);
    if (!entry->trial.in_place)
        way(rig, &entry->input);
}

static bool is_turn_of_this_rank(const struct rig *rig, const struct trial *trial, uint64_t purpose)
{
    return scramble(trial->seed, purpose) % (uint64_t)rig->rank->size == (uint64_t)rig->rank->id;
}

static void queue_entry(const struct batch *batch, const struct entry *entry)
{
    const struct rig *rig = batch->rig;
    const ferry_collective call = call_of(rig, entry);
    struct loiter_arguments delay = {(uint64_t)entry->trial.delay_us * 1000};
    struct loiter_arguments rivalry = {RIVAL_NS};
    char text[TEXT_BYTES];
    if (delay.span_ns > 0 && is_turn_of_this_rank(rig, &entry->trial, 1))
        stream_launch(&rig->stream, &loiter_kernel, (struct shape){true, 1, 1}, &delay);
    if (batch->reuses_buffers)
        move(rig, entry, span_upload);
    if (batch->rival && is_turn_of_this_rank(rig, &entry->trial, 2)) {
        const unsigned blocks = harness_gpu_resident_blocks(&loiter_kernel, LOITERING_THREADS);
        stream_launch(batch->rival, &loiter_kernel, (struct shape){true, blocks, LOITERING_THREADS},
                      &rivalry);
    }
    const int status = make_call(rig, &call);
    if (status != FERRY_OK) {
        char reason[TEXT_BYTES];
        snprintf(reason, sizeof(reason), "%s", ferry_last_error());
        test_fail(__FILE__, __LINE__, "rank %d of %d, islands of %d: %s gave %s: %s", rig->rank->id,
                  rig->rank->size, rig->island_size, describe(rig, entry, text), ferry_status_name(status),
                  reason);
    }
    if (batch->reuses_buffers)
        move(rig, entry, span_download);
}

void batch_queue(const struct batch *batch)
{
    for (size_t i = 0; i < batch->count && !batch->reuses_buffers; i++)
        move(batch->rig, &batch->entries[i], span_upload);
    for (size_t i = 0; i < batch->count; i++)
        queue_entry(batch, &batch->entries[i]);
    for (size_t i = 0; i < batch->count && !batch->reuses_buffers; i++)
        move(batch->rig, &batch->entries[i], span_download);
}

/* Which element of the ranks' inputs this rank's output starts from. */
static size_t first_index(const struct rig *rig, const struct trial *trial)
{
    return input_parts(rig, trial) > 1 ? (size_t)rig->rank->id * trial->count : 0;
}

static void write_wanted(const struct rig *rig, const struct trial *trial, unsigned char *wanted)
{
    const struct inputs inputs = inputs_of(rig, trial);
    struct reduction how = {trial->type, trial->reduction, rig->rank->size, rig->island_size, {0}};
    for (int rank = 0; rank < how.ranks; rank++)
        how.factors[rank] = inputs_factor(&inputs, rank);
    if (reduces(trial))
        inputs_write_reduced(&inputs, &how, first_index(rig, trial), trial->count, wanted);
    for (size_t part = 0; !reduces(trial) && part < output_parts(rig, trial); part++)
        inputs_write(&inputs, is_from_root(trial) ? trial->root : (int)part, first_index(rig, trial),
                     trial->count, wanted + part * part_bytes(trial));
}

static uint64_t element_at(const struct trial *trial, const unsigned char *elements, size_t index)
{
    uint64_t element = 0;
    memcpy(&element, elements + index * formats[trial->type].bytes, formats[trial->type].bytes);
    return element;
}

struct wrong {
    uint64_t count, first, last;
    uint64_t got, wanted; /* at the first */
};

static void report_wrong(struct rig *rig, const struct trial *trial, const char *what,
                         const struct wrong *wrong)
{
    const struct inputs inputs = inputs_of(rig, trial);
    char terms[TEXT_BYTES] = "";
    for (int rank = 0; reduces(trial) && rank < rig->rank->size; rank++) {
        ferry_append(terms, sizeof(terms), "%s %#" PRIx64, rank == 0 ? "; from" : ",",
                     inputs_element(&inputs, rank, first_index(rig, trial) + wrong->first));
        if (trial->reduction == FERRY_PREMULTIPLIED_SUM)
            ferry_append(terms, sizeof(terms), " x %#" PRIx64, inputs_factor(&inputs, rank));
    }
    complain(rig,
             "%s: %" PRIu64 " wrong, from index %" PRIu64 " to %" PRIu64 "; the first is %#" PRIx64
             ", not %#" PRIx64 "%s",
             what, wrong->count, wrong->first, wrong->last, wrong->got, wrong->wanted, terms);
}

/* Any NaN will do for a NaN. Returns a digest of those, since all else is known to the bit. */
static uint64_t compare(struct rig *rig, const struct trial *trial, const unsigned char *got,
                        const unsigned char *wanted, const char *what)
{
    const size_t count = output_parts(rig, trial) * trial->count;
    const size_t bytes = formats[trial->type].bytes;
    const size_t period = inputs_period(&(struct inputs){.data = trial->data});
    uint64_t digest = 0;
    struct wrong wrong = {.count = 0};
    /* Output that repeats as the inputs do is right if its first period is. */
    const bool repeats =
        reduces(trial) && count > period && memcmp(got, got + period * bytes, (count - period) * bytes) == 0;
    if (memcmp(got, wanted, count * bytes) == 0)
        return 0;
    for (size_t i = 0; i < (repeats ? period : count); i++) {
        const uint64_t is = element_at(trial, got, i);
        const uint64_t should = element_at(trial, wanted, i);
        if (is == should)
            continue;
        if (reduces(trial) && is_nan(trial->type, is) && is_nan(trial->type, should)) {
            digest += scramble(i, is);
            continue;
        }
        if (wrong.count == 0)
            wrong = (struct wrong){.first = i, .got = is, .wanted = should};
        wrong.count++;
        wrong.last = i;
    }
    if (wrong.count > 0)
        report_wrong(rig, trial, what, &wrong);
    return digest;
}

static uint64_t verify_entry(struct rig *rig, const struct entry *entry)
{
    const struct trial *trial = &entry->trial;
    const struct span *output = &entry->output;
    const size_t bytes = has_output(rig, trial) ? output_parts(rig, trial) * part_bytes(trial) : 0;
    char what[TEXT_BYTES];
    describe(rig, entry, what);
    span_check_untouched(rig, output, entry->output_at, bytes, what);
    if (!trial->in_place)
        span_check_untouched(rig, &entry->input, 0, 0, what);
    if (bytes == 0)
        return 0;
    unsigned char *wanted = harness_alloc(bytes, 1);
    write_wanted(rig, trial, wanted);
    const uint64_t digest =
        compare(rig, trial, rig->after + output->image + output->lead + entry->output_at, wanted, what);
    free(wanted);
    return digest;
}

/* On a GPU, the first call with a wrong result is the one that failed. */
void batch_verify(const struct batch *batch)
{
    struct rig *rig = batch->rig;
    uint64_t digests[MOST_TRIALS] = {0};
    uint64_t all[MOST_RANKS][MOST_TRIALS];
    char what[TEXT_BYTES];
    const int outcome = rig_outcome(rig, FERRY_OK);
    rig_expect(rig, "a batch", outcome, FERRY_OK, NULL);
    const unsigned complaints = rig->complaints;
    for (size_t i = 0; i < batch->count && (outcome == FERRY_OK || rig->complaints == complaints); i++)
        digests[i] = verify_entry(rig, &batch->entries[i]);
    CHECK_OK(outcome);
    CHECK_OK(ferry_allgather(rig->rank->comm, digests, all, sizeof(digests)));
    for (size_t i = 0; i < batch->count; i++)
        if (batch->entries[i].trial.kind == FERRY_ALLREDUCE && digests[i] != all[0][i])
            complain(rig, "%s: the NaNs are not rank 0's", describe(rig, &batch->entries[i], what));
}

void batch_run(struct batch *batch)
{
    batch_write_inputs(batch);
    batch_queue(batch);
    batch_verify(batch);
    batch->count = batch->used = 0;
}

void try_one(struct rig *rig, struct trial trial)
{
    struct batch batch = {.rig = rig};
    batch_add(&batch, trial);
    batch_run(&batch);
}
