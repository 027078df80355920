/* Each benchmark's defaults for the flags, and its checks for flags that conflict. */
#ifndef FERRY_BENCH_OPTIONS_DEFAULTS_H
#define FERRY_BENCH_OPTIONS_DEFAULTS_H

#include "bench/options/flags.h"

/* Ends the program on bad usage. */
void flags_apply_defaults(struct flags *flags);

#endif
