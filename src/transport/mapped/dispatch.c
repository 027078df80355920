#include "transport/mapped/dispatch.h"

#include <string.h>

/* From here on the driver's copy is as fast as the kernel, and keeps the launch short for the others. */
#define LONGEST_BY_KERNEL ((uint64_t)32 << 20)

/* Enough to keep the GPU busy through the next launch. A longer one would only hold up the reports. */
#define MOST_IN_A_LIST ((uint64_t)128 << 20)

/* Later copies may share a launch with those that a signal follows, and so delay it, up to this. */
#define MOST_AHEAD_OF_A_SIGNAL ((uint64_t)1 << 20)

/* A stream's store is the quickest way for one value, and the slowest for many. */
enum { FEW_STORES = 4 };

/* One block is as quick as many for this much, and can do the stores too, which saves their driver calls. */
enum { ONE_BLOCK_ENTRIES = 2, ONE_BLOCK_BYTES = FERRY_LIST_SLICE };

static struct ferry_list_entry entry_of(enum ferry_entry_kind kind, uint64_t to, uint64_t from,
                                        uint64_t bytes)
{
    return (struct ferry_list_entry){to, from, bytes & (2 * FERRY_MAX_BYTES - 1), kind & 0xff};
}

static bool fits_one_block(const struct ferry_dispatch *dispatch, unsigned stores)
{
    const unsigned count = dispatch->list.count;
    return count > 0 && !dispatch->list.spreads && count <= ONE_BLOCK_ENTRIES &&
           dispatch->list_bytes <= ONE_BLOCK_BYTES && count + stores <= FERRY_SHORT_LIST;
}

static void move_stores_into_list(struct ferry_dispatch *dispatch)
{
    struct ferry_copy_list *list = &dispatch->list;
    for (const struct ferry_store *store = dispatch->stores; store < dispatch->stores + dispatch->store_count;
         store++)
        list->entries[list->count++] =
            entry_of(FERRY_ENTRY_STORE, (uintptr_t)store->to, store->value, store->bytes);
    dispatch->store_count = 0;
}

static void submit_held(struct ferry_dispatch *dispatch)
{
    struct ferry_stream *stream = dispatch->stream;
    struct ferry_error *broken = &dispatch->broken;
    dispatch->list.is_solo = fits_one_block(dispatch, dispatch->store_count);
    if (dispatch->list.is_solo)
        move_stores_into_list(dispatch);
    if (dispatch->list.count > 0 && broken->status == FERRY_OK)
        ferry_error_keep(broken, ferry_list_kernel_launch(dispatch->kernel, stream, &dispatch->list));
    if (dispatch->store_count > 0 && broken->status == FERRY_OK)
        ferry_error_keep(broken, ferry_stream_store(stream, dispatch->stores, dispatch->store_count));
    dispatch->calls += (dispatch->list.count > 0) + (uint64_t)(dispatch->store_count > 0);
    if (dispatch->list.desc_buffer)
        dispatch->desc_buffer_free_at[dispatch->desc_buffers_used++ % FERRY_DESC_BUFFERS] =
            dispatch->reported + 1;
    ferry_hazards_clear(&dispatch->hazards);
    dispatch->list.desc_buffer = NULL;
    dispatch->list.count = dispatch->store_count = 0;
    dispatch->list.longest = dispatch->list_bytes = 0;
    dispatch->stores_hold_data = dispatch->list.spreads = false;
}

/* Submitted work may still run, so it must not be reported as failed. The watchdog reports a stall. */
static int await_stream(struct ferry_dispatch *dispatch, int context, struct ferry_stream *stream)
{
    int status;
    atomic_store(&dispatch->awaits_stream, true);
    do
        status = ferry_stream_wait(context, stream, ferry_deadline(FERRY_SECOND));
    while (status == FERRY_ERR_TIMEOUT && !atomic_load(&dispatch->stops));
    atomic_store(&dispatch->awaits_stream, false);
    return status;
}

/* Afterwards the CPU may act as the stream's next step. */
static int drain_stream(struct ferry_dispatch *dispatch)
{
    submit_held(dispatch);
    dispatch->calls++;
    int status = ferry_error_raise(&dispatch->broken);
    return status == FERRY_OK ? await_stream(dispatch, dispatch->context, dispatch->stream) : status;
}

static int run_on_cpu(struct ferry_dispatch *dispatch, const struct ferry_op *op)
{
    int status = drain_stream(dispatch);
    if (status == FERRY_OK)
        ferry_op_execute_on_cpu(op, 0, ferry_op_bytes(op));
    return status;
}

static void hold_store(struct ferry_dispatch *dispatch, struct ferry_store store)
{
    if (dispatch->store_count == FERRY_MAX_STORES)
        submit_held(dispatch);
    dispatch->stores[dispatch->store_count++] = store;
}

/* A semaphore's later count makes the earlier needless, unless data lies between the two. */
static void hold_signal(struct ferry_dispatch *dispatch, struct ferry_store signal)
{
    for (unsigned i = 0; i < dispatch->store_count && !dispatch->stores_hold_data; i++)
        if (dispatch->stores[i].to == signal.to) {
            dispatch->stores[i] = signal;
            return;
        }
    hold_store(dispatch, signal);
}

/* ---- The list kernel ---- */

/* Moves the list to the next descriptor buffer, if its copies are short and the GPU is done with it. */
static bool take_desc_buffer(struct ferry_dispatch *dispatch)
{
    struct ferry_copy_list *list = &dispatch->list;
    const uint64_t index = dispatch->desc_buffers_used % FERRY_DESC_BUFFERS;
    /* [finished] */
    if (list->spreads || list->longest > FERRY_LIST_SLICE ||
        !ferry_reached(__atomic_load_n(&dispatch->words->finished, __ATOMIC_ACQUIRE),
                       dispatch->desc_buffer_free_at[index]))
        return false;
    list->desc_buffer =
        memcpy(dispatch->words->desc_buffers[index], list->entries, list->count * sizeof(*list->entries));
    return true;
}

/* May take a descriptor buffer, so the entries have to follow. */
static inline bool make_room(struct ferry_dispatch *dispatch, unsigned entries, uint64_t bytes, bool spreads)
{
    const unsigned count = dispatch->list.count + entries;
    if (dispatch->list_bytes + bytes > (dispatch->store_count > 0 ? MOST_AHEAD_OF_A_SIGNAL : MOST_IN_A_LIST))
        return false;
    if (count <= FERRY_LONG_LIST)
        return true;
    return count <= FERRY_DESC_BUFFER_LIST && bytes <= FERRY_LIST_SLICE && !spreads &&
           (dispatch->list.desc_buffer || take_desc_buffer(dispatch));
}

/* Submits the list if these entries cannot join it, and accounts for them. append() has to follow. */
static inline void admit(struct ferry_dispatch *dispatch, unsigned entries, uint64_t bytes, bool spreads,
                         struct ferry_access access)
{
    struct ferry_hazards *hazards = &dispatch->hazards;
    if (dispatch->stores_hold_data || (hazards->fenced > 0 && ferry_hazards_forbid(hazards, &access)) ||
        !make_room(dispatch, entries, bytes, spreads))
        submit_held(dispatch);
    ferry_hazards_add(hazards, access);
    dispatch->list.spreads |= spreads;
    dispatch->list_bytes += bytes;
    dispatch->list.longest = bytes > dispatch->list.longest ? bytes : dispatch->list.longest;
}

static inline void append(struct ferry_copy_list *list, struct ferry_list_entry entry)
{
    (list->desc_buffer ? list->desc_buffer : list->entries)[list->count++] = entry;
}

static int hold_entry(struct ferry_dispatch *dispatch, const struct ferry_copy_desc *desc,
                      enum ferry_entry_kind kind)
{
    const ferry_strides strides = desc->strided ? desc->op->strides : (ferry_strides){1, 0, 0};
    const bool spreads = desc->to_end.reach == FERRY_REACH_MULTICAST;
    const uint64_t to = (uintptr_t)desc->to;
    const uint64_t from = (uintptr_t)desc->from;
    const uint64_t written = spreads ? (uintptr_t)desc->op->to->alias + desc->op->to_offset : to;
    const struct ferry_access access = {
        {written, written + (strides.blocks - 1) * strides.to_stride + desc->bytes},
        {from, from ? from + (strides.blocks - 1) * strides.from_stride + desc->bytes : 0}};
    if (desc->kind == FERRY_OP_ADD_BEHIND)
        submit_held(dispatch);
    admit(dispatch, 1 + desc->strided, desc->bytes * strides.blocks, spreads, access);
    append(&dispatch->list, entry_of(kind, to, from ? from : desc->value, desc->bytes));
    if (desc->strided)
        append(&dispatch->list,
               entry_of(FERRY_ENTRY_STRIDES, strides.to_stride, strides.from_stride, strides.blocks));
    return FERRY_OK;
}

static int hold_run(struct ferry_dispatch *dispatch, const struct ferry_copy_desc *desc)
{
    const ferry_piece *pieces = desc->op->pieces;
    const bool is_signalled = desc->op->is_signalled;
    for (const ferry_piece *piece = pieces; piece < pieces + desc->value; piece++) {
        const uint64_t to = (uintptr_t)desc->to + piece->to_offset;
        const uint64_t from = (uintptr_t)desc->from + piece->from_offset;
        if (is_signalled)
            ferry_hazards_fence(&dispatch->hazards);
        admit(dispatch, 1, piece->bytes, false,
              (struct ferry_access){{to, to + piece->bytes}, {from, from + piece->bytes}});
        append(&dispatch->list, entry_of(FERRY_ENTRY_COPY, to, from, piece->bytes));
    }
    return FERRY_OK;
}

/* ---- The driver's copies ---- */

static int copy(struct ferry_dispatch *dispatch, void *to, const void *from, size_t bytes)
{
    submit_held(dispatch);
    dispatch->calls++;
    return ferry_stream_copy(dispatch->stream, to, from, bytes);
}

static int copy_strided(struct ferry_dispatch *dispatch, const struct ferry_copy_desc *desc)
{
    const ferry_strides strides = desc->op->strides;
    submit_held(dispatch);
    dispatch->calls++;
    /* The driver refuses some strides, and then has done nothing. */
    if (ferry_stream_copy_strided(dispatch->stream, desc->to, desc->from, desc->bytes, strides) == FERRY_OK)
        return FERRY_OK;
    int status = FERRY_OK;
    for (uint64_t i = 0; i < strides.blocks && status == FERRY_OK; i++)
        status = copy(dispatch, desc->to + i * strides.to_stride, desc->from + i * strides.from_stride,
                      desc->bytes);
    return status;
}

/* ---- Choosing ---- */

static int submit_copy(struct ferry_dispatch *dispatch, const struct ferry_copy_desc *desc)
{
    if (desc->to_end.reach != FERRY_REACH_GPU && desc->from_end.reach != FERRY_REACH_GPU)
        return run_on_cpu(dispatch, desc->op);
    if (ferry_goes_by_kernel(desc->policy, desc->to_end, desc->from_end) &&
        (desc->strided || desc->bytes < LONGEST_BY_KERNEL))
        return hold_entry(dispatch, desc, desc->strided ? FERRY_ENTRY_STRIDED : FERRY_ENTRY_COPY);
    return desc->strided ? copy_strided(dispatch, desc) : copy(dispatch, desc->to, desc->from, desc->bytes);
}

static int submit_value(struct ferry_dispatch *dispatch, const struct ferry_copy_desc *desc,
                        uint64_t *scratch)
{
    const bool is_data = desc->kind == FERRY_OP_INLINE;
    const bool reaches = ferry_kernel_reaches(desc->policy, desc->to_end);
    /* Stream stores to another GPU are not documented, and those to pools and managed memory refused. */
    const bool can_store = reaches && desc->to_end.type != FERRY_TYPE_POOLED &&
                           desc->to_end.type != FERRY_TYPE_MANAGED &&
                           (desc->to_end.reach == FERRY_REACH_PINNED ||
                            (desc->to_end.reach == FERRY_REACH_GPU && desc->policy.same_gpu)) &&
                           (desc->bytes == 4 || desc->bytes == 8) && (uintptr_t)desc->to % desc->bytes == 0;
    /* What follows a list waits for an SM whichever way it goes. */
    const bool by_kernel =
        (dispatch->list.count > 0 && desc->policy.kernel_use != FERRY_KERNEL_FOR_NOTHING) ||
        (desc->policy.kernel_use == FERRY_KERNEL_FOR_ALL &&
         (!can_store || dispatch->store_count >= FEW_STORES));
    if (is_data && by_kernel && reaches)
        return hold_entry(dispatch, desc, FERRY_ENTRY_VALUE);
    if (can_store) {
        (is_data ? hold_store : hold_signal)(dispatch,
                                             (struct ferry_store){desc->to, desc->value, desc->bytes});
        dispatch->stores_hold_data |= is_data;
        return FERRY_OK;
    }
    if (desc->to_end.reach != FERRY_REACH_GPU)
        return run_on_cpu(dispatch, desc->op);
    *scratch = desc->value;
    return copy(dispatch, desc->to, scratch, desc->bytes);
}

static int add_in_applications_context(struct ferry_dispatch *dispatch, const struct ferry_copy_desc *desc)
{
    struct ferry_copy_list list = {
        .entries = {entry_of(FERRY_ENTRY_ADD, (uintptr_t)desc->to, desc->value, desc->bytes)},
        .count = 1,
        .longest = desc->bytes};
    int status = drain_stream(dispatch);
    if (status == FERRY_OK)
        status =
            ferry_list_kernel_launch_guarded(dispatch->applications_kernel, dispatch->host->stream, &list);
    return status == FERRY_OK ? await_stream(dispatch, dispatch->host->gpu, dispatch->host->stream) : status;
}

/* PCIe has no atomic common to GPU and CPU, so the CPU adds in host memory and a kernel in GPU memory. */
static int submit_add(struct ferry_dispatch *dispatch, const struct ferry_copy_desc *desc)
{
    if (desc->to_end.reach != FERRY_REACH_GPU)
        return run_on_cpu(dispatch, desc->op);
    if (!dispatch->kernel)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "an add to GPU memory takes the list kernel: %s",
                          dispatch->no_kernel.reason);
    return ferry_context_reaches(dispatch->own_context, desc->to_end.type)
               ? hold_entry(dispatch, desc, FERRY_ENTRY_ADD)
               : add_in_applications_context(dispatch, desc);
}

uint32_t ferry_dispatch_multicast_sources(const struct ferry_dispatch *dispatch)
{
    uint32_t types = 0;
    for (unsigned type = FERRY_TYPE_PINNED; type <= FERRY_TYPE_MANAGED; type++)
        types |= (uint32_t)ferry_context_reaches(dispatch->own_context, (uint8_t)type) << type;
    return dispatch->kernel && ferry_list_kernel_spreads(dispatch->kernel) ? types : 0;
}

void ferry_dispatch_check_context(struct ferry_dispatch *dispatch)
{
    ferry_error_keep(&dispatch->broken, ferry_gpu_check(dispatch->host->gpu));
}

int ferry_dispatch_add(struct ferry_dispatch *dispatch, const struct ferry_copy_desc *desc, uint64_t *scratch)
{
    if (desc->fenced)
        ferry_hazards_fence(&dispatch->hazards);
    if (desc->is_run)
        return hold_run(dispatch, desc);
    if (desc->to_end.reach == FERRY_REACH_MULTICAST)
        return hold_entry(dispatch, desc,
                          !desc->from     ? FERRY_ENTRY_SPREAD_VALUE
                          : desc->strided ? FERRY_ENTRY_SPREAD_STRIDED
                                          : FERRY_ENTRY_SPREAD_COPY);
    if (desc->from)
        return submit_copy(dispatch, desc);
    if (desc->kind == FERRY_OP_ADD || desc->kind == FERRY_OP_ADD_BEHIND)
        return submit_add(dispatch, desc);
    return submit_value(dispatch, desc, scratch);
}

void ferry_dispatch_report(struct ferry_dispatch *dispatch, uint64_t count)
{
    /* Otherwise the report gets its own driver call, so that it does not delay a signal. */
    if (!fits_one_block(dispatch, dispatch->store_count + 1))
        submit_held(dispatch);
    hold_store(dispatch, (struct ferry_store){&dispatch->words->finished, count, sizeof(count)});
    submit_held(dispatch);
    dispatch->reported = count;
}

/* ---- Start-up checks ---- */

static int try_stores(struct ferry_dispatch *dispatch)
{
    uint64_t *word = &dispatch->words->desc_buffers[0][0].to; /* no list has it yet */
    hold_store(dispatch, (struct ferry_store){word, FERRY_FOREVER, sizeof(*word)});
    submit_held(dispatch);
    int status = ferry_error_raise(&dispatch->broken);
    if (status == FERRY_OK)
        status = ferry_stream_wait(dispatch->context, dispatch->stream,
                                   ferry_deadline(dispatch->host->timeout_ns));
    if (status == FERRY_OK && *word != FERRY_FOREVER)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "a stream's store to pinned memory did not arrive");
    return status;
}

static int load_kernels(struct ferry_dispatch *dispatch)
{
    struct ferry_list_entry *scratch = dispatch->words->desc_buffers[0];
    const struct ferry_transport_host *host = dispatch->host;
    const uint64_t deadline = ferry_deadline(host->timeout_ns);
    int status =
        ferry_list_kernel_load(host->gpu, host->stream, scratch, deadline, &dispatch->applications_kernel);
    if (status == FERRY_OK && dispatch->own_context)
        return ferry_list_kernel_load(dispatch->context, dispatch->stream, scratch, deadline,
                                      &dispatch->kernel);
    dispatch->kernel = dispatch->applications_kernel;
    return status;
}

static int take_own_context(struct ferry_dispatch *dispatch)
{
    int context = 0;
    int status = ferry_gpu_own_context(dispatch->host->gpu, &context);
    if (status == FERRY_OK)
        status = ferry_stream_create(context, &dispatch->stream);
    if (status != FERRY_OK)
        return ferry_fail(status, "FERRY_CONTEXT cannot be own: %s", ferry_last_error());
    dispatch->context = context;
    dispatch->own_context = true;
    return FERRY_OK;
}

int ferry_dispatch_start(struct ferry_dispatch *dispatch, const struct ferry_transport_host *host,
                         struct ferry_dispatch_words *words)
{
    dispatch->host = host;
    dispatch->words = words;
    dispatch->context = host->gpu;
    dispatch->stream = host->stream;
    int status = host->context == FERRY_CONTEXT_OWN ? take_own_context(dispatch) : FERRY_OK;
    if (status == FERRY_OK)
        status = ferry_gpu_adopt_thread(dispatch->context);
    if (status == FERRY_OK)
        status = try_stores(dispatch);
    if (status == FERRY_OK)
        ferry_error_keep(&dispatch->no_kernel, load_kernels(dispatch));
    return status;
}

void ferry_dispatch_stop(struct ferry_dispatch *dispatch)
{
    if (dispatch->own_context)
        ferry_stream_destroy(dispatch->context, dispatch->stream);
}
