/* Takes a staging initiator's commands to the peer's staging target and brings the answer back, by ordinary
 * ops on the connection. */
#ifndef FERRY_PROXY_STAGING_CMD_SENDER_H
#define FERRY_PROXY_STAGING_CMD_SENDER_H

#include "proxy/staging/commands.h"
#include "proxy/tables.h"

/* An op that staging has submitted for itself. */
struct ferry_hop {
    struct ferry_op op; /* first, so that a completed op leads back here */
    struct ferry_staging_initiator *initiator;
};

enum ferry_cmd_step { FERRY_STEP_CMDS, FERRY_STEP_COUNT, FERRY_STEP_ANSWER, FERRY_STEP_ERROR_BITS };

struct ferry_cmd_sender {
    struct ferry_hop hop;
    struct ferry_proxy_connection *connection;
    struct ferry_memory cmd_ring, copy; /* the staging target's, and this rank's copy of it */
    enum ferry_cmd_step step;
    bool in_flight;
    uint64_t written, sent, announced, done; /* commands */
    uint8_t error_bits;                      /* that have been handled */
    bool lost;                               /* no more answers will come */
};

/* There is room, if no more than FERRY_STAGING_CMDS are ever waiting for their answers. */
void ferry_cmd_sender_write(struct ferry_cmd_sender *sender, const struct ferry_staging_cmd *cmd);

/* Both leave the staging target's failure or its stall in the last two arguments. */
void ferry_cmd_sender_run(struct ferry_cmd_sender *sender, struct ferry_error *failure,
                          struct ferry_error *stall);
void ferry_cmd_sender_complete(struct ferry_cmd_sender *sender, struct ferry_error *failure,
                               struct ferry_error *stall);

/* As a transport's submit(), for a hop of any kind. */
int ferry_hop_submit(struct ferry_proxy_connection *connection, struct ferry_hop *hop);

#endif
