/* A proxy thread's loop. */
#ifndef FERRY_PROXY_THREAD_H
#define FERRY_PROXY_THREAD_H

#include "proxy/proxy.h"

/* The lane is all zeros. ferry_lane_destroy() follows even a failure. */
int ferry_lane_start(struct ferry_proxy *proxy, struct ferry_lane *lane);

/* Its thread has ended. */
void ferry_lane_destroy(struct ferry_lane *lane);

/* The lane whose thread this is, or NULL. */
const struct ferry_lane *ferry_lane_running_here(void);

/* Both are called under the lane's lock, and do its part of what their namesakes in proxy.h do. */
void ferry_lane_heed_abort(struct ferry_lane *lane);
void ferry_lane_end_staging(struct ferry_lane *lane, int peer, int status);

#endif
