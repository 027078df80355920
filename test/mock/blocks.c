/*
 * The mock GPU's physical memory. A process allocates its blocks from one sparse file, so a block costs no
 * descriptor. Offsets are never reused. Other processes reach the file through /proc.
 */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "test/mock/memory.h"

#define MAGIC 0x6b636f6c62626c64u

/* HEAD is a whole number of pages on any machine. */
enum { HEAD = 64 << 10, POISONED = 16 << 10, POISON = 0xa5 };

static struct block_id next = {.fd = -1};

static struct block *map(int fd, uint64_t offset, size_t bytes)
{
    void *pages = mmap(NULL, HEAD + bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)offset);
    return pages == MAP_FAILED ? NULL : pages;
}

char *block_data(struct block *block)
{
    return (char *)block + HEAD;
}

bool block_is_on(const struct block *block, int gpu)
{
    return block->node == machine.node && block->gpu_set == machine.gpu_set && block->gpu == gpu;
}

bool same_block_id(const struct block_id *one, const struct block_id *other)
{
    return one->arena == other->arena && one->offset == other->offset;
}

CUresult block_create(enum kind kind, int gpu, size_t bytes, unsigned handle_types, struct block **block)
{
    REQUIRE(bytes <= GPU_BYTES, OUT_OF_MEMORY);
    if (next.fd < 0) {
        REQUIRE(getrandom(&next.arena, sizeof(next.arena), 0) == sizeof(next.arena), OPERATING_SYSTEM);
        next.process = getpid();
        next.fd = memfd_create("gpu", MFD_CLOEXEC);
        REQUIRE(next.fd >= 0, OPERATING_SYSTEM);
    }
    const uint64_t end = next.offset + HEAD + (bytes + HEAD - 1) / HEAD * HEAD;
    REQUIRE(ftruncate(next.fd, (off_t)end) == 0, OUT_OF_MEMORY);
    *block = map(next.fd, next.offset, bytes);
    REQUIRE(*block, OUT_OF_MEMORY);
    **block = (struct block){.magic = MAGIC,
                             .id = next,
                             .kind = kind,
                             .bytes = bytes,
                             .node = machine.node,
                             .gpu_set = machine.gpu_set,
                             .gpu = gpu,
                             .imex = machine.imex,
                             .clique = machine.clique,
                             .handle_types = handle_types,
                             .holders = 1};
    /* New GPU memory is not promised to be zero. */
    memset(block_data(*block), POISON, bytes < POISONED ? bytes : POISONED);
    next.offset = end;
    return CUDA_SUCCESS;
}

/* The last holder wipes the head too, which makes every block id stale. */
void block_drop(struct block *block)
{
    const size_t bytes = HEAD + block->bytes;
    if (atomic_fetch_sub(&block->holders, 1) == 1)
        madvise(block, bytes, MADV_REMOVE);
    munmap(block, bytes);
}

static struct block *hold(int fd, uint64_t offset, enum kind kind)
{
    struct block head;
    if (pread(fd, &head, sizeof(head), (off_t)offset) != sizeof(head) || head.magic != MAGIC ||
        head.kind != kind)
        return NULL;
    struct block *block = map(fd, offset, head.bytes);
    if (!block)
        return NULL;
    for (int holders = atomic_load(&block->holders); holders > 0;)
        if (atomic_compare_exchange_weak(&block->holders, &holders, holders + 1))
            return block;
    munmap(block, HEAD + head.bytes);
    return NULL;
}

static int open_arena(const struct block_id *block_id)
{
    char path[64];
    char target[32] = "";
    snprintf(path, sizeof(path), "/proc/%d/fd/%d", block_id->process, block_id->fd);
    /* A stale or garbled block id may name any file. */
    if (readlink(path, target, sizeof(target) - 1) < 0 || !strstr(target, "memfd:gpu"))
        return -1;
    return open(path, O_RDWR | O_CLOEXEC);
}

struct block *block_open(const void *block_id, enum kind kind)
{
    struct block_id aligned;
    memcpy(&aligned, block_id, sizeof(aligned));
    const int fd = open_arena(&aligned);
    if (fd < 0)
        return NULL;
    struct block *block = hold(fd, aligned.offset, kind);
    close(fd);
    if (!block || same_block_id(&block->id, &aligned))
        return block;
    block_drop(block);
    return NULL;
}

CUresult check_handle_types(unsigned types)
{
    REQUIRE((types & ~(unsigned)(BY_FD | BY_FABRIC)) == 0, INVALID_VALUE);
    REQUIRE(!(types & BY_FABRIC) || machine.imex != NO_IMEX, NOT_PERMITTED);
    return CUDA_SUCCESS;
}

CUresult block_export(struct block *block, unsigned type, void *shareable)
{
    REQUIRE(shareable && (type == BY_FD || type == BY_FABRIC) && (block->handle_types & type), INVALID_VALUE);
    if (type == BY_FABRIC) {
        memset(shareable, 0, CU_IPC_HANDLE_SIZE);
        memcpy(shareable, &block->id, sizeof(block->id));
        return CUDA_SUCCESS;
    }
    /* The descriptor's position names the block. Its closing cannot be seen, so it holds that for good. */
    const int fd = open_arena(&block->id);
    REQUIRE(fd >= 0, OPERATING_SYSTEM);
    lseek(fd, (off_t)block->id.offset, SEEK_SET);
    atomic_fetch_add(&block->holders, 1);
    memcpy(shareable, &fd, sizeof(fd));
    return CUDA_SUCCESS;
}

CUresult block_import(void *shareable, unsigned type, enum kind kind, struct block **block)
{
    const int fd = (int)(intptr_t)shareable;
    REQUIRE(type == BY_FD ? (intptr_t)shareable == fd : type == BY_FABRIC && shareable, INVALID_VALUE);
    TRY(check_handle_types(type));
    *block = type == BY_FD ? hold(fd, (uint64_t)lseek(fd, 0, SEEK_CUR), kind) : block_open(shareable, kind);
    REQUIRE(*block, INVALID_VALUE);
    if (type == BY_FD ? (*block)->node == machine.node : (*block)->imex == machine.imex)
        return CUDA_SUCCESS;
    block_drop(*block);
    return type == BY_FD ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_NOT_PERMITTED;
}

static void swap_importer(struct block *block, int before, int after)
{
    for (int i = 0; i < MOST_IMPORTS; i++)
        if (atomic_compare_exchange_strong(&block->importers[i], &(int){before}, after))
            return;
    violation("an allocation is imported more than %d times", MOST_IMPORTS);
}

void block_note_importer(struct block *block)
{
    swap_importer(block, 0, getpid());
}

void block_forget_importer(struct block *block)
{
    swap_importer(block, getpid(), 0);
}

void block_check_unimported(struct block *block)
{
    for (int i = 0; i < MOST_IMPORTS; i++) {
        const int process = atomic_load(&block->importers[i]);
        char path[64];
        if (process == 0)
            continue;
        /* A process that has ended has no program, even before it is reaped. */
        snprintf(path, sizeof(path), "/proc/%d/exe", process);
        if (access(path, F_OK) == 0)
            violation("memory is freed before every importer has let go: process %d still has it", process);
    }
}
