#include "core/bootstrap/meshes.h"

static pthread_mutex_t meshes_lock = PTHREAD_MUTEX_INITIALIZER;
static struct ferry_mesh *meshes;

static void before_fork(void)
{
    pthread_mutex_lock(&meshes_lock);
    for (struct ferry_mesh *mesh = meshes; mesh; mesh = mesh->next_in_process)
        pthread_mutex_lock(&mesh->lock);
}

static void after_fork(void)
{
    for (struct ferry_mesh *mesh = meshes; mesh; mesh = mesh->next_in_process)
        pthread_mutex_unlock(&mesh->lock);
    pthread_mutex_unlock(&meshes_lock);
}

/* A child, such as a data loader's worker, would keep a dead rank's sockets open, and so hide its death. */
static void in_child(void)
{
    for (struct ferry_mesh *mesh = meshes; mesh; mesh = mesh->next_in_process) {
        for (struct ferry_line *line = mesh->lines; line; line = line->next)
            ferry_close(&line->wire.fd);
        for (int rank = 0; rank < mesh->peer_count; rank++)
            ferry_close(&mesh->peers[rank].dialled_fd);
        for (int i = 0; i < 2; i++)
            ferry_close(&mesh->config.listeners[i]);
    }
    after_fork();
    meshes = NULL;
}

static void install(void)
{
    pthread_atfork(before_fork, after_fork, in_child);
}

void ferry_meshes_add(struct ferry_mesh *mesh)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install);
    pthread_mutex_lock(&meshes_lock);
    mesh->next_in_process = meshes;
    meshes = mesh;
    pthread_mutex_unlock(&meshes_lock);
}

void ferry_meshes_remove(struct ferry_mesh *mesh)
{
    pthread_mutex_lock(&meshes_lock);
    struct ferry_mesh **link = &meshes;
    while (*link && *link != mesh)
        link = &(*link)->next_in_process;
    if (*link)
        *link = mesh->next_in_process;
    pthread_mutex_unlock(&meshes_lock);
}

void ferry_meshes_forget_id(struct ferry_mesh *mesh)
{
    pthread_mutex_lock(&meshes_lock);
    mesh->config.id_key = (struct ferry_token){{0, 0}};
    pthread_mutex_unlock(&meshes_lock);
}

void ferry_meshes_abort(struct ferry_token id_key)
{
    pthread_mutex_lock(&meshes_lock);
    for (struct ferry_mesh *mesh = meshes; mesh; mesh = mesh->next_in_process)
        if (ferry_token_equal(mesh->config.id_key, id_key))
            ferry_mesh_abort(mesh);
    pthread_mutex_unlock(&meshes_lock);
}
