/* What has come of the attempts to connect to each of a peer's addresses, and what follows from it. */
#ifndef FERRY_CORE_BOOTSTRAP_ATTEMPTS_H
#define FERRY_CORE_BOOTSTRAP_ATTEMPTS_H

#include "base/address_list.h"
#include "base/status.h"

/* A round tries each address once, in order. */
struct ferry_attempts {
    uint8_t outcomes[FERRY_MAX_ADDRESSES]; /* of the latest attempt at each */
    uint8_t rounds;
    uint64_t patient_until; /* for silent addresses, once another has turned this rank away; or 0 */
};

/* One address must not take the time of those after it. Both limits grow with each round. */
uint64_t ferry_attempts_connect_deadline(const struct ferry_attempts *attempts, int count, uint64_t deadline);
uint64_t ferry_attempts_answer_deadline(const struct ferry_attempts *attempts, int count, uint64_t deadline);

/* For an attempt that has failed with `status`. FERRY_AGAIN stands for a listener that is not ready. */
void ferry_attempts_note(struct ferry_attempts *attempts, const struct ferry_address_list *addresses,
                         int index, int status);

/*
 * Ends a round. FERRY_AGAIN if another is worth making; else FERRY_ERR_DENIED if somebody else has answered,
 * FERRY_ERR_PEER_GONE if nobody listens, or FERRY_ERR_SYSTEM if no address leads to the peer's node.
 */
int ferry_attempts_conclude(struct ferry_attempts *attempts, int count);

struct ferry_attempts_text {
    char text[FERRY_REASON_BYTES - 100];
};

/* Such as "10.0.0.2:4711 (no answer), 10.1.0.2:4712 (refused)". */
struct ferry_attempts_text ferry_attempts_show(const struct ferry_attempts *attempts,
                                               const struct ferry_address_list *addresses);

#endif
