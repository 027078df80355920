/* The thread that reads the control sockets. Only this folder uses it. */
#ifndef FERRY_CORE_BOOTSTRAP_CONTROL_THREAD_H
#define FERRY_CORE_BOOTSTRAP_CONTROL_THREAD_H

#include "core/bootstrap/oob_private.h"

int ferry_control_thread_start(struct ferry_oob *oob);

/* Called with the lock held. */
int ferry_control_thread_watch_listener(struct ferry_oob *oob, int *listener);

#endif
