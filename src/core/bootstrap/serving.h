/* Hands peers' requests to the OOB layer's service, and sends the replies. Only the control thread uses this.
 */
#ifndef FERRY_CORE_BOOTSTRAP_SERVING_H
#define FERRY_CORE_BOOTSTRAP_SERVING_H

#include "core/bootstrap/oob.h"

struct ferry_serving {
    struct ferry_oob *oob;
    struct ferry_message_queue requests; /* not served yet */
    struct ferry_message_queue deferred; /* to be served again, at: */
    uint64_t retry_at;
};

/* Called without the OOB layer's lock. */
void ferry_serving_answer(struct ferry_serving *serving);

/* Drops the peer's deferred requests. */
void ferry_serving_forget(struct ferry_serving *serving, int peer);

#endif
