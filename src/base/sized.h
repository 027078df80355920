/* The public structs that may grow, and so are passed with their size. */
#ifndef FERRY_BASE_SIZED_H
#define FERRY_BASE_SIZED_H

#include <string.h>

/* Copies between two versions of one. What `from` lacks becomes zero, and NULL lacks all. */
static inline void ferry_copy_sized(void *to, size_t to_bytes, const void *from, size_t from_bytes)
{
    memset(to, 0, to_bytes);
    if (from)
        memcpy(to, from, to_bytes < from_bytes ? to_bytes : from_bytes);
}

#endif
