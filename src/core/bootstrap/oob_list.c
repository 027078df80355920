/* Every ferry_oob of the process, so that an abort by key and the process's exit can find them. */
#include "base/fork.h"
#include "core/bootstrap/holds.h"
#include "core/bootstrap/oob_private.h"

static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, ferry_oob) list;

FERRY_IN_FORKED_CHILD(forget_list)
{
    pthread_mutex_init(&list_lock, NULL);
    LIST_INIT(&list);
}

/* ---- The process's exit ---- */

static bool await(struct ferry_oob *oob, bool (*is_done)(const struct ferry_oob *), uint64_t deadline)
{
    while (ferry_lock_at_exit(&oob->lock, deadline)) {
        const bool done = is_done(oob);
        pthread_mutex_unlock(&oob->lock);
        if (done || ferry_expired(deadline))
            return done;
        ferry_sleep(FERRY_MS);
    }
    return false;
}

static bool has_delivered_all(const struct ferry_oob *oob)
{
    bool has = true;
    for (const struct ferry_sock *sock = oob->socks; sock && has; sock = sock->next)
        has = ferry_framer_is_delivered(&sock->framer);
    return has;
}

/*
 * An exit with no destroy closes the sockets too, so this gives messages a short time to be delivered. All of
 * the process's holds end before it waits for a peer's.
 */
__attribute__((destructor)) static void finish_at_exit(void)
{
    const uint64_t deadline = ferry_deadline(FERRY_AFTER_ABORT_NS);
    struct ferry_oob *oob;
    bool is_safe = true;
    if (!ferry_lock_at_exit(&list_lock, deadline))
        return;
    for (oob = LIST_FIRST(&list); oob; oob = LIST_NEXT(oob, in_process)) {
        await(oob, has_delivered_all, deadline);
        if (ferry_lock_at_exit(&oob->lock, deadline)) {
            ferry_holds_begin_exit(oob);
            pthread_mutex_unlock(&oob->lock);
        }
    }
    for (oob = LIST_FIRST(&list); oob; oob = LIST_NEXT(oob, in_process))
        if (oob->awaits_holders)
            is_safe &= await(oob, ferry_holds_allow_exit, ferry_holds_exit_deadline(oob->config.timeout_ns));
    pthread_mutex_unlock(&list_lock);
    if (!is_safe)
        ferry_holds_warn_of_exit();
}

/* ---- The list ---- */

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
