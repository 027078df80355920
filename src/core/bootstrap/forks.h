/*
 * A forked child, such as a data loader's worker, would keep a rank's sockets open after the rank has died,
 * and so hide that from its peers. The child closes them at the fork.
 */
#ifndef FERRY_CORE_BOOTSTRAP_FORKS_H
#define FERRY_CORE_BOOTSTRAP_FORKS_H

#include "core/bootstrap/mesh.h"

void ferry_forks_watch(struct ferry_mesh *mesh);
void ferry_forks_forget(struct ferry_mesh *mesh);

/* The list serves to find the meshes of an id, too. */
void ferry_forks_abort_meshes(struct ferry_token id_key);
void ferry_forks_forget_id(struct ferry_mesh *mesh);

#endif
