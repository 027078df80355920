/* The settings table is in settings.c. */
#ifndef FERRY_BASE_SETTINGS_H
#define FERRY_BASE_SETTINGS_H

#include <ferry/ferry.h>

/*
 * A complete, checked copy of the caller's options, which may be NULL or from an older header. It is usable
 * even after a failure: a setting that was refused has its default.
 */
int ferry_options_resolve(const ferry_options *given, ferry_options *options);

/* Checks the option `name`, and resolves FERRY_SIDE_AUTO for a rank with that GPU, or with FERRY_NONE. */
int ferry_side_resolve(int gpu, const char *name, enum ferry_side *side);

uint64_t ferry_options_timeout_ns(const ferry_options *options);
uint64_t ferry_options_keepalive_ns(const ferry_options *options);
uint64_t ferry_options_report_ns(const ferry_options *options);
uint64_t ferry_options_stuck_ns(const ferry_options *options);

#endif
