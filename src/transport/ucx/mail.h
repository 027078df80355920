/*
 * Ops as active messages, for TCP. UCX's own emulation of them aborts the target when its acknowledgement
 * cannot be sent to a peer that has died, and spends two system calls on each small put. Letters are answered
 * once they have been carried out, several puts by one reply. Small puts and adds travel together, as a
 * parcel.
 */
#ifndef FERRY_TRANSPORT_UCX_MAIL_H
#define FERRY_TRANSPORT_UCX_MAIL_H

#include "transport/ucx/library.h"

/* A letter fits in one of TCP's segments with this much to spare, so UCX need not put it together. */
enum { FERRY_UCX_ENVELOPE_BYTES = 1 << 10, FERRY_UCX_PARCEL_BYTES = 32 << 10, FERRY_UCX_SMALL_PUT = 1 << 10 };

enum ferry_ucx_letter_kind { FERRY_UCX_PUT, FERRY_UCX_GET, FERRY_UCX_PARCEL, FERRY_UCX_REPLY };

struct ferry_ucx_letter {
    uint32_t kind, bytes; /* in a reply, how many letters it answers */
    char *remote, *local; /* as the poster sees them */
    unsigned *awaited;    /* the poster's count of replies to come */
};

/* A worker's reply to the latest puts, which waits in case more of their batch follow. */
struct ferry_ucx_debt {
    ucp_ep_h endpoint;
    unsigned *awaited;
    uint32_t letters;
    unsigned age; /* in rounds of progress */
};

struct ferry_ucx_parcel {
    uint32_t bytes;
    char data[FERRY_UCX_PARCEL_BYTES];
};

/* Returns false if the put is not small, or there is no room. */
bool ferry_ucx_parcel_add(struct ferry_ucx_parcel *parcel, uint64_t to, const void *from, uint64_t bytes,
                          bool adds);

/* The letter is UCX's until the request ends. No reply comes once the endpoint is closed. */
ucs_status_ptr_t ferry_ucx_mail_send(const struct ferry_ucx_letter *letter, ucp_ep_h endpoint);

/* From now on the worker's progress deals with the mail. */
ucs_status_t ferry_ucx_mail_expect(ucp_worker_h worker, struct ferry_ucx_debt *debt);

/* After each round of that, and as if it was idle before an endpoint is closed. */
void ferry_ucx_mail_settle(struct ferry_ucx_debt *debt, bool is_idle);

#endif
