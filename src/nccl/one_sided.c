/* Puts, signals and waits. Each context and signal index has a port channel to each peer that uses it. */
#include <inttypes.h>
#include <stdlib.h>

#include "nccl/group.h"

/* A channel's tag holds both numbers. */
enum { NUMBER_BITS = 14, MOST_NUMBERS = 1 << NUMBER_BITS };

static int check_number(const char *name, int number, const char *field, int limit)
{
    limit = MIN(limit, MOST_NUMBERS);
    if (number < 0 || number >= limit)
        return ferry_fail(FERRY_ERR_ARGUMENT, "%s is %d; allowed: 0 or more, and less than %s, which is %d",
                          name, number, field, limit);
    return FERRY_OK;
}

/* Neither end waits for the other to open the channel. */
static int open_signal(ncclComm_t comm, int peer, int context, int index, struct ferry_nccl_signal **link)
{
    ferry_options settings;
    struct ferry_nccl_signal *signal = malloc(sizeof(*signal));
    if (!signal)
        return ferry_fail_memory("a signal");
    ferry_comm_options(comm->ferry, &settings);
    const ferry_channel_options options = {
        .tag = (uint32_t)context << NUMBER_BITS | (uint32_t)index,
        .connection = (uint32_t)(context % MAX(settings.nic_count, settings.proxy_threads))};
    *signal = (struct ferry_nccl_signal){.context = context, .index = index};
    const int status = ferry_channel_open(comm->ferry, peer, &options, &signal->channel);
    if (status == FERRY_OK)
        *link = signal;
    else
        free(signal);
    return status;
}

/* It comes after the other checks, so that a call that is refused opens nothing. */
static int find_channel(ncclComm_t comm, int context, int index, ferry_port_op *op)
{
    struct ferry_nccl_details *details = comm->details;
    int status = check_number("ctx", context, "numRmaCtx", details->signal_limits.contexts);
    if (status == FERRY_OK)
        status = check_number("sigIdx", index, "numRmaSig", details->signal_limits.indexes);
    if (status != FERRY_OK)
        return status;
    if (!details->signals)
        details->signals = calloc((size_t)comm->size, sizeof(struct ferry_nccl_signal *));
    if (!details->signals)
        return ferry_fail_memory("a signal");
    struct ferry_nccl_signal **link = &details->signals[op->peer];
    while (*link && ((*link)->context != context || (*link)->index != index))
        link = &(*link)->next;
    status = *link ? FERRY_OK : open_signal(comm, op->peer, context, index, link);
    op->channel = *link ? (*link)->channel : NULL;
    return status;
}

/* Takes over the caller's hold on the communicator. `status` is that of the checks so far. */
static int submit(int status, ncclComm_t comm, ferry_port_op op, int context, int index, cudaStream_t stream)
{
    struct ferry_nccl_operation operation = {comm, stream, .is_one_sided = true, .one_sided = op};
    if (status == FERRY_OK)
        status = find_channel(comm, context, index, &operation.one_sided);
    if (status == FERRY_OK)
        return ferry_nccl_submit(&operation);
    ferry_nccl_comm_release(comm);
    return status;
}

int ferry_nccl_launch_one_sided(ncclComm_t comm, const struct ferry_nccl_operation *operations, size_t count,
                                cudaStream_t stream)
{
    ferry_port_op ops[48];
    size_t listed = 0;
    int status = FERRY_OK;
    for (size_t i = 0; i < count && status == FERRY_OK; i++) {
        if (operations[i].comm == comm && operations[i].is_one_sided)
            ops[listed++] = operations[i].one_sided;
        if (listed == FERRY_COUNT(ops) || (listed > 0 && i + 1 == count)) {
            status = ferry_coll_run_port_ops(comm->coll, ops, listed, stream);
            listed = 0;
        }
    }
    return status;
}

/* ---- Puts and signals ---- */

static int check_post(ncclComm_t comm, int peer, unsigned flags)
{
    return flags == 0 ? ferry_nccl_check_rank(comm, "peer", peer)
                      : ferry_fail(FERRY_ERR_ARGUMENT, "flags is %u; allowed: 0", flags);
}

static int find_source(ncclComm_t comm, const void *data, size_t count, ncclDataType_t datatype,
                       ferry_port_op *op)
{
    enum ferry_datatype type = FERRY_U8;
    const int status = data ? ferry_nccl_type(datatype, &type) : ferry_fail_null("localbuff");
    if (status != FERRY_OK)
        return status;
    if (__builtin_mul_overflow(count, ferry_datatype_bytes(type), &op->bytes) ||
        !ferry_nccl_window_around(comm, data, op->bytes, &op->from, &op->from_offset))
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "no window of this communicator has the %zu elements at localbuff", count);
    return FERRY_OK;
}

static int find_target(ncclComm_t comm, ncclWindow_t handle, ferry_port_op *op)
{
    struct ferry_nccl_buffer *window = NULL;
    const int status = ferry_nccl_window_take(comm, handle, &window);
    if (status != FERRY_OK)
        return status;
    const uint64_t room = window->parts[op->peer].bytes;
    op->to = ferry_region_ref(window->region);
    window->users--;
    if (op->to_offset > room || op->bytes > room - op->to_offset)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "%" PRIu64 " bytes at peerWinOffset %" PRIu64
                          " run past the window of rank %d, which has %" PRIu64,
                          op->bytes, op->to_offset, op->peer, room);
    return FERRY_OK;
}

ncclResult_t ncclPutSignal(const void *localbuff, size_t count, ncclDataType_t datatype, int peer,
                           ncclWindow_t win, size_t offset, int signal, int context, unsigned flags,
                           ncclComm_t comm, cudaStream_t stream)
{
    ferry_port_op op = {.peer = peer, .to_offset = offset};
    int status = ferry_nccl_comm_hold(comm, FERRY_NCCL_READY);
    if (status != FERRY_OK)
        return GROUPED_RESULT_OF(status);
    status = check_post(comm, peer, flags);
    if (status == FERRY_OK)
        status = find_source(comm, localbuff, count, datatype, &op);
    if (status == FERRY_OK)
        status = find_target(comm, win, &op);
    return GROUPED_RESULT_OF(submit(status, comm, op, context, signal, stream));
}
NCCL_TWIN(ncclPutSignal);

ncclResult_t ncclSignal(int peer, int signal, int context, unsigned flags, ncclComm_t comm,
                        cudaStream_t stream)
{
    int status = ferry_nccl_comm_hold(comm, FERRY_NCCL_READY);
    if (status == FERRY_OK)
        status = submit(check_post(comm, peer, flags), comm, (ferry_port_op){.peer = peer}, context, signal,
                        stream);
    return GROUPED_RESULT_OF(status);
}
NCCL_TWIN(ncclSignal);

/* ---- Waits ---- */

static int submit_wait(ncclComm_t comm, const ncclWaitSignalDesc_t *wait, cudaStream_t stream)
{
    int status = ferry_nccl_comm_hold(comm, FERRY_NCCL_READY);
    if (status != FERRY_OK)
        return status;
    status = wait->opCnt > 0 ? ferry_nccl_check_rank(comm, "peer", wait->peer)
                             : ferry_fail(FERRY_ERR_ARGUMENT, "opCnt is %d; allowed: 1 or more", wait->opCnt);
    return submit(status, comm, (ferry_port_op){.peer = wait->peer, .signals = (uint32_t)wait->opCnt},
                  wait->ctx, wait->sigIdx, stream);
}

/* The waits form a group, so they share a launch, and none runs if one is refused. */
ncclResult_t ncclWaitSignal(int count, ncclWaitSignalDesc_t *waits, ncclComm_t comm, cudaStream_t stream)
{
    if (count < 1)
        return GROUPED_RESULT_OF(ferry_fail(FERRY_ERR_ARGUMENT, "nDesc is %d; allowed: 1 or more", count));
    if (!waits)
        return GROUPED_RESULT_OF(ferry_fail_null("signalDescs"));
    int status = FERRY_OK;
    ferry_nccl_group_start();
    for (int i = 0; i < count && status == FERRY_OK; i++)
        status = ferry_nccl_group_record(submit_wait(comm, &waits[i], stream));
    const int of_group = ferry_nccl_group_end();
    return RESULT_OF(of_group != FERRY_OK ? of_group : status);
}
NCCL_TWIN(ncclWaitSignal);
