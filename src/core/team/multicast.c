/*
 * Joining a team's memory by multicast. Binding and mapping block in the driver until every member has added
 * its GPU, so the members agree after each step that can fail, and all fall back together.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/rounding.h"
#include "core/team/team.h"

/* A switch has few slots, and an object takes addresses but no memory. Teams of the same ranks share one. */
#define OBJECT_BYTES ((uint64_t)4 << 30)

struct ferry_multicast_object {
    uint64_t id;     /* of the team that made it */
    uint64_t handle; /* or 0 */
    uint64_t bytes;
    void *base; /* or NULL */

    /* Under the teams' lock. */
    unsigned teams;
    bool stays_bound;      /* for a member that may still use it, so the handle is never released */
    uint64_t searched_for; /* the id of the last team that looked for room in it */
};

/* Where a member has room for the team. */
struct claim {
    uint64_t object; /* its id, or 0 for none */
    uint64_t offset;
};

static struct ferry_multicast_shape shape_of(const ferry_team *team, uint64_t bytes)
{
    struct ferry_multicast_shape shape = {(unsigned)team->size, bytes, false};
    for (int member = 0; member < team->size; member++)
        shape.by_fabric |= !ferry_is_on_this_node(team->comm, team->ranks[member]);
    return shape;
}

/* ---- Whether to try ---- */

static int check_setting(const ferry_comm *comm)
{
    if (comm->options.multicast == 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "FERRY_MULTICAST is no");
    return comm->gpu >= 0 ? FERRY_OK : ferry_fail(FERRY_ERR_UNSUPPORTED, "multicast takes a GPU");
}

static int find_granularity(const ferry_comm *comm, size_t *bytes)
{
    const struct ferry_multicast_shape pair = {2, OBJECT_BYTES, false};
    int status = ferry_comm_check(comm);
    if (status == FERRY_OK)
        status = check_setting(comm);
    return status == FERRY_OK ? ferry_gpu_multicast_granularity(comm->gpu, pair, bytes) : status;
}

int ferry_team_granularity(ferry_comm *comm, size_t *bytes)
{
    if (!comm || !bytes)
        return ferry_fail_null(comm ? "bytes" : "comm");
    if (find_granularity(comm, bytes) != FERRY_OK)
        *bytes = sizeof(ferry_vector);
    return FERRY_OK;
}

int ferry_multicast_status(ferry_comm *comm)
{
    size_t unused = 0;
    return find_granularity(comm, &unused);
}

static int check_own_gpu(const ferry_team *team)
{
    const ferry_comm *comm = team->comm;
    for (int member = 0; member < team->size; member++)
        if (member != team->member && strcmp(comm->peer_infos[team->ranks[member]].info.gpu_uuid,
                                             comm->peer_infos[comm->rank].info.gpu_uuid) == 0)
            return ferry_fail(FERRY_ERR_UNSUPPORTED, "it shares a GPU with rank %d", team->ranks[member]);
    return FERRY_OK;
}

void ferry_team_consider_multicast(ferry_team *team)
{
    size_t granularity = 0;
    int status = team->side != FERRY_SIDE_KERNEL
                     ? ferry_fail(FERRY_ERR_UNSUPPORTED, "multicast is for kernels")
                 : team->size == 1 ? ferry_fail(FERRY_ERR_UNSUPPORTED, "multicast takes two members")
                                   : check_setting(team->comm);
    if (status == FERRY_OK)
        status = check_own_gpu(team);
    if (status == FERRY_OK)
        status = ferry_gpu_multicast_granularity(team->comm->gpu, shape_of(team, OBJECT_BYTES), &granularity);
    ferry_error_keep(&team->multicast.fail_cause, status);
    team->granularity = status == FERRY_OK ? granularity : sizeof(ferry_vector);
}

/* ---- What to bind: the buffer and then the flags, a binding for each segment that they lie in ---- */

static const struct ferry_memory *memory_of(const ferry_team *team, int which)
{
    return &team->memories[which].region->proxy.own.memory;
}

static int plan_memory(ferry_team *team, const struct ferry_memory *memory)
{
    struct ferry_team_multicast *multicast = &team->multicast;
    const struct ferry_buffer *buffer = memory->buffer;
    uint64_t within = (uint64_t)(memory->base - buffer->base);
    uint64_t left = ferry_round_up(memory->bytes, team->granularity);
    char *segment = buffer->base;
    for (size_t i = 0; i < buffer->part_count && left > 0; segment += buffer->parts[i++].segment.bytes) {
        const uint64_t whole = buffer->parts[i].segment.bytes;
        if (within >= whole) {
            within -= whole;
            continue;
        }
        const uint64_t bytes = whole - within < left ? whole - within : left;
        if (within % team->granularity != 0 || bytes % team->granularity != 0)
            break;
        multicast->bindings[multicast->planned++] =
            (struct ferry_binding){multicast->span, segment, within, bytes};
        multicast->span += bytes;
        left -= bytes;
        within = 0;
    }
    if (left == 0)
        return FERRY_OK;
    return ferry_fail(
        FERRY_ERR_UNSUPPORTED,
        "its buffer does not start at a multiple of the granularity, %zu bytes, or its segments "
        "are not such multiples",
        (size_t)team->granularity);
}

static int plan(ferry_team *team)
{
    size_t segments = 0;
    for (int which = 0; which < FERRY_TEAM_MEMORIES; which++) {
        const struct ferry_memory *memory = memory_of(team, which);
        if (memory->type != FERRY_TYPE_VMM || !memory->buffer)
            return ferry_fail(FERRY_ERR_UNSUPPORTED,
                              "its buffer is %s; multicast takes VMM memory that can be exported",
                              ferry_type_name(memory->type));
        segments += memory->buffer->part_count;
    }
    team->multicast.bindings = calloc(segments, sizeof(struct ferry_binding));
    int status = team->multicast.bindings ? FERRY_OK : ferry_fail_memory("a team");
    for (int which = 0; which < FERRY_TEAM_MEMORIES && status == FERRY_OK; which++)
        status = plan_memory(team, memory_of(team, which));
    return status;
}

static int bind_all(ferry_team *team)
{
    struct ferry_team_multicast *multicast = &team->multicast;
    for (; multicast->bound < multicast->planned; multicast->bound++) {
        struct ferry_binding *binding = &multicast->bindings[multicast->bound];
        binding->offset += multicast->offset;
        int status = ferry_gpu_multicast_bind(team->comm->gpu, multicast->object->handle, binding);
        if (status != FERRY_OK)
            return status;
    }
    return FERRY_OK;
}

/* ---- Sharing an object. What is taken of it is what its teams have. ---- */

static bool has_same_ranks(const ferry_team *team, const ferry_team *other)
{
    bool is_same = team->size == other->size;
    for (int member = 0; member < team->size && is_same; member++)
        is_same = ferry_team_has_rank(other, team->ranks[member]);
    return is_same;
}

/* Under the teams' lock. It may lie past the object's end. */
static uint64_t first_gap(const ferry_team *team, const struct ferry_multicast_object *object)
{
    uint64_t offset = 0;
    /* Older teams mostly lie lower, so the second pass is mostly the last. */
    for (uint64_t before = UINT64_MAX; offset != before;) {
        before = offset;
        for (const ferry_team *other = team->comm->teams->first; other; other = other->next) {
            const struct ferry_team_multicast *taken = &other->multicast;
            if (taken->object == object && offset < taken->offset + taken->span &&
                taken->offset < offset + team->multicast.span)
                offset = taken->offset + taken->span;
        }
    }
    return offset;
}

/* Under the teams' lock. give_back_room() undoes it. */
static void take_room(ferry_team *team, struct ferry_multicast_object *object, uint64_t offset)
{
    team->multicast.object = object;
    team->multicast.offset = offset;
    object->teams++;
}

static struct claim claim_room(ferry_team *team)
{
    struct claim claim = {0, 0};
    pthread_mutex_lock(&team->comm->teams->lock);
    for (const ferry_team *other = team->comm->teams->first; other && claim.object == 0;
         other = other->next) {
        struct ferry_multicast_object *object = other->multicast.object;
        if (!object || !other->is_in_use || object->searched_for == team->port.id)
            continue;
        object->searched_for = team->port.id;
        if (!has_same_ranks(team, other))
            continue;
        const uint64_t offset = first_gap(team, object);
        if (offset + team->multicast.span <= object->bytes) {
            take_room(team, object, offset);
            claim = (struct claim){object->id, offset};
        }
    }
    pthread_mutex_unlock(&team->comm->teams->lock);
    return claim;
}

static void give_back_room(ferry_team *team)
{
    const int gpu = team->comm->gpu;
    pthread_mutex_lock(&team->comm->teams->lock);
    struct ferry_multicast_object *object = team->multicast.object;
    const bool was_last = object && --object->teams == 0;
    team->multicast.object = NULL;
    pthread_mutex_unlock(&team->comm->teams->lock);
    if (!was_last)
        return;
    if (object->base) {
        ferry_gpu_unmap_segment(gpu, object->base, object->bytes);
        ferry_gpu_unreserve(gpu, object->base, object->bytes);
    }
    if (object->handle != 0 && !object->stays_bound)
        ferry_gpu_multicast_release(gpu, object->handle);
    free(object);
}

/* ---- The steps ---- */

/* Leaves the team with room in an object only if all members have found the same. */
static int agree_on_room(ferry_team *team)
{
    struct claim *claims = calloc((size_t)team->size, sizeof(*claims));
    int status = claims ? ferry_error_raise(&team->multicast.fail_cause) : ferry_fail_memory("a team");
    if (status == FERRY_OK)
        status = plan(team);
    const struct claim own = status == FERRY_OK ? claim_room(team) : (struct claim){0, 0};
    status = ferry_team_agree(team, status, &own, claims, sizeof(own));
    for (int member = 0; member < team->size && status == FERRY_OK && claims; member++)
        if (claims[member].object != own.object || claims[member].offset != own.offset)
            give_back_room(team);
    free(claims);
    return status;
}

static int start_object(ferry_team *team, struct ferry_segment *segment, int *fd)
{
    const uint64_t usual = ferry_round_up(OBJECT_BYTES, team->granularity);
    struct ferry_multicast_object *object = calloc(1, sizeof(*object));
    if (!object)
        return ferry_fail_memory("a team");
    object->id = team->port.id;
    object->bytes = ferry_round_up(team->multicast.span, usual);
    pthread_mutex_lock(&team->comm->teams->lock);
    take_room(team, object, 0);
    pthread_mutex_unlock(&team->comm->teams->lock);
    return team->member == 0 ? ferry_gpu_multicast_create(team->comm->gpu, shape_of(team, object->bytes),
                                                          &object->handle, segment, fd)
                             : FERRY_OK;
}

static int enter_object(ferry_team *team, const struct ferry_segment *segment, int fd)
{
    uint64_t *handle = &team->multicast.object->handle;
    int status =
        team->member == 0 ? FERRY_OK : ferry_gpu_multicast_import(team->comm->gpu, segment, fd, handle);
    return status == FERRY_OK ? ferry_gpu_multicast_add(team->comm->gpu, *handle) : status;
}

static int make_object(ferry_team *team)
{
    struct ferry_segment segment = {.bytes = 0};
    int fd = -1;
    int status = ferry_team_agree(team, start_object(team, &segment, &fd), NULL, NULL, 0);
    if (status == FERRY_OK)
        status = ferry_team_broadcast(team, &segment, sizeof(segment), &fd);
    if (status == FERRY_OK)
        status = ferry_team_agree(team, enter_object(team, &segment, fd), NULL, NULL, 0);
    ferry_close(&fd);
    return status;
}

static int map_object(ferry_team *team)
{
    struct ferry_multicast_object *object = team->multicast.object;
    return object->base ? FERRY_OK
                        : ferry_gpu_multicast_map(team->comm->gpu, object->handle, object->bytes,
                                                  team->granularity, &object->base);
}

static int set_up(ferry_team *team)
{
    const struct ferry_team_multicast *multicast = &team->multicast;
    int status = agree_on_room(team);
    if (status == FERRY_OK && !multicast->object)
        status = make_object(team);
    if (status == FERRY_OK)
        status = ferry_team_agree(team, bind_all(team), NULL, NULL, 0);
    if (status == FERRY_OK)
        status = ferry_team_agree(team, map_object(team), NULL, NULL, 0);
    if (status != FERRY_OK)
        return status;
    team->port.lacks_atomics = false; /* an NVSwitch has them, even where nobody could ask */
    team->port.buffers.multicast = (char *)multicast->object->base + multicast->offset;
    team->port.flags.multicast =
        team->port.buffers.multicast + ferry_round_up(team->port.bytes, team->granularity);
    return FERRY_OK;
}

int ferry_team_join_multicast(ferry_team *team)
{
    int status = set_up(team);
    if (status == FERRY_OK || team->has_lost_contact)
        return status;
    snprintf(team->reason, sizeof(team->reason), "%s", ferry_last_error());
    ferry_team_leave_multicast(team);
    if (team->multicast.is_required && team->side == FERRY_SIDE_KERNEL && team->size > 1)
        return ferry_fail(status, "FERRY_MULTICAST is yes, but a team cannot have it: %s", team->reason);
    if (team->member == 0 && team->side == FERRY_SIDE_KERNEL && team->size > 1)
        ferry_log(FERRY_LOG_INFO, "a team of %d goes by fan-out: %s", team->size, team->reason);
    return FERRY_OK;
}

/* A member stops being an importer once its kernels and its proxy are done with the memory, or it exits. */
static bool may_be_in_use(const ferry_team *team)
{
    /* After an agreement that got no answer, the others may have the team that this member gave up. */
    if (team->multicast.bound == 0 || (!team->port.buffers.multicast && !team->has_lost_contact))
        return false;
    for (int which = 0; which < FERRY_TEAM_MEMORIES; which++)
        if (team->memories[which].region && team->memories[which].region->importer_count > 0)
            return true;
    return false;
}

void ferry_team_leave_multicast(ferry_team *team)
{
    struct ferry_team_multicast *multicast = &team->multicast;
    /* Only at the communicator's end. A multimem access to unbound memory may fault the member's GPU. */
    if (may_be_in_use(team)) {
        ferry_log(FERRY_LOG_WARN,
                  "%zu bytes of a team stay bound for multicast until this process exits, since another "
                  "member may still use them",
                  (size_t)multicast->span);
        multicast->bound = 0;
        multicast->object->stays_bound = true;
    }
    while (multicast->bound > 0)
        ferry_gpu_multicast_unbind(team->comm->gpu, multicast->object->handle,
                                   &multicast->bindings[--multicast->bound]);
    give_back_room(team);
    free(multicast->bindings);
    multicast->bindings = NULL;
}
