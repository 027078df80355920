#include "transport/net/am/packing.h"

#include <string.h>

static void append(struct ferry_packer *packer, struct ferry_item item, const void *from)
{
    memcpy(packer->data + packer->bytes, &item, sizeof(item));
    memcpy(packer->data + packer->bytes + sizeof(item), from, item.bytes);
    packer->bytes += (uint32_t)(sizeof(item) + item.bytes);
}

bool ferry_pack(struct ferry_packer *packer, struct ferry_token key, uint64_t to, const void *from,
                uint64_t bytes, bool adds)
{
    if (2 * sizeof(struct ferry_item) + sizeof(key) + bytes > packer->capacity - packer->bytes)
        return false;
    if (packer->bytes == 0 || !ferry_token_equal(packer->key, key)) {
        packer->key = key;
        append(packer, (struct ferry_item){0, sizeof(key), FERRY_ITEM_KEY}, &key);
    }
    append(packer, (struct ferry_item){to, (uint16_t)bytes, adds ? FERRY_ITEM_ADD : FERRY_ITEM_PUT}, from);
    return true;
}

void ferry_copy_untorn(void *to, const void *from, size_t bytes)
{
    uint64_t word;
    if (!ferry_is_word((uintptr_t)to, bytes)) {
        memcpy(to, from, bytes);
        return;
    }
    memcpy(&word, from, sizeof(word));
    __atomic_store_n((uint64_t *)to, word, __ATOMIC_RELEASE); /* [signal] The word may be a semaphore's. */
}

static void add(void *to, const void *from)
{
    uint64_t word;
    memcpy(&word, from, sizeof(word));
    __atomic_fetch_add((uint64_t *)to, word, __ATOMIC_RELEASE); /* [add] */
}

bool ferry_unpack(struct ferry_key_table *keys, const char *data, size_t bytes)
{
    const struct ferry_key_memory *memory = NULL;
    struct ferry_item item;
    struct ferry_token key;
    size_t at = 0;
    for (; bytes - at >= sizeof(item); at += item.bytes) {
        memcpy(&item, data + at, sizeof(item));
        at += sizeof(item);
        if (item.bytes > bytes - at)
            return false;
        if (item.kind == FERRY_ITEM_KEY && item.bytes == sizeof(key)) {
            memcpy(&key, data + at, sizeof(key));
            memory = ferry_key_find(keys, key, FERRY_KEY_MEMORY);
            continue;
        }
        char *to = ferry_key_check(memory, item.to, item.bytes, true);
        const bool adds = item.kind == FERRY_ITEM_ADD;
        if (!to || (adds ? !ferry_is_word(item.to, item.bytes) : item.kind != FERRY_ITEM_PUT))
            return false;
        if (adds)
            add(to, data + at);
        else
            ferry_copy_untorn(to, data + at, item.bytes);
    }
    return at == bytes;
}
