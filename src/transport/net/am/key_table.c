#include "transport/net/am/key_table.h"

static struct ferry_key_entry **bucket_of(struct ferry_key_table *table, struct ferry_token key)
{
    return &table->buckets[key.word[0] % FERRY_KEY_BUCKETS];
}

void ferry_key_insert(struct ferry_key_table *table, struct ferry_key_entry *entry)
{
    entry->next = *bucket_of(table, entry->key);
    *bucket_of(table, entry->key) = entry;
}

void ferry_key_remove(struct ferry_key_table *table, const struct ferry_key_entry *entry)
{
    struct ferry_key_entry **place = bucket_of(table, entry->key);
    while (*place && *place != entry)
        place = &(*place)->next;
    if (*place)
        *place = entry->next;
}

void *ferry_key_find(struct ferry_key_table *table, struct ferry_token key, enum ferry_key_kind kind)
{
    struct ferry_key_entry *found = *bucket_of(table, key);
    while (found && !(ferry_token_equal(found->key, key) && found->kind == kind))
        found = found->next;
    return found;
}

char *ferry_key_check(const struct ferry_key_memory *memory, uint64_t address, uint64_t bytes, bool writes)
{
    if (!memory || bytes == 0 || (writes && memory->read_only))
        return NULL;
    const uint64_t offset = address - (uintptr_t)memory->base;
    return offset < memory->bytes && bytes <= memory->bytes - offset ? memory->base + offset : NULL;
}
