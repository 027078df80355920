#include "core/observe/wait_chain.h"

#include "core/observe/format.h"

#define ANSWER_NS FERRY_SECOND
#define WAIT_CHAIN_NS (4 * FERRY_SECOND)

/* The links of a chain beyond the first few are followed but not shown. */
enum { MOST_CHAINS = 8, SHOWN_LINKS = 4, MOST_LINKS = 1024 };

struct wait_chain {
    ferry_comm *comm;
    const struct ferry_snapshot *snapshot;
    FILE *out;
    uint64_t deadline;
    int chain[MOST_LINKS];
    int length;
};

/* FERRY_AGAIN once the time is up. */
static int ask(const struct wait_chain *wait_chain, const struct ferry_rank_wait *wait, int asker,
               struct ferry_wait_status *wait_status)
{
    ferry_comm *comm = wait_chain->comm;
    const uint32_t channel = asker == comm->rank ? wait->peers_channel : 0;
    const uint64_t deadline = ferry_deadline(ANSWER_NS);
    const struct ferry_request request = {.kind = FERRY_REQUEST_WAIT_STATUS,
                                          .data = &channel,
                                          .bytes = sizeof(channel),
                                          .reply = wait_status,
                                          .reply_bytes = sizeof(*wait_status)};
    if (wait->peer == comm->rank) {
        *wait_status = ferry_snapshot_wait_status(comm, wait_chain->snapshot, asker, channel);
        return FERRY_OK;
    }
    if (deadline > wait_chain->deadline || atomic_load(&comm->observers->stops))
        return FERRY_AGAIN;
    return ferry_peer_is_present(comm, wait->peer)
               ? ferry_oob_request_unlisted(comm->oob, wait->peer, &request, deadline)
               : FERRY_ERR_PEER_GONE;
}

static int place_in_chain(const struct wait_chain *wait_chain, int rank)
{
    int place = 0;
    while (place < wait_chain->length && wait_chain->chain[place] != rank)
        place++;
    return place;
}

static void say_other_end(FILE *out, int rank, const struct ferry_wait_status *wait_status)
{
    if (!wait_status->has_channel)
        return;
    fprintf(out, "    rank %d's end: ", rank);
    if (wait_status->has_opened)
        ferry_say_traffic(out, &wait_status->channel);
    else
        fputs("not opened", out);
    fputc('\n', out);
}

/* The host's name of an added peer that is being dropped may be changing. */
static void blame(const struct wait_chain *wait_chain, int rank, const struct ferry_wait_status *wait_status)
{
    fprintf(wait_chain->out, "    => look at rank %d", rank);
    if (!ferry_is_added_peer(wait_chain->comm, rank))
        fprintf(wait_chain->out, " on %.63s", wait_chain->comm->peer_infos[rank].info.host);
    if (wait_status)
        fprintf(wait_chain->out, ", process %d", wait_status->process);
    fputs(": ", wait_chain->out);
}

static void say_silence(const struct wait_chain *wait_chain, int rank, int status)
{
    blame(wait_chain, rank, NULL);
    fputs(status == FERRY_ERR_PEER_GONE ? "it has exited"
          : status == FERRY_ERR_TIMEOUT ? "it does not answer, so it is stopped or cut off"
          : status == FERRY_AGAIN       ? "there was no time to ask it"
                                        : ferry_last_error(),
          wait_chain->out);
}

static void say_group(const struct wait_chain *wait_chain, int first)
{
    const int size = wait_chain->length - first;
    if (size == 1) {
        fprintf(wait_chain->out, "    => rank %d waits for itself", wait_chain->chain[first]);
        return;
    }
    fprintf(wait_chain->out,
            "    => a deadlock, if it lasts: %d ranks wait for each other in a circle:", size);
    for (int i = 0; i < size && i < 4 * SHOWN_LINKS; i++)
        fprintf(wait_chain->out, " %d", wait_chain->chain[first + i]);
}

/* Returns false, having written nothing, if the chain goes on. */
static bool conclude(const struct wait_chain *wait_chain, int rank,
                     const struct ferry_wait_status *wait_status)
{
    const ferry_comm *comm = wait_chain->comm;
    const bool is_sound = ferry_condition_is_sound(&wait_status->condition);
    const bool waits = wait_status->wait.kind != FERRY_AWAITS_NOTHING;
    const bool leaves_job = ferry_is_added_peer(comm, rank) || wait_status->waits_for_added_peer ||
                            wait_status->wait.peer < 0 || wait_status->wait.peer >= comm->size;
    const int place = place_in_chain(wait_chain, rank);
    if (is_sound && place < wait_chain->length) {
        say_group(wait_chain, place);
        return true;
    }
    if (is_sound && waits && !leaves_job && wait_chain->length < MOST_LINKS)
        return false;
    blame(wait_chain, rank, wait_status);
    if (!is_sound || (!waits && wait_status->condition.full_ms > 0))
        ferry_say_condition(wait_chain->out, &wait_status->condition);
    else
        fputs(waits ? "it waits too, as its own report shows"
                    : "it waits for nothing here, so it is busy or stuck elsewhere",
              wait_chain->out);
    return true;
}

static void follow(struct wait_chain *wait_chain, struct ferry_rank_wait wait)
{
    FILE *out = wait_chain->out;
    wait_chain->chain[0] = wait_chain->comm->rank;
    for (wait_chain->length = 1;; wait_chain->length++) {
        struct ferry_wait_status wait_status;
        const int status = ask(wait_chain, &wait, wait_chain->chain[wait_chain->length - 1], &wait_status);
        if (status != FERRY_OK) {
            say_silence(wait_chain, wait.peer, status);
            break;
        }
        say_other_end(out, wait.peer, &wait_status);
        if (conclude(wait_chain, wait.peer, &wait_status))
            break;
        if (wait_chain->length <= SHOWN_LINKS) {
            fprintf(out, "    rank %d ", wait.peer);
            ferry_say_wait(out, &wait_status.wait);
            fputc('\n', out);
        } else if (wait_chain->length == SHOWN_LINKS + 1) {
            fputs("    and so on\n", out);
        }
        wait_chain->chain[wait_chain->length] = wait.peer;
        wait = wait_status.wait;
    }
    fputc('\n', out);
}

static bool is_first_for_its_peer(const struct ferry_snapshot *snapshot, size_t index)
{
    for (size_t i = 0; i < index; i++)
        if (snapshot->waits[i].peer == snapshot->waits[index].peer)
            return false;
    return true;
}

void ferry_inquire(ferry_comm *comm, const struct ferry_snapshot *snapshot, FILE *out)
{
    struct wait_chain wait_chain = {
        .comm = comm, .snapshot = snapshot, .out = out, .deadline = ferry_deadline(WAIT_CHAIN_NS)};
    size_t chains = 0;
    for (size_t i = 0; i < snapshot->wait_count && chains < MOST_CHAINS; i++) {
        if (!is_first_for_its_peer(snapshot, i))
            continue;
        fprintf(out, "  rank %d ", comm->rank);
        ferry_say_wait(out, &snapshot->waits[i]);
        fputc('\n', out);
        follow(&wait_chain, snapshot->waits[i]);
        chains++;
    }
    if (chains < snapshot->wait_count)
        fprintf(out, "  other waits of rank %d: %zu\n", comm->rank, snapshot->wait_count - chains);
    if (chains == 0 && !snapshot->condition.is_proxy_blocked)
        fprintf(out, "  rank %d waits for nobody\n", comm->rank);
}
