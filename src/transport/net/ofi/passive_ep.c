#include "transport/net/ofi/passive_ep.h"

#include <stdlib.h>

/* For the lane's first parcel, which may need a connection; and for its farewell. */
#define GREETING_NS (5 * FERRY_SECOND)
#define FAREWELL_NS FERRY_SECOND
#define FAREWELL_POLL_NS (100 * FERRY_US)

/* What a process had sent before it exited arrives within this time, and is taken in within these polls. */
#define STRAGGLING_NS (50 * FERRY_MS)
enum { LAST_POLLS = 1024 };

struct ferry_ofi_passive_ep {
    struct ferry_ofi_mailbox mailbox; /* first, so that it leads back here */
    struct ferry_progress_cb callback;
    struct ferry_ofi_iface *iface;
    struct ferry_ofi_peer *peer;
    struct ferry_token lane;
    uint64_t alert_until;

    /* The answer to the latest parcel of each slot, which is repeated if that comes again. */
    struct ferry_ofi_letter answers[FERRY_OFI_SLOTS];
    unsigned unsent; /* a bit for each */

    bool is_dismissed, has_told;
    atomic_bool is_quiet;
};

static bool send_letter(struct ferry_ofi_passive_ep *passive_ep, struct ferry_ofi_letter letter)
{
    letter.to = passive_ep->lane;
    return atomic_load_explicit(&passive_ep->peer->lost_ns, memory_order_relaxed) != 0 ||
           ferry_ofi_mail_letter(&passive_ep->iface->office, passive_ep->peer->handle, letter);
}

/* Returns whether all have gone. */
static bool send_answers(struct ferry_ofi_passive_ep *passive_ep)
{
    while (passive_ep->unsent != 0 &&
           send_letter(passive_ep, passive_ep->answers[__builtin_ctz(passive_ep->unsent)]))
        passive_ep->unsent &= passive_ep->unsent - 1;
    return passive_ep->unsent == 0;
}

static bool serve(struct ferry_progress_cb *callback,
                  bool *moved) /* NOLINT(readability-non-const-parameter) */
{
    struct ferry_ofi_passive_ep *passive_ep =
        FERRY_CONTAINER_OF(callback, struct ferry_ofi_passive_ep, callback);
    (void)moved;
    if (passive_ep->is_dismissed && !passive_ep->has_told)
        passive_ep->has_told =
            send_letter(passive_ep, (struct ferry_ofi_letter){.kind = FERRY_OFI_DISMISSAL});
    return !send_answers(passive_ep) || passive_ep->is_dismissed || !ferry_expired(passive_ep->alert_until);
}

/* ---- Parcels ---- */

static bool read_word(struct ferry_directory *directory, const struct ferry_ofi_message *message,
                      uint64_t *word)
{
    const struct ferry_grant *grant = ferry_directory_find(directory, message->words_key, FERRY_GRANT);
    const char *from = ferry_grant_reach(grant, message->letter.word, sizeof(*word), false);
    if (!from || !ferry_is_word(from, sizeof(*word)))
        return false;
    *word = __atomic_load_n((const uint64_t *)from, __ATOMIC_ACQUIRE); /* [word] */
    return true;
}

static struct ferry_ofi_letter carry_out(struct ferry_directory *directory,
                                         const struct ferry_ofi_message *message, size_t item_bytes)
{
    uint64_t word = 0;
    const bool is_sound = (item_bytes == 0 || ferry_parcel_unpack(directory, message->items, item_bytes)) &&
                          (message->letter.word == 0 || read_word(directory, message, &word));
    return (struct ferry_ofi_letter){.serial = message->letter.serial,
                                     .kind = is_sound ? FERRY_OFI_RECEIPT : FERRY_OFI_REFUSAL,
                                     .word = word};
}

static bool receive(struct ferry_ofi_mailbox *mailbox, const struct ferry_ofi_message *message, size_t bytes)
{
    struct ferry_ofi_passive_ep *passive_ep = (struct ferry_ofi_passive_ep *)mailbox;
    const struct ferry_ofi_letter *letter = &message->letter;
    const unsigned slot = letter->serial % FERRY_OFI_SLOTS;
    struct ferry_ofi_letter *answer = &passive_ep->answers[slot];
    atomic_store_explicit(&passive_ep->peer->is_silent, false, memory_order_relaxed);
    if (letter->kind == FERRY_OFI_FAREWELL) {
        atomic_store(&passive_ep->is_quiet, true);
        return true;
    }
    if (letter->kind != FERRY_OFI_PARCEL || letter->serial == 0 ||
        bytes < offsetof(struct ferry_ofi_message, items))
        return false;
    if (passive_ep->is_dismissed || atomic_load_explicit(&passive_ep->is_quiet, memory_order_relaxed) ||
        letter->serial < answer->serial)
        return true;
    if (letter->serial > answer->serial)
        *answer = carry_out(&passive_ep->iface->office.directory, message,
                            bytes - offsetof(struct ferry_ofi_message, items));
    passive_ep->alert_until = 0;
    passive_ep->unsent |= 1U << slot;
    if (!send_answers(passive_ep))
        ferry_progress_activate(&passive_ep->iface->worker, &passive_ep->callback);
    return answer->kind == FERRY_OFI_RECEIPT;
}

/* ---- Beginning and end ---- */

struct opening {
    struct ferry_ofi_passive_ep *passive_ep;
    int rank;
    const struct ferry_ofi_address *address;
};

static int begin(void *argument)
{
    const struct opening *opening = argument;
    struct ferry_ofi_passive_ep *passive_ep = opening->passive_ep;
    struct ferry_ofi_iface *iface = passive_ep->iface;
    int status = ferry_ofi_mailbox_open(&iface->office, &passive_ep->mailbox, receive);
    if (status == FERRY_OK)
        status = ferry_ofi_peer_hold(iface, opening->rank, opening->address, &passive_ep->peer);
    if (status == FERRY_OK)
        ferry_progress_activate(&iface->worker, &passive_ep->callback);
    else
        ferry_directory_unlist(&iface->office.directory, &passive_ep->mailbox.addressee);
    return status;
}

int ferry_ofi_passive_ep_create(struct ferry_ofi_iface *iface, int rank,
                                const struct ferry_ofi_address *address, struct ferry_token lane,
                                struct ferry_token *own, struct ferry_ofi_passive_ep **passive_ep)
{
    struct ferry_ofi_passive_ep *made = malloc(sizeof(*made));
    if (!made)
        return ferry_fail_memory("a connection");
    *made = (struct ferry_ofi_passive_ep){
        .callback.serve = serve, .iface = iface, .lane = lane, .alert_until = ferry_deadline(GREETING_NS)};
    const int status = ferry_progress_call(&iface->worker, begin, &(struct opening){made, rank, address});
    if (status != FERRY_OK) {
        free(made);
        return status;
    }
    *own = made->mailbox.addressee.key;
    *passive_ep = made;
    return FERRY_OK;
}

static int dismiss(void *argument)
{
    struct ferry_ofi_passive_ep *passive_ep = argument;
    if (!passive_ep->iface->endpoint.handle)
        atomic_store(&passive_ep->is_quiet, true);
    passive_ep->is_dismissed = !atomic_load(&passive_ep->is_quiet);
    ferry_progress_activate(&passive_ep->iface->worker, &passive_ep->callback);
    return FERRY_OK;
}

static void await_farewell(struct ferry_ofi_passive_ep *passive_ep)
{
    const uint64_t deadline = ferry_deadline(FAREWELL_NS);
    struct ferry_ofi_peer *peer = passive_ep->peer;
    while (!atomic_load(&passive_ep->is_quiet) && !atomic_load(&peer->is_silent)) {
        const uint64_t lost_ns = atomic_load(&peer->lost_ns);
        if (lost_ns != 0 && ferry_expired(lost_ns + STRAGGLING_NS))
            return;
        if (ferry_expired(deadline))
            atomic_store(&peer->is_silent, true);
        ferry_sleep(FAREWELL_POLL_NS);
    }
}

static int end(void *argument)
{
    struct ferry_ofi_passive_ep *passive_ep = argument;
    struct ferry_ofi_iface *iface = passive_ep->iface;
    for (int i = 0; i < LAST_POLLS && passive_ep->is_dismissed && !atomic_load(&passive_ep->is_quiet); i++)
        iface->worker.ops->progress(&iface->worker);
    ferry_progress_remove(&iface->worker, &passive_ep->callback);
    ferry_directory_unlist(&iface->office.directory, &passive_ep->mailbox.addressee);
    ferry_ofi_peer_release(iface, passive_ep->peer);
    return FERRY_OK;
}

void ferry_ofi_passive_ep_destroy(struct ferry_ofi_passive_ep *passive_ep, bool by_force)
{
    if (by_force) {
        ferry_progress_call(&passive_ep->iface->worker, dismiss, passive_ep);
        await_farewell(passive_ep);
    }
    ferry_progress_call(&passive_ep->iface->worker, end, passive_ep);
    free(passive_ep);
}
