/* The list of a process's meshes, for what must find them without a handle: a fork, and an id's abort. */
#ifndef FERRY_CORE_BOOTSTRAP_MESHES_H
#define FERRY_CORE_BOOTSTRAP_MESHES_H

#include "core/bootstrap/mesh.h"

void ferry_meshes_add(struct ferry_mesh *mesh);
void ferry_meshes_remove(struct ferry_mesh *mesh);

void ferry_meshes_abort(struct ferry_token id_key);
void ferry_meshes_forget_id(struct ferry_mesh *mesh);

#endif
