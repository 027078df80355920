/* What the kernel of port_call.cu is given. */
#ifndef FERRY_DEVICE_PORT_CALL_H
#define FERRY_DEVICE_PORT_CALL_H

#include <ferry/types.h>

enum ferry_port_action {
    FERRY_CALL_POST,
    FERRY_CALL_FLUSH,
    FERRY_CALL_WAIT,
    FERRY_CALL_WAIT_UNTIL,
    FERRY_CALL_WORD_WAIT
};

struct ferry_port_call {
    struct ferry_slot slots[2]; /* the trigger to post */
    ferry_port port;
    enum ferry_port_action action;
    const uint64_t *word;
    uint64_t value;    /* the count or the goal of a wait */
    uint64_t *failure; /* in host memory: the status of the first call that failed */
    uint64_t *failed;  /* in GPU memory: set with it, and quicker to read */
};

#endif
