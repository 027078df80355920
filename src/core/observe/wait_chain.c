#include "core/observe/wait_chain.h"

#include "core/comm/added_peers.h"
#include "core/observe/format.h"

#define ANSWER_NS FERRY_SECOND
#define INQUIRY_NS (4 * FERRY_SECOND)

/* The links of a chain beyond the first few are followed but not shown. */
enum { MOST_CHAINS = 8, SHOWN_LINKS = 4, MOST_LINKS = 1024 };

struct inquiry {
    ferry_comm *comm;
    const struct ferry_survey *survey;
    FILE *out;
    uint64_t deadline;
    int chain[MOST_LINKS];
    int length;
};

/* FERRY_AGAIN once the time is up. */
static int ask(const struct inquiry *inquiry, const struct ferry_rank_wait *wait, int asker,
               struct ferry_plight *plight)
{
    ferry_comm *comm = inquiry->comm;
    const uint32_t channel = asker == comm->rank ? wait->peers_channel : 0;
    const uint64_t deadline = ferry_deadline(ANSWER_NS);
    const struct ferry_request request = {.kind = FERRY_REQUEST_PLIGHT,
                                          .data = &channel,
                                          .bytes = sizeof(channel),
                                          .reply = plight,
                                          .reply_bytes = sizeof(*plight)};
    if (wait->peer == comm->rank) {
        *plight = ferry_survey_plight(comm, inquiry->survey, asker, channel);
        return FERRY_OK;
    }
    if (deadline > inquiry->deadline || atomic_load(&comm->observers.stops))
        return FERRY_AGAIN;
    return ferry_peer_is_present(comm, wait->peer)
               ? ferry_mesh_inquire(comm->mesh, wait->peer, &request, deadline)
               : FERRY_ERR_PEER_GONE;
}

static int place_in_chain(const struct inquiry *inquiry, int rank)
{
    int place = 0;
    while (place < inquiry->length && inquiry->chain[place] != rank)
        place++;
    return place;
}

static void say_other_end(FILE *out, int rank, const struct ferry_plight *plight)
{
    if (!plight->has_channel)
        return;
    fprintf(out, "    rank %d's end: ", rank);
    if (plight->has_opened)
        ferry_say_traffic(out, &plight->channel);
    else
        fputs("not opened", out);
    fputc('\n', out);
}

/* The host's name of a guest that is being dropped may be changing. */
static void blame(const struct inquiry *inquiry, int rank, const struct ferry_plight *plight)
{
    fprintf(inquiry->out, "    => look at rank %d", rank);
    if (!ferry_is_guest(inquiry->comm, rank))
        fprintf(inquiry->out, " on %.63s", inquiry->comm->members[rank].info.host);
    if (plight)
        fprintf(inquiry->out, ", process %d", plight->process);
    fputs(": ", inquiry->out);
}

static void say_silence(const struct inquiry *inquiry, int rank, int status)
{
    blame(inquiry, rank, NULL);
    fputs(status == FERRY_ERR_PEER_GONE ? "it has exited"
          : status == FERRY_ERR_TIMEOUT ? "it does not answer, so it is stopped or cut off"
          : status == FERRY_AGAIN       ? "there was no time to ask it"
                                        : ferry_last_error(),
          inquiry->out);
}

static void say_circle(const struct inquiry *inquiry, int first)
{
    const int size = inquiry->length - first;
    if (size == 1) {
        fprintf(inquiry->out, "    => rank %d waits for itself", inquiry->chain[first]);
        return;
    }
    fprintf(inquiry->out, "    => a deadlock, if it lasts: %d ranks wait for each other in a circle:", size);
    for (int i = 0; i < size && i < 4 * SHOWN_LINKS; i++)
        fprintf(inquiry->out, " %d", inquiry->chain[first + i]);
}

/* Returns false, having written nothing, if the chain goes on. */
static bool conclude(const struct inquiry *inquiry, int rank, const struct ferry_plight *plight)
{
    const ferry_comm *comm = inquiry->comm;
    const bool is_sound = ferry_condition_is_sound(&plight->condition);
    const bool waits = plight->wait.kind != FERRY_AWAITS_NOTHING;
    const bool leaves_job = ferry_is_guest(comm, rank) || plight->waits_for_guest || plight->wait.peer < 0 ||
                            plight->wait.peer >= comm->size;
    const int place = place_in_chain(inquiry, rank);
    if (is_sound && place < inquiry->length) {
        say_circle(inquiry, place);
        return true;
    }
    if (is_sound && waits && !leaves_job && inquiry->length < MOST_LINKS)
        return false;
    blame(inquiry, rank, plight);
    if (!is_sound || (!waits && plight->condition.full_ms > 0))
        ferry_say_condition(inquiry->out, &plight->condition);
    else
        fputs(waits ? "it waits too, as its own report shows"
                    : "it waits for nothing here, so it is busy or stuck elsewhere",
              inquiry->out);
    return true;
}

static void follow(struct inquiry *inquiry, struct ferry_rank_wait wait)
{
    FILE *out = inquiry->out;
    inquiry->chain[0] = inquiry->comm->rank;
    for (inquiry->length = 1;; inquiry->length++) {
        struct ferry_plight plight;
        const int status = ask(inquiry, &wait, inquiry->chain[inquiry->length - 1], &plight);
        if (status != FERRY_OK) {
            say_silence(inquiry, wait.peer, status);
            break;
        }
        say_other_end(out, wait.peer, &plight);
        if (conclude(inquiry, wait.peer, &plight))
            break;
        if (inquiry->length <= SHOWN_LINKS) {
            fprintf(out, "    rank %d ", wait.peer);
            ferry_say_wait(out, &plight.wait);
            fputc('\n', out);
        } else if (inquiry->length == SHOWN_LINKS + 1) {
            fputs("    and so on\n", out);
        }
        inquiry->chain[inquiry->length] = wait.peer;
        wait = plight.wait;
    }
    fputc('\n', out);
}

static bool is_first_for_its_peer(const struct ferry_survey *survey, size_t index)
{
    for (size_t i = 0; i < index; i++)
        if (survey->waits[i].peer == survey->waits[index].peer)
            return false;
    return true;
}

void ferry_inquire(ferry_comm *comm, const struct ferry_survey *survey, FILE *out)
{
    struct inquiry inquiry = {
        .comm = comm, .survey = survey, .out = out, .deadline = ferry_deadline(INQUIRY_NS)};
    size_t chains = 0;
    for (size_t i = 0; i < survey->wait_count && chains < MOST_CHAINS; i++) {
        if (!is_first_for_its_peer(survey, i))
            continue;
        fprintf(out, "  rank %d ", comm->rank);
        ferry_say_wait(out, &survey->waits[i]);
        fputc('\n', out);
        follow(&inquiry, survey->waits[i]);
        chains++;
    }
    if (chains < survey->wait_count)
        fprintf(out, "  other waits of rank %d: %zu\n", comm->rank, survey->wait_count - chains);
    if (chains == 0 && !survey->condition.is_proxy_blocked)
        fprintf(out, "  rank %d waits for nobody\n", comm->rank);
}
