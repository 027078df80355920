/* Takes a stage's orders to the peer's desk and brings the answer back, by ordinary ops on the connection. */
#ifndef FERRY_PROXY_STAGING_CMD_SENDER_H
#define FERRY_PROXY_STAGING_CMD_SENDER_H

#include "proxy/staging/commands.h"
#include "proxy/tables.h"

/* An op that staging has submitted for itself. */
struct ferry_leg {
    struct ferry_op op; /* first, so that a completed op leads back here */
    struct ferry_stage *stage;
};

enum ferry_errand { FERRY_ERRAND_ORDERS, FERRY_ERRAND_COUNT, FERRY_ERRAND_ANSWER, FERRY_ERRAND_ALARMS };

struct ferry_courier {
    struct ferry_leg leg;
    struct ferry_proxy_connection *connection;
    struct ferry_memory book, copy; /* the desk's, and this rank's copy of it */
    enum ferry_errand errand;
    bool in_flight;
    uint64_t written, sent, told, done; /* orders */
    uint8_t alarms;                     /* that have been heeded */
    bool lost;                          /* no more answers will come */
};

/* There is room, if no more than FERRY_ORDERS are ever waiting for their answers. */
void ferry_courier_write(struct ferry_courier *courier, const struct ferry_order *order);

/* Both leave the desk's failure or its stall in the last two arguments. */
void ferry_courier_run(struct ferry_courier *courier, struct ferry_outcome *failure,
                       struct ferry_outcome *stall);
void ferry_courier_return(struct ferry_courier *courier, struct ferry_outcome *failure,
                          struct ferry_outcome *stall);

/* As a transport's submit(), for a leg of any kind. */
int ferry_leg_submit(struct ferry_proxy_connection *connection, struct ferry_leg *leg);

#endif
