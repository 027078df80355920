/* Passes peers' requests to the callbacks, and sends the replies. Only the control thread uses this. */
#ifndef FERRY_CORE_BOOTSTRAP_SERVING_H
#define FERRY_CORE_BOOTSTRAP_SERVING_H

#include "core/bootstrap/oob_private.h"

struct ferry_serving {
    struct ferry_oob *oob;
    struct ferry_message_queue requests; /* not served yet */
    struct ferry_message_queue deferred; /* to be served again at `retry_at` */
    uint64_t retry_at;
};

/* Called without the lock. */
void ferry_serving_answer(struct ferry_serving *serving);

/* Drops the peer's deferred requests. */
void ferry_serving_forget(struct ferry_serving *serving, int peer);

#endif
