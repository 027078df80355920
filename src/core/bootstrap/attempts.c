#include "core/bootstrap/attempts.h"

#include "base/clock.h"
#include "base/interface.h"
#include "base/text.h"

#define FIRST_CONNECT_NS (250 * FERRY_MS)
#define LONGEST_CONNECT_NS (2 * FERRY_SECOND) /* an abort cannot interrupt it */
#define FIRST_ANSWER_NS (4 * FERRY_SECOND)    /* a rank listens a little before it answers */
#define PATIENCE_NS (10 * FERRY_SECOND)

enum { MOST_DOUBLINGS = 8 };

enum outcome { UNTRIED, SILENT, NOT_READY, REFUSED, STRANGER, UNREACHABLE, OWN };

/* With several addresses, the later ones get half of the time that is left. */
static uint64_t limit(uint64_t ns, int count, uint64_t deadline)
{
    const uint64_t now = ferry_now_ns();
    const uint64_t left_ns = deadline > now ? deadline - now : 0;
    return now + MIN(ns, count > 1 ? left_ns / 2 : left_ns);
}

uint64_t ferry_attempts_connect_deadline(const struct ferry_attempts *attempts, int count, uint64_t deadline)
{
    const uint64_t ns = count > 1 ? FIRST_CONNECT_NS << attempts->rounds : LONGEST_CONNECT_NS;
    return limit(MIN(ns, LONGEST_CONNECT_NS), count, deadline);
}

uint64_t ferry_attempts_answer_deadline(const struct ferry_attempts *attempts, int count, uint64_t deadline)
{
    /* The wait for a silent address must end when the patience with it does. */
    const uint64_t ns = FIRST_ANSWER_NS << (attempts->patient_until != 0 ? 0 : attempts->rounds);
    return count > 1 ? limit(ns, count, deadline) : deadline;
}

static bool is_own(const struct ferry_address_list *addresses, int index)
{
    const struct ferry_address address = ferry_address_list_at(addresses, index);
    char name[2] = "";
    return ferry_interface_of(&address, name, sizeof(name)) == FERRY_OK && name[0];
}

/* Nodes often have a private address in common. If they have all in common, the peer is on this node. */
static bool leads_back_here(const struct ferry_address_list *addresses, int index)
{
    const int count = ferry_address_list_count(addresses);
    if (count == 1 || !is_own(addresses, index))
        return false;
    for (int other = 0; other < count; other++)
        if (other != index && !is_own(addresses, other))
            return true;
    return false;
}

void ferry_attempts_note(struct ferry_attempts *attempts, const struct ferry_address_list *addresses,
                         int index, int status)
{
    const enum outcome outcome = status == FERRY_ERR_TIMEOUT     ? SILENT
                                 : status == FERRY_AGAIN         ? NOT_READY
                                 : status == FERRY_ERR_PEER_GONE ? REFUSED
                                 : status == FERRY_ERR_DENIED    ? STRANGER
                                                                 : UNREACHABLE;
    const bool is_misled = attempts->outcomes[index] == OWN ||
                           (outcome != SILENT && outcome != UNREACHABLE && leads_back_here(addresses, index));
    attempts->outcomes[index] = (uint8_t)(is_misled ? OWN : outcome);
}

int ferry_attempts_conclude(struct ferry_attempts *attempts, int count)
{
    bool has[OWN + 1] = {false};
    for (int index = 0; index < count; index++)
        has[attempts->outcomes[index]] = true;
    if (attempts->rounds < MOST_DOUBLINGS)
        attempts->rounds++;
    if (has[NOT_READY] || (!has[REFUSED] && !has[STRANGER])) {
        attempts->patient_until = 0;
        return has[NOT_READY] || has[SILENT] ? FERRY_AGAIN : FERRY_ERR_SYSTEM;
    }
    /* The silent address may be the peer's, on a busy network. Or it leads nowhere, and will never answer. */
    if (attempts->patient_until == 0)
        attempts->patient_until = ferry_deadline(PATIENCE_NS);
    if (has[SILENT] && !ferry_expired(attempts->patient_until))
        return FERRY_AGAIN;
    return has[STRANGER] ? FERRY_ERR_DENIED : FERRY_ERR_PEER_GONE;
}

struct ferry_attempts_text ferry_attempts_show(const struct ferry_attempts *attempts,
                                               const struct ferry_address_list *addresses)
{
    static const char *const words[] = {
        [UNTRIED] = "not tried",  [SILENT] = "no answer",       [NOT_READY] = "not ready",
        [REFUSED] = "refused",    [STRANGER] = "somebody else", [UNREACHABLE] = "unreachable",
        [OWN] = "this node's too"};
    struct ferry_attempts_text shown = {""};
    for (int index = 0; index < ferry_address_list_count(addresses); index++) {
        const struct ferry_address address = ferry_address_list_at(addresses, index);
        ferry_append(shown.text, sizeof(shown.text), "%s%s (%s)", index > 0 ? ", " : "",
                     ferry_address_show(&address).text, words[attempts->outcomes[index]]);
    }
    return shown;
}
