/* Creates the fixture's communicator and ep, and loads and checks its batches. */
#include "test/ep/fixture.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const ferry_ep_shape small_shape = {.max_tokens = 11, .hidden = 640, .experts = 13, .top_k = 5};

static enum memory_kind image_kind(void)
{
    return suite.gpu_posts ? MEMORY_PINNED : MEMORY_PAGEABLE;
}

void *side_alloc(size_t bytes)
{
    return harness_memory_alloc(suite.gpu_posts ? MEMORY_PLAIN : MEMORY_PAGEABLE, bytes);
}

void side_free(void *memory, size_t bytes)
{
    harness_memory_free(suite.gpu_posts ? MEMORY_PLAIN : MEMORY_PAGEABLE, memory, bytes);
}

ferry_comm *make_comm(ferry_comm *parent, const struct setup *setup, int key)
{
    ferry_options options = suite_options();
    ferry_comm *comm = NULL;
    if (suite.is_network && setup->island_size > 1)
        CHECK_OK(ferry_options_set(&options, "FERRY_TRANSPORT", "auto"));
    if (setup->island_size > 0)
        options.island_size = setup->island_size;
    CHECK_OK(ferry_comm_split(parent, key == FERRY_NONE ? FERRY_NONE : 0, key, &options, &comm));
    return comm;
}

/* Room for every format, and for the widest indices. */
static size_t capacity_for(ferry_ep_shape shape, int ranks)
{
    const struct layout in_fp8 =
        layout_of((struct plan){shape, FERRY_EP_FP8, .has_wide_indices = true}, 0, ranks);
    return in_fp8.total + in_fp8.bytes[PACKED] + 4096;
}

void fixture_open_on(struct fixture *fixture, ferry_comm *comm, struct setup setup)
{
    if (setup.largest.hidden == 0)
        setup.largest = small_shape;
    if (suite.is_network && setup.island_size > 1)
        setup.options.transport = suite.transport;
    if (suite.has_gpu && !suite.gpu_posts)
        setup.options.side = FERRY_SIDE_HOST;
    *fixture = (struct fixture){.setup = setup,
                                .comm = comm,
                                .id = ferry_comm_rank(comm),
                                .size = ferry_comm_size(comm),
                                .capacity = capacity_for(setup.largest, ferry_comm_size(comm)),
                                .stream = stream_create(suite.gpu_posts)};
    for (int i = 0; i < (setup.has_one_batch ? 1 : BATCHES); i++)
        fixture->batches[i] =
            (struct batch){.fixture = fixture,
                           .memory = side_alloc(fixture->capacity),
                           .expected = harness_memory_alloc(image_kind(), fixture->capacity),
                           .seen = harness_memory_alloc(image_kind(), fixture->capacity)};
    CHECK_OK(ferry_ep_scratch_bytes(setup.largest, fixture->size, &fixture->scratch_bytes));
    CHECK_OK(ferry_ep_create(comm, fixture->scratch_bytes, &setup.options, &fixture->ep));
}

bool fixture_open(struct fixture *fixture, const struct rank *rank, struct setup setup)
{
    ferry_comm *comm =
        make_comm(rank->comm, &setup, setup.ranks == 0 || rank->id < setup.ranks ? rank->id : FERRY_NONE);
    if (comm)
        fixture_open_on(fixture, comm, setup);
    return comm != NULL;
}

void fixture_leave(struct fixture *fixture)
{
    for (struct batch *batch = fixture->batches; batch < fixture->batches + BATCHES && batch->memory;
         batch++) {
        side_free(batch->memory, fixture->capacity);
        harness_memory_free(image_kind(), batch->expected, fixture->capacity);
        harness_memory_free(image_kind(), batch->seen, fixture->capacity);
    }
    stream_destroy(&fixture->stream);
    ferry_ep_destroy(fixture->ep);
}

static void end_ep(struct fixture *fixture)
{
    stream_finish(&fixture->stream);
    fixture_barrier(fixture);
    CHECK_OK(ferry_ep_destroy(fixture->ep));
    fixture->ep = NULL;
}

void fixture_close(struct fixture *fixture)
{
    end_ep(fixture);
    fixture_leave(fixture);
    fixture_barrier(fixture);
    CHECK_OK(ferry_comm_destroy(fixture->comm));
}

void fixture_renew(struct fixture *fixture)
{
    end_ep(fixture);
    CHECK_OK(ferry_ep_create(fixture->comm, fixture->scratch_bytes, &fixture->setup.options, &fixture->ep));
}

void fixture_barrier(const struct fixture *fixture)
{
    CHECK_OK(ferry_barrier(fixture->comm));
}

struct plan full_plan(ferry_ep_shape shape, uint64_t seed)
{
    return (struct plan){.shape = shape,
                         .format = (enum ferry_ep_format)(seed % FORMATS),
                         .has_wide_indices = hash(seed, 0) % 2,
                         .keeps_statistics = hash(seed, 1) % 2,
                         .seed = seed};
}

struct plan random_plan(ferry_ep_shape shape, uint64_t seed)
{
    struct plan plan = full_plan(shape, seed);
    plan.routing = hash(seed, 2) % 2 ? ROUTE_WITH_GAPS : (enum routing)(hash(seed, 3) % ROUTINGS);
    plan.load = hash(seed, 4) % 2 ? LOAD_RANDOM : (enum load)(hash(seed, 5) % LOADS);
    plan.combines_fewer = hash(seed, 6) % 3 == 0;
    return plan;
}

int result_of(const struct fixture *fixture, int status)
{
    if (status != FERRY_OK)
        return status;
    stream_finish(&fixture->stream);
    return ferry_ep_status(fixture->ep);
}

/* NULL for one without bytes. */
static void *array_in(const struct batch *batch, enum array array)
{
    return batch->layout.bytes[array] > 0 ? batch->memory + batch->layout.offset[array] : NULL;
}

void batch_load(struct batch *batch, struct plan plan, rank_set absent)
{
    const struct fixture *fixture = batch->fixture;
    const struct layout *layout = &batch->layout;
    batch->layout = layout_of(plan, fixture->id, fixture->size);
    batch->absent = absent;
    CHECK(layout->total <= fixture->capacity);
    write_inputs(layout, batch->expected, absent);
    stream_copy(&fixture->stream, batch->memory, batch->expected, layout->total);
    stream_finish(&fixture->stream);
    batch->dispatch =
        (ferry_ep_dispatch_args){.shape = plan.shape,
                                 .tokens = layout->tokens,
                                 .index_type = layout->index_type,
                                 .format = plan.format,
                                 .input = array_in(batch, TOKENS),
                                 .indices = array_in(batch, INDICES),
                                 .output = array_in(batch, PACKED),
                                 .scales = array_in(batch, SCALES),
                                 .counts = array_in(batch, COUNTS),
                                 .source_tokens = array_in(batch, SOURCES),
                                 .ranges = array_in(batch, RANGES),
                                 .total_counts = plan.keeps_statistics ? array_in(batch, TOTALS) : NULL,
                                 .wait_ns = plan.keeps_statistics ? array_in(batch, WAITS) : NULL};
    batch->combine = (ferry_ep_combine_args){.shape = plan.shape,
                                             .tokens = layout->tokens,
                                             .index_type = layout->index_type,
                                             .input = array_in(batch, RESULTS),
                                             .source_tokens = array_in(batch, SOURCES),
                                             .ranges = array_in(batch, RANGES),
                                             .indices = array_in(batch, COMBINE_INDICES),
                                             .weights = array_in(batch, WEIGHTS),
                                             .output = array_in(batch, SUMS),
                                             .wait_ns = batch->dispatch.wait_ns};
}

void batch_upload(const struct batch *batch, enum array array)
{
    const size_t offset = batch->layout.offset[array], bytes = batch->layout.bytes[array];
    if (bytes > 0)
        stream_copy(&batch->fixture->stream, batch->memory + offset, batch->expected + offset, bytes);
}

void batch_dispatch(struct batch *batch, ferry_ticket *ticket)
{
    const struct fixture *fixture = batch->fixture;
    CHECK_OK(ticket ? ferry_ep_dispatch_send(fixture->ep, &batch->dispatch, ticket, fixture->stream.handle)
                    : ferry_ep_dispatch(fixture->ep, &batch->dispatch, fixture->stream.handle));
    apply_dispatch(&batch->layout, batch->expected, batch->absent);
}

void batch_combine(struct batch *batch, ferry_ticket *ticket, rank_set absent)
{
    const struct fixture *fixture = batch->fixture;
    CHECK_OK(ticket ? ferry_ep_combine_send(fixture->ep, &batch->combine, ticket, fixture->stream.handle)
                    : ferry_ep_combine(fixture->ep, &batch->combine, fixture->stream.handle));
    apply_combine(&batch->layout, batch->expected, absent);
}

static void download(struct batch *batch)
{
    stream_finish(&batch->fixture->stream);
    stream_copy(&batch->fixture->stream, batch->seen, batch->memory, batch->layout.total);
    stream_finish(&batch->fixture->stream);
}

static void accept_array(struct batch *batch, enum array array)
{
    const size_t offset = batch->layout.offset[array];
    memcpy(batch->expected + offset, batch->seen + offset, batch->layout.bytes[array]);
}

static void compare(struct batch *batch)
{
    const struct layout *layout = &batch->layout;
    const struct plan *plan = &layout->plan;
    if (plan->keeps_statistics)
        accept_array(batch, WAITS);
    if (memcmp(batch->seen, batch->expected, layout->total) == 0)
        return;
    size_t at = 0;
    enum array array = TOKENS;
    while (batch->seen[at] == batch->expected[at])
        at++;
    while (array + 1 < ARRAYS && layout->offset[array + 1] <= at)
        array++;
    test_fail(__FILE__, __LINE__,
              "rank %d of %d, islands of %d: byte %td of the %zu of %s is %#x, not %#x (%d of %d tokens, "
              "hidden %d, "
              "top %d of %d, format %d, routing %d, load %d, seed %llu)",
              layout->rank, layout->ranks, batch->fixture->setup.island_size,
              (ptrdiff_t)(at - layout->offset[array]), layout->bytes[array], array_names[array],
              batch->seen[at], batch->expected[at], layout->tokens, plan->shape.max_tokens,
              plan->shape.hidden, plan->shape.top_k, plan->shape.experts, plan->format, plan->routing,
              plan->load, (unsigned long long)plan->seed);
}

void batch_check(struct batch *batch)
{
    CHECK_OK(result_of(batch->fixture, FERRY_OK));
    download(batch);
    compare(batch);
}

void batch_check_failed_dispatch(struct batch *batch)
{
    static const enum array undefined[] = {PACKED, SCALES, SOURCES, RANGES};
    download(batch);
    for (size_t i = 0; i < COUNT_OF(undefined); i++)
        accept_array(batch, undefined[i]);
    memset(batch->expected + batch->layout.offset[COUNTS], 0, batch->layout.bytes[COUNTS]);
    compare(batch);
}

void batch_check_failed_combine(struct batch *batch, int first_spoilt)
{
    const struct layout *layout = &batch->layout;
    const uint16_t *seen = (const void *)(batch->seen + layout->offset[SUMS]);
    uint16_t *expected = (void *)(batch->expected + layout->offset[SUMS]);
    download(batch);
    apply_combine(layout, batch->expected, 0);
    for (size_t i = 0; i < layout->bytes[SUMS] / sizeof(*seen); i++) {
        if ((seen[i] & 0x7fff) > 0x7f80)
            expected[i] = seen[i];
        else
            CHECK(i / (size_t)layout->plan.shape.hidden < (size_t)first_spoilt);
    }
    compare(batch);
}

void step(struct fixture *fixture, struct plan plan, rank_set absent)
{
    struct batch *batch = &fixture->batches[0];
    batch_load(batch, plan, absent);
    batch_dispatch(batch, NULL);
    batch_combine(batch, NULL, absent);
    batch_check(batch);
}

void check_masks(struct fixture *fixture, rank_set masked)
{
    struct batch *batch = &fixture->batches[0];
    int32_t *expected = (void *)(batch->expected + batch->layout.offset[MASKS]);
    for (int rank = 0; rank < fixture->size; rank++)
        expected[rank] = (int32_t)(masked >> rank & 1);
    CHECK_OK(ferry_ep_get_masks(fixture->ep, array_in(batch, MASKS), fixture->stream.handle));
    batch_check(batch);
}

void check_error_has(const char *format, ...)
{
    char words[100];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(words, sizeof(words), format, arguments);
    va_end(arguments);
    for (const char *at = ferry_last_error(); (at = strstr(at, words)); at++)
        if (!isdigit((unsigned char)at[strlen(words)]))
            return;
    test_fail(__FILE__, __LINE__, "\"%s\" lacks \"%s\"", ferry_last_error(), words);
}
