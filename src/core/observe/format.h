/* The phrases of a hang report. Each is written without a line's end. */
#ifndef FERRY_CORE_OBSERVE_FORMAT_H
#define FERRY_CORE_OBSERVE_FORMAT_H

#include <stdio.h>

#include "core/observe/snapshot.h"

/* "has waited 3.0 s for rank 1, for 2 more signals on tag 0" */
void ferry_say_wait(FILE *out, const struct ferry_rank_wait *wait);

/* "posted 8 bytes, 1 signal; carried 8 bytes; completed nothing" */
void ferry_say_traffic(FILE *out, const ferry_channel_counters *counters);

bool ferry_condition_is_sound(const struct ferry_condition *condition);

/* "its proxy is stopped, and a FIFO has been full for 3.0 s" */
void ferry_say_condition(FILE *out, const struct ferry_condition *condition);

#endif
