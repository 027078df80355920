/* Sealing a changed id or blob anew. The seal is Ferry's latest MAC, so no layout is known. */
#ifndef FERRY_TEST_FUZZ_MAC_H
#define FERRY_TEST_FUZZ_MAC_H

#include "base/secret.h"

/* Forgets this thread's MACs. */
void seal_watch(void);

/* Where the nth since then stands in the bytes, as it must. */
size_t seal_find(unsigned nth, const void *bytes, size_t count);

/* Writes the nth there, if there were so many. */
void seal_put(unsigned nth, void *where);

#endif
