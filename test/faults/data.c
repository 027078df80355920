/* Fills and checks the scenarios' buffers, with fault injection switched off. */
#include "test/faults/data.h"

#include <string.h>

#include "harness/gpu.h"

#define WITHOUT_FAULTS(call)               \
    do {                                   \
        const bool was_victim = is_victim; \
        is_victim = false;                 \
        call;                              \
        is_victim = was_victim;            \
    } while (0)

bool has_gpu(const struct rank *rank)
{
    ferry_rank_info info;
    CHECK_OK(ferry_rank_query(rank->comm, ferry_comm_rank(rank->comm), &info));
    return info.gpu >= 0;
}

enum ferry_memory_kind usual_kind(const struct rank *rank)
{
    return has_gpu(rank) ? FERRY_MEMORY_GPU : FERRY_MEMORY_HOST;
}

void *foreign_alloc(enum memory_kind kind)
{
    void *buffer = NULL;
    WITHOUT_FAULTS(buffer = harness_memory_alloc(kind, BUFFER_BYTES));
    return buffer;
}

void foreign_free(enum memory_kind kind, void *buffer)
{
    WITHOUT_FAULTS(harness_memory_free(kind, buffer, BUFFER_BYTES));
}

static void copy(const struct rank *rank, void *to, const void *from)
{
    if (has_gpu(rank))
        WITHOUT_FAULTS(gpu_copy(to, from, BUFFER_BYTES));
    else
        memcpy(to, from, BUFFER_BYTES);
}

static unsigned char byte_of(int sender, int index)
{
    return (unsigned char)(1 + (7 * sender + index) % 251);
}

void data_fill(const struct rank *rank, void *buffer)
{
    unsigned char bytes[BUFFER_BYTES] = {0};
    for (int i = 0; i < HALF; i++)
        bytes[i] = byte_of(rank->id, i);
    if (!rank->has_failed)
        copy(rank, buffer, bytes);
}

void data_check(const struct rank *rank, const void *buffer, int sender)
{
    unsigned char bytes[BUFFER_BYTES];
    if (rank->has_failed)
        return;
    copy(rank, bytes, buffer);
    for (int i = 0; i < HALF; i++)
        CHECK_EQUAL(bytes[HALF + i], byte_of(sender, i));
}

int explained(ferry_channel *channel, int status)
{
    if (status != FERRY_OK)
        ferry_channel_status(channel);
    return status;
}
