/* Every ferry_oob of the process, so that an abort by key and the process's exit can find them. */
#include "base/fork.h"
#include "core/bootstrap/oob_private.h"

static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, ferry_oob) list;

FERRY_IN_FORKED_CHILD(forget_list)
{
    pthread_mutex_init(&list_lock, NULL);
    LIST_INIT(&list);
}

static bool has_delivered_all(struct ferry_oob *oob)
{
    bool has = true;
    if (pthread_mutex_trylock(&oob->lock) != 0)
        return false;
    for (const struct ferry_sock *sock = oob->socks; sock && has; sock = sock->next)
        has = ferry_framer_is_delivered(&sock->framer);
    pthread_mutex_unlock(&oob->lock);
    return has;
}

/*
 * An exit with no destroy closes the sockets too, so this gives messages a short time to be delivered. It
 * blocks on no lock, since exit() may have been called by a signal handler.
 */
__attribute__((destructor)) static void deliver_at_exit(void)
{
    const uint64_t deadline = ferry_deadline(FERRY_AFTER_ABORT_NS);
    while (pthread_mutex_trylock(&list_lock) != 0) {
        if (ferry_expired(deadline))
            return;
        ferry_sleep(FERRY_MS);
    }
    for (struct ferry_oob *oob = LIST_FIRST(&list); oob; oob = LIST_NEXT(oob, in_process))
        while (!has_delivered_all(oob) && !ferry_expired(deadline))
            ferry_sleep(FERRY_MS);
    pthread_mutex_unlock(&list_lock);
}

void ferry_oob_list_add(struct ferry_oob *oob)
{
    pthread_mutex_lock(&list_lock);
    LIST_INSERT_HEAD(&list, oob, in_process);
    pthread_mutex_unlock(&list_lock);
}

void ferry_oob_list_remove(struct ferry_oob *oob)
{
    pthread_mutex_lock(&list_lock);
    LIST_REMOVE(oob, in_process);
    pthread_mutex_unlock(&list_lock);
}

int ferry_oob_clear_abort_key(struct ferry_oob *oob)
{
    pthread_mutex_lock(&list_lock);
    oob->config.abort_key = (struct ferry_token){{0, 0}};
    pthread_mutex_unlock(&list_lock);
    pthread_mutex_lock(&oob->lock);
    const bool is_aborted = oob->aborted;
    pthread_mutex_unlock(&oob->lock);
    return is_aborted ? ferry_fail_aborted() : FERRY_OK;
}

void ferry_oob_abort_by_key(struct ferry_token abort_key)
{
    pthread_mutex_lock(&list_lock);
    for (struct ferry_oob *oob = LIST_FIRST(&list); oob; oob = LIST_NEXT(oob, in_process))
        if (ferry_token_equal(oob->config.abort_key, abort_key))
            ferry_oob_abort(oob);
    pthread_mutex_unlock(&list_lock);
}
