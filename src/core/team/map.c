/* A team's memory: two regions that only its members have a part in, and views of them all. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/rounding.h"
#include "core/team/team.h"
#include "transport/choice.h"

/* An extension is a VMM segment of its own, and a GPU makes those in multiples of this. */
enum { SEGMENT_GRAIN = 2 << 20 };

/* What a member tells the others of its memory. */
struct buffer_info {
    uint32_t regions[FERRY_TEAM_MEMORIES]; /* 0 for flags that a team will not need */
    uint32_t misalignment;
    uint32_t requires_multicast;
    uint64_t lacks_atomics;
    uint64_t granularity;
};

/* ---- What can be told without trying ---- */

static int check_peer(const ferry_team *team, int rank)
{
    const ferry_comm *comm = team->comm;
    int status = ferry_choice_allows_mapping(comm->options.transport, team->side == FERRY_SIDE_KERNEL);
    if (status == FERRY_OK && team->is_on_host && team->side == FERRY_SIDE_KERNEL &&
        ferry_choice_allows(comm->options.transport, &ferry_shm_transport) != FERRY_OK)
        status =
            ferry_fail(FERRY_ERR_UNSUPPORTED, "FERRY_TRANSPORT is %s, which rules out shared host memory",
                       comm->options.transport);
    if (status != FERRY_OK)
        return status;
    if (!ferry_is_on_this_node(comm, rank) && (team->is_on_host || !ferry_peer_could_map(comm, rank)))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "rank %d is on another node, whose memory cannot be mapped",
                          rank);
    return FERRY_OK;
}

static int check_mappable(const ferry_team *team)
{
    const struct ferry_memory *own = &team->memories[FERRY_TEAM_BUFFERS].region->proxy.own.memory;
    const bool in_kernel = team->side == FERRY_SIDE_KERNEL;
    int status = FERRY_OK;
    if (team->size > FERRY_MAX_MAPPED_TEAM)
        return ferry_fail(FERRY_ERR_LIMIT, "the team has %d members; at most %d are mapped", team->size,
                          FERRY_MAX_MAPPED_TEAM);
    if (own->reach == (in_kernel ? FERRY_REACH_CPU : FERRY_REACH_GPU))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "%s cannot reach %s", in_kernel ? "a kernel" : "the host",
                          ferry_type_name(own->type));
    if (own->read_only)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "its buffer is read-only");
    for (int member = 0; member < team->size && status == FERRY_OK; member++)
        if (member != team->member)
            status = check_peer(team, team->ranks[member]);
    return status;
}

/* Whether the members' kernels are atomic with each other on this member's buffer. */
static bool has_atomics(const ferry_team *team)
{
    const ferry_comm *comm = team->comm;
    const bool is_on_gpu =
        team->memories[FERRY_TEAM_BUFFERS].region->proxy.own.memory.reach == FERRY_REACH_GPU;
    for (int member = 0; member < team->size; member++) {
        const int rank = team->ranks[member];
        const char *uuid = comm->peer_infos[rank].info.gpu_uuid;
        /* Memory on another node is mapped only over NVLink, which has atomics. */
        if (strcmp(uuid, comm->peer_infos[comm->rank].info.gpu_uuid) == 0 ||
            !ferry_is_on_this_node(comm, rank))
            continue;
        if (is_on_gpu ? !ferry_gpu_has_peer_atomics(comm->gpu, uuid) : !ferry_gpu_has_host_atomics(comm->gpu))
            return false;
    }
    return true;
}

/* The kernel calls check only their own member's address. */
static int check_alignments(const ferry_team *team, const struct buffer_info *all)
{
    for (int member = 1; member < team->size; member++)
        if (all[member].misalignment != all[0].misalignment)
            return ferry_fail(FERRY_ERR_UNSUPPORTED,
                              "the buffers of ranks %d and %d differ in alignment: %u and %u modulo 16",
                              team->ranks[0], team->ranks[member], all[0].misalignment,
                              all[member].misalignment);
    return FERRY_OK;
}

/* ---- Regions ---- */

static int provide(ferry_team *team, struct ferry_team_memory *memory, void *pointer, uint64_t bytes)
{
    const enum ferry_memory_kind kind = team->is_on_host ? FERRY_MEMORY_HOST : FERRY_MEMORY_GPU;
    memory->addresses = calloc((size_t)team->size, sizeof(*memory->addresses));
    if (!memory->addresses)
        return ferry_fail_memory("a team");
    memory->is_ferrys = !pointer;
    const uint64_t whole =
        team->extension_bytes > 0 ? team->extension_offset : ferry_round_up(bytes, team->granularity);
    int status =
        pointer ? FERRY_OK : ferry_alloc_extensible(team->comm, kind, whole, team->extension_bytes, &pointer);
    memory->own = memory->addresses[team->member] = pointer;
    return status == FERRY_OK ? ferry_region_register(team->comm, pointer, bytes, &memory->region) : status;
}

static int join(ferry_team *team, int which, const struct buffer_info *all)
{
    uint32_t *ids = calloc((size_t)team->comm->size, sizeof(*ids));
    if (!ids)
        return ferry_fail_memory("a team");
    for (int member = 0; member < team->size; member++)
        ids[team->ranks[member]] = all[member].regions[which];
    return ferry_region_join(team->memories[which].region, ids);
}

static size_t table_bytes(const ferry_team *team)
{
    return (size_t)team->size * sizeof(char *);
}

/* The tables of addresses lie behind the flags. */
static uint64_t flags_bytes(const ferry_team *team)
{
    return FERRY_TEAM_FLAG_BYTES(team->size) + FERRY_TEAM_MEMORIES * table_bytes(team);
}

/* Where the flags lie in a buffer that has an extension. */
static uint64_t flags_offset(const ferry_team *team)
{
    return ferry_round_up(team->port.bytes, 128);
}

/* The extension must have one offset in all buffers, so the members agree on a granularity first. */
static int place_extension(ferry_team *team, struct buffer_info *all)
{
    const struct buffer_info own = {.granularity = team->granularity};
    const int status = ferry_team_agree(team, FERRY_OK, &own, all, sizeof(own));
    uint64_t grain = SEGMENT_GRAIN;
    for (int member = 0; member < team->size && status == FERRY_OK; member++)
        grain = MAX(all[member].granularity, grain);
    team->extension_offset = ferry_round_up(flags_offset(team) + flags_bytes(team), grain);
    team->extension_bytes = ferry_round_up(team->extension_bytes, grain);
    return status;
}

static int provide_flags(ferry_team *team)
{
    struct ferry_team_memory *flags = &team->memories[FERRY_TEAM_FLAGS];
    char *within =
        team->extension_bytes > 0 ? team->memories[FERRY_TEAM_BUFFERS].own + flags_offset(team) : NULL;
    const int status = provide(team, flags, within, flags_bytes(team));
    if (status == FERRY_OK && !within)
        ferry_buffer_assign_around(flags->own, team->comm);
    return status;
}

static int provide_all(ferry_team *team, void *pointer, struct ferry_error *fail_cause,
                       struct buffer_info *buffer_info)
{
    int status = provide(team, &team->memories[FERRY_TEAM_BUFFERS], pointer, team->port.bytes);
    if (status == FERRY_OK)
        ferry_error_keep(fail_cause, check_mappable(team));
    if (status == FERRY_OK && fail_cause->status == FERRY_OK)
        status = provide_flags(team);
    if (status == FERRY_OK && fail_cause->status == FERRY_OK && team->side == FERRY_SIDE_KERNEL)
        buffer_info->lacks_atomics = !has_atomics(team);
    team->port.own = team->memories[FERRY_TEAM_BUFFERS].own;
    buffer_info->misalignment = (uint32_t)((uintptr_t)team->port.own % sizeof(ferry_vector));
    for (int which = 0; which < FERRY_TEAM_MEMORIES; which++)
        buffer_info->regions[which] = ferry_region_ref(team->memories[which].region).id;
    return status;
}

int ferry_team_release_regions(ferry_team *team)
{
    for (int which = 0; which < FERRY_TEAM_MEMORIES; which++) {
        int status = ferry_region_release(team->memories[which].region);
        if (status != FERRY_OK)
            return status;
        team->memories[which].region = NULL;
    }
    return FERRY_OK;
}

void ferry_team_free_memory(ferry_team *team)
{
    for (int which = 0; which < FERRY_TEAM_MEMORIES; which++) {
        if (team->memories[which].is_ferrys)
            ferry_free(team->memories[which].own);
        free(team->memories[which].addresses);
    }
}

/* ---- Views ---- */

static int map_members(ferry_team *team, int which, ferry_spread *spread)
{
    struct ferry_team_memory *memory = &team->memories[which];
    for (int member = 0; member < team->size; member++) {
        ferry_view view;
        if (member == team->member)
            continue;
        int status = ferry_region_map(memory->region, team->ranks[member], team->side, &view);
        if (status != FERRY_OK)
            return status;
        memory->addresses[member] = view.base;
        if (view.bytes != memory->region->proxy.own.memory.bytes)
            return ferry_fail(FERRY_ERR_DENIED, "the team's memory on rank %d is not of the agreed size",
                              team->ranks[member]);
    }
    char *table = team->memories[FERRY_TEAM_FLAGS].own + FERRY_TEAM_FLAG_BYTES(team->size) +
                  (size_t)which * table_bytes(team);
    spread->unicast = (char *const *)table;
    if (!team->is_on_host)
        return ferry_stream_fill(team->comm->gpu, team->comm->stream, table, memory->addresses,
                                 table_bytes(team), ferry_comm_deadline(team->comm));
    memcpy(table, memory->addresses, table_bytes(team));
    return FERRY_OK;
}

void ferry_team_unmap(ferry_team *team)
{
    for (int which = 0; which < FERRY_TEAM_MEMORIES; which++) {
        struct ferry_team_memory *memory = &team->memories[which];
        for (int member = 0; member < team->size && memory->addresses; member++)
            if (member != team->member && memory->addresses[member]) {
                ferry_region_unmap(memory->region, team->ranks[member]);
                memory->addresses[member] = NULL;
            }
    }
}

static int map_all(ferry_team *team, const struct buffer_info *all)
{
    int status = join(team, FERRY_TEAM_FLAGS, all);
    if (status == FERRY_OK)
        status = map_members(team, FERRY_TEAM_BUFFERS, &team->port.buffers);
    return status == FERRY_OK ? map_members(team, FERRY_TEAM_FLAGS, &team->port.flags) : status;
}

/* The members agree twice, so that nobody maps or stages memory when another member cannot. */
static int try_mapping(ferry_team *team, const struct ferry_error *fail_cause, const struct buffer_info *all)
{
    int status = ferry_team_agree(team, ferry_error_raise(fail_cause), NULL, NULL, 0);
    if (status == FERRY_OK)
        status = check_alignments(team, all);
    if (status == FERRY_OK)
        status = ferry_team_agree(team, map_all(team, all), NULL, NULL, 0);
    if (status == FERRY_OK) {
        team->port.own_flags = team->memories[FERRY_TEAM_FLAGS].own;
        team->port.key = FERRY_PORT_KEY(team->side);
    }
    if (status == FERRY_OK || team->has_lost_contact)
        return status;
    snprintf(team->reason, sizeof(team->reason), "%s", ferry_last_error());
    team->port.buffers = team->port.flags = (ferry_spread){NULL, NULL};
    ferry_team_unmap(team);
    return FERRY_OK;
}

int ferry_team_map(ferry_team *team, void *pointer)
{
    struct ferry_error fail_cause = {FERRY_OK, ""};
    struct buffer_info buffer_info = {.requires_multicast = team->comm->options.multicast == 1,
                                      .granularity = team->granularity};
    struct buffer_info *all = calloc((size_t)team->size, sizeof(*all));
    if (!all)
        return ferry_team_agree(team, ferry_fail_memory("a team"), NULL, NULL, 0);
    int status = team->extension_bytes > 0 ? place_extension(team, all) : FERRY_OK;
    if (status == FERRY_OK)
        status = ferry_team_agree(team, provide_all(team, pointer, &fail_cause, &buffer_info), &buffer_info,
                                  all, sizeof(buffer_info));
    for (int member = 0; member < team->size && status == FERRY_OK; member++) {
        team->multicast.is_required |= all[member].requires_multicast != 0;
        team->port.lacks_atomics |= all[member].lacks_atomics != 0;
        if (all[member].granularity > team->granularity)
            team->granularity = all[member].granularity;
    }
    if (status == FERRY_OK)
        status = ferry_team_agree(team, join(team, FERRY_TEAM_BUFFERS, all), NULL, NULL, 0);
    if (status == FERRY_OK)
        status = try_mapping(team, &fail_cause, all);
    free(all);
    return status;
}
