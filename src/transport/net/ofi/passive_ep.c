#include "transport/net/ofi/passive_ep.h"

#include <stdlib.h>

/* For the lane's first parcel, which may need a connection; and for its farewell. */
#define GREETING_NS (5 * FERRY_SECOND)
#define FAREWELL_NS FERRY_SECOND
#define FAREWELL_POLL_NS (100 * FERRY_US)

/* What a process had sent before it exited arrives within this time, and is taken in within these polls. */
#define STRAGGLING_NS (50 * FERRY_MS)
enum { LAST_POLLS = 1024 };

struct ferry_ofi_acceptor {
    struct ferry_ofi_mailbox mailbox; /* first, so that it leads back here */
    struct ferry_task task;
    struct ferry_ofi_rail *rail;
    struct ferry_ofi_peer *peer;
    struct ferry_token lane;
    uint64_t alert_until;

    /* The answer to the latest parcel of each slot, which is repeated if that comes again. */
    struct ferry_ofi_letter answers[FERRY_OFI_SLOTS];
    unsigned unsent; /* a bit for each */

    bool is_dismissed, has_told;
    atomic_bool is_quiet;
};

static bool send_letter(struct ferry_ofi_acceptor *acceptor, struct ferry_ofi_letter letter)
{
    letter.to = acceptor->lane;
    return atomic_load_explicit(&acceptor->peer->lost_ns, memory_order_relaxed) != 0 ||
           ferry_ofi_mail_letter(&acceptor->rail->office, acceptor->peer->handle, letter);
}

/* Returns whether all have gone. */
static bool send_answers(struct ferry_ofi_acceptor *acceptor)
{
    while (acceptor->unsent != 0 && send_letter(acceptor, acceptor->answers[__builtin_ctz(acceptor->unsent)]))
        acceptor->unsent &= acceptor->unsent - 1;
    return acceptor->unsent == 0;
}

static bool serve(struct ferry_task *task, bool *moved) /* NOLINT(readability-non-const-parameter) */
{
    struct ferry_ofi_acceptor *acceptor = FERRY_OWNER(task, struct ferry_ofi_acceptor, task);
    (void)moved;
    if (acceptor->is_dismissed && !acceptor->has_told)
        acceptor->has_told = send_letter(acceptor, (struct ferry_ofi_letter){.kind = FERRY_OFI_DISMISSAL});
    return !send_answers(acceptor) || acceptor->is_dismissed || !ferry_expired(acceptor->alert_until);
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
    struct ferry_ofi_acceptor *acceptor = (struct ferry_ofi_acceptor *)mailbox;
    const struct ferry_ofi_letter *letter = &message->letter;
    const unsigned slot = letter->serial % FERRY_OFI_SLOTS;
    struct ferry_ofi_letter *answer = &acceptor->answers[slot];
    atomic_store_explicit(&acceptor->peer->is_silent, false, memory_order_relaxed);
    if (letter->kind == FERRY_OFI_FAREWELL) {
        atomic_store(&acceptor->is_quiet, true);
        return true;
    }
    if (letter->kind != FERRY_OFI_PARCEL || letter->serial == 0 ||
        bytes < offsetof(struct ferry_ofi_message, items))
        return false;
    if (acceptor->is_dismissed || atomic_load_explicit(&acceptor->is_quiet, memory_order_relaxed) ||
        letter->serial < answer->serial)
        return true;
    if (letter->serial > answer->serial)
        *answer = carry_out(&acceptor->rail->office.directory, message,
                            bytes - offsetof(struct ferry_ofi_message, items));
    acceptor->alert_until = 0;
    acceptor->unsent |= 1U << slot;
    if (!send_answers(acceptor))
        ferry_worker_take_up(&acceptor->rail->worker, &acceptor->task);
    return answer->kind == FERRY_OFI_RECEIPT;
}

/* ---- Beginning and end ---- */

struct opening {
    struct ferry_ofi_acceptor *acceptor;
    int rank;
    const struct ferry_ofi_address *address;
};

static int begin(void *argument)
{
    const struct opening *opening = argument;
    struct ferry_ofi_acceptor *acceptor = opening->acceptor;
    struct ferry_ofi_rail *rail = acceptor->rail;
    int status = ferry_ofi_mailbox_open(&rail->office, &acceptor->mailbox, receive);
    if (status == FERRY_OK)
        status = ferry_ofi_peer_hold(rail, opening->rank, opening->address, &acceptor->peer);
    if (status == FERRY_OK)
        ferry_worker_take_up(&rail->worker, &acceptor->task);
    else
        ferry_directory_unlist(&rail->office.directory, &acceptor->mailbox.addressee);
    return status;
}

int ferry_ofi_acceptor_create(struct ferry_ofi_rail *rail, int rank, const struct ferry_ofi_address *address,
                              struct ferry_token lane, struct ferry_token *own,
                              struct ferry_ofi_acceptor **acceptor)
{
    struct ferry_ofi_acceptor *made = malloc(sizeof(*made));
    if (!made)
        return ferry_fail_memory("a connection");
    *made = (struct ferry_ofi_acceptor){
        .task.serve = serve, .rail = rail, .lane = lane, .alert_until = ferry_deadline(GREETING_NS)};
    const int status = ferry_worker_call(&rail->worker, begin, &(struct opening){made, rank, address});
    if (status != FERRY_OK) {
        free(made);
        return status;
    }
    *own = made->mailbox.addressee.key;
    *acceptor = made;
    return FERRY_OK;
}

static int dismiss(void *argument)
{
    struct ferry_ofi_acceptor *acceptor = argument;
    if (!acceptor->rail->endpoint.handle)
        atomic_store(&acceptor->is_quiet, true);
    acceptor->is_dismissed = !atomic_load(&acceptor->is_quiet);
    ferry_worker_take_up(&acceptor->rail->worker, &acceptor->task);
    return FERRY_OK;
}

static void await_farewell(struct ferry_ofi_acceptor *acceptor)
{
    const uint64_t deadline = ferry_deadline(FAREWELL_NS);
    struct ferry_ofi_peer *peer = acceptor->peer;
    while (!atomic_load(&acceptor->is_quiet) && !atomic_load(&peer->is_silent)) {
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
    struct ferry_ofi_acceptor *acceptor = argument;
    struct ferry_ofi_rail *rail = acceptor->rail;
    for (int i = 0; i < LAST_POLLS && acceptor->is_dismissed && !atomic_load(&acceptor->is_quiet); i++)
        rail->worker.calls->progress(&rail->worker);
    ferry_worker_drop(&rail->worker, &acceptor->task);
    ferry_directory_unlist(&rail->office.directory, &acceptor->mailbox.addressee);
    ferry_ofi_peer_release(rail, acceptor->peer);
    return FERRY_OK;
}

void ferry_ofi_acceptor_destroy(struct ferry_ofi_acceptor *acceptor, bool by_force)
{
    if (by_force) {
        ferry_worker_call(&acceptor->rail->worker, dismiss, acceptor);
        await_farewell(acceptor);
    }
    ferry_worker_call(&acceptor->rail->worker, end, acceptor);
    free(acceptor);
}
