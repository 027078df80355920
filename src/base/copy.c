#include "base/copy.h"

#include <stdint.h>
#include <string.h>

/* The sanitizers do not see these stores. */
#if defined(__SSE2__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#include <emmintrin.h>

enum { LINE = 64, PAGE = 4096, PAGES_AT_ONCE = 4, STRETCH = PAGES_AT_ONCE * PAGE };

static void copy_line(char *to, const char *from)
{
    for (size_t i = 0; i < LINE; i += sizeof(__m128i))
        _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
}

/* Prefetchers stop at the end of a page, so several pages are read side by side. */
static void copy_stretch(char *to, const char *from)
{
    for (size_t line = 0; line < PAGE; line += LINE)
        for (size_t at = line; at < STRETCH; at += PAGE)
            copy_line(to + at, from + at);
}

void ferry_copy_past_caches(void *to, const void *from, size_t bytes)
{
    size_t done = -(uintptr_t)to % LINE;
    if (bytes < done + STRETCH || (uintptr_t)to - (uintptr_t)from + bytes < 2 * bytes) {
        memmove(to, from, bytes);
        return;
    }
    memcpy(to, from, done);
    for (; bytes - done >= STRETCH; done += STRETCH)
        copy_stretch((char *)to + done, (const char *)from + done);
    memcpy((char *)to + done, (const char *)from + done, bytes - done);
    _mm_sfence(); /* a release does not order such stores */
}

#else

void ferry_copy_past_caches(void *to, const void *from, size_t bytes)
{
    memmove(to, from, bytes);
}

#endif
