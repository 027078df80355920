/* Among several islands, an all-to-all, a gather and a scatter are groups of sends and receives. */
#include <stdlib.h>

#include "collective/coll.h"

struct group {
    ferry_coll *coll;
    const struct ferry_kernel *kernel;
    ferry_cuda_stream stream;
    int rank, size;
    ferry_transfer *transfers; /* two for each rank */
    size_t count;
};

/* Adds this rank's ends of a transfer, if it has any. */
static void add(struct group *group, int sender, const char *from, int receiver, char *to, size_t bytes)
{
    if (sender == receiver && from == to)
        return;
    if (sender == group->rank)
        group->transfers[group->count++] = (ferry_transfer){receiver, false, (void *)from, bytes};
    if (receiver == group->rank)
        group->transfers[group->count++] = (ferry_transfer){sender, true, to, bytes};
}

static int launch(struct group *group)
{
    const size_t count = group->count;
    group->count = 0;
    return ferry_exchange_launch(group->coll, group->transfers, count, FERRY_FOR_COLLECTIVE, group->kernel,
                                 group->stream);
}

static int swap_parts(struct group *group, const char *input, char *output, size_t bytes)
{
    for (int peer = 0; peer < group->size; peer++) {
        char *to = output + (size_t)peer * bytes;
        add(group, group->rank, input + (size_t)peer * bytes, peer, to, bytes);
        if (peer != group->rank)
            add(group, peer, NULL, group->rank, to, bytes);
    }
    return launch(group);
}

/* A piece fits in one record of any ring, so all its sends end before a receive overwrites it. */
static int swap_in_place(struct group *group, char *data, size_t bytes)
{
    const size_t piece = ferry_layout_least_record(group->coll) - FERRY_LINE_BYTES;
    int status = FERRY_OK;
    for (size_t step = 0; step / 2 * piece < bytes && status == FERRY_OK; step++) {
        const size_t at = step / 2 * piece;
        for (int peer = 0; peer < group->size; peer++)
            if (peer != group->rank)
                group->transfers[group->count++] = (ferry_transfer){
                    peer, step % 2 == 1, data + (size_t)peer * bytes + at, ferry_clamp(piece, 0, bytes - at)};
        status = launch(group);
    }
    return status;
}

static int gather_or_scatter(struct group *group, const ferry_collective *call, size_t bytes)
{
    const bool is_root = group->rank == call->root;
    for (int rank = 0; rank < group->size; rank++) {
        const size_t part = (size_t)rank * bytes;
        if (call->kind == FERRY_GATHER)
            add(group, rank, call->input, call->root, is_root ? (char *)call->output + part : NULL, bytes);
        else
            add(group, call->root, is_root ? (const char *)call->input + part : NULL, rank, call->output,
                bytes);
    }
    return launch(group);
}

int ferry_copy_by_p2p(ferry_coll *coll, const ferry_collective *call, ferry_cuda_stream stream)
{
    const size_t bytes = call->count * ferry_datatype_bytes(call->type);
    const struct ferry_dev_comm *dev = &coll->dev;
    struct group group = {
        coll, coll->kernels.of_kind[call->kind].send_recv, stream, (int)dev->rank, (int)dev->size, NULL, 0};
    group.transfers = calloc(2 * (size_t)dev->size, sizeof(ferry_transfer));
    if (!group.transfers)
        return ferry_fail_memory("a group of transfers");
    int status;
    if (call->kind != FERRY_ALLTOALL)
        status = gather_or_scatter(&group, call, bytes);
    else if (call->input == call->output)
        status = swap_in_place(&group, call->output, bytes);
    else
        status = swap_parts(&group, call->input, call->output, bytes);
    free(group.transfers);
    return status;
}
