/*
 * The rounds in which a team's members agree, from creation to destruction. Each member sends to every other,
 * so no rank outside takes part, and each is left with a socket on which it would see any other's exit.
 */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "core/bootstrap/agreement.h"
#include "core/team/team.h"

/* Round numbers with a fixed meaning. */
#define MATCH_ROUND 0
#define LEAVE_ROUND UINT32_MAX
#define CANCEL_ROUND (UINT32_MAX - 1)

/* Starts the reason of a member that has given up the team, so that the others do not try a fallback. */
#define LOST_CONTACT "lost contact with the team: "

/* A round goes on for this long after a member's exit, since the others may still report its cause. */
#define AFTER_LOSS_NS (400 * FERRY_MS)

static const struct ferry_error no_error;

/* `number` counts the teams that the two ranks share, which keeps concurrent creations apart. */
static struct ferry_header header_of(uint32_t number, uint32_t round, size_t bytes)
{
    return (struct ferry_header){FERRY_MESSAGE_TEAM, FERRY_OK, (uint64_t)number << 32 | round, bytes};
}

/* Unlike ferry_fail_remote(), it keeps the status: a team's creation returns the same one on all members. */
static int fail_member(int rank, int status, const char *reason)
{
    return ferry_fail(status, "rank %d: %s", rank, reason);
}

static struct ferry_agreement new_agreement(ferry_comm *comm, int status, const void *mine, void *all,
                                            size_t bytes)
{
    struct ferry_agreement agreement = {
        comm->rank, {FERRY_OK, ""}, mine, all, bytes, ferry_comm_deadline(comm), .fail_remote = fail_member};
    ferry_error_keep(&agreement.own, status);
    return agreement;
}

static int send_to(ferry_comm *comm, int rank, uint32_t number, uint32_t round,
                   const struct ferry_agreement *agreement)
{
    const int status = ferry_agreement_send(comm->oob, rank, header_of(number, round, agreement->bytes),
                                            agreement->mine, &agreement->own, agreement->deadline);
    /* The rank may have gone before there was a team to fail. */
    if (status == FERRY_ERR_PEER_GONE)
        ferry_teams_lose(comm, rank, status);
    return status;
}

static struct ferry_error send_to_all(ferry_team *team, uint32_t round,
                                      const struct ferry_agreement *agreement)
{
    struct ferry_error error = {FERRY_OK, ""};
    for (int member = 0; member < team->size; member++)
        if (member != team->member)
            ferry_error_keep(
                &error, send_to(team->comm, team->ranks[member], team->numbers[member], round, agreement));
    return error;
}

static void post_to_all(const ferry_team *team, uint32_t round, const struct ferry_error *error)
{
    for (int member = 0; member < team->size; member++)
        if (member != team->member)
            ferry_oob_post_status(team->comm->oob, team->ranks[member],
                                  header_of(team->numbers[member], round, 0), error);
}

static int receive_by(const ferry_team *team, int member, uint32_t round, uint64_t since_ns,
                      uint64_t deadline, struct ferry_message **message)
{
    struct ferry_header wanted = header_of(team->numbers[member], round, FERRY_MAX_MESSAGE);
    return ferry_oob_receive_since(team->comm->oob, team->ranks[member], &wanted, since_ns, deadline,
                                   message);
}

/* It also ends when another member exits, since that may keep this one from ever sending. */
static int receive(const ferry_team *team, int member, uint32_t round, uint64_t deadline,
                   struct ferry_message **message)
{
    for (const uint64_t since_ns = ferry_now_ns();;) {
        const bool is_lost = team->port.failure && ferry_team_status(team) != FERRY_OK;
        const uint64_t soon = ferry_deadline(AFTER_LOSS_NS);
        const int status = receive_by(team, member, round, since_ns, MIN(soon, deadline), message);
        if (status != FERRY_ERR_TIMEOUT || (soon >= deadline && !is_lost))
            return status;
        if (is_lost)
            return ferry_team_status(team);
    }
}

/*
 * Gives up the team. The others may have completed the round, so they must not wait for this rank in the next
 * one, or in a destroy. If the round was the last, the cancellation fails their call, or else the notice
 * fails the team that it has returned. An exit or an abort needs no notice.
 */
static int lose_contact(ferry_team *team, int status)
{
    const struct ferry_loss_notice notice = {team->port.id, 0, team->comm->rank};
    struct ferry_error error = {FERRY_OK, ""};
    /* To the others, this rank's abort is an exit. */
    ferry_error_keep(&error, ferry_fail(status == FERRY_ERR_ABORTED ? FERRY_ERR_PEER_GONE : status,
                                        LOST_CONTACT "%s", ferry_last_error()));
    team->has_lost_contact = true;
    post_to_all(team, team->next_round, &error);
    post_to_all(team, LEAVE_ROUND, &no_error);
    if (team->next_round == MATCH_ROUND + 1)
        return status; /* nobody can finish without this rank's next contribution */
    post_to_all(team, CANCEL_ROUND, &error);
    for (int member = 0; member < team->size && error.status != FERRY_ERR_PEER_GONE; member++)
        if (member != team->member)
            ferry_notify(team->comm, team->ranks[member], FERRY_NOTICE_LOSS, &notice, sizeof(notice));
    return status;
}

/* A failed send is reported last: a member that has left may have contributed the reason why. */
int ferry_team_agree(ferry_team *team, int status, const void *mine, void *all, size_t bytes)
{
    const uint32_t round = team->next_round++;
    struct ferry_agreement agreement = new_agreement(team->comm, status, mine, all, bytes);
    const struct ferry_error sending = send_to_all(team, round, &agreement);
    for (int member = 0; member < team->size; member++) {
        if (member == team->member) {
            ferry_agreement_add_own(&agreement, member);
            continue;
        }
        struct ferry_message *message = NULL;
        status = receive(team, member, round, agreement.deadline, &message);
        if (message && message->header.code != FERRY_OK)
            team->has_lost_contact |= strncmp(message->data, LOST_CONTACT, strlen(LOST_CONTACT)) == 0;
        ferry_agreement_add(&agreement, member, team->ranks[member], status, message);
    }
    status = ferry_agreement_check_complete(&agreement);
    if (status == FERRY_OK && agreement.contributed.status == FERRY_OK)
        status = ferry_error_raise(&sending);
    return status == FERRY_OK ? ferry_agreement_result(&agreement) : lose_contact(team, status);
}

int ferry_team_confirm(const ferry_team *team)
{
    int status = FERRY_OK;
    for (int member = 0; member < team->size && status == FERRY_OK; member++) {
        const struct ferry_header wanted = header_of(team->numbers[member], CANCEL_ROUND, 0);
        struct ferry_message *message = ferry_oob_poll(team->comm->oob, team->ranks[member], &wanted);
        if (message)
            status = fail_member(message->peer, message->header.code, message->data);
        ferry_message_destroy(message);
    }
    return status;
}

/* It uses the next round's number, so that it hears if member 0 has lost contact. */
int ferry_team_broadcast(ferry_team *team, void *data, size_t bytes, int *fd)
{
    const uint32_t round = team->next_round;
    struct ferry_message *message = NULL;
    if (team->member == 0) {
        /* A descriptor that does not arrive shows when it is used. */
        for (int member = 1; member < team->size; member++)
            ferry_oob_post(team->comm->oob, team->ranks[member],
                           header_of(team->numbers[member], round, bytes), data,
                           *fd >= 0 ? fcntl(*fd, F_DUPFD_CLOEXEC, 0) : -1);
        return FERRY_OK;
    }
    int status = receive(team, 0, round, ferry_comm_deadline(team->comm), &message);
    if (status == FERRY_OK)
        status = message->header.code == FERRY_OK
                     ? ferry_message_unpack(message, data, bytes)
                     : fail_member(message->peer, message->header.code, message->data);
    if (status == FERRY_OK) {
        *fd = message->fd;
        message->fd = -1;
    }
    ferry_message_destroy(message);
    return status == FERRY_OK ? status : lose_contact(team, status);
}

/* ---- The first round ---- */

struct proposal {
    uint64_t bytes, extension_bytes, serial;
    int16_t side, is_on_host;
    int32_t size;
    int32_t ranks[];
};

static size_t proposal_bytes(int size)
{
    return sizeof(struct proposal) + (size_t)size * sizeof(int32_t);
}

/* Ranks that only the other member has named are waiting to hear from this one. */
static void send_to_non_members(const ferry_team *team, const struct proposal *theirs,
                                const struct ferry_agreement *agreement)
{
    ferry_comm *comm = team->comm;
    for (int i = 0; i < theirs->size; i++) {
        const int rank = theirs->ranks[i];
        if (rank >= 0 && rank < comm->size && !ferry_team_has_rank(team, rank))
            send_to(comm, rank, ++comm->teams->begun_with[rank], MATCH_ROUND, agreement);
    }
}

static const char *side_name(int side)
{
    return side == FERRY_SIDE_KERNEL ? "FERRY_SIDE_KERNEL" : "FERRY_SIDE_HOST";
}

static int compare(const ferry_team *team, int rank, const struct proposal *theirs,
                   const struct ferry_agreement *agreement)
{
    const struct proposal *ours = agreement->mine;
    const int self = team->comm->rank;
    if (theirs->size != ours->size ||
        memcmp(theirs->ranks, ours->ranks, (size_t)ours->size * sizeof(int32_t)) != 0) {
        send_to_non_members(team, theirs, agreement);
        return ferry_fail(FERRY_ERR_MISMATCH,
                          "ranks %d and %d disagree on a team's ranks or their order: they name %d and %d",
                          self, rank, ours->size, theirs->size);
    }
    if (theirs->bytes != ours->bytes)
        return ferry_fail(FERRY_ERR_MISMATCH, "ranks %d and %d disagree on a team's bytes: %zu and %zu", self,
                          rank, (size_t)ours->bytes, (size_t)theirs->bytes);
    if (theirs->extension_bytes != ours->extension_bytes)
        return ferry_fail(FERRY_ERR_MISMATCH,
                          "ranks %d and %d disagree on a team's extension_bytes: %zu and %zu", self, rank,
                          (size_t)ours->extension_bytes, (size_t)theirs->extension_bytes);
    if (theirs->side != ours->side)
        return ferry_fail(FERRY_ERR_MISMATCH, "ranks %d and %d disagree on a team's side: %s and %s", self,
                          rank, side_name(ours->side), side_name(theirs->side));
    if (theirs->is_on_host != ours->is_on_host)
        return ferry_fail(FERRY_ERR_MISMATCH, "only one of ranks %d and %d creates the team on the host",
                          self, rank);
    return FERRY_OK;
}

static int receive_proposal(ferry_team *team, int member, const struct ferry_agreement *agreement,
                            uint64_t *serial)
{
    struct ferry_message *message = NULL;
    int status = receive(team, member, MATCH_ROUND, agreement->deadline, &message);
    if (status != FERRY_OK)
        return lose_contact(team, status);
    const struct proposal *theirs = (const struct proposal *)message->data;
    if (message->header.code != FERRY_OK)
        status = fail_member(message->peer, message->header.code, message->data);
    else if (message->header.bytes < sizeof(*theirs) || theirs->size < 0 ||
             message->header.bytes != proposal_bytes(theirs->size))
        status = ferry_fail(FERRY_ERR_DENIED, "a team's message from rank %d is malformed", message->peer);
    else
        status = compare(team, message->peer, theirs, agreement);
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
        *ours = (struct proposal){team->port.bytes,    team->extension_bytes, serial,
                                  (int16_t)team->side, team->is_on_host,      team->size};
        memcpy(ours->ranks, team->ranks, (size_t)team->size * sizeof(int32_t));
    } else {
        status = ferry_fail_memory("a team");
    }
    for (int member = 0; member < team->size; member++)
        team->numbers[member] = ++comm->teams->begun_with[team->ranks[member]];
    const struct ferry_agreement agreement =
        new_agreement(comm, status, ours, NULL, proposal_bytes(team->size));
    const struct ferry_error sending = send_to_all(team, team->next_round++, &agreement);
    for (int member = 0; member < team->size && status == FERRY_OK; member++)
        if (member != team->member)
            status = receive_proposal(team, member, &agreement, &serial);
    free(ours);
    team->port.id = serial << 24 | (uint64_t)team->ranks[0];
    if (status == FERRY_OK && sending.status != FERRY_OK)
        return lose_contact(team, ferry_error_raise(&sending));
    return agreement.own.status != FERRY_OK ? ferry_error_raise(&agreement.own) : status;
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
    const struct ferry_agreement agreement = new_agreement(comm, status, NULL, NULL, 0);
    for (int i = 0; i < (options->ranks ? options->rank_count : comm->size); i++) {
        const int rank = options->ranks ? options->ranks[i] : i;
        if (rank >= 0 && rank < comm->size && rank != comm->rank && !is_named_earlier(options, i))
            send_to(comm, rank, ++comm->teams->begun_with[rank], MATCH_ROUND, &agreement);
    }
    return ferry_error_raise(&agreement.own);
}

/* ---- Leaving ---- */

/* It only posts, so a stopped member delays no other. After an abort, the abort message serves instead. */
void ferry_team_announce_leave(ferry_team *team)
{
    if (team->has_announced_leave || atomic_load(&team->comm->proxy->aborted))
        return;
    team->has_announced_leave = true;
    post_to_all(team, LEAVE_ROUND, &no_error);
}

static int await_leave(ferry_team *team, uint64_t deadline)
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

int ferry_team_await_leave(ferry_team *team, uint64_t deadline)
{
    ferry_thread_note_peer_wait(true);
    const int status = await_leave(team, deadline);
    ferry_thread_note_peer_wait(false);
    return status;
}
