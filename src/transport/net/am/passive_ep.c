/* The target's end of a link: it applies the messages of one txq, and answers them. */
#include <stdlib.h>

#include "transport/net/am/internal.h"
#include "transport/net/am/packing.h"

/* A provider's connections need not wake the thread, so it polls this long for a txq's first message. */
#define FIRST_MESSAGE_NS (5 * FERRY_SECOND)

#define FIN_NS FERRY_SECOND
#define FIN_POLL_NS (100 * FERRY_US)

/* What a process sent before it exited arrives within this time, and is received within these polls. */
#define LAST_MESSAGES_NS (50 * FERRY_MS)
enum { LAST_POLLS = 1024 };

struct ferry_am_passive_ep {
    struct ferry_key_entry entry;
    struct ferry_progress_cb callback;
    struct ferry_am_ctx *ctx;
    struct ferry_am_ep
        *eps[FERRY_AM_PATHS]; /* messages use the first; the others are held for the poster's RMA */
    struct ferry_token txq_key;
    uint64_t polls_until;

    /* The latest batch at each place of the window. If it comes again, only its answer is repeated. */
    struct slot {
        uint64_t serial, value;
        unsigned applied; /* messages */
        bool is_answered, is_refused;
    } slots[FERRY_AM_WINDOW];
    unsigned unsent; /* a bit for each slot whose answer has yet to go */

    bool has_refused; /* anything so far */
    bool is_stopping, has_sent_stop;
    atomic_bool has_fin;
};

/* Returns false if it should be tried again. */
static bool reply(struct ferry_am_passive_ep *passive_ep, struct ferry_am_header header, char *payload,
                  uint64_t bytes)
{
    header.to = passive_ep->txq_key;
    return atomic_load_explicit(&passive_ep->eps[0]->lost_ns, memory_order_relaxed) != 0 ||
           ferry_am_ep_notify(passive_ep->eps[0], &header, payload, bytes);
}

/* Returns whether all have gone. */
static bool send_answers(struct ferry_am_passive_ep *passive_ep)
{
    for (; passive_ep->unsent != 0; passive_ep->unsent &= passive_ep->unsent - 1) {
        const struct slot *slot = &passive_ep->slots[__builtin_ctz(passive_ep->unsent)];
        const struct ferry_am_header answer = {.serial = slot->serial,
                                               .value = slot->value,
                                               .kind = slot->is_refused ? FERRY_AM_NAK : FERRY_AM_ACK};
        if (!reply(passive_ep, answer, NULL, 0))
            return false;
    }
    return true;
}

static bool serve(struct ferry_progress_cb *callback,
                  bool *moved) /* NOLINT(readability-non-const-parameter) */
{
    struct ferry_am_passive_ep *passive_ep =
        FERRY_CONTAINER_OF(callback, struct ferry_am_passive_ep, callback);
    (void)moved;
    if (passive_ep->is_stopping && !passive_ep->has_sent_stop)
        passive_ep->has_sent_stop =
            reply(passive_ep, (struct ferry_am_header){.kind = FERRY_AM_STOP}, NULL, 0);
    return !send_answers(passive_ep) || passive_ep->is_stopping || !ferry_expired(passive_ep->polls_until);
}

/* ---- Messages. What returns a bool says whether the message was well-formed and allowed. ---- */

static char *find_memory(struct ferry_am_ctx *ctx, const struct ferry_am_header *header, uint64_t bytes)
{
    return ferry_key_check(ferry_key_find(&ctx->keys, header->key, FERRY_KEY_MEMORY), header->address, bytes,
                           header->kind == FERRY_AM_PUT);
}

static bool read_word(struct ferry_am_ctx *ctx, const struct ferry_am_header *header, uint64_t *value)
{
    const char *from = find_memory(ctx, header, sizeof(*value));
    if (!from || !ferry_is_word(header->address, sizeof(*value)))
        return false;
    *value = __atomic_load_n((const uint64_t *)from, __ATOMIC_ACQUIRE); /* [word] */
    return true;
}

static bool answer_get(struct ferry_am_passive_ep *passive_ep, const struct ferry_am_header *get)
{
    struct ferry_am_header data = {
        .key = get->key, .serial = get->serial, .kind = FERRY_AM_DATA, .index = get->index};
    char *from = find_memory(passive_ep->ctx, get, get->bytes);
    const bool is_word = get->bytes == sizeof(data.value) && read_word(passive_ep->ctx, get, &data.value);
    if (from)
        reply(passive_ep, data, from, is_word ? 0 : get->bytes);
    return from != NULL;
}

static bool apply(struct ferry_am_ctx *ctx, const struct ferry_am_header *header, const void *payload,
                  size_t bytes, uint64_t *value)
{
    if (header->kind == FERRY_AM_PACKED)
        return ferry_unpack(&ctx->keys, payload, bytes) &&
               (header->address == 0 || read_word(ctx, header, value));
    char *to = find_memory(ctx, header, bytes);
    if (to && payload)
        ferry_copy_untorn(to, payload, bytes);
    return to != NULL;
}

/* On an ordered link, a signal may follow the data that was refused. */
static bool is_closed(const struct ferry_am_passive_ep *passive_ep)
{
    return passive_ep->is_stopping || atomic_load_explicit(&passive_ep->has_fin, memory_order_relaxed) ||
           !passive_ep->eps[0]->is_open ||
           (passive_ep->has_refused && passive_ep->ctx->iface->backend->is_ordered);
}

char *ferry_am_passive_ep_locate(struct ferry_am_passive_ep *passive_ep, const struct ferry_am_header *header,
                                 size_t bytes)
{
    const struct slot *slot = &passive_ep->slots[header->serial % FERRY_AM_WINDOW];
    const bool is_new =
        header->serial > slot->serial || (header->serial == slot->serial && !slot->is_answered);
    return header->serial != 0 && is_new && !is_closed(passive_ep)
               ? find_memory(passive_ep->ctx, header, bytes)
               : NULL;
}

bool ferry_am_passive_ep_receive(struct ferry_am_passive_ep *passive_ep, const struct ferry_am_header *header,
                                 const void *payload, size_t bytes)
{
    struct slot *slot = &passive_ep->slots[header->serial % FERRY_AM_WINDOW];
    const unsigned bit = 1U << header->serial % FERRY_AM_WINDOW;
    atomic_store_explicit(&passive_ep->eps[0]->is_silent, false, memory_order_relaxed);
    if (header->kind == FERRY_AM_FIN) {
        atomic_store(&passive_ep->has_fin, true);
        return true;
    }
    if (header->serial == 0 ||
        (header->kind != FERRY_AM_PACKED && ferry_am_is_connectionless(passive_ep->ctx)))
        return false;
    if (is_closed(passive_ep) || header->serial < slot->serial)
        return true;
    if (header->serial > slot->serial) {
        *slot = (struct slot){.serial = header->serial};
        passive_ep->unsent &= ~bit;
    }
    passive_ep->polls_until = 0;
    if (header->kind == FERRY_AM_GET) {
        if (bytes == 0 && answer_get(passive_ep, header))
            return true;
        slot->is_refused = true;
    } else if (!slot->is_answered) {
        slot->is_refused = !apply(passive_ep->ctx, header, payload, bytes, &slot->value);
        if (!slot->is_refused && ++slot->applied < header->count)
            return true;
    }
    slot->is_answered = true;
    passive_ep->has_refused |= slot->is_refused;
    passive_ep->unsent |= bit;
    if (!send_answers(passive_ep))
        ferry_progress_activate(&passive_ep->ctx->thread, &passive_ep->callback);
    return !slot->is_refused;
}

/* ---- Set-up and teardown ---- */

static void release(struct ferry_am_passive_ep *passive_ep)
{
    for (int path = 0; path < FERRY_AM_PATHS; path++)
        if (passive_ep->eps[path])
            ferry_am_ep_release(passive_ep->eps[path]);
    free(passive_ep);
}

struct beginning {
    struct ferry_am_passive_ep *passive_ep;
    struct ferry_blob *reply;
};

/* A connected endpoint's failure is not reported: the poster makes its own all the same, so that they pair.
 */
static int begin(void *argument)
{
    const struct beginning *beginning = argument;
    struct ferry_am_passive_ep *passive_ep = beginning->passive_ep;
    const struct ferry_am_backend *backend = passive_ep->ctx->iface->backend;
    if ((backend->listen || ferry_am_is_connectionless(passive_ep->ctx)) && !passive_ep->eps[0]->is_open)
        return ferry_error_raise(&passive_ep->eps[0]->failure);
    const int status = backend->listen ? backend->listen(passive_ep->eps[0], beginning->reply) : FERRY_OK;
    if (status != FERRY_OK)
        return status;
    if (ferry_am_is_connectionless(passive_ep->ctx)) {
        passive_ep->polls_until = ferry_deadline(FIRST_MESSAGE_NS);
        ferry_progress_activate(&passive_ep->ctx->thread, &passive_ep->callback);
    }
    ferry_key_insert(&passive_ep->ctx->keys, &passive_ep->entry);
    return FERRY_OK;
}

int ferry_am_passive_ep_create(struct ferry_am_iface *iface, int rank, const struct ferry_packed *addresses,
                               struct ferry_token txq_key, struct ferry_token *key, struct ferry_blob *reply,
                               void **passive_ep)
{
    int status = ferry_token_random(key);
    if (status != FERRY_OK)
        return status;
    struct ferry_am_passive_ep *made = aligned_alloc(alignof(struct ferry_am_passive_ep), sizeof(*made));
    if (!made)
        return ferry_fail_memory("a connection");
    *made = (struct ferry_am_passive_ep){.entry = {*key, FERRY_KEY_PASSIVE_EP, NULL},
                                         .callback.serve = serve,
                                         .ctx = iface->ctxs[FERRY_AM_HOST],
                                         .txq_key = txq_key};
    for (enum ferry_am_path path = 0; path < FERRY_AM_PATHS && status == FERRY_OK; path++) {
        struct ferry_am_ctx *ctx = iface->ctxs[ferry_am_target_side(path)];
        if (ctx && addresses[ferry_am_poster_side(path)].bytes > 0)
            status = ferry_am_ep_hold(ctx, rank, addresses[ferry_am_poster_side(path)], &made->eps[path]);
    }
    if (status == FERRY_OK)
        status = ferry_progress_call(&made->ctx->thread, begin, &(struct beginning){made, reply});
    if (status == FERRY_OK)
        *passive_ep = made;
    else
        release(made);
    return status;
}

/* The progress thread had tried to open the endpoint before it ran begin(). */
bool ferry_am_passive_ep_has_failed(const struct ferry_am_passive_ep *passive_ep)
{
    return atomic_load(&passive_ep->eps[FERRY_AM_HOST_TO_HOST]->has_failed);
}

static int abort_ep(void *argument)
{
    struct ferry_am_ep *ep = argument;
    ferry_am_ep_abort(ep, ferry_fail(FERRY_ERR_SYSTEM, "the connection to rank %d over %s has broken",
                                     ep->rank, ep->ctx->nic));
    return FERRY_OK;
}

static int ask_for_fin(void *argument)
{
    struct ferry_am_passive_ep *passive_ep = argument;
    if (passive_ep->ctx->is_stopped)
        atomic_store(&passive_ep->has_fin, true);
    passive_ep->is_stopping = !atomic_load(&passive_ep->has_fin);
    ferry_progress_activate(&passive_ep->ctx->thread, &passive_ep->callback);
    return FERRY_OK;
}

/* A connectionless back end cannot shut out the poster's RMA, so the poster has to say that it is over. */
static void await_fin(struct ferry_am_passive_ep *passive_ep)
{
    struct ferry_am_ep *ep = passive_ep->eps[0];
    ferry_progress_call(&passive_ep->ctx->thread, ask_for_fin, passive_ep);
    const uint64_t deadline = ferry_deadline(FIN_NS);
    while (!atomic_load(&passive_ep->has_fin) && !atomic_load(&ep->is_silent)) {
        const uint64_t lost_ns = atomic_load(&ep->lost_ns);
        if (lost_ns != 0 && ferry_expired(lost_ns + LAST_MESSAGES_NS))
            return;
        if (ferry_expired(deadline))
            atomic_store(&ep->is_silent, true);
        ferry_sleep(FIN_POLL_NS);
    }
}

static int end(void *argument)
{
    struct ferry_am_passive_ep *passive_ep = argument;
    struct ferry_am_ctx *ctx = passive_ep->ctx;
    for (int i = 0; i < LAST_POLLS && passive_ep->is_stopping && !atomic_load(&passive_ep->has_fin); i++)
        ctx->thread.ops->progress(&ctx->thread);
    ferry_progress_remove(&ctx->thread, &passive_ep->callback);
    ferry_key_remove(&ctx->keys, &passive_ep->entry);
    return FERRY_OK;
}

void ferry_am_passive_ep_destroy(void *state, void *passive_ep, bool by_force)
{
    struct ferry_am_passive_ep *own = passive_ep;
    (void)state;
    if (by_force && ferry_am_is_connectionless(own->ctx))
        await_fin(own);
    else if (by_force)
        for (int path = 0; path < FERRY_AM_PATHS && own->eps[path]; path++)
            ferry_progress_call(&own->eps[path]->ctx->thread, abort_ep, own->eps[path]);
    ferry_progress_call(&own->ctx->thread, end, own);
    release(own);
}
