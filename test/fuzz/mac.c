/* Implements mac.h. */
#include "test/fuzz/mac.h"

#include <string.h>

#include "test/fuzz/fuzz.h"

static _Thread_local struct ferry_token macs[2];
static _Thread_local unsigned seen;

__typeof__(ferry_token_mac) __real_ferry_token_mac, __wrap_ferry_token_mac;

struct ferry_token __wrap_ferry_token_mac(struct ferry_token key, const void *data, size_t bytes)
{
    const struct ferry_token mac = __real_ferry_token_mac(key, data, bytes);
    if (seen < COUNT_OF(macs))
        macs[seen++] = mac;
    return mac;
}

void mac_forget(void)
{
    seen = 0;
}

size_t mac_find(unsigned nth, const void *bytes, size_t count)
{
    const char *found = nth < seen ? memmem(bytes, count, &macs[nth], sizeof(macs[nth])) : NULL;
    REQUIRE(found);
    return (size_t)(found - (const char *)bytes);
}

void mac_put(unsigned nth, void *where)
{
    if (nth < seen)
        memcpy(where, &macs[nth], sizeof(macs[nth]));
}
