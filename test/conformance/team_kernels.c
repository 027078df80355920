/* The kernels of the team tests. */
#include "test/conformance/team_kernels.h"

enum { LATE_NS = 20000 };

/* Small enough for every type, and so that sums are exact. */
WORKER_FN int input_of(ferry_u32 member, uint64_t round, uint64_t index)
{
    return (int)((member * 5ULL + round * 3 + index * (member + 1)) % 31) - 15;
}

WORKER_FN ferry_vector vector_of(enum ferry_datatype type, int number)
{
    const float real = (float)number;
    ferry_u32 word = (ferry_u32)number;
    if (type == FERRY_F32 || type == FERRY_BF16)
        __builtin_memcpy(&word, &real, sizeof(word));
    if (type == FERRY_BF16)
        word |= word >> 16;
    const ferry_u32 high = type != FERRY_I64 ? word : number < 0 ? ~0U : 0;
    const ferry_vector vector = {{word, high, word, high}};
    return vector;
}

WORKER_FN int result_of(enum ferry_reduction reduction, ferry_u32 size, uint64_t round, uint64_t index)
{
    int result = input_of(0, round, index);
    for (ferry_u32 member = 1; member < size; member++) {
        const int next = input_of(member, round, index);
        const bool replaces = reduction == FERRY_MIN ? next < result : next > result;
        result = reduction == FERRY_SUM ? result + next : replaces ? next : result;
    }
    return result;
}

WORKER_FN int sync_members(const ferry_team_port *team, struct worker self, ferry_u32 barrier, int status)
{
    const ferry_crew crew = {self.id, self.count};
    worker_barrier(self);
    status = status == FERRY_OK ? ferry_team_barrier(team, crew, barrier) : status;
    worker_barrier(self);
    return status;
}

WORKER_FN int take_round(const struct reduce_in_rounds_arguments *in, struct worker self, uint64_t round,
                         enum ferry_datatype type, enum ferry_reduction reduction, int status)
{
    const ferry_team_port *team = &in->team;
    ferry_vector *own = (ferry_vector *)team->own;
    worker_pause(self.id + 1 == self.count && round % team->size == team->member ? LATE_NS : 0);
    for (uint64_t i = self.id; i < TEAM_VECTORS; i += self.count)
        own[i] = vector_of(type, input_of(team->member, round, i));
    status = sync_members(team, self, 0, status);
    for (uint64_t i = self.id; i < TEAM_VECTORS && status == FERRY_OK; i += self.count) {
        const uint64_t offset = i * sizeof(*own);
        ferry_vector value;
        status = ferry_team_reduce(team, TEAM_BYTES / 3 * 2ULL + offset, FERRY_U32, FERRY_SUM,
                                   vector_of(FERRY_U32, (int)team->member + 1));
        if (status != FERRY_OK || i % team->size != team->member)
            continue;
        status = ferry_team_load_reduce(team, offset, type, reduction, &value);
        if (status == FERRY_OK)
            status = ferry_team_store(team, TEAM_BYTES / 3 + offset, value);
    }
    status = sync_members(team, self, FERRY_TEAM_BARRIERS - 1, status);
    for (uint64_t i = self.id; i < TEAM_VECTORS; i += self.count) {
        const ferry_vector wanted = vector_of(type, result_of(reduction, team->size, round, i));
        for (int word = 0; word < 4; word++)
            in->wrong[self.id] += own[TEAM_VECTORS + i].word[word] != wanted.word[word];
    }
    return status;
}

KERNEL(reduce_in_rounds)
{
    int status = FERRY_OK;
    for (uint64_t round = 0; round < in->rounds; round += 4) {
        status = take_round(in, self, round, FERRY_I32, FERRY_SUM, status);
        status = take_round(in, self, round + 1, FERRY_F32, FERRY_SUM, status);
        status = take_round(in, self, round + 2, FERRY_BF16, FERRY_MAX, status);
        status = take_round(in, self, round + 3, FERRY_I64, FERRY_MIN, status);
    }
    in->statuses[self.id] = status;
}

KERNEL(call_each)
{
    const ferry_crew alone = {self.id, 1};
    ferry_vector value = {{0, 0, 0, 0}};
    in->statuses[0] = ferry_team_load_reduce(&in->team, in->offset, FERRY_U32, FERRY_SUM, &value);
    in->statuses[1] = ferry_team_store(&in->team, in->offset, value);
    in->statuses[2] = ferry_team_reduce(&in->team, in->offset, FERRY_U32, FERRY_SUM, value);
    in->statuses[3] = ferry_team_barrier_within(&in->team, alone, in->barrier, in->timeout_ns);
}
