/* This rank's words of a semaphore: taking, initialising and reusing them. */
#include <stdlib.h>

#include <ferry/detail/semaphore.h>

#include "core/channel/channel.h"

static void push(struct ferry_semaphore **stack, struct ferry_semaphore *semaphore)
{
    semaphore->next = *stack;
    *stack = semaphore;
}

static struct ferry_semaphore *pop(struct ferry_semaphore **stack)
{
    struct ferry_semaphore *semaphore = *stack;
    if (semaphore)
        *stack = semaphore->next;
    return semaphore;
}

static int take_gpu_word(ferry_comm *comm, struct ferry_sync_slot *word)
{
    struct ferry_semaphore_pool *pool = &comm->channels->semaphores;
    struct ferry_semaphore *spare = pop(&pool->zeroed);
    if (!comm->gpu_words)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "side is FERRY_SIDE_KERNEL, but rank %d has no GPU",
                          comm->rank);
    if (!spare && pool->used_gpu_words == FERRY_GPU_WORDS)
        return ferry_fail(FERRY_ERR_LIMIT, "rank %d has no room for another memory channel", comm->rank);
    word->index = spare ? spare->arrived.index : pool->used_gpu_words++;
    word->address = comm->gpu_words->base + ferry_memory_word_offset(word->index);
    free(spare);
    return FERRY_OK;
}

/* Only semaphores in quarantine can make it run out before the channels do. */
static int take_signal_slot(ferry_comm *comm, struct ferry_sync_slot *slot)
{
    const int status = ferry_sync_pool_take(&comm->signal_slots, slot);
    if (status != FERRY_OK || slot->index < FERRY_GPU_WORDS)
        return status;
    ferry_sync_pool_give_back(&comm->signal_slots, *slot);
    return ferry_fail(FERRY_ERR_LIMIT, "rank %d has no room for another channel", comm->rank);
}

int ferry_semaphore_create(ferry_comm *comm, int peer, enum ferry_side maps_for,
                           struct ferry_semaphore **semaphore)
{
    const uint64_t start = maps_for ? 0 : comm->options.counter_start;
    struct ferry_semaphore *made = malloc(sizeof(*made));
    if (!made)
        return ferry_fail_memory("a semaphore");
    *made = (struct ferry_semaphore){.peer = peer, .channels = 1, .maps_for = maps_for};
    const int status = maps_for == FERRY_SIDE_KERNEL ? take_gpu_word(comm, &made->arrived)
                                                     : take_signal_slot(comm, &made->arrived);
    if (status != FERRY_OK) {
        free(made);
        return status;
    }
    made->at_peer.gauge.total = made->at_peer.behind.total = comm->peer_infos[peer].counter_start;
    if (maps_for != FERRY_SIDE_KERNEL)
        *(struct ferry_arrivals *)made->arrived.address =
            (struct ferry_arrivals){{start, start}, {{start, 0}}};
    *semaphore = made;
    return FERRY_OK;
}

int ferry_semaphore_export(ferry_comm *comm, const struct ferry_semaphore *semaphore,
                           struct ferry_open_reply *reply, int *fd)
{
    reply->slot = semaphore->arrived.index;
    if (semaphore->maps_for == FERRY_SIDE_KERNEL)
        return FERRY_OK;
    return ferry_memory_export_buffer(ferry_sync_pool_buffer(&comm->signal_slots, semaphore->arrived),
                                      &reply->chunk, fd);
}

int ferry_serve_words(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    struct ferry_mem_handle handle;
    (void)peer, (void)request;
    if (!comm->gpu_words)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "rank %d has no GPU", comm->rank);
    const int status = ferry_memory_export_buffer(comm->gpu_words, &handle, &reply->fd);
    FERRY_REPLY_WITH(reply, handle);
    return status;
}

/* ---- The waiters' side ---- */

static struct ferry_sync_pool *waiters_slots(ferry_comm *comm, const struct ferry_semaphore *semaphore)
{
    return semaphore->waiter == FERRY_SIDE_KERNEL ? &comm->gpu_slots : &comm->host_slots;
}

static struct ferry_pair *behind_words(const ferry_comm *comm, const struct ferry_semaphore *semaphore)
{
    if (semaphore->waiter == FERRY_SIDE_KERNEL)
        return (struct ferry_pair *)(comm->gpu_words->base +
                                     ferry_behind_words_offset(semaphore->arrived.index));
    return &((struct ferry_arrivals *)semaphore->arrived.address)->behind;
}

struct ferry_source ferry_semaphore_source(const ferry_comm *comm, const struct ferry_semaphore *semaphore)
{
    return (struct ferry_source){.gauge = semaphore->arrived.address,
                                 .behind = behind_words(comm, semaphore)};
}

bool ferry_semaphore_has_early_signals(const ferry_comm *comm, const struct ferry_semaphore *semaphore)
{
    const struct ferry_gauge *gauge = semaphore->arrived.address;
    return __atomic_load_n(&gauge->count, __ATOMIC_RELAXED) != comm->options.counter_start;
}

/* Gives the first of `count` words its value, and zeroes the others. */
static int store_on_gpu(const ferry_comm *comm, void *word, size_t count, uint64_t value, uint64_t deadline)
{
    const uint64_t words[FERRY_WAITERS_WORDS] = {value};
    return ferry_stream_fill(comm->gpu, comm->stream, word, value ? words : NULL, count * sizeof(value),
                             deadline);
}

int ferry_semaphore_prepare(ferry_comm *comm, struct ferry_semaphore *semaphore, enum ferry_side waiter,
                            uint64_t deadline)
{
    const uint64_t start = ferry_semaphore_start(comm, semaphore);
    if (semaphore->consumed.address)
        return FERRY_OK;
    semaphore->waiter = waiter;
    int status = ferry_sync_pool_take(waiters_slots(comm, semaphore), &semaphore->consumed);
    if (status != FERRY_OK)
        return status;
    if (waiter == FERRY_SIDE_HOST) {
        *(uint64_t *)semaphore->consumed.address = start;
        return FERRY_OK;
    }
    status = store_on_gpu(comm, semaphore->consumed.address, FERRY_WAITERS_WORDS, start, deadline);
    if (status != FERRY_OK || semaphore->maps_for)
        return status;
    status = ferry_sync_pool_pin(&comm->signal_slots, semaphore->arrived, comm->gpu);
    return status == FERRY_OK
               ? store_on_gpu(comm, behind_words(comm, semaphore), 2, comm->options.counter_start, deadline)
               : status;
}

void ferry_semaphore_unprepare(ferry_comm *comm, struct ferry_semaphore *semaphore)
{
    ferry_sync_pool_give_back(waiters_slots(comm, semaphore), semaphore->consumed);
    semaphore->consumed.address = NULL;
    semaphore->waiter = FERRY_SIDE_AUTO;
}

/* ---- Reuse ---- */

static void give_back(ferry_comm *comm, struct ferry_semaphore *semaphore)
{
    if (semaphore->maps_for == FERRY_SIDE_KERNEL) {
        push(&comm->channels->semaphores.dirty, semaphore);
        return;
    }
    ferry_sync_pool_give_back(&comm->signal_slots, semaphore->arrived);
    free(semaphore);
}

void ferry_semaphore_release(ferry_comm *comm, struct ferry_semaphore *semaphore)
{
    if (!semaphore || --semaphore->channels > 0)
        return;
    ferry_semaphore_unprepare(comm, semaphore);
    semaphore->quarantined_until = FERRY_FOREVER;
    if (semaphore->is_quarantined)
        push(&comm->channels->semaphores.quarantined, semaphore);
    else
        give_back(comm, semaphore);
}

void ferry_semaphores_end_quarantine(ferry_comm *comm, int peer, uint64_t until)
{
    for (struct ferry_semaphore **link = &comm->channels->semaphores.quarantined; *link;) {
        if ((*link)->peer == peer && (*link)->quarantined_until == FERRY_FOREVER)
            (*link)->quarantined_until = until;
        if (peer == FERRY_NONE || ferry_expired((*link)->quarantined_until))
            give_back(comm, pop(link));
        else
            link = &(*link)->next;
    }
}

int ferry_semaphores_recycle(ferry_comm *comm, uint64_t deadline)
{
    struct ferry_semaphore_pool *pool = &comm->channels->semaphores;
    int status = FERRY_OK;
    ferry_proxy_lock(comm->proxy);
    for (struct ferry_semaphore *semaphore; status == FERRY_OK && (semaphore = pop(&pool->dirty));) {
        ferry_proxy_unlock(comm->proxy);
        status = store_on_gpu(comm, semaphore->arrived.address, 1, 0, deadline);
        ferry_proxy_lock(comm->proxy);
        push(status == FERRY_OK ? &pool->zeroed : &pool->dirty, semaphore);
    }
    ferry_proxy_unlock(comm->proxy);
    return status;
}

void ferry_semaphores_free(ferry_comm *comm)
{
    struct ferry_semaphore_pool *pool = &comm->channels->semaphores;
    ferry_semaphores_end_quarantine(comm, FERRY_NONE, 0);
    while (pool->dirty || pool->zeroed)
        free(pop(pool->dirty ? &pool->dirty : &pool->zeroed));
}
