/* The phrases of a hang report. Each is written without a line's end. */
#ifndef FERRY_CORE_OBSERVE_WORDING_H
#define FERRY_CORE_OBSERVE_WORDING_H

#include <stdio.h>

#include "core/observe/survey.h"

/* "2 more signals from rank 1 on tag 0, for 3.0 s now" */
void ferry_say_wait(FILE *out, const struct ferry_rank_wait *wait);

/* "posted 8 B, 1 signal; carried 8 B; completed nothing" */
void ferry_say_traffic(FILE *out, const ferry_channel_counters *counters);

bool ferry_condition_is_sound(const struct ferry_condition *condition);

/* "its proxy is stopped (ferry_proxy_start)" */
void ferry_say_condition(FILE *out, const struct ferry_condition *condition);

#endif
