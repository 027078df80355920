#include "transport/dispatch.h"

/* From here on the driver's copy is as fast as the kernel, and keeps the launch short for the others. */
#define LONGEST_BY_KERNEL ((uint64_t)32 << 20)

/* Enough to keep the GPU busy through the next launch. A longer one would only hold up the reports. */
#define MOST_IN_A_LIST ((uint64_t)128 << 20)

/* Later copies may share a launch with those that a signal follows, and so delay it, up to this. */
#define MOST_AHEAD_OF_A_SIGNAL ((uint64_t)1 << 20)

/* A stream's store is the quickest way for one value, and the slowest for many. */
enum { FEW_STORES = 4 };

/* One block is as quick as many for this much, and can do the stores too, which saves their driver calls. */
enum { SOLO_ENTRIES = 2, SOLO_BYTES = FERRY_LIST_SLICE };

static bool gpu_reaches(uint8_t reach)
{
    return reach == FERRY_REACH_GPU || reach == FERRY_REACH_PINNED;
}

/* Kernels and stores reach another context's memory only if it belongs to none. The driver's copies reach
 * all. */
static bool context_reaches(const struct ferry_dispatch *dispatch, uint8_t type)
{
    return !dispatch->own_context || type == FERRY_TYPE_SHARED || type == FERRY_TYPE_VMM ||
           type == FERRY_TYPE_POOLED;
}

static struct ferry_list_entry entry_of(enum ferry_entry_kind kind, uint64_t to, uint64_t from,
                                        uint64_t bytes)
{
    return (struct ferry_list_entry){to, from, bytes & (2 * FERRY_MAX_BYTES - 1), kind & 0xff};
}

static bool could_be_solo(const struct ferry_dispatch *dispatch, unsigned stores)
{
    const unsigned count = dispatch->list.count;
    return count > 0 && !dispatch->list.spreads && count <= SOLO_ENTRIES &&
           dispatch->list_bytes <= SOLO_BYTES && count + stores <= FERRY_SHORT_LIST;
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
    struct ferry_outcome *broken = &dispatch->broken;
    dispatch->list.is_solo = could_be_solo(dispatch, dispatch->store_count);
    if (dispatch->list.is_solo)
        move_stores_into_list(dispatch);
    if (dispatch->list.count > 0 && broken->status == FERRY_OK)
        ferry_outcome_keep(broken, ferry_list_kernel_launch(dispatch->kernel, stream, &dispatch->list));
    if (dispatch->store_count > 0 && broken->status == FERRY_OK)
        ferry_outcome_keep(broken, ferry_stream_store(stream, dispatch->stores, dispatch->store_count));
    dispatch->calls += (dispatch->list.count > 0) + (uint64_t)(dispatch->store_count > 0);
    dispatch->list.count = dispatch->fenced = dispatch->store_count = 0;
    dispatch->list.longest = dispatch->list_bytes = 0;
    dispatch->stores_hold_data = dispatch->list.spreads = false;
}

/* Work that has been submitted lands some time, so it must never be given up for failed. The watchdog tells.
 */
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
    int status = ferry_outcome_raise(&dispatch->broken);
    return status == FERRY_OK ? await_stream(dispatch, dispatch->context, dispatch->stream) : status;
}

static int carry_on_cpu(struct ferry_dispatch *dispatch, const struct ferry_op *op)
{
    int status = drain_stream(dispatch);
    if (status == FERRY_OK)
        ferry_op_carry_on_cpu(op, 0, ferry_op_bytes(op));
    return status;
}

static void hold_store(struct ferry_dispatch *dispatch, struct ferry_store store)
{
    if (dispatch->store_count == FERRY_MAX_STORES)
        submit_held(dispatch);
    dispatch->stores[dispatch->store_count++] = store;
}

/* ---- The list kernel ---- */

/* 0 or 1, with no branch to mispredict. */
static int overlap(struct ferry_span a, struct ferry_span b)
{
    return (a.begin < b.end) & (b.begin < a.end);
}

/* A list has no order, so what follows a fence can join it only if that makes no difference. */
static bool crosses_fence(const struct ferry_dispatch *dispatch, struct ferry_span write,
                          struct ferry_span read)
{
    int crosses = 0;
    for (unsigned i = 0; i < dispatch->fenced; i++)
        crosses |= overlap(write, dispatch->writes[i]) | overlap(write, dispatch->reads[i]) |
                   overlap(read, dispatch->writes[i]);
    return crosses;
}

static void append(struct ferry_dispatch *dispatch, struct ferry_list_entry entry, struct ferry_span write,
                   struct ferry_span read)
{
    const unsigned index = dispatch->list.count++;
    dispatch->list.entries[index] = entry;
    dispatch->writes[index] = write;
    dispatch->reads[index] = read;
}

static int hold_entry(struct ferry_dispatch *dispatch, const struct ferry_job *job,
                      enum ferry_entry_kind kind)
{
    const ferry_strides strides = job->strided ? job->op->strides : (ferry_strides){1, 0, 0};
    const uint64_t to = (uintptr_t)job->to;
    const uint64_t from = (uintptr_t)job->from;
    const uint64_t bytes = job->bytes * strides.blocks;
    const struct ferry_span none = {0, 0};
    const uint64_t written =
        job->to_reach == FERRY_REACH_MULTICAST ? (uintptr_t)job->op->to->alias + job->op->to_offset : to;
    const struct ferry_span write = {written,
                                     written + (strides.blocks - 1) * strides.to_stride + job->bytes};
    const struct ferry_span read =
        from ? (struct ferry_span){from, from + (strides.blocks - 1) * strides.from_stride + job->bytes}
             : none;
    if (dispatch->list.count + 1 + job->strided > FERRY_LONG_LIST || dispatch->stores_hold_data ||
        job->kind == FERRY_OP_ADD_BEHIND || crosses_fence(dispatch, write, read) ||
        dispatch->list_bytes + bytes > (dispatch->store_count > 0 ? MOST_AHEAD_OF_A_SIGNAL : MOST_IN_A_LIST))
        submit_held(dispatch);

    append(dispatch, entry_of(kind, to, from ? from : job->value, job->bytes), write, read);
    if (job->strided)
        append(dispatch,
               entry_of(FERRY_ENTRY_STRIDES, strides.to_stride, strides.from_stride, strides.blocks), none,
               none);
    dispatch->list.spreads |= job->to_reach == FERRY_REACH_MULTICAST;
    dispatch->list_bytes += bytes;
    dispatch->list.longest = bytes > dispatch->list.longest ? bytes : dispatch->list.longest;
    return FERRY_OK;
}

/* ---- The driver's copies ---- */

static int copy(struct ferry_dispatch *dispatch, void *to, const void *from, size_t bytes)
{
    submit_held(dispatch);
    dispatch->calls++;
    return ferry_stream_copy(dispatch->stream, to, from, bytes);
}

static int copy_strided(struct ferry_dispatch *dispatch, const struct ferry_job *job)
{
    const ferry_strides strides = job->op->strides;
    submit_held(dispatch);
    dispatch->calls++;
    /* The driver refuses some strides, and then has done nothing. */
    if (ferry_stream_copy_strided(dispatch->stream, job->to, job->from, job->bytes, strides) == FERRY_OK)
        return FERRY_OK;
    int status = FERRY_OK;
    for (uint64_t i = 0; i < strides.blocks && status == FERRY_OK; i++)
        status =
            copy(dispatch, job->to + i * strides.to_stride, job->from + i * strides.from_stride, job->bytes);
    return status;
}

/* ---- Choosing ---- */

static int carry_copy(struct ferry_dispatch *dispatch, const struct ferry_job *job)
{
    if (job->to_reach != FERRY_REACH_GPU && job->from_reach != FERRY_REACH_GPU)
        return carry_on_cpu(dispatch, job->op);
    const bool kernel_reaches = gpu_reaches(job->to_reach) && gpu_reaches(job->from_reach) &&
                                context_reaches(dispatch, job->to_type) &&
                                context_reaches(dispatch, job->from_type);
    const bool by_kernel =
        job->route.kernel_use == FERRY_KERNEL_FOR_ALL ||
        (job->route.kernel_use == FERRY_KERNEL_WITHIN_GPU && job->to_reach == job->from_reach);
    if (kernel_reaches && by_kernel && (job->strided || job->bytes < LONGEST_BY_KERNEL))
        return hold_entry(dispatch, job, job->strided ? FERRY_ENTRY_STRIDED : FERRY_ENTRY_COPY);
    return job->strided ? copy_strided(dispatch, job) : copy(dispatch, job->to, job->from, job->bytes);
}

static int carry_value(struct ferry_dispatch *dispatch, const struct ferry_job *job, uint64_t *scratch)
{
    const bool is_data = job->kind == FERRY_OP_INLINE;
    const bool reaches = gpu_reaches(job->to_reach) && context_reaches(dispatch, job->to_type);
    /* Stream stores to another GPU's memory are not documented, and those to pools and managed memory
     * refused. */
    const bool can_store =
        reaches && job->to_type != FERRY_TYPE_POOLED && job->to_type != FERRY_TYPE_MANAGED &&
        (job->to_reach == FERRY_REACH_PINNED || (job->to_reach == FERRY_REACH_GPU && job->route.same_gpu)) &&
        (job->bytes == 4 || job->bytes == 8) && (uintptr_t)job->to % job->bytes == 0;
    /* What follows a list waits for an SM whichever way it goes. */
    const bool by_kernel = (dispatch->list.count > 0 && job->route.kernel_use != FERRY_KERNEL_FOR_NOTHING) ||
                           (job->route.kernel_use == FERRY_KERNEL_FOR_ALL &&
                            (!can_store || dispatch->store_count >= FEW_STORES));
    if (is_data && by_kernel && reaches)
        return hold_entry(dispatch, job, FERRY_ENTRY_VALUE);
    if (can_store) {
        hold_store(dispatch, (struct ferry_store){job->to, job->value, job->bytes});
        dispatch->stores_hold_data |= is_data;
        return FERRY_OK;
    }
    if (job->to_reach != FERRY_REACH_GPU)
        return carry_on_cpu(dispatch, job->op);
    *scratch = job->value;
    return copy(dispatch, job->to, scratch, job->bytes);
}

static int add_in_applications_context(struct ferry_dispatch *dispatch, const struct ferry_job *job)
{
    struct ferry_copy_list list = {
        {entry_of(FERRY_ENTRY_ADD, (uintptr_t)job->to, job->value, job->bytes)}, 1, false, job->bytes, false};
    int status = drain_stream(dispatch);
    if (status == FERRY_OK)
        status = ferry_list_kernel_visit(dispatch->applications_kernel, dispatch->host->stream, &list);
    return status == FERRY_OK ? await_stream(dispatch, dispatch->host->gpu, dispatch->host->stream) : status;
}

/* PCIe gives a GPU no atomic in common with the CPU, so each kind of memory has its own adder. */
static int carry_add(struct ferry_dispatch *dispatch, const struct ferry_job *job)
{
    if (job->to_reach != FERRY_REACH_GPU)
        return carry_on_cpu(dispatch, job->op);
    if (!dispatch->kernel)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "an add to GPU memory takes the list kernel: %s",
                          dispatch->no_kernel.reason);
    return context_reaches(dispatch, job->to_type) ? hold_entry(dispatch, job, FERRY_ENTRY_ADD)
                                                   : add_in_applications_context(dispatch, job);
}

uint32_t ferry_dispatch_multicast_sources(const struct ferry_dispatch *dispatch)
{
    uint32_t types = 0;
    for (unsigned type = FERRY_TYPE_PINNED; type <= FERRY_TYPE_MANAGED; type++)
        types |= (uint32_t)context_reaches(dispatch, (uint8_t)type) << type;
    return dispatch->kernel && ferry_list_kernel_spreads() ? types : 0;
}

int ferry_dispatch_job(struct ferry_dispatch *dispatch, const struct ferry_job *job, uint64_t *scratch)
{
    if (job->fenced)
        dispatch->fenced = dispatch->list.count;
    if (job->to_reach == FERRY_REACH_MULTICAST)
        return hold_entry(dispatch, job,
                          !job->from     ? FERRY_ENTRY_SPREAD_VALUE
                          : job->strided ? FERRY_ENTRY_SPREAD_STRIDED
                                         : FERRY_ENTRY_SPREAD_COPY);
    if (job->from)
        return carry_copy(dispatch, job);
    if (job->kind == FERRY_OP_ADD || job->kind == FERRY_OP_ADD_BEHIND)
        return carry_add(dispatch, job);
    return carry_value(dispatch, job, scratch);
}

void ferry_dispatch_report(struct ferry_dispatch *dispatch, uint64_t *word, uint64_t count)
{
    /* Otherwise a call of its own, so that a signal does not wait for it to be submitted. */
    if (!could_be_solo(dispatch, dispatch->store_count + 1))
        submit_held(dispatch);
    hold_store(dispatch, (struct ferry_store){word, count, sizeof(*word)});
    submit_held(dispatch);
}

/* ---- Trying ---- */

static int try_stores(struct ferry_dispatch *dispatch, uint64_t *word)
{
    hold_store(dispatch, (struct ferry_store){word, FERRY_FOREVER, sizeof(*word)});
    submit_held(dispatch);
    int status = ferry_outcome_raise(&dispatch->broken);
    if (status == FERRY_OK)
        status = ferry_stream_wait(dispatch->context, dispatch->stream,
                                   ferry_deadline(dispatch->host->timeout_ns));
    if (status == FERRY_OK && *word != FERRY_FOREVER)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "a stream's store to pinned memory did not arrive");
    return status;
}

static int load_kernels(struct ferry_dispatch *dispatch, uint64_t *scratch)
{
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
                         uint64_t *scratch)
{
    dispatch->host = host;
    dispatch->context = host->gpu;
    dispatch->stream = host->stream;
    int status = host->context == FERRY_CONTEXT_OWN ? take_own_context(dispatch) : FERRY_OK;
    if (status == FERRY_OK)
        status = ferry_gpu_adopt_thread(dispatch->context);
    if (status == FERRY_OK)
        status = try_stores(dispatch, scratch);
    if (status == FERRY_OK)
        ferry_outcome_keep(&dispatch->no_kernel, load_kernels(dispatch, scratch));
    return status;
}

void ferry_dispatch_stop(struct ferry_dispatch *dispatch)
{
    if (dispatch->own_context)
        ferry_stream_destroy(dispatch->context, dispatch->stream);
}
