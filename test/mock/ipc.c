/* The mock driver's legacy IPC handles (cuIpc*). */
#include <string.h>
#include <unistd.h>

#include "test/mock/memory.h"

CALL(IpcGetMemHandle, 4010, NEEDS_CONTEXT, (CUipcMemHandle * handle, CUdeviceptr address), (handle, address))
{
    const struct range *range = range_at(address);
    REQUIRE(range && range->kind == PLAIN, INVALID_VALUE);
    memset(handle, 0, sizeof(*handle));
    memcpy(handle, &range->block->id, sizeof(range->block->id));
    return CUDA_SUCCESS;
}

/* Also finds the range, if the current context has the block open already. */
static CUresult may_open(const struct block *block, unsigned flags, struct range **opened)
{
    CUcontext context = current();
    REQUIRE(block->node == machine.node, INVALID_HANDLE);
    REQUIRE(block->id.process != getpid(), INVALID_CONTEXT);
    REQUIRE(block_is_on(block, context->gpu) || (flags && machine.peer_access), PEER_ACCESS_UNSUPPORTED);
    for (size_t i = 0; i < ranges.count; i++) {
        struct range *range = ranges.at[i];
        if (range->kind != IPC || range->context->gpu != context->gpu || range->block->gpu != block->gpu ||
            range->block->id.arena != block->id.arena)
            continue;
        /* On each GPU, one context may open the handles of one process's GPU. */
        REQUIRE(range->context == context, INVALID_CONTEXT);
        if (same_block_id(&range->block->id, &block->id))
            *opened = range;
    }
    return CUDA_SUCCESS;
}

CALL(IpcOpenMemHandle, 11000, NEEDS_CONTEXT, (CUdeviceptr * address, CUipcMemHandle handle, unsigned flags),
     (address, handle, flags))
{
    struct range *opened = NULL;
    REQUIRE(flags <= CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, INVALID_VALUE);
    struct block *block = block_open(&handle, PLAIN);
    REQUIRE(block, INVALID_HANDLE);
    const CUresult result = may_open(block, flags, &opened);
    if (result == CUDA_SUCCESS && !opened)
        return range_add(
            (struct range){
                .kind = IPC, .bytes = block->bytes, .block = block, .context = current(), .opens = 1},
            0, address);
    block_drop(block);
    TRY(result);
    opened->opens++;
    outstanding++;
    *address = opened->base;
    return CUDA_SUCCESS;
}

CALL(IpcCloseMemHandle, 4010, NEEDS_CONTEXT, (CUdeviceptr address), (address))
{
    struct range *range = range_at(address);
    if (!range || range->kind != IPC || range->base != address)
        violation("cuIpcCloseMemHandle: %#llx is closed twice, or was never opened", address);
    if (range->opens == 1) {
        range_remove(range);
    } else {
        range->opens--;
        outstanding--;
    }
    return CUDA_SUCCESS;
}
