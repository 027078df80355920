/*
 * The owner's half of staging. A peer that cannot reach some of this rank's memory fills or empties a staging
 * area here, and orders this rank's proxy to copy between that and the region. All of it is under the proxy's
 * lock.
 */
#ifndef FERRY_PROXY_STAGING_TARGET_H
#define FERRY_PROXY_STAGING_TARGET_H

#include "proxy/staging/commands.h"
#include "proxy/staging/loopback.h"
#include "proxy/tables.h"

struct ferry_desk {
    /* The core's to fill in. */
    int peer;
    struct ferry_order_book *book;
    struct ferry_memory area;
    struct ferry_mover mover;
    bool closed; /* one of the two ranks has aborted or gone, so no more orders are taken */
    struct ferry_desk *next;

    uint64_t taken, done;
    uint64_t noted; /* orders that a close waits for */
    uint8_t alarms;
    struct ferry_outcome failure;
    struct ferry_task {
        struct ferry_op op; /* first, so that a completed op leads back here */
        struct ferry_proxy_region *region;
        bool done;
    } tasks[FERRY_ORDERS];
};

/* Takes orders, and answers those that are done. Returns whether anything moved. */
bool ferry_desk_serve(struct ferry_desk *desk, const struct ferry_table *regions);

/* A peer that has given up no longer waits for its orders, so a close does: for those posted by now. */
void ferry_desks_note_orders(struct ferry_desk *desks, int peer);
bool ferry_desks_are_quiet(const struct ferry_desk *desks, int peer);

#endif
