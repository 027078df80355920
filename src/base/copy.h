/* The CPU's copy for data that another core will read. */
#ifndef FERRY_BASE_COPY_H
#define FERRY_BASE_COPY_H

#include <stddef.h>

/*
 * memmove() past the caches, which saves reading the destination first. The C library does that too, but only
 * for copies that are far longer than the slices that the proxy makes.
 */
void ferry_copy_past_caches(void *to, const void *from, size_t bytes);

#endif
