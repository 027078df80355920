/* The kernels that fill and check an allreduce's buffer, and the one for decode --work-only. */
#include "bench/allreduce/reduce_kernels.h"

WORKER_FN const ferry_vector *expected_at(const struct periodic_buffer *buffer, uint64_t vector)
{
    return &buffer->period[(vector + buffer->shift) % PERIOD_VECTORS];
}

KERNEL(fill_periodic)
{
    const struct periodic_buffer buffer = in->buffer;
    const uint64_t whole = buffer.bytes / sizeof(ferry_vector);
    for (uint64_t vector = self.id; vector < whole; vector += self.count)
        buffer.data[vector] = *expected_at(&buffer, vector);
    for (uint64_t i = self.id; i < buffer.bytes % sizeof(ferry_vector); i += self.count)
        ((unsigned char *)&buffer.data[whole])[i] = ((const unsigned char *)expected_at(&buffer, whole))[i];
}

WORKER_FN uint64_t count_wrong(const struct check_periodic_arguments *in, uint64_t vector, uint64_t bytes)
{
    const unsigned char *got = (const unsigned char *)&in->buffer.data[vector];
    const unsigned char *wanted = (const unsigned char *)expected_at(&in->buffer, vector);
    uint64_t wrong = 0;
    for (uint64_t start = 0; start < bytes; start += in->element_bytes) {
        bool differs = false;
        for (uint64_t i = start; i < start + in->element_bytes; i++)
            differs = differs || got[i] != wanted[i];
        wrong += differs ? 1 : 0;
    }
    return wrong;
}

KERNEL(check_periodic)
{
    const struct periodic_buffer buffer = in->buffer;
    const uint64_t whole = buffer.bytes / sizeof(ferry_vector);
    uint64_t wrong = self.id == 0 ? count_wrong(in, whole, buffer.bytes % sizeof(ferry_vector)) : 0;
    for (uint64_t vector = self.id; vector < whole; vector += self.count) {
        const ferry_vector got = buffer.data[vector];
        const ferry_vector wanted = *expected_at(&buffer, vector);
        ferry_u32 difference = 0;
        for (int i = 0; i < 4; i++)
            difference |= got.word[i] ^ wanted.word[i];
        if (difference != 0)
            wrong += count_wrong(in, vector, sizeof(ferry_vector));
    }
    if (wrong > 0)
        ferry_add_gpu(in->wrong, wrong);
}

KERNEL(sum_without_waiting)
{
    const ferry_team_port *team = &in->team;
    const uint64_t end = in->vectors * (team->member + 1) / team->size;
    for (uint64_t vector = in->vectors * team->member / team->size + self.id; vector < end;
         vector += self.count) {
        const uint64_t offset = vector * sizeof(ferry_vector);
        ferry_vector sum = {{0, 0, 0, 0}};
        if (ferry_team_load_reduce(team, offset, FERRY_F16, FERRY_SUM, &sum) != FERRY_OK ||
            ferry_team_store(team, offset, sum) != FERRY_OK)
            ferry_add_gpu(in->refused, 1);
    }
}
