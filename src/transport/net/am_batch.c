#include "transport/net/am_batch.h"

#include <string.h>

/* ---- Addressees ---- */

static struct ferry_addressee **pigeonhole(struct ferry_directory *directory, struct ferry_token key)
{
    return &directory->pigeonholes[key.word[0] % FERRY_PIGEONHOLES];
}

void ferry_directory_list(struct ferry_directory *directory, struct ferry_addressee *addressee)
{
    addressee->next = *pigeonhole(directory, addressee->key);
    *pigeonhole(directory, addressee->key) = addressee;
}

void ferry_directory_unlist(struct ferry_directory *directory, const struct ferry_addressee *addressee)
{
    struct ferry_addressee **link = pigeonhole(directory, addressee->key);
    while (*link && *link != addressee)
        link = &(*link)->next;
    if (*link)
        *link = addressee->next;
}

void *ferry_directory_find(struct ferry_directory *directory, struct ferry_token key, unsigned kind)
{
    struct ferry_addressee *found = *pigeonhole(directory, key);
    while (found && !(ferry_token_equal(found->key, key) && found->kind == kind))
        found = found->next;
    return found;
}

/* ---- Packing ---- */

static void pack(struct ferry_parcel *parcel, struct ferry_label label, const void *from)
{
    memcpy(parcel->data + parcel->bytes, &label, sizeof(label));
    memcpy(parcel->data + parcel->bytes + sizeof(label), from, label.bytes);
    parcel->bytes += (uint32_t)(sizeof(label) + label.bytes);
}

bool ferry_parcel_add(struct ferry_parcel *parcel, struct ferry_token key, uint64_t to, const void *from,
                      uint64_t bytes, bool adds)
{
    if (bytes > FERRY_SMALL_PUT ||
        2 * sizeof(struct ferry_label) + sizeof(key) + bytes > parcel->capacity - parcel->bytes)
        return false;
    if (parcel->bytes == 0 || !ferry_token_equal(parcel->key, key)) {
        parcel->key = key;
        pack(parcel, (struct ferry_label){0, sizeof(key), FERRY_ITEM_KEY}, &key);
    }
    pack(parcel, (struct ferry_label){to, (uint16_t)bytes, adds ? FERRY_ITEM_ADD : FERRY_ITEM_PUT}, from);
    return true;
}

/* ---- Unpacking ---- */

void ferry_land(void *to, const void *from, size_t bytes)
{
    uint64_t word;
    if (!ferry_is_word(to, bytes)) {
        memcpy(to, from, bytes);
        return;
    }
    memcpy(&word, from, sizeof(word));
    __atomic_store_n((uint64_t *)to, word, __ATOMIC_RELEASE); /* [signal] It may be one. */
}

static void add(void *to, const void *from)
{
    uint64_t word;
    memcpy(&word, from, sizeof(word));
    __atomic_fetch_add((uint64_t *)to, word, __ATOMIC_RELEASE); /* [add] */
}

char *ferry_grant_reach(const struct ferry_grant *grant, uint64_t address, uint64_t bytes, bool writes)
{
    if (!grant || bytes == 0 || (writes && grant->read_only))
        return NULL;
    const uint64_t offset = address - (uintptr_t)grant->base;
    return offset < grant->bytes && bytes <= grant->bytes - offset ? grant->base + offset : NULL;
}

bool ferry_parcel_unpack(struct ferry_directory *directory, const char *data, size_t bytes)
{
    const struct ferry_grant *grant = NULL;
    struct ferry_label label;
    struct ferry_token key;
    size_t at = 0;
    for (; bytes - at >= sizeof(label); at += label.bytes) {
        memcpy(&label, data + at, sizeof(label));
        at += sizeof(label);
        if (label.bytes > bytes - at)
            return false;
        if (label.item == FERRY_ITEM_KEY && label.bytes == sizeof(key)) {
            memcpy(&key, data + at, sizeof(key));
            grant = ferry_directory_find(directory, key, FERRY_GRANT);
            continue;
        }
        char *to = ferry_grant_reach(grant, label.to, label.bytes, true);
        const bool adds = label.item == FERRY_ITEM_ADD;
        if (!to || (adds ? !ferry_is_word(to, label.bytes) : label.item != FERRY_ITEM_PUT))
            return false;
        if (adds)
            add(to, data + at);
        else
            ferry_land(to, data + at, label.bytes);
    }
    return at == bytes && grant;
}
