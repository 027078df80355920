#include "core/bootstrap/oob_list.h"

#include "base/fork.h"

static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static struct ferry_oob *list;

FERRY_IN_FORKED_CHILD(forget_list)
{
    pthread_mutex_init(&list_lock, NULL);
    list = NULL;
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
 * An exit with no destroy closes the sockets too, so it gives messages as long as a destroy after an abort
 * does. It waits for no lock, since exit() may have been called by a signal's handler.
 */
__attribute__((destructor)) static void deliver_at_exit(void)
{
    const uint64_t deadline = ferry_deadline(FERRY_AFTER_ABORT_NS);
    while (pthread_mutex_trylock(&list_lock) != 0) {
        if (ferry_expired(deadline))
            return;
        ferry_sleep(FERRY_MS);
    }
    for (struct ferry_oob *oob = list; oob; oob = oob->next_in_process)
        while (!has_delivered_all(oob) && !ferry_expired(deadline))
            ferry_sleep(FERRY_MS);
    pthread_mutex_unlock(&list_lock);
}

void ferry_oob_list_add(struct ferry_oob *oob)
{
    pthread_mutex_lock(&list_lock);
    oob->next_in_process = list;
    list = oob;
    pthread_mutex_unlock(&list_lock);
}

void ferry_oob_list_remove(struct ferry_oob *oob)
{
    pthread_mutex_lock(&list_lock);
    struct ferry_oob **link = &list;
    while (*link && *link != oob)
        link = &(*link)->next_in_process;
    if (*link)
        *link = oob->next_in_process;
    pthread_mutex_unlock(&list_lock);
}

void ferry_oob_list_clear_key(struct ferry_oob *oob)
{
    pthread_mutex_lock(&list_lock);
    oob->config.abort_key = (struct ferry_token){{0, 0}};
    pthread_mutex_unlock(&list_lock);
}

void ferry_oob_abort_by_key(struct ferry_token abort_key)
{
    pthread_mutex_lock(&list_lock);
    for (struct ferry_oob *oob = list; oob; oob = oob->next_in_process)
        if (ferry_token_equal(oob->config.abort_key, abort_key))
            ferry_oob_abort(oob);
    pthread_mutex_unlock(&list_lock);
}
