/*
 * Joining a team's memory by multicast. Binding and mapping block in the driver until every member has added
 * its GPU, so the members agree after each step that can fail, and all fall back together.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/rounding.h"
#include "core/bootstrap/holds.h"
#include "core/team/team.h"

/* A switch has few slots, and an object takes addresses but no memory. Teams of the same ranks share one. */
#define OBJECT_BYTES ((uint64_t)4 << 30)

struct ferry_multicast_object {
    uint64_t id;     /* of the team that made it */
    uint64_t handle; /* or 0 */
    uint64_t bytes;
    void *base; /* or NULL */
    bool is_mapped;
    int creator; /* a rank */

    /* Under the teams' lock. */
    struct ferry_part exported; /* by the creator, during a resume */
    unsigned teams;
    bool stays_bound;      /* for a member that may still use it, so kept.c has the handle */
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
                 : team->is_on_host ? ferry_fail(FERRY_ERR_UNSUPPORTED, "the team is in host memory")
                 : team->size == 1  ? ferry_fail(FERRY_ERR_UNSUPPORTED, "multicast takes two members")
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

static int plan_memory(ferry_team *team, const struct ferry_memory *memory, uint64_t bytes_to_bind)
{
    struct ferry_team_multicast *multicast = &team->multicast;
    const struct ferry_buffer *buffer = memory->buffer;
    uint64_t within = (uint64_t)(memory->base - buffer->base);
    uint64_t left = ferry_round_up(bytes_to_bind, team->granularity);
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
    if (status == FERRY_OK && team->extension_bytes > 0)
        return plan_memory(team, memory_of(team, FERRY_TEAM_BUFFERS),
                           team->extension_offset + team->extension_bytes);
    for (int which = 0; which < FERRY_TEAM_MEMORIES && status == FERRY_OK; which++)
        status = plan_memory(team, memory_of(team, which), memory_of(team, which)->bytes);
    return status;
}

int ferry_team_bind(ferry_team *team, bool with_extension)
{
    struct ferry_team_multicast *multicast = &team->multicast;
    const size_t left_out = team->extension_bytes > 0 && !with_extension;
    for (; multicast->object && multicast->bound + left_out < multicast->planned; multicast->bound++) {
        struct ferry_binding binding = multicast->bindings[multicast->bound];
        binding.offset += multicast->offset;
        int status = ferry_gpu_multicast_bind(team->comm->gpu, multicast->object->handle, &binding);
        if (status != FERRY_OK)
            return status;
    }
    return FERRY_OK;
}

static void unbind(ferry_team *team)
{
    struct ferry_team_multicast *multicast = &team->multicast;
    while (multicast->bound > 0) {
        struct ferry_binding binding = multicast->bindings[--multicast->bound];
        binding.offset += multicast->offset;
        ferry_gpu_multicast_unbind(team->comm->gpu, multicast->object->handle, &binding);
    }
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

/* Keeps its addresses. */
static void release_object(int gpu, struct ferry_multicast_object *object)
{
    if (object->is_mapped)
        ferry_gpu_unmap_segment(gpu, object->base, object->bytes);
    if (object->handle != 0 && !object->stays_bound)
        ferry_gpu_release_handle(gpu, object->handle);
    object->is_mapped = false;
    object->handle = 0;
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
    release_object(gpu, object);
    if (object->base)
        ferry_gpu_unreserve(gpu, object->base, object->bytes);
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
    object->creator = team->ranks[0];
    object->exported.fd = -1;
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
    struct ferry_multicast_object *object = team->multicast.object;
    int status = object->creator == team->comm->rank
                     ? FERRY_OK
                     : ferry_gpu_multicast_import(team->comm->gpu, segment, fd, &object->handle);
    return status == FERRY_OK ? ferry_gpu_multicast_add(team->comm->gpu, object->handle) : status;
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
    const int gpu = team->comm->gpu;
    if (object->is_mapped)
        return FERRY_OK;
    const int status = object->base ? ferry_gpu_map_handle(gpu, object->base, object->bytes, object->handle)
                                    : ferry_gpu_multicast_map(gpu, object->handle, object->bytes,
                                                              team->granularity, &object->base);
    object->is_mapped = status == FERRY_OK;
    return status;
}

/* Within the team's room in its object. */
static uint64_t flags_offset(const ferry_team *team)
{
    if (team->extension_bytes > 0)
        return (uint64_t)(team->port.own_flags - team->port.own);
    return ferry_round_up(team->port.bytes, team->granularity);
}

static void hold_members(ferry_team *team, bool holds)
{
    for (int member = 0; member < team->size && holds != team->multicast.holds_members; member++)
        if (member != team->member)
            (holds ? ferry_oob_hold : ferry_oob_release_hold)(team->comm->oob, team->ranks[member]);
    team->multicast.holds_members = holds;
}

static int set_up(ferry_team *team)
{
    const struct ferry_team_multicast *multicast = &team->multicast;
    hold_members(team, true);
    int status = agree_on_room(team);
    if (status == FERRY_OK && !multicast->object)
        status = make_object(team);
    if (status == FERRY_OK)
        status = ferry_team_agree(team, ferry_team_bind(team, false), NULL, NULL, 0);
    if (status == FERRY_OK)
        status = ferry_team_agree(team, map_object(team), NULL, NULL, 0);
    if (status != FERRY_OK)
        return status;
    team->port.lacks_atomics = false; /* an NVSwitch has them, even where nobody could ask */
    team->port.buffers.multicast = (char *)multicast->object->base + multicast->offset;
    team->port.flags.multicast = team->port.buffers.multicast + flags_offset(team);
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
        ferry_team_keep_bindings(team, multicast->object->handle);
        multicast->bound = 0;
        multicast->object->stays_bound = true;
    } else {
        hold_members(team, false);
    }
    unbind(team);
    give_back_room(team);
    free(multicast->bindings);
    multicast->bindings = NULL;
}

/* ---- Suspending and resuming. The list of teams does not change meanwhile. ---- */

/* The next team from `team` on that is the oldest in its object, or NULL. */
static ferry_team *next_with_object(ferry_team *team)
{
    for (; team; team = team->next) {
        const ferry_team *oldest = team->comm->teams->first;
        while (oldest->multicast.object != team->multicast.object)
            oldest = oldest->next;
        if (team->multicast.object && oldest == team)
            return team;
    }
    return NULL;
}

#define FOR_EACH_OBJECTS_TEAM(team, comm)                                      \
    for (ferry_team * (team) = next_with_object((comm)->teams->first); (team); \
         (team) = next_with_object((team)->next))

/* A descriptor would keep the object alive. */
static void set_exported(const ferry_team *team, struct ferry_part exported)
{
    struct ferry_part *kept = &team->multicast.object->exported;
    pthread_mutex_lock(&team->comm->teams->lock);
    ferry_close(&kept->fd);
    *kept = exported;
    pthread_mutex_unlock(&team->comm->teams->lock);
}

void ferry_teams_release_multicast(ferry_comm *comm)
{
    for (ferry_team *team = comm->teams->first; team; team = team->next)
        unbind(team);
    FOR_EACH_OBJECTS_TEAM(team, comm)
    {
        set_exported(team, (struct ferry_part){.fd = -1});
        release_object(comm->gpu, team->multicast.object);
    }
}

int ferry_teams_create_multicast(ferry_comm *comm)
{
    FOR_EACH_OBJECTS_TEAM(team, comm)
    {
        struct ferry_multicast_object *object = team->multicast.object;
        struct ferry_part exported = {.fd = -1};
        if (object->creator != comm->rank)
            continue;
        ferry_descriptors_reserve_standard();
        int status = ferry_gpu_multicast_create(comm->gpu, shape_of(team, object->bytes), &object->handle,
                                                &exported.segment, &exported.fd);
        status = ferry_close_on_exec(status, exported.fd);
        set_exported(team, exported);
        if (status != FERRY_OK)
            return status;
    }
    return FERRY_OK;
}

int ferry_serve_multicast(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    int status = ferry_fail(FERRY_ERR_CLOSED, "rank %d has no such multicast object", comm->rank);
    pthread_mutex_lock(&comm->teams->lock);
    for (const ferry_team *team = comm->teams->first; team; team = team->next) {
        const struct ferry_multicast_object *object = team->multicast.object;
        if (!object || object->id != *(const uint64_t *)request || object->exported.segment.bytes == 0 ||
            !ferry_team_has_rank(team, peer))
            continue;
        FERRY_REPLY_WITH(reply, object->exported.segment);
        reply->fd =
            object->exported.fd < 0 ? -1 : fcntl(object->exported.fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        status = object->exported.fd >= 0 && reply->fd < 0
                     ? ferry_fail_errno("cannot export a multicast object")
                     : FERRY_OK;
        break;
    }
    pthread_mutex_unlock(&comm->teams->lock);
    return status;
}

int ferry_teams_enter_multicast(ferry_comm *comm, uint64_t deadline)
{
    FOR_EACH_OBJECTS_TEAM(team, comm)
    {
        const struct ferry_multicast_object *object = team->multicast.object;
        struct ferry_part part = {.fd = -1};
        const struct ferry_request request = {FERRY_REQUEST_MULTICAST, &object->id,
                                              sizeof(object->id),      &part.segment,
                                              sizeof(part.segment),    .reply_fd = &part.fd};
        int status = object->creator == comm->rank
                         ? FERRY_OK
                         : ferry_oob_request(comm->oob, object->creator, &request, deadline);
        if (status == FERRY_OK)
            status = enter_object(team, &part.segment, part.fd);
        ferry_close(&part.fd);
        if (status != FERRY_OK)
            return status;
    }
    return FERRY_OK;
}

int ferry_teams_map_multicast(ferry_comm *comm)
{
    FOR_EACH_OBJECTS_TEAM(team, comm)
    {
        set_exported(team, (struct ferry_part){.fd = -1});
        const int status = map_object(team);
        if (status != FERRY_OK)
            return status;
    }
    return FERRY_OK;
}
