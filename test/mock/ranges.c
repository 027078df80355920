/*
 * The mock driver's virtual address space. The CPU cannot access a GPU address, and the bytes behind it are
 * mapped elsewhere.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "test/mock/memory.h"

struct table ranges, reservations;

/* The index of the first range that ends after the address. */
static size_t place_of(const struct table *table, CUdeviceptr address)
{
    size_t low = 0;
    for (size_t high = table->count; low < high;) {
        const size_t middle = (low + high) / 2;
        if (table->at[middle]->base + table->at[middle]->bytes <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct range *range_find(const struct table *table, CUdeviceptr address, size_t bytes)
{
    const size_t place = place_of(table, address);
    struct range *range = place < table->count ? table->at[place] : NULL;
    return range && (range->base <= address || range->base - address < bytes) ? range : NULL;
}

struct range *range_at(CUdeviceptr address)
{
    return range_find(&ranges, address, 1);
}

/* With a page to spare, so that running off one allocation never lands in the next. */
static size_t span_of(const struct range *range)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    return (range->bytes + page - 1) / page * page + page;
}

static CUdeviceptr find_addresses(const struct range *range, size_t alignment)
{
    const int protection =
        range->kind == MANAGED || range->kind == PINNED ? PROT_READ | PROT_WRITE : PROT_NONE;
    if (range->bytes > SIZE_MAX / 4)
        return 0;
    char *pages = mmap(NULL, span_of(range) + alignment, protection,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED)
        return 0;
    const size_t lead = alignment > 0 ? -(uintptr_t)pages % alignment : 0;
    if (lead > 0)
        munmap(pages, lead);
    if (lead < alignment)
        munmap(pages + lead + span_of(range), alignment - lead);
    return (CUdeviceptr)(pages + lead);
}

static bool is_imported(const struct range *range)
{
    return range->kind == IPC || (range->kind == POOLED && range->pool->imported);
}

static bool is_outstanding(const struct range *range)
{
    return is_imported(range) || range->kind == MAPPING || range->kind == RESERVATION ||
           range->kind == REGISTERED;
}

CUresult range_add(struct range range, size_t alignment, CUdeviceptr *base)
{
    static unsigned long long last_id;
    struct table *table = range.kind == RESERVATION ? &reservations : &ranges;
    if (!range.base)
        range.base = find_addresses(&range, alignment);
    if (!range.base && range.block)
        block_drop(range.block);
    REQUIRE(range.base, OUT_OF_MEMORY);
    if (table->count == table->capacity) {
        table->capacity = 2 * table->capacity + 64;
        table->at = realloc(table->at, table->capacity * sizeof(void *));
        if (!table->at)
            violation("out of host memory");
    }
    const size_t place = place_of(table, range.base);
    memmove(&table->at[place + 1], &table->at[place], (table->count++ - place) * sizeof(void *));
    range.id = ++last_id;
    table->at[place] = memcpy(mock_alloc(sizeof(range)), &range, sizeof(range));
    outstanding += is_outstanding(&range);
    if (is_imported(&range))
        block_note_importer(range.block);
    *base = range.base;
    return CUDA_SUCCESS;
}

void range_remove(struct range *range)
{
    struct table *table = range->kind == RESERVATION ? &reservations : &ranges;
    const size_t place = place_of(table, range->base);
    memmove(&table->at[place], &table->at[place + 1], (--table->count - place) * sizeof(void *));
    outstanding -= range->opens > 0 ? range->opens : is_outstanding(range);
    if (range->block && range->kind != MAPPING) {
        if (is_imported(range))
            block_forget_importer(range->block);
        else
            block_check_unimported(range->block);
        block_drop(range->block);
    }
    if (range->kind != MAPPING && range->kind != REGISTERED)
        munmap((void *)range->base, span_of(range));
    free(range);
}

void ranges_end(CUcontext context)
{
    for (size_t i = ranges.count; i-- > 0;)
        if (ranges.at[i]->context == context)
            range_remove(ranges.at[i]);
}

unsigned range_access(const struct range *range, CUcontext context)
{
    if (range->kind == MAPPING)
        return range->access[context->gpu];
    if (range->kind == POOLED)
        return range->pool->access[context->gpu];
    return !range->block || context_reaches(context, range->context) ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : 0;
}

CUresult check_access(const struct block *block, const CUmemAccessDesc *wanted, size_t count,
                      CUresult unreachable)
{
    REQUIRE(wanted && count > 0, INVALID_VALUE);
    for (size_t i = 0; i < count; i++) {
        const CUmemAccess_flags flags = wanted[i].flags;
        REQUIRE(wanted[i].location.type == CU_MEM_LOCATION_TYPE_DEVICE, INVALID_VALUE);
        REQUIRE(!flags || flags == CU_MEM_ACCESS_FLAGS_PROT_READ ||
                    flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
                INVALID_VALUE);
        if (!is_gpu(wanted[i].location.id) ||
            (flags && !machine.peer_access && !block_is_on(block, wanted[i].location.id)))
            return unreachable;
        if (flags && block->node != machine.node && block->clique != machine.clique)
            return unreachable;
    }
    return CUDA_SUCCESS;
}
