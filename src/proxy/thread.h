/* A proxy thread's loop. */
#ifndef FERRY_PROXY_THREAD_H
#define FERRY_PROXY_THREAD_H

#include "proxy/proxy.h"

/* `thread` starts zeroed. ferry_proxy_thread_destroy() follows even a failure. */
int ferry_proxy_thread_start(struct ferry_proxy *proxy, struct ferry_proxy_thread *thread);

/* In idle.c. Called with the thread's lock, which it releases while it sleeps. */
void ferry_proxy_thread_sleep(struct ferry_proxy_thread *thread, struct ferry_backoff *backoff);

/* After the thread has ended. */
void ferry_proxy_thread_destroy(struct ferry_proxy_thread *thread);

/* Both are called under the proxy thread's lock, and do its part of what their namesakes in proxy.h do. */
void ferry_proxy_thread_handle_abort(struct ferry_proxy_thread *thread);
void ferry_proxy_thread_end_staging(struct ferry_proxy_thread *thread, int peer, int status);

#endif
