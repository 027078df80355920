/* Allocates a benchmark's data, and finds how much memory is available for it. */
#include "bench/common/buffers.h"

#include <stdlib.h>
#include <string.h>

bool buffer_is_on_gpu(const struct bench *bench, int kind)
{
    if (kind == MEMORY_FERRY)
        return bench_data_is_on_gpu(bench);
    return kind != MEMORY_PAGEABLE && kind != MEMORY_PINNED;
}

/* The number behind `label` at the start of a line, or UINT64_MAX. */
static uint64_t number_in_file(const char *path, const char *label, uint64_t unit)
{
    uint64_t number = UINT64_MAX;
    char line[256];
    FILE *file = fopen(path, "re");
    while (file && number == UINT64_MAX && fgets(line, sizeof(line), file)) {
        if (strncmp(line, label, strlen(label)) != 0)
            continue;
        char *end = NULL;
        const uint64_t found = strtoull(line + strlen(label), &end, 10);
        if (end != line + strlen(label))
            number = found * unit;
    }
    if (file)
        fclose(file);
    return number;
}

uint64_t buffer_room(const struct bench *bench, bool on_gpu)
{
    if (on_gpu)
        return harness_gpu_free_bytes() / 10 * 9 / (uint64_t)bench->self.gpu_ranks;
    /* Linux overcommits memory, and kills a process when it runs out. */
    const uint64_t available = number_in_file("/proc/meminfo", "MemAvailable:", 1024);
    const uint64_t limit = number_in_file("/sys/fs/cgroup/memory.max", "", 1);
    return (available < limit ? available : limit) / 2 / (uint64_t)bench->self.local_size;
}

void *buffer_alloc(const struct bench *bench, int kind, size_t bytes)
{
    if (kind == MEMORY_FERRY)
        return bench_alloc_data(bench, bytes);
    if (kind != MEMORY_PAGEABLE && bench->self.gpu < 0)
        bench_fail(bench, "%s memory needs a GPU, and this rank has none%s", memory_name(kind),
                   bench->flags.producer == PRODUCER_CPU
                       ? " (--producer cpu takes one only with --transport cuda_ipc)"
                       : "");
    void *pointer = harness_memory_alloc((enum memory_kind)kind, bytes);
    if (!pointer)
        bench_fail(bench, "the driver refuses %s memory here", memory_name(kind));
    return pointer;
}

void buffer_free(int kind, void *pointer, size_t bytes)
{
    if (kind == MEMORY_FERRY)
        ferry_free(pointer);
    else
        harness_memory_free((enum memory_kind)kind, pointer, bytes);
}
