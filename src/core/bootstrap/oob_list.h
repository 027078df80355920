/* The list of a process's meshes, so that an id's abort and the process's exit find them without a handle. */
#ifndef FERRY_CORE_BOOTSTRAP_OOB_LIST_H
#define FERRY_CORE_BOOTSTRAP_OOB_LIST_H

#include "core/bootstrap/oob.h"

void ferry_meshes_add(struct ferry_oob *oob);
void ferry_meshes_remove(struct ferry_oob *oob);

void ferry_meshes_abort(struct ferry_token id_key);
void ferry_meshes_forget_id(struct ferry_oob *oob);

#endif
