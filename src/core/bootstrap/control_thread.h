/* The OOB layer's control thread. Only the OOB layer's own files use this. */
#ifndef FERRY_CORE_BOOTSTRAP_CONTROL_THREAD_H
#define FERRY_CORE_BOOTSTRAP_CONTROL_THREAD_H

#include "core/bootstrap/oob.h"

int ferry_control_thread_start(struct ferry_oob *oob);

/* Called with the lock held. */
int ferry_control_thread_watch_listener(struct ferry_oob *oob, int *listener);

#endif
