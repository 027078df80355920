/* Asking from rank to rank who waits for whom, until the one that holds them up. */
#include "core/observe/snapshot.h"

#define ANSWER_NS FERRY_SECOND
#define WAIT_CHAIN_NS (4 * FERRY_SECOND)

/* The links of a chain beyond the first few are followed but not shown. */
enum { MOST_CHAINS = 8, SHOWN_LINKS = 4, MOST_LINKS = 1024 };

struct chain {
    ferry_comm *comm;
    const struct ferry_snapshot *snapshot;
    FILE *out;
    uint64_t deadline;
    int ranks[MOST_LINKS];
    int length;
};

/* FERRY_AGAIN once the time is up. */
static int ask(const struct chain *chain, const struct ferry_rank_wait *wait, int asker,
               struct ferry_wait_status *theirs)
{
    ferry_comm *comm = chain->comm;
    const uint32_t channel = asker == comm->rank ? wait->peers_channel : 0;
    const uint64_t deadline = ferry_deadline(ANSWER_NS);
    const struct ferry_request request = {.kind = FERRY_REQUEST_WAIT_STATUS,
                                          .data = &channel,
                                          .bytes = sizeof(channel),
                                          .reply = theirs,
                                          .reply_bytes = sizeof(*theirs),
                                          .is_unlisted = true};
    if (wait->peer == comm->rank) {
        *theirs = ferry_snapshot_wait_status(comm, chain->snapshot, asker, channel);
        return FERRY_OK;
    }
    if (deadline > chain->deadline || atomic_load(&comm->observers->stops))
        return FERRY_AGAIN;
    return ferry_peer_is_present(comm, wait->peer)
               ? ferry_oob_request(comm->oob, wait->peer, &request, deadline)
               : FERRY_ERR_PEER_GONE;
}

static int place_in_chain(const struct chain *chain, int rank)
{
    int place = 0;
    while (place < chain->length && chain->ranks[place] != rank)
        place++;
    return place;
}

static void print_other_end(FILE *out, int rank, const struct ferry_wait_status *theirs)
{
    if (!theirs->has_channel)
        return;
    fprintf(out, "    rank %d's end: ", rank);
    if (theirs->has_opened)
        ferry_print_traffic(out, &theirs->channel);
    else
        fputs("not opened", out);
    fputc('\n', out);
}

/* The host's name of an added peer that is being dropped may be changing. */
static void print_suspect(const struct chain *chain, int rank, const struct ferry_wait_status *theirs)
{
    fprintf(chain->out, "    => look at rank %d", rank);
    if (!ferry_is_added_peer(chain->comm, rank))
        fprintf(chain->out, " on %.63s", chain->comm->peer_infos[rank].info.host);
    if (theirs)
        fprintf(chain->out, ", process %d", theirs->process);
    fputs(": ", chain->out);
}

static void print_silence(const struct chain *chain, int rank, int status)
{
    print_suspect(chain, rank, NULL);
    fputs(status == FERRY_ERR_PEER_GONE ? "it has exited"
          : status == FERRY_ERR_TIMEOUT ? "it does not answer, so it is stopped or cut off"
          : status == FERRY_AGAIN       ? "there was no time to ask it"
                                        : ferry_last_error(),
          chain->out);
}

static void print_cycle(const struct chain *chain, int first)
{
    const int size = chain->length - first;
    if (size == 1) {
        fprintf(chain->out, "    => rank %d waits for itself", chain->ranks[first]);
        return;
    }
    fprintf(chain->out, "    => a deadlock, if it lasts: %d ranks wait for each other in a circle:", size);
    for (int i = 0; i < size && i < 4 * SHOWN_LINKS; i++)
        fprintf(chain->out, " %d", chain->ranks[first + i]);
}

/* Returns false, having written nothing, if the chain goes on. */
static bool conclude(const struct chain *chain, int rank, const struct ferry_wait_status *theirs)
{
    const ferry_comm *comm = chain->comm;
    const bool is_healthy = ferry_rank_is_healthy(&theirs->health);
    const bool waits = theirs->wait.kind != FERRY_AWAITS_NOTHING;
    const bool leaves_job = ferry_is_added_peer(comm, rank) || theirs->waits_for_added_peer ||
                            theirs->wait.peer < 0 || theirs->wait.peer >= comm->size;
    const int place = place_in_chain(chain, rank);
    if (is_healthy && place < chain->length) {
        print_cycle(chain, place);
        return true;
    }
    if (is_healthy && waits && !leaves_job && chain->length < MOST_LINKS)
        return false;
    print_suspect(chain, rank, theirs);
    if (!is_healthy || (!waits && theirs->health.full_ms > 0))
        ferry_print_health(chain->out, &theirs->health);
    else
        fputs(waits ? "it waits too, as its own report shows"
                    : "it waits for nothing here, so it is busy or stuck elsewhere",
              chain->out);
    return true;
}

static void follow(struct chain *chain, struct ferry_rank_wait wait)
{
    FILE *out = chain->out;
    chain->ranks[0] = chain->comm->rank;
    for (chain->length = 1;; chain->length++) {
        struct ferry_wait_status theirs;
        const int status = ask(chain, &wait, chain->ranks[chain->length - 1], &theirs);
        if (status != FERRY_OK) {
            print_silence(chain, wait.peer, status);
            break;
        }
        print_other_end(out, wait.peer, &theirs);
        if (conclude(chain, wait.peer, &theirs))
            break;
        if (chain->length <= SHOWN_LINKS) {
            fprintf(out, "    rank %d ", wait.peer);
            ferry_print_wait(out, &theirs.wait);
            fputc('\n', out);
        } else if (chain->length == SHOWN_LINKS + 1) {
            fputs("    and so on\n", out);
        }
        chain->ranks[chain->length] = wait.peer;
        wait = theirs.wait;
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

void ferry_print_wait_chains(ferry_comm *comm, const struct ferry_snapshot *snapshot, FILE *out)
{
    struct chain chain = {
        .comm = comm, .snapshot = snapshot, .out = out, .deadline = ferry_deadline(WAIT_CHAIN_NS)};
    size_t chains = 0;
    for (size_t i = 0; i < snapshot->wait_count && chains < MOST_CHAINS; i++) {
        if (!is_first_for_its_peer(snapshot, i))
            continue;
        fprintf(out, "  rank %d ", comm->rank);
        ferry_print_wait(out, &snapshot->waits[i]);
        fputc('\n', out);
        follow(&chain, snapshot->waits[i]);
        chains++;
    }
    if (chains < snapshot->wait_count)
        fprintf(out, "  other waits of rank %d: %zu\n", comm->rank, snapshot->wait_count - chains);
    if (chains == 0 && !snapshot->health.is_proxy_blocked)
        fprintf(out, "  rank %d waits for nobody\n", comm->rank);
}
