/* Lets a case act at a chosen moment within a call, by overriding the C library's sendmsg(). */
#ifndef FERRY_TEST_STARTUP_SEND_HOOK_H
#define FERRY_TEST_STARTUP_SEND_HOOK_H

#include "test/startup/job.h"

/* Runs before each send of the thread that has set it. */
extern _Thread_local void (*before_send)(void);

#endif
