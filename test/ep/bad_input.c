/* Tests that bad input gets an error that names the rank and the value, and changes no other byte. */
#include <string.h>

#include "test/ep/fixture.h"

enum { CULPRIT = 1 };

static int dispatch(const struct fixture *fixture, const ferry_ep_dispatch_args *args)
{
    return ferry_ep_dispatch(fixture->ep, args, fixture->stream.handle);
}

static int combine(const struct fixture *fixture, const ferry_ep_combine_args *args)
{
    return ferry_ep_combine(fixture->ep, args, fixture->stream.handle);
}

/* ---- Calls that are refused ---- */

/* Makes the batch's `call` with one field changed. */
#define REFUSE(call, field, value, status, words)         \
    do {                                                  \
        ferry_ep_##call##_args args = batch->call;        \
        args.field = value;                               \
        CHECK_FAILS(call(fixture, &args), status, words); \
    } while (0)

#define REFUSE_BOTH(field, value, status, words)       \
    do {                                               \
        REFUSE(dispatch, field, value, status, words); \
        REFUSE(combine, field, value, status, words);  \
    } while (0)

static void refuse_numbers(const struct fixture *fixture, const struct batch *batch)
{
    REFUSE_BOTH(tokens, 12, FERRY_ERR_ARGUMENT, "12");
    check_error_has("rank %d", CULPRIT);
    REFUSE_BOTH(tokens, -1, FERRY_ERR_ARGUMENT, "-1");
    REFUSE_BOTH(shape.max_tokens, 16385, FERRY_ERR_ARGUMENT, "16385");
    REFUSE_BOTH(shape.hidden, 200, FERRY_ERR_ARGUMENT, "200");
    REFUSE_BOTH(shape.hidden, 0, FERRY_ERR_ARGUMENT, "hidden");
    REFUSE_BOTH(shape.experts, 4097, FERRY_ERR_ARGUMENT, "4097");
    REFUSE_BOTH(shape.top_k, 33, FERRY_ERR_ARGUMENT, "33");
    REFUSE_BOTH(shape.max_tokens, 999, FERRY_ERR_LIMIT, "scratch");
    REFUSE_BOTH(index_type, FERRY_F32, FERRY_ERR_ARGUMENT, "type");
    REFUSE(dispatch, format, (enum ferry_ep_format)FORMATS, FERRY_ERR_ARGUMENT, "format");
}

static void refuse_arrays(const struct fixture *fixture, const struct batch *batch)
{
    REFUSE_BOTH(input, NULL, FERRY_ERR_ARGUMENT, "input");
    REFUSE_BOTH(input, batch->memory + 8, FERRY_ERR_ARGUMENT, "input");
    REFUSE_BOTH(output, NULL, FERRY_ERR_ARGUMENT, "output");
    REFUSE_BOTH(indices, batch->memory + 2, FERRY_ERR_ARGUMENT, "indices");
    REFUSE_BOTH(source_tokens, NULL, FERRY_ERR_ARGUMENT, "source_tokens");
    REFUSE_BOTH(ranges, NULL, FERRY_ERR_ARGUMENT, "ranges");
    REFUSE(dispatch, scales, NULL, FERRY_ERR_ARGUMENT, "scales");
    REFUSE(dispatch, counts, NULL, FERRY_ERR_ARGUMENT, "counts");
    REFUSE(combine, weights, NULL, FERRY_ERR_ARGUMENT, "weights");
    if (suite.gpu_posts) {
        void *pageable = harness_memory_alloc(MEMORY_PAGEABLE, fixture->capacity);
        REFUSE_BOTH(output, pageable, FERRY_ERR_ARGUMENT, "output");
        harness_memory_free(MEMORY_PAGEABLE, pageable, fixture->capacity);
    }
}

static void refuse_the_rest(const struct fixture *fixture)
{
    ferry_cuda_stream stream = fixture->stream.handle;
    size_t bytes = 0;
    CHECK_STATUS(dispatch(fixture, NULL), FERRY_ERR_ARGUMENT);
    CHECK_STATUS(combine(fixture, NULL), FERRY_ERR_ARGUMENT);
    CHECK_STATUS(ferry_ep_barrier(NULL, stream), FERRY_ERR_ARGUMENT);
    CHECK_STATUS(ferry_ep_status(NULL), FERRY_ERR_ARGUMENT);
    CHECK_STATUS(ferry_ep_get_masks(fixture->ep, NULL, stream), FERRY_ERR_ARGUMENT);
    CHECK_FAILS(ferry_ep_set_mask(fixture->ep, 77, true, stream), FERRY_ERR_ARGUMENT, "77");
    CHECK_STATUS(ferry_ep_set_mask(fixture->ep, -1, true, stream), FERRY_ERR_ARGUMENT);
    CHECK_STATUS(ferry_ep_scratch_bytes(small_shape, 2, NULL), FERRY_ERR_ARGUMENT);
    CHECK_STATUS(ferry_ep_scratch_bytes(small_shape, 0, &bytes), FERRY_ERR_ARGUMENT);
    CHECK_STATUS(ferry_ep_scratch_bytes(small_shape, FERRY_EP_MAX_RANKS + 1, &bytes), FERRY_ERR_ARGUMENT);
    CHECK_OK(ferry_ep_destroy(NULL));
}

/* The other ranks are already waiting for the call that this one at last gets right. */
static void refuse_calls(struct fixture *fixture)
{
    struct batch *batch = &fixture->batches[0];
    batch_load(batch, full_plan(small_shape, FERRY_EP_FP8), 0);
    if (fixture->id == CULPRIT) {
        refuse_numbers(fixture, batch);
        refuse_arrays(fixture, batch);
        refuse_the_rest(fixture);
        batch_check(batch);
    }
    batch_dispatch(batch, NULL);
    batch_combine(batch, NULL, 0);
    batch_check(batch);
}

static void refuse_a_third_call_and_an_old_ticket(struct fixture *fixture)
{
    ferry_cuda_stream stream = fixture->stream.handle;
    ferry_ticket tickets[BATCHES];
    for (int i = 0; i < BATCHES; i++) {
        batch_load(&fixture->batches[i], full_plan(small_shape, (uint64_t)i), 0);
        batch_dispatch(&fixture->batches[i], &tickets[i]);
    }
    for (int i = BATCHES - 1; i >= 0; i--) {
        CHECK_STATUS(dispatch(fixture, &fixture->batches[0].dispatch), FERRY_ERR_ARGUMENT);
        CHECK_OK(ferry_ep_receive(fixture->ep, tickets[i], stream));
        CHECK_FAILS(ferry_ep_receive(fixture->ep, tickets[i], stream), FERRY_ERR_ARGUMENT, "ticket");
        batch_check(&fixture->batches[i]);
    }
}

/* Each fails on all ranks, and leaves the communicator and the first ep as they were. */
static void refuse_creations(struct fixture *fixture, const struct rank *rank)
{
    const bool is_culprit = fixture->id == CULPRIT;
    ferry_ep_options options = fixture->setup.options;
    ferry_ep *ep = NULL;
    CHECK_STATUS(ferry_ep_create(fixture->comm, 16, &options, &ep), FERRY_ERR_ARGUMENT);
    CHECK_FAILS(ferry_ep_create(fixture->comm, fixture->scratch_bytes << is_culprit, &options, &ep),
                FERRY_ERR_MISMATCH, "rank");
    options.blocks = is_culprit ? -5 : 0;
    CHECK_FAILS(ferry_ep_create(fixture->comm, fixture->scratch_bytes, &options, &ep),
                is_culprit ? FERRY_ERR_ARGUMENT : FERRY_ERR_REMOTE, is_culprit ? "-5" : "rank 1");
    CHECK(!ep);

    ferry_comm *rotated = make_comm(rank->comm, &fixture->setup, (rank->id + 1) % rank->size);
    CHECK_STATUS(ferry_ep_reconnect(fixture->ep, rotated), FERRY_ERR_ARGUMENT);
    fixture_barrier(fixture);
    CHECK_OK(ferry_comm_destroy(rotated));
    step(fixture, full_plan(small_shape, 9), 0);
}

/* ---- Calls that fail as they run ---- */

static void check_blames_the_culprit(struct fixture *fixture, int status, int64_t value)
{
    const int wanted = fixture->id == CULPRIT ? FERRY_ERR_ARGUMENT : FERRY_ERR_REMOTE;
    CHECK_STATUS(result_of(fixture, status), wanted);
    check_error_has("rank %d", CULPRIT);
    check_error_has("%lld", (long long)value);
    CHECK_STATUS(result_of(fixture, ferry_ep_barrier(fixture->ep, fixture->stream.handle)), wanted);
}

/* The culprit's rank is odd, so it has the wide indices if the even ranks do not. */
static struct batch *load_for_index(struct fixture *fixture, int64_t index)
{
    struct batch *batch = &fixture->batches[0];
    batch_load(batch, (struct plan){small_shape, .has_wide_indices = index == (int32_t)index, .seed = 3}, 0);
    return batch;
}

static void spoil_the_last_index(struct batch *batch, enum array array, int64_t index)
{
    if (batch->fixture->id == CULPRIT) {
        write_index(&batch->layout, batch->expected, array, batch->layout.tokens * small_shape.top_k - 1,
                    index);
        batch_upload(batch, array);
    }
}

static void dispatch_to(struct fixture *fixture, int64_t index)
{
    struct batch *batch = load_for_index(fixture, index);
    spoil_the_last_index(batch, INDICES, index);
    check_blames_the_culprit(fixture, dispatch(fixture, &batch->dispatch), index);
    batch_check_failed_dispatch(batch);
    fixture_renew(fixture);
}

static struct batch *dispatch_well(struct fixture *fixture)
{
    struct batch *batch = load_for_index(fixture, 0);
    batch_dispatch(batch, NULL);
    batch_check(batch);
    fixture_barrier(fixture);
    return batch;
}

/* The culprit may have sent its results before it reads its indices, so the others may fail a call later. */
static void check_combine_fails(struct batch *batch, int64_t value, int first_spoilt)
{
    struct fixture *fixture = batch->fixture;
    const int status = result_of(fixture, combine(fixture, &batch->combine));
    if (status == FERRY_OK && fixture->id != CULPRIT) {
        apply_combine(&batch->layout, batch->expected, 0);
        batch_check(batch);
        check_blames_the_culprit(fixture, ferry_ep_barrier(fixture->ep, fixture->stream.handle), value);
    } else {
        check_blames_the_culprit(fixture, status, value);
        batch_check_failed_combine(batch, first_spoilt);
    }
    fixture_renew(fixture);
}

static void combine_from(struct fixture *fixture, int64_t index)
{
    struct batch *batch = dispatch_well(fixture);
    spoil_the_last_index(batch, COMBINE_INDICES, index);
    check_combine_fails(batch, index, batch->layout.tokens - 1);
}

/* The culprit finds its index after the others have all they need from it, and makes no further call. */
static void combine_and_give_up(struct fixture *fixture, bool reconnects)
{
    struct batch *batch = dispatch_well(fixture);
    spoil_the_last_index(batch, COMBINE_INDICES, 4321);
    CHECK_STATUS(result_of(fixture, combine(fixture, &batch->combine)),
                 fixture->id == CULPRIT ? FERRY_ERR_ARGUMENT : FERRY_OK);
    if (fixture->id != CULPRIT)
        check_blames_the_culprit(fixture, ferry_ep_barrier(fixture->ep, fixture->stream.handle), 4321);
    if (reconnects) {
        CHECK_OK(ferry_ep_reconnect(fixture->ep, fixture->comm));
        return;
    }
    CHECK_OK(ferry_ep_destroy(fixture->ep));
    CHECK_OK(ferry_ep_create(fixture->comm, fixture->scratch_bytes, &fixture->setup.options, &fixture->ep));
}

static int expert_that_the_last_token_lacks(const struct fixture *fixture)
{
    const struct layout *layout = &fixture->batches[0].layout;
    uint32_t named = 0;
    for (int k = 0; k < small_shape.top_k; k++)
        named |= 1U << expert_of(layout, CULPRIT, layout->tokens - 1, k);
    return __builtin_ctz(~named);
}

static void combine_with_first(struct fixture *fixture, enum array array, int64_t value)
{
    struct batch *batch = dispatch_well(fixture);
    void *first = batch->expected + batch->layout.offset[array];
    if (fixture->id == CULPRIT) {
        if (array == RANGES)
            *(int64_t *)first = value;
        else
            *(int32_t *)first = (int32_t)value;
        batch_upload(batch, array);
    }
    check_combine_fails(batch, value, 0);
}

/* Every rank's error has both values. */
static void disagree(struct fixture *fixture, ferry_ep_shape shape, enum ferry_ep_format format, int value,
                     int usual)
{
    struct batch *batch = &fixture->batches[0];
    const bool is_culprit = fixture->id == CULPRIT;
    batch_load(batch, is_culprit ? full_plan(shape, format) : full_plan(small_shape, FERRY_EP_BF16), 0);
    CHECK_STATUS(result_of(fixture, dispatch(fixture, &batch->dispatch)), FERRY_ERR_MISMATCH);
    if (!is_culprit)
        check_error_has("rank %d", CULPRIT);
    if (value != usual) {
        check_error_has("%d", value);
        check_error_has("%d", usual);
    }
    batch_check_failed_dispatch(batch);
    fixture_renew(fixture);
}

static void disagree_on_the_call(struct fixture *fixture)
{
    struct batch *batch = dispatch_well(fixture);
    const int status = fixture->id == CULPRIT ? ferry_ep_barrier(fixture->ep, fixture->stream.handle)
                                              : combine(fixture, &batch->combine);
    CHECK_FAILS(result_of(fixture, status), FERRY_ERR_MISMATCH, "barrier");
    if (fixture->id != CULPRIT)
        batch_check_failed_combine(batch, 0);
    fixture_renew(fixture);
}

/* Masking is for ranks that have gone, and must not hide a mistake. Rank 2 is far from the others. */
TEST_RANKS(bad_input_names_the_rank_and_the_value_and_writes_no_stray_byte, 3)
{
    struct fixture fixture;
    CHECK(fixture_open(&fixture, rank, (struct setup){.island_size = 2}));
    refuse_calls(&fixture);
    refuse_a_third_call_and_an_old_ticket(&fixture);
    refuse_creations(&fixture, rank);

    dispatch_to(&fixture, small_shape.experts); /* the last rank has room for it */
    dispatch_to(&fixture, -2);
    dispatch_to(&fixture, ((int64_t)1 << 32) + 1);
    combine_from(&fixture, 4321);
    combine_from(&fixture, expert_that_the_last_token_lacks(&fixture));
    combine_with_first(&fixture, SOURCES, 98765);
    combine_with_first(&fixture, RANGES, 87654);

    disagree(&fixture, (ferry_ep_shape){10, 640, 13, 5}, FERRY_EP_BF16, 10, 11);
    disagree(&fixture, (ferry_ep_shape){11, 512, 13, 5}, FERRY_EP_BF16, 512, 640);
    disagree(&fixture, (ferry_ep_shape){11, 640, 12, 5}, FERRY_EP_BF16, 12, 13);
    disagree(&fixture, (ferry_ep_shape){11, 640, 13, 4}, FERRY_EP_BF16, 4, 5);
    disagree(&fixture, small_shape, FERRY_EP_FP8, 0, 0);
    fixture.setup.options.masks_failures = true;
    disagree_on_the_call(&fixture);
    dispatch_to(&fixture, INT32_MAX);
    combine_and_give_up(&fixture, false);
    combine_and_give_up(&fixture, true);
    step(&fixture, full_plan(small_shape, 0), 0);
    fixture_close(&fixture);
}
