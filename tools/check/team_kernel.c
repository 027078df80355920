/* The kernels that check a team's channel and its kernel calls. */
#include "tools/check/team_kernel.h"

WORKER_FN int sync_members(const ferry_team_port *team, struct worker self, int status)
{
    const ferry_crew crew = {self.id, self.count};
    worker_barrier(self);
    status = status == FERRY_OK ? ferry_team_barrier(team, crew, 0) : status;
    worker_barrier(self);
    return status;
}

KERNEL(reduce_areas)
{
    const ferry_team_port *team = &in->team;
    int status = sync_members(team, self, FERRY_OK);
    for (uint64_t i = self.id; i < AREA_VECTORS && status == FERRY_OK; i += self.count) {
        const uint64_t offset = i * sizeof(ferry_vector);
        ferry_vector value = ((const ferry_vector *)team->own)[i];
        if (team->buffers.multicast)
            status = ferry_team_reduce(team, 2ULL * AREA_BYTES + offset, FERRY_U32, FERRY_SUM, value);
        if (status != FERRY_OK || i % team->size != team->member)
            continue;
        status = ferry_team_load_reduce(team, offset, FERRY_U32, FERRY_SUM, &value);
        if (status == FERRY_OK)
            status = ferry_team_store(team, AREA_BYTES + offset, value);
        if (status == FERRY_OK && !team->buffers.multicast)
            status = ferry_team_reduce(team, 2ULL * AREA_BYTES + offset, FERRY_U32, FERRY_SUM, value);
        /* The refusal is right for GPUs that have no atomics between them. */
        if (status == FERRY_ERR_UNSUPPORTED)
            status = ferry_team_store(team, 2ULL * AREA_BYTES + offset, value);
    }
    in->statuses[self.id] = sync_members(team, self, status);
}

KERNEL(swap_parts)
{
    const uint64_t ahead = PART_BYTES - INLINE_BYTES;
    int status = ferry_put(&in->to_all, in->buffers, in->offset, in->source, 0, ahead);
    if (status == FERRY_OK)
        status = ferry_put_inline_signal(&in->to_all, in->buffers, in->offset + ahead, in->last_bytes,
                                         INLINE_BYTES);
    for (unsigned member = 0; member < in->size && status == FERRY_OK; member++)
        status = ferry_wait(&in->members[member], 1);
    *in->status = status == FERRY_OK ? ferry_flush(&in->to_all) : status;
}

KERNEL(stamp_all)
{
    const uint64_t offset = in->team.member * sizeof(ferry_vector);
    ferry_vector value = {{in->stamp, 0, 0, 0}};
    const int status = ferry_team_store(&in->team, offset, value);
    *in->status =
        status == FERRY_OK ? ferry_team_load_reduce(&in->team, offset, FERRY_U32, FERRY_MAX, &value) : status;
}
