/* Implements the mock GPU's loads and stores, and checks each at the moment that it happens. */
#include <string.h>
#include <sys/mman.h>

#include "test/mock/memory.h"
#include "test/mock/streams.h"

enum { READ = CU_MEM_ACCESS_FLAGS_PROT_READ, WRITE = CU_MEM_ACCESS_FLAGS_PROT_READWRITE };

static const char *const actors[] = {
    [COPY_ENGINE] = "a copy", [STREAM_STORE] = "a stream's store", [KERNEL] = "a kernel"};

/* The driver can copy any context's memory, and can use the GPU that the memory is on. */
static unsigned copy_access(const struct range *range, CUcontext context)
{
    if (range->context)
        return WRITE;
    const unsigned char *access = range->pool ? range->pool->access : range->access;
    return access[context->gpu] | (range->block->node == machine.node ? access[range->block->gpu] : 0);
}

/* Where accesses to another GPU end up if the path is broken. */
static char *elsewhere(size_t offset, size_t *bytes)
{
    static _Alignas(16) char memory[GRAIN];
    if (*bytes > GRAIN - offset % GRAIN)
        *bytes = GRAIN - offset % GRAIN;
    return memory + offset % GRAIN;
}

/* Translates a GPU address to a CPU one, and reduces `bytes` to what is contiguous there. */
static char *reach(CUcontext context, enum actor actor, unsigned need, CUdeviceptr address, size_t *bytes)
{
    const struct range *range = range_at(address);
    const char *action = need == WRITE ? "writes" : "reads";
    if (!range && actor == COPY_ENGINE && !range_find(&reservations, address, 1))
        return (char *)address;
    if (!range)
        violation("%s %s %#llx, which is not mapped for the GPU (pageable, freed, or past an end)",
                  actors[actor], action, address);
    if (range->kind == MAPPING && range->block->multicast_bytes)
        violation("%s %s %#llx, a multicast address, which takes only multimem instructions", actors[actor],
                  action, address);
    if (((actor == COPY_ENGINE ? copy_access(range, context) : range_access(range, context)) & need) != need)
        violation("%s on GPU %d %s %#llx, %s", actors[actor], context->gpu, action, address,
                  range->context ? "which is another context's, without peer access"
                                 : "which that GPU was not granted");
    if (actor == STREAM_STORE && range->kind == MANAGED)
        violation("a stream's store writes %#llx, which is managed memory", address);
    const size_t offset = address - range->base;
    if (*bytes > range->bytes - offset)
        *bytes = range->bytes - offset;
    if (range->block && !block_is_on(range->block, context->gpu) &&
        (!machine.peer_routing || (need == WRITE && !machine.peer_stores)))
        return elsewhere(offset, bytes);
    return range->block ? block_data(range->block) + offset : (char *)address;
}

void gpu_move(CUcontext context, enum actor actor, CUdeviceptr to, CUdeviceptr from, size_t bytes)
{
    for (size_t done = 0; done < bytes;) {
        size_t piece = bytes - done;
        const char *source = reach(context, actor, READ, from + done, &piece);
        char *target = reach(context, actor, WRITE, to + done, &piece);
        memmove(target, source, piece);
        done += piece;
    }
}

void gpu_load(CUcontext context, void *to, CUdeviceptr from, size_t bytes)
{
    size_t piece = bytes;
    const char *source = reach(context, KERNEL, READ, from, &piece);
    if (from % bytes != 0 || piece < bytes)
        violation("a kernel loads %zu bytes at %#llx, which is not aligned, or past an end", bytes, from);
    memcpy(to, source, bytes);
}

void gpu_set(CUcontext context, CUdeviceptr to, unsigned char value, size_t bytes)
{
    for (size_t done = 0; done < bytes;) {
        size_t piece = bytes - done;
        char *target = reach(context, KERNEL, WRITE, to + done, &piece);
        /* A hole is zeros too, and takes neither time nor memory. */
        if (value != 0 || !range_at(to + done)->block || piece % GRAIN != 0 ||
            madvise(target, piece, MADV_REMOVE) != 0)
            memset(target, value, piece);
        done += piece;
    }
}

static void *reach_word(CUcontext context, enum actor actor, CUdeviceptr address, size_t bytes)
{
    size_t piece = bytes;
    if (address % bytes != 0)
        violation("%s writes a word at %#llx, which is not aligned to %zu", actors[actor], address, bytes);
    void *word = reach(context, actor, WRITE, address, &piece);
    if (piece < bytes)
        violation("%s writes a word at %#llx, which runs past the end of its memory", actors[actor], address);
    return word;
}

void gpu_store(CUcontext context, enum actor actor, CUdeviceptr to, uint64_t value, size_t bytes)
{
    void *word = reach_word(context, actor, to, bytes);
    if (bytes == 8)
        atomic_store((_Atomic uint64_t *)word, value);
    else if (bytes == 4)
        atomic_store((_Atomic uint32_t *)word, (uint32_t)value);
    else
        *(unsigned char *)word = (unsigned char)value;
}

void gpu_add(CUcontext context, CUdeviceptr to, uint64_t value)
{
    _Atomic uint64_t *word = reach_word(context, KERNEL, to, sizeof(*word));
    const struct block *block = range_at(to)->block;
    if (block && !machine.peer_atomics && !block_is_on(block, context->gpu))
        violation("a kernel on GPU %d adds to another GPU's memory at %#llx, without peer atomics",
                  context->gpu, to);
    atomic_fetch_add(word, value);
}

void *gpu_words(CUcontext context, CUdeviceptr address, size_t bytes)
{
    size_t contiguous = bytes;
    void *words = reach(context, KERNEL, WRITE, address, &contiguous);
    if (contiguous < bytes)
        violation("a kernel uses %zu bytes at %#llx, which run past the end of their memory", bytes, address);
    return words;
}
