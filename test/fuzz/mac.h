/*
 * Gives a changed id or blob a valid MAC again. It records the MACs that Ferry computes, so it needs to know
 * no layout.
 */
#ifndef FERRY_TEST_FUZZ_MAC_H
#define FERRY_TEST_FUZZ_MAC_H

#include "base/secret.h"

/* Forgets this thread's MACs. */
void mac_forget(void);

/* The offset in `bytes` of the nth MAC since then. It must be there. */
size_t mac_find(unsigned nth, const void *bytes, size_t count);

/* Writes the nth MAC to `where`, if there were so many. */
void mac_put(unsigned nth, void *where);

#endif
