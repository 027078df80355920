/*
 * The mock driver's modules and launches. The only kernel that it can run is that of
 * src/device/copy_kernel.cu.
 */
#include <sched.h>
#include <string.h>

#include "device/copy_launch.h"
#include "test/mock/mock.h"
#include "test/mock/streams.h"

struct CUmod_st {
    CUcontext context;
    unsigned long long context_id;
};

struct CUfunc_st {
    CUmodule module;
    unsigned capacity; /* 0 for other kernels */
    bool multicasts;
};

bool skips_kernels;
static unsigned long long last_stream;

void mock_skip_kernels(void)
{
    pthread_mutex_lock(&lock);
    skips_kernels = true;
    pthread_mutex_unlock(&lock);
}

unsigned long long mock_last_stream(void)
{
    return last_stream;
}

static bool is_in_current_context(CUmodule module)
{
    if (module->context->destroyed || module->context->id != module->context_id)
        violation("a module is used after its context was reset or destroyed");
    return module->context == current();
}

CALL(ModuleLoadData, 2000, NEEDS_CONTEXT, (CUmodule * module, const void *image), (module, image))
{
    *module = mock_alloc(sizeof(**module));
    **module = (struct CUmod_st){current(), current()->id};
    return CUDA_SUCCESS;
}

CALL(ModuleGetFunction, 2000, NEEDS_CONTEXT, (CUfunction * function, CUmodule module, const char *name),
     (function, module, name))
{
    REQUIRE(module && is_in_current_context(module), INVALID_HANDLE);
    REQUIRE(machine.multimem || strcmp(name, "ferry_copy_multicast") != 0, NOT_FOUND);
    *function = mock_alloc(sizeof(**function));
    (*function)->module = module;
    (*function)->multicasts = strcmp(name, "ferry_copy_multicast") == 0;
    if (strcmp(name, "ferry_copy_single") == 0)
        (*function)->capacity = FERRY_SINGLE_LAUNCH;
    else if (strcmp(name, "ferry_copy_short") == 0)
        (*function)->capacity = FERRY_SHORT_LAUNCH;
    else if ((*function)->multicasts || strcmp(name, "ferry_copy_long") == 0)
        (*function)->capacity = FERRY_LONG_LAUNCH;
    else if (strcmp(name, "ferry_copy_queued") == 0)
        (*function)->capacity = FERRY_BATCH_ENTRIES + FERRY_BATCH_SIGNALS;
    return CUDA_SUCCESS;
}

static void write_value(CUcontext context, const struct ferry_copy_entry *entry)
{
    const size_t bytes = entry->bytes;
    if (bytes > sizeof(entry->from))
        violation("the copy kernel is given a value of %zu bytes", bytes);
    if ((bytes == 8 || bytes == 4) && entry->to % bytes == 0)
        gpu_store(context, KERNEL, entry->to, entry->from, bytes);
    else
        for (size_t i = 0; i < bytes; i++)
            gpu_store(context, KERNEL, entry->to + i, entry->from >> 8 * i, 1);
}

static void let_others_run(void)
{
    pthread_mutex_unlock(&lock);
    sched_yield();
    pthread_mutex_lock(&lock);
}

/* The lock is let go while a poster is still inside. */
static void drain(CUcontext context, const struct ferry_copy_entry *entry)
{
    uint64_t *word = gpu_words(context, entry->to, sizeof(*word));
    __atomic_fetch_or(word, (uint64_t)1 << 63, __ATOMIC_SEQ_CST);
    while ((uint32_t)ferry_acquire_gpu(word) != 0)
        let_others_run();
}

static void run_piece(CUcontext context, const struct ferry_batch_header *batch,
                      const struct ferry_copy_entry *entries, uint32_t index)
{
    if (batch->entries == 0)
        return;
    const struct ferry_copy_entry *entry = ferry_entry_of_piece(entries, batch->entries, index);
    const struct ferry_copy_piece piece = ferry_piece_of_entry(entry, index - entry->form.first_piece);
    if (entry->form.is_multicast && !batch->has_multicast)
        violation("a multicast entry is in a batch that does not say so");
    if (entry->form.is_multicast)
        gpu_spread(context, entry, index - entry->form.first_piece);
    else if (entry->form.kind == FERRY_ENTRY_VALUE)
        write_value(context, entry);
    else if (entry->form.kind == FERRY_ENTRY_ADD)
        gpu_add(context, entry->to, entry->from);
    else if (entry->form.kind == FERRY_ENTRY_DRAIN)
        drain(context, entry);
    else
        for (uint64_t block = piece.blocks; block-- > 0;)
            gpu_move(context, KERNEL, piece.to + (block ? block * entry[1].to : 0),
                     piece.from + (block ? block * entry[1].from : 0), piece.bytes);
}

static void count_piece(CUcontext context, const struct ferry_launch_header *launch,
                        const struct ferry_copy_entry *entries, bool is_launch)
{
    const struct ferry_batch_header *batch = &launch->batch;
    if (context->has_faulted || !ferry_pieces_complete(launch->claims, 1, batch->pieces))
        return;
    for (unsigned i = batch->entries; batch->has_adds && i < batch->entries + batch->signals; i++)
        if (entries[i].form.kind == FERRY_ENTRY_ADD)
            gpu_add(context, entries[i].to, entries[i].from);
    for (unsigned i = batch->entries + batch->signals; i-- > batch->entries;)
        if (entries[i].form.kind == FERRY_ENTRY_VALUE)
            gpu_store(context, KERNEL, entries[i].to, entries[i].from, sizeof(uint64_t));
    ferry_batch_report(launch->queue, launch->claims, batch->number, batch->turn, is_launch);
}

/* A batch has no order, so its pieces are run backwards. The claims are the real kernel's. */
static void run_launch(CUcontext context, const void *arguments)
{
    struct ferry_copy_launch aligned, *launch = memcpy(&aligned, arguments, sizeof(aligned));
    struct ferry_launch_header header = launch->header;
    header.queue = gpu_words(context, (uintptr_t)header.queue, sizeof(*header.queue));
    header.claims = gpu_words(context, (uintptr_t)header.claims, sizeof(*header.claims));
    const struct ferry_copy_entry *entries =
        header.batch.entries + header.batch.signals > FERRY_LONG_LAUNCH
            ? header.queue->batches[header.batch.number % FERRY_QUEUE_BATCHES].entries
            : launch->entries;
    uint32_t first;
    ferry_store_sys(&header.queue->started, header.number + 1);
    while ((first = ferry_claim_rest(&header)) == FERRY_LAUNCH_IS_EARLY)
        let_others_run();
    for (uint32_t piece = header.batch.pieces; piece-- > first;) {
        run_piece(context, &header.batch, entries, piece);
        count_piece(context, &header, entries, true);
    }
}

bool mock_assist(const struct ferry_lookout *lookout)
{
    struct ferry_launch_header header = {
        .queue = (struct ferry_copy_queue *)ferry_load_sys(&lookout->overdue_queue)};
    uint32_t piece = 0;
    if (!header.queue)
        return false;
    pthread_mutex_lock(&lock);
    header.claims = gpu_words(current(), (uintptr_t)header.queue->claims, sizeof(*header.claims));
    pthread_mutex_unlock(&lock);
    const struct ferry_batch *batch =
        ferry_claim_piece(header.queue, header.claims, machine.multimem, &piece);
    if (!batch)
        return false;
    header.batch = batch->header;
    sched_yield(); /* so that a launch can come in between */
    pthread_mutex_lock(&lock);
    run_piece(current(), &header.batch, batch->entries, piece);
    count_piece(current(), &header, batch->entries, false);
    pthread_mutex_unlock(&lock);
    return true;
}

CALL(LaunchKernel, 4000, NEEDS_CONTEXT,
     (CUfunction function, unsigned columns, unsigned rows, unsigned layers, unsigned width, unsigned height,
      unsigned depth, unsigned shared_bytes, CUstream stream, void **arguments, void **extra),
     (function, columns, rows, layers, width, height, depth, shared_bytes, stream, arguments, extra))
{
    REQUIRE(function && is_in_current_context(function->module) && stream_context(stream) == current(),
            INVALID_HANDLE);
    if (function->capacity == 0 && skips_kernels) {
        last_stream = stream_id(stream);
        return CUDA_SUCCESS;
    }
    REQUIRE(function->capacity > 0, NOT_SUPPORTED);
    REQUIRE(columns > 0 && rows > 0 && rows <= UINT16_MAX && arguments && !extra, INVALID_VALUE);
    struct ferry_copy_launch launch = {.header = *(const struct ferry_launch_header *)arguments[0]};
    const struct ferry_batch_header *batch = &launch.header.batch;
    const bool by_warps = function->capacity > FERRY_LONG_LAUNCH;
    if (batch->entries + batch->signals > function->capacity ||
        (batch->has_multicast && !function->multicasts) ||
        columns !=
            (by_warps ? (batch->pieces - 1) / FERRY_COPY_WARPS + 1 : ferry_copy_blocks(batch->pieces)) ||
        (by_warps && batch->entries > 0 && batch->pieces != batch->entries) ||
        rows * layers * height * depth != 1 ||
        width != (by_warps ? 32 * FERRY_COPY_WARPS : FERRY_COPY_THREADS))
        violation("the copy kernel of %u entries is launched in a shape that it is not written for",
                  function->capacity);
    if (!by_warps)
        memcpy(launch.entries, ((const struct ferry_copy_launch *)arguments[0])->entries,
               (batch->entries + batch->signals) * sizeof(launch.entries[0]));
    return stream_submit_kernel(stream, run_launch, &launch, sizeof(launch));
}
