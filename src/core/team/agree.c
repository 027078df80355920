/*
 * What a team's members tell each other. Each sends to every other, so no rank outside takes part, and each
 * is left with a line on which it would see any other's exit.
 */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "core/team/team.h"

/* In the place of a vote's number. */
#define LEAVE_ROUND UINT32_MAX
#define CANCEL_ROUND (UINT32_MAX - 1)

/* A member that has lost touch sends this before its reason, which is then no vote to fall back. */
#define LOST_CONTACT "lost touch with the team: "

/* A vote goes on so long after a member has gone, since the others may tell the failure that it left over. */
#define AFTER_LOSS_NS (400 * FERRY_MS)

static struct ferry_header header_of(uint32_t number, uint32_t round, int status, size_t bytes)
{
    return (struct ferry_header){FERRY_MESSAGE_TEAM, status, (uint64_t)number << 32 | round, bytes};
}

/* What a member puts to a vote: its data, or the reason for its failure. */
struct contribution {
    uint32_t round;
    struct ferry_error error;
    const void *data;
    size_t bytes;
    uint64_t deadline;
};

static struct contribution new_contribution(ferry_team *team, int status, const void *data, size_t bytes)
{
    struct contribution contribution = {
        team->next_round++, {FERRY_OK, ""}, data, bytes, ferry_comm_deadline(team->comm)};
    ferry_error_keep(&contribution.error, status);
    return contribution;
}

static int send_contribution(ferry_comm *comm, int rank, uint32_t number,
                             const struct contribution *contribution)
{
    const struct ferry_error *error = &contribution->error;
    const bool is_good = error->status == FERRY_OK;
    const size_t bytes = is_good ? contribution->bytes : strlen(error->reason);
    const int status =
        ferry_oob_send(comm->oob, rank, header_of(number, contribution->round, error->status, bytes),
                       is_good ? contribution->data : error->reason, contribution->deadline);
    /* It may have gone before there was a team to fail. */
    if (status == FERRY_ERR_PEER_GONE)
        ferry_teams_lose(comm, rank, status);
    return status;
}

static int receive_by(const ferry_team *team, int member, uint32_t round, uint64_t since_ns,
                      uint64_t deadline, struct ferry_message **message)
{
    struct ferry_header wanted = header_of(team->numbers[member], round, FERRY_OK, FERRY_MAX_MESSAGE);
    return ferry_oob_receive_since(team->comm->oob, team->ranks[member], &wanted, since_ns, deadline,
                                   message);
}

/* The member may never come, if it too has lost the one that has gone. */
static int receive(const ferry_team *team, int member, uint32_t round, uint64_t deadline,
                   struct ferry_message **message)
{
    for (const uint64_t since_ns = ferry_now_ns();;) {
        const bool is_lost = team->port.failure && ferry_team_status(team) != FERRY_OK;
        const uint64_t soon = ferry_deadline(AFTER_LOSS_NS);
        const int status =
            receive_by(team, member, round, since_ns, soon < deadline ? soon : deadline, message);
        if (status != FERRY_ERR_TIMEOUT || (soon >= deadline && !is_lost))
            return status;
        if (is_lost)
            return ferry_team_status(team);
    }
}

/*
 * The others may have had every answer, and must not wait for this rank at the next vote. If that was the
 * last, the cancellation fails their call, or else the notice fails the team that it has returned, and they
 * do not wait for this rank when they destroy it. An exit or an abort needs no notice.
 */
static int lose_contact(ferry_team *team, int status)
{
    ferry_set_error(LOST_CONTACT "%s", ferry_last_error());
    const char *reason = ferry_last_error();
    const struct ferry_loss_notice notice = {team->port.id, 0, team->comm->rank};
    team->has_lost_contact = true;
    for (int member = 0; member < team->size; member++) {
        if (member == team->member)
            continue;
        ferry_oob_post(team->comm->oob, team->ranks[member],
                       header_of(team->numbers[member], team->next_round, status, strlen(reason)), reason,
                       -1);
        ferry_oob_post(team->comm->oob, team->ranks[member],
                       header_of(team->numbers[member], LEAVE_ROUND, FERRY_OK, 0), NULL, -1);
        if (team->next_round == 1)
            continue; /* nobody can finish without this rank's next contribution */
        ferry_oob_post(team->comm->oob, team->ranks[member],
                       header_of(team->numbers[member], CANCEL_ROUND, status, strlen(reason)), reason, -1);
        if (status != FERRY_ERR_PEER_GONE && status != FERRY_ERR_ABORTED)
            ferry_notify(team->comm, team->ranks[member], FERRY_NOTICE_LOSS, &notice, sizeof(notice));
    }
    return status;
}

static int send_to_all(ferry_team *team, const struct contribution *contribution)
{
    struct ferry_error error = {FERRY_OK, ""};
    for (int member = 0; member < team->size; member++)
        if (member != team->member)
            ferry_error_keep(&error, send_contribution(team->comm, team->ranks[member], team->numbers[member],
                                                       contribution));
    return ferry_error_raise(&error);
}

static int failure_of(const ferry_team *team, int member, int status, const char *reason)
{
    return ferry_fail(status, "rank %d: %s", team->ranks[member], reason);
}

static int malformed(const struct ferry_message *message)
{
    return ferry_fail(FERRY_ERR_DENIED, "a team's message from rank %d is malformed", message->peer);
}

/* A member that has sent its contribution and then left is missed at the next vote, so failed sends can wait.
 */
int ferry_team_agree(ferry_team *team, int status, const void *mine, void *all, size_t bytes)
{
    const struct contribution contribution = new_contribution(team, status, mine, bytes);
    struct ferry_error result = {FERRY_OK, ""};
    struct ferry_error sending = {FERRY_OK, ""};
    ferry_error_keep(&sending, send_to_all(team, &contribution));
    for (int member = 0; member < team->size; member++) {
        struct ferry_message *message = NULL;
        const int heard = member == team->member
                              ? FERRY_OK
                              : receive(team, member, contribution.round, contribution.deadline, &message);
        if (heard != FERRY_OK)
            return lose_contact(team, heard);
        const int theirs = message ? message->header.code : status;
        if (message && theirs != FERRY_OK)
            team->has_lost_contact |= strncmp(message->data, LOST_CONTACT, strlen(LOST_CONTACT)) == 0;
        if (theirs != FERRY_OK)
            ferry_error_keep(&result, failure_of(team, member, theirs,
                                                 message ? message->data : contribution.error.reason));
        else if (message && status == FERRY_OK && message->header.bytes != bytes)
            ferry_error_keep(&result, malformed(message));
        else if (status == FERRY_OK && bytes > 0) /* a member that has failed may have no `all` */
            memcpy((char *)all + (size_t)member * bytes, message ? message->data : mine, bytes);
        ferry_message_destroy(message);
    }
    if (sending.status != FERRY_OK && result.status == FERRY_OK)
        return lose_contact(team, ferry_error_raise(&sending));
    return ferry_error_raise(&result);
}

int ferry_team_confirm(const ferry_team *team)
{
    int status = FERRY_OK;
    for (int member = 0; member < team->size && status == FERRY_OK; member++) {
        const struct ferry_header wanted = header_of(team->numbers[member], CANCEL_ROUND, FERRY_OK, 0);
        struct ferry_message *message = ferry_oob_poll(team->comm->oob, team->ranks[member], &wanted);
        if (message)
            status = failure_of(team, member, message->header.code, message->data);
        ferry_message_destroy(message);
    }
    return status;
}

/* It shares the next vote's number, so a member that has lost touch is heard here or there. */
int ferry_team_broadcast(ferry_team *team, void *data, size_t bytes, int *fd)
{
    const uint32_t round = team->next_round;
    struct ferry_message *message = NULL;
    if (team->member == 0) {
        /* A descriptor that does not arrive shows when it is used. */
        for (int member = 1; member < team->size; member++)
            ferry_oob_post(team->comm->oob, team->ranks[member],
                           header_of(team->numbers[member], round, FERRY_OK, bytes), data,
                           *fd >= 0 ? fcntl(*fd, F_DUPFD_CLOEXEC, 0) : -1);
        return FERRY_OK;
    }
    int status = receive(team, 0, round, ferry_comm_deadline(team->comm), &message);
    if (status != FERRY_OK)
        return lose_contact(team, status);
    if (message->header.code != FERRY_OK) {
        status = failure_of(team, 0, message->header.code, message->data);
    } else if (message->header.bytes != bytes) {
        status = malformed(message);
    } else {
        memcpy(data, message->data, bytes);
        *fd = message->fd;
        message->fd = -1;
    }
    ferry_message_destroy(message);
    return status == FERRY_OK ? status : lose_contact(team, status);
}

/* ---- The first vote ---- */

struct proposal {
    uint64_t bytes, serial;
    int32_t side, size;
    int32_t ranks[];
};

static size_t proposal_bytes(int size)
{
    return sizeof(struct proposal) + (size_t)size * sizeof(int32_t);
}

/* Ranks that only the other member has named are waiting to hear from this one. */
static void send_to_non_members(const ferry_team *team, const struct proposal *theirs,
                                const struct contribution *contribution)
{
    ferry_comm *comm = team->comm;
    for (int i = 0; i < theirs->size; i++) {
        const int rank = theirs->ranks[i];
        if (rank >= 0 && rank < comm->size && !ferry_team_has_rank(team, rank))
            send_contribution(comm, rank, ++comm->teams->begun_with[rank], contribution);
    }
}

static const char *side_name(int side)
{
    return side == FERRY_SIDE_KERNEL ? "FERRY_SIDE_KERNEL" : "FERRY_SIDE_HOST";
}

static int compare(const ferry_team *team, int rank, const struct proposal *theirs,
                   const struct contribution *contribution)
{
    const struct proposal *ours = contribution->data;
    const int self = team->comm->rank;
    if (theirs->size != ours->size ||
        memcmp(theirs->ranks, ours->ranks, (size_t)ours->size * sizeof(int32_t)) != 0) {
        send_to_non_members(team, theirs, contribution);
        return ferry_fail(FERRY_ERR_MISMATCH,
                          "ranks %d and %d disagree on a team's ranks or their order: they name %d and %d",
                          self, rank, ours->size, theirs->size);
    }
    if (theirs->bytes != ours->bytes)
        return ferry_fail(FERRY_ERR_MISMATCH, "ranks %d and %d disagree on a team's bytes: %zu and %zu", self,
                          rank, (size_t)ours->bytes, (size_t)theirs->bytes);
    if (theirs->side != ours->side)
        return ferry_fail(FERRY_ERR_MISMATCH, "ranks %d and %d disagree on a team's side: %s and %s", self,
                          rank, side_name(ours->side), side_name(theirs->side));
    return FERRY_OK;
}

static int receive_proposal(ferry_team *team, int member, const struct contribution *contribution,
                            uint64_t *serial)
{
    struct ferry_message *message = NULL;
    int status = receive(team, member, contribution->round, contribution->deadline, &message);
    if (status != FERRY_OK)
        return lose_contact(team, status);
    const struct proposal *theirs = (const struct proposal *)message->data;
    if (message->header.code != FERRY_OK)
        status = failure_of(team, member, message->header.code, message->data);
    else if (message->header.bytes < sizeof(*theirs) || theirs->size < 0 ||
             message->header.bytes != proposal_bytes(theirs->size))
        status = malformed(message);
    else
        status = compare(team, message->peer, theirs, contribution);
    if (status == FERRY_OK && member == 0)
        *serial = theirs->serial;
    ferry_message_destroy(message);
    return status;
}

/* It ends at the first difference, since a rank that only one member has named may never answer. */
int ferry_team_match(ferry_team *team, int status)
{
    ferry_comm *comm = team->comm;
    uint64_t serial = ++comm->teams->last_serial;
    struct proposal *ours = malloc(proposal_bytes(team->size));
    if (ours) {
        *ours = (struct proposal){team->port.bytes, serial, (int32_t)team->side, team->size};
        memcpy(ours->ranks, team->ranks, (size_t)team->size * sizeof(int32_t));
    } else {
        status = ferry_fail_memory("a team");
    }
    for (int member = 0; member < team->size; member++)
        team->numbers[member] = ++comm->teams->begun_with[team->ranks[member]];
    const struct contribution contribution = new_contribution(team, status, ours, proposal_bytes(team->size));
    struct ferry_error sending = {FERRY_OK, ""};
    ferry_error_keep(&sending, send_to_all(team, &contribution));
    for (int member = 0; member < team->size && status == FERRY_OK; member++)
        if (member != team->member)
            status = receive_proposal(team, member, &contribution, &serial);
    free(ours);
    team->port.id = serial << 24 | (uint64_t)team->ranks[0];
    if (status == FERRY_OK && sending.status != FERRY_OK)
        return lose_contact(team, ferry_error_raise(&sending));
    return contribution.error.status != FERRY_OK ? ferry_error_raise(&contribution.error) : status;
}

static bool is_named_earlier(const ferry_team_options *options, int index)
{
    for (int i = 0; options->ranks && i < index; i++)
        if (options->ranks[i] == options->ranks[index])
            return true;
    return false;
}

int ferry_team_decline(ferry_comm *comm, const ferry_team_options *options, int status)
{
    struct contribution contribution = {.round = 0, .deadline = ferry_comm_deadline(comm)};
    ferry_error_keep(&contribution.error, status);
    for (int i = 0; i < (options->ranks ? options->rank_count : comm->size); i++) {
        const int rank = options->ranks ? options->ranks[i] : i;
        if (rank >= 0 && rank < comm->size && rank != comm->rank && !is_named_earlier(options, i))
            send_contribution(comm, rank, ++comm->teams->begun_with[rank], &contribution);
    }
    return ferry_error_raise(&contribution.error);
}

/* ---- The end ---- */

/* It waits for no socket, so a stopped member holds up no other's leave message. An abort stands in for one.
 */
void ferry_team_announce_leave(ferry_team *team)
{
    if (team->has_announced_leave || atomic_load(&team->comm->proxy->aborted))
        return;
    team->has_announced_leave = true;
    for (int member = 0; member < team->size; member++)
        if (member != team->member)
            ferry_oob_post(team->comm->oob, team->ranks[member],
                           header_of(team->numbers[member], LEAVE_ROUND, FERRY_OK, 0), NULL, -1);
}

int ferry_team_await_leave(ferry_team *team, uint64_t deadline)
{
    for (; team->members_left < team->size; team->members_left++) {
        const int member = team->members_left;
        struct ferry_message *message = NULL;
        const int status = member == team->member
                               ? FERRY_OK
                               : receive_by(team, member, LEAVE_ROUND, ferry_now_ns(), deadline, &message);
        ferry_message_destroy(message);
        if (status == FERRY_ERR_TIMEOUT)
            return ferry_fail(status, "rank %d had not destroyed the team by the deadline (FERRY_TIMEOUT_MS)",
                              team->ranks[member]);
        if (status != FERRY_OK && status != FERRY_ERR_PEER_GONE && status != FERRY_ERR_ABORTED)
            return status;
    }
    return FERRY_OK;
}
