/* The mesh's control thread. Only the mesh's own files use this. */
#ifndef FERRY_CORE_BOOTSTRAP_CONTROL_THREAD_H
#define FERRY_CORE_BOOTSTRAP_CONTROL_THREAD_H

#include "core/bootstrap/oob.h"

int ferry_switchboard_start(struct ferry_mesh *mesh);

/* Called with the lock held. */
int ferry_switchboard_watch_listener(struct ferry_mesh *mesh, int *listener);

#endif
