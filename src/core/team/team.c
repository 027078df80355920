#include "core/team/team.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sized.h"

struct ferry_teams *ferry_teams_create(ferry_comm *comm)
{
    static const struct ferry_request_handler handlers[] = {
        {FERRY_NOTICE_LOSS, sizeof(struct ferry_loss_notice), .serve = ferry_serve_loss},
        {FERRY_REQUEST_MULTICAST, sizeof(uint64_t), ferry_serve_multicast, .sets_up = true},
        {0}};
    struct ferry_teams *teams =
        ferry_comm_add_part(comm, handlers, sizeof(*teams), sizeof(teams->begun_with[0]));
    if (teams)
        pthread_mutex_init(&teams->lock, NULL);
    return teams;
}

/* ---- The communicator's list, oldest first ---- */

/* A team that is not on the list has no `next`, so it may be taken off all the same. */
static void set_listed(ferry_team *team, bool is_listed)
{
    struct ferry_teams *teams = team->comm->teams;
    pthread_mutex_lock(&teams->lock);
    ferry_team **link = &teams->first;
    while (*link && *link != team)
        link = &(*link)->next;
    *link = is_listed ? team : team->next;
    pthread_mutex_unlock(&teams->lock);
}

static void set_in_use(ferry_team *team, bool is_in_use)
{
    pthread_mutex_lock(&team->comm->teams->lock);
    team->is_in_use = is_in_use;
    pthread_mutex_unlock(&team->comm->teams->lock);
}

static bool has_ranks(const ferry_team *team, const ferry_team_options *options)
{
    if (!options->ranks)
        return team->is_everyone;
    return options->rank_count == team->size &&
           memcmp(options->ranks, team->ranks, (size_t)team->size * sizeof(int)) == 0;
}

ferry_team *ferry_team_around(ferry_comm *comm, const ferry_team_options *options, size_t bytes)
{
    if (!comm || !options || ferry_comm_is_inherited(comm))
        return NULL;
    const enum ferry_side usual = comm->gpu >= 0 ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST;
    const uint32_t key = FERRY_PORT_KEY(options->side == FERRY_SIDE_AUTO ? usual : options->side);
    pthread_mutex_lock(&comm->teams->lock);
    ferry_team *team = comm->teams->first;
    for (; team; team = team->next) {
        if (!team->is_in_use || team->port.key != key)
            continue;
        const uint64_t offset = (uintptr_t)options->pointer - (uintptr_t)team->port.own;
        if (offset <= team->port.bytes && bytes <= team->port.bytes - offset && has_ranks(team, options))
            break;
    }
    pthread_mutex_unlock(&comm->teams->lock);
    return team;
}

/* ---- The end ---- */

static void free_team(ferry_team *team)
{
    ferry_team_leave_multicast(team);
    set_listed(team, false);
    ferry_team_free_channels(team);
    ferry_team_free_memory(team);
    ferry_sync_pool_give_back(&team->comm->host_slots, team->failure);
    ferry_sync_pool_give_back(&team->comm->host_slots, team->lost_members);
    free(team->ranks);
    free(team->numbers);
    free(team->ties);
    free(team);
}

/*
 * After a failure it stays on the list, and goes with its communicator. The memory stays bound until the
 * release has shown that no other member's kernel or proxy can still store to it by multicast.
 */
static int dismantle(ferry_team *team)
{
    ferry_team_unmap(team);
    int status = ferry_team_release_regions(team);
    if (status == FERRY_OK)
        free_team(team);
    return status;
}

void ferry_team_retire(ferry_team *team)
{
    if (team && !ferry_comm_is_inherited(team->comm))
        set_in_use(team, false);
}

int ferry_team_destroy(ferry_team *team)
{
    FERRY_RANGE(team ? team->comm : NULL, "ferry_team_destroy");
    if (!team)
        return FERRY_OK;
    int status = ferry_comm_check(team->comm);
    if (status != FERRY_OK)
        return status;
    const uint64_t deadline = ferry_comm_deadline(team->comm);
    set_in_use(team, false);
    status = ferry_comm_catch_up(team->comm, "destroying a team", deadline);
    if (status != FERRY_OK)
        return status;
    ferry_team_announce_leave(team);
    status = ferry_team_await_leave(team, deadline);
    if (status == FERRY_OK)
        status = ferry_team_close_channels(team, deadline);
    return status == FERRY_OK ? dismantle(team) : status;
}

void ferry_teams_announce_leave(ferry_comm *comm)
{
    for (ferry_team *team = comm->teams->first; team; team = team->next)
        ferry_team_announce_leave(team);
}

int ferry_teams_close_channels(ferry_comm *comm, uint64_t deadline)
{
    struct ferry_error error = {FERRY_OK, ""};
    for (ferry_team *team = comm->teams->first; team; team = team->next) {
        ferry_error_keep(&error, ferry_team_close_channels(team, deadline));
        ferry_team_detach_channels(team);
    }
    return ferry_error_raise(&error);
}

/* A member's kernel that still waits for a third member would take this rank's exit for a failure. */
int ferry_teams_await_leave(ferry_comm *comm, uint64_t deadline)
{
    struct ferry_error error = {FERRY_OK, ""};
    for (ferry_team *team = comm->teams->first; team; team = team->next)
        ferry_error_keep(&error, ferry_team_await_leave(team, deadline));
    return ferry_error_raise(&error);
}

void ferry_teams_free(ferry_comm *comm)
{
    for (ferry_team *team = comm->teams->first, *next; team; team = next) {
        next = team->next;
        free_team(team);
    }
    ferry_teams_hand_over_bindings(comm);
    pthread_mutex_destroy(&comm->teams->lock);
}

/* ---- Creation ---- */

/* Of a faulty list it keeps what is sound, so that those ranks hear of the fault. */
static int take_ranks(ferry_team *team, const ferry_team_options *options, bool *is_named)
{
    const ferry_comm *comm = team->comm;
    const int count = options->ranks ? options->rank_count : comm->size;
    int status = FERRY_OK;
    team->is_everyone = count == comm->size;
    for (int i = 0; i < count; i++) {
        const int rank = options->ranks ? options->ranks[i] : i;
        team->is_everyone &= rank == i;
        if (rank < 0 || rank >= comm->size) {
            status =
                ferry_fail(FERRY_ERR_ARGUMENT, "ranks[%d] is %d; allowed: 0 to %d", i, rank, comm->size - 1);
        } else if (is_named[rank]) {
            status = ferry_fail(FERRY_ERR_ARGUMENT, "ranks names rank %d twice", rank);
        } else {
            is_named[rank] = true;
            team->member = rank == comm->rank ? team->size : team->member;
            team->ranks[team->size++] = rank;
        }
    }
    if (is_named[comm->rank])
        return status;
    team->member = team->size;
    team->ranks[team->size++] = comm->rank;
    return ferry_fail(FERRY_ERR_ARGUMENT, "the %d ranks do not include this one, %d", count, comm->rank);
}

static int take_zeroed_slot(const ferry_team *team, struct ferry_sync_slot *slot)
{
    ferry_comm *comm = team->comm;
    const int status = ferry_sync_pool_take(&comm->host_slots, slot);
    if (status != FERRY_OK)
        return status;
    memset(slot->address, 0, FERRY_SYNC_SLOT_BYTES);
    return team->side == FERRY_SIDE_KERNEL ? ferry_sync_pool_pin(&comm->host_slots, *slot, comm->gpu)
                                           : FERRY_OK;
}

/* The records of long waits lie behind the failure word. */
static int take_failure_words(ferry_team *team)
{
    int status = take_zeroed_slot(team, &team->lost_members);
    if (status == FERRY_OK)
        status = take_zeroed_slot(team, &team->failure);
    if (status == FERRY_OK)
        set_listed(team, true);
    return status;
}

static int prepare(ferry_team *team, size_t bytes, const ferry_team_options *options, bool *is_named)
{
    int status = take_ranks(team, options, is_named);
    if (status == FERRY_OK && (bytes == 0 || bytes > FERRY_MAX_BYTES))
        status = ferry_fail(FERRY_ERR_ARGUMENT, "bytes is %zu; allowed: 1 to 64 TiB", bytes);
    if (status == FERRY_OK && team->extension_bytes > FERRY_MAX_BYTES)
        status = ferry_fail(FERRY_ERR_ARGUMENT, "extension_bytes is %zu; allowed: 0 to 64 TiB",
                            (size_t)team->extension_bytes);
    if (status == FERRY_OK && team->extension_bytes > 0 && options->pointer)
        status = ferry_fail(FERRY_ERR_ARGUMENT, "a team with an extension cannot take a pointer");
    if (status == FERRY_OK && team->is_on_host && options->pointer)
        status = ferry_fail(FERRY_ERR_ARGUMENT, "ferry_team_create_on_host() cannot take a pointer");
    if (status == FERRY_OK)
        status = ferry_comm_check_side(team->comm, "side", &team->side);
    team->is_on_host |= team->side == FERRY_SIDE_HOST;
    if (status == FERRY_OK)
        status = take_failure_words(team);
    team->port = (ferry_team_port){.bytes = bytes,
                                   .member = (uint32_t)team->member,
                                   .size = (uint32_t)team->size,
                                   .failure = team->failure.address,
                                   .timeout_ns = team->comm->timeout_ns,
                                   .lookout = team->comm->lookout};
    return status;
}

static int form(ferry_team *team, int status, void *pointer)
{
    struct ferry_error error = {FERRY_OK, ""};
    status = ferry_team_match(team, status);
    if (status == FERRY_OK) {
        ferry_team_consider_multicast(team);
        status = ferry_team_map(team, pointer);
    }
    if (status == FERRY_OK && team->port.key != 0)
        status = ferry_team_join_multicast(team);
    if (status == FERRY_OK) {
        set_in_use(team, true);
        status = ferry_team_confirm(team);
    }
    if (status == FERRY_OK)
        return FERRY_OK;
    set_in_use(team, false);
    ferry_error_keep(&error, status);
    team->has_announced_leave = true;
    team->members_left = team->size;
    dismantle(team);
    return ferry_error_raise(&error);
}

static int create(ferry_comm *comm, size_t bytes, size_t extension_bytes, bool is_on_host,
                  const ferry_team_options *options, size_t size, ferry_team **team)
{
    FERRY_RANGE(comm, "ferry_team_create");
    ferry_team_options wanted;
    if (team)
        *team = NULL;
    int status = ferry_comm_check_alive(comm);
    if (status != FERRY_OK)
        return status;
    ferry_copy_sized(&wanted, sizeof(wanted), options, size);
    ferry_team *made = malloc(sizeof(*made));
    if (!made)
        return ferry_team_decline(comm, &wanted, ferry_fail_memory("a team"));
    *made = (ferry_team){.comm = comm,
                         .ranks = calloc((size_t)comm->size, sizeof(*made->ranks)),
                         .numbers = calloc((size_t)comm->size, sizeof(*made->numbers)),
                         .side = wanted.side,
                         .is_on_host = is_on_host,
                         .extension_bytes = extension_bytes,
                         .lost_rank = FERRY_NONE};
    bool *is_named = calloc((size_t)comm->size, sizeof(*is_named));
    if (!made->ranks || !made->numbers || !is_named) {
        free(is_named);
        free_team(made);
        return ferry_team_decline(comm, &wanted, ferry_fail_memory("a team"));
    }
    status = prepare(made, bytes, &wanted, is_named);
    free(is_named);
    status = form(made, team ? status : ferry_fail_null("team"), wanted.pointer);
    if (status == FERRY_OK && team)
        *team = made;
    return status;
}

int ferry_team_create_sized(ferry_comm *comm, size_t bytes, const ferry_team_options *options, size_t size,
                            ferry_team **team)
{
    return create(comm, bytes, 0, false, options, size, team);
}

int ferry_team_create_extensible_sized(ferry_comm *comm, size_t bytes, size_t extension_bytes,
                                       const ferry_team_options *options, size_t size, ferry_team **team)
{
    return create(comm, bytes, extension_bytes, false, options, size, team);
}

int ferry_team_create_on_host_sized(ferry_comm *comm, size_t bytes, size_t extension_bytes,
                                    const ferry_team_options *options, size_t size, ferry_team **team)
{
    return create(comm, bytes, extension_bytes, true, options, size, team);
}

/* ---- Extending and resuming ---- */

static int extend(ferry_team *team, uint64_t deadline)
{
    const int status = ferry_region_extend(team->memories[FERRY_TEAM_BUFFERS].region, deadline);
    return status == FERRY_OK ? ferry_team_bind(team, true) : status;
}

int ferry_team_extend(ferry_team *team)
{
    int status = team ? ferry_comm_check_alive(team->comm) : ferry_fail_null("team");
    if (!team || status != FERRY_OK || team->is_extended || team->extension_bytes == 0 || team->is_on_host)
        return status;
    FERRY_RANGE(team->comm, "ferry_team_extend");
    status = extend(team, ferry_comm_deadline(team->comm));
    team->is_extended = status == FERRY_OK;
    return status;
}

int ferry_teams_check_in_use(ferry_comm *comm)
{
    pthread_mutex_lock(&comm->teams->lock);
    const ferry_team *team = comm->teams->first;
    while (team && team->is_in_use)
        team = team->next;
    pthread_mutex_unlock(&comm->teams->lock);
    return team ? ferry_fail(FERRY_ERR_ARGUMENT, "a team is retired, or is being created or destroyed: "
                                                 "first finish that on all its members")
                : FERRY_OK;
}

int ferry_teams_resume(ferry_comm *comm, uint64_t deadline)
{
    int status = FERRY_OK;
    for (ferry_team *team = comm->teams->first; team && status == FERRY_OK; team = team->next)
        status = team->is_extended ? extend(team, deadline) : ferry_team_bind(team, false);
    return status;
}

/* ---- Queries ---- */

ferry_ref ferry_team_ref(const ferry_team *team)
{
    return ferry_region_ref(team ? team->memories[FERRY_TEAM_BUFFERS].region : NULL);
}

int ferry_team_query_sized(const ferry_team *team, ferry_team_info *info, size_t size)
{
    if (!team || !info)
        return ferry_fail_null(team ? "info" : "team");
    ferry_team_info all = {.member = team->member,
                           .size = team->size,
                           .is_mapped = team->port.key != 0,
                           .bytes = team->port.bytes,
                           .granularity = team->granularity,
                           .buffer = team->port.own,
                           .multicast = team->port.buffers.multicast,
                           .lost_members = team->port.key != 0 ? team->lost_members.address : NULL};
    snprintf(all.reason, sizeof(all.reason), "%s", team->reason);
    ferry_copy_sized(info, size, &all, sizeof(all));
    return FERRY_OK;
}

ferry_extension ferry_team_extension(const ferry_team *team)
{
    return team ? (ferry_extension){team->extension_offset, team->extension_bytes} : (ferry_extension){0, 0};
}

void *ferry_team_address(const ferry_team *team, int member)
{
    return team && member >= 0 && member < team->size ? team->memories[FERRY_TEAM_BUFFERS].addresses[member]
                                                      : NULL;
}

ferry_team_port ferry_team_port_of(const ferry_team *team)
{
    return team ? team->port : (ferry_team_port){.key = 0};
}
