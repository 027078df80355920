/*
 * A kernel's store cannot wake a thread, so even an idle FIFO must be polled. Of the process's idle proxy
 * threads with the same FERRY_SLEEP_US, only the one that worked last wakes by the clock. It polls for them
 * all, and wakes any that has work.
 */
#ifndef FERRY_PROXY_IDLE_H
#define FERRY_PROXY_IDLE_H

#include "proxy/proxy.h"

/* Called with the thread's lock, which it releases while it sleeps. */
void ferry_proxy_thread_sleep(struct ferry_proxy_thread *thread, struct ferry_backoff *backoff);

#endif
