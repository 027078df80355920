#include "core/bootstrap/oob_list.h"

#include "base/fork.h"

static pthread_mutex_t meshes_lock = PTHREAD_MUTEX_INITIALIZER;
static struct ferry_oob *meshes;

FERRY_IN_FORKED_CHILD(forget_meshes)
{
    pthread_mutex_init(&meshes_lock, NULL);
    meshes = NULL;
}

static bool has_delivered_all(struct ferry_oob *oob)
{
    bool has = true;
    if (pthread_mutex_trylock(&oob->lock) != 0)
        return false;
    for (const struct ferry_line *line = oob->lines; line && has; line = line->next)
        has = ferry_wire_is_delivered(&line->wire);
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
    while (pthread_mutex_trylock(&meshes_lock) != 0) {
        if (ferry_expired(deadline))
            return;
        ferry_sleep(FERRY_MS);
    }
    for (struct ferry_oob *oob = meshes; oob; oob = oob->next_in_process)
        while (!has_delivered_all(oob) && !ferry_expired(deadline))
            ferry_sleep(FERRY_MS);
    pthread_mutex_unlock(&meshes_lock);
}

void ferry_meshes_add(struct ferry_oob *oob)
{
    pthread_mutex_lock(&meshes_lock);
    oob->next_in_process = meshes;
    meshes = oob;
    pthread_mutex_unlock(&meshes_lock);
}

void ferry_meshes_remove(struct ferry_oob *oob)
{
    pthread_mutex_lock(&meshes_lock);
    struct ferry_oob **link = &meshes;
    while (*link && *link != oob)
        link = &(*link)->next_in_process;
    if (*link)
        *link = oob->next_in_process;
    pthread_mutex_unlock(&meshes_lock);
}

void ferry_meshes_forget_id(struct ferry_oob *oob)
{
    pthread_mutex_lock(&meshes_lock);
    oob->config.id_key = (struct ferry_token){{0, 0}};
    pthread_mutex_unlock(&meshes_lock);
}

void ferry_meshes_abort(struct ferry_token id_key)
{
    pthread_mutex_lock(&meshes_lock);
    for (struct ferry_oob *oob = meshes; oob; oob = oob->next_in_process)
        if (ferry_token_equal(oob->config.id_key, id_key))
            ferry_oob_abort(oob);
    pthread_mutex_unlock(&meshes_lock);
}
