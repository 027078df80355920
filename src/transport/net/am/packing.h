/* The payload of a FERRY_AM_PACKED message: small puts and adds, which the target's progress thread applies.
 */
#ifndef FERRY_TRANSPORT_NET_AM_PACKING_H
#define FERRY_TRANSPORT_NET_AM_PACKING_H

#include "transport/net/am/key_table.h"

enum { FERRY_SMALL_PUT = 1 << 10 };

/* A key applies to the items after it. */
enum ferry_item_kind { FERRY_ITEM_PUT, FERRY_ITEM_ADD, FERRY_ITEM_KEY };

/* The item's bytes follow it. Neither is aligned. */
struct __attribute__((packed)) ferry_item {
    uint64_t to;
    uint16_t bytes;
    uint8_t kind;
};

struct ferry_packer {
    char *data;
    uint32_t capacity, bytes;
    struct ferry_token key; /* the last one packed */
};

/* `bytes` is at most FERRY_SMALL_PUT. Returns false if there is no room. */
bool ferry_pack(struct ferry_packer *packer, struct ferry_token key, uint64_t to, const void *from,
                uint64_t bytes, bool adds);

/* Applies the items. Returns false at the first that is malformed or not allowed. */
bool ferry_unpack(struct ferry_key_table *keys, const char *data, size_t bytes);

/* Whether one load or store moves these bytes. */
static inline bool ferry_is_word(uint64_t address, uint64_t bytes)
{
    return bytes == sizeof(uint64_t) && address % sizeof(uint64_t) == 0;
}

/* memcpy(), except that a word never tears. */
void ferry_copy_untorn(void *to, const void *from, size_t bytes);

#endif
