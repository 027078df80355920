/*
 * What a message can name, by random key. Anyone may send to a network library's port, but a key travels
 * only over the control socket. So a message reaches only the link and the memory whose keys it carries.
 */
#ifndef FERRY_TRANSPORT_NET_AM_KEY_TABLE_H
#define FERRY_TRANSPORT_NET_AM_KEY_TABLE_H

#include "base/secret.h"

enum { FERRY_KEY_BUCKETS = 4096 };

/* The first member of what it names. */
struct ferry_key_entry {
    struct ferry_token key;
    enum ferry_key_kind { FERRY_KEY_MEMORY, FERRY_KEY_TXQ, FERRY_KEY_PASSIVE_EP } kind;
    struct ferry_key_entry *next;
};

/* Registered memory. Only host memory is entered in a table. */
struct ferry_key_memory {
    struct ferry_key_entry entry;
    char *base;
    uint64_t bytes;
    bool read_only;
};

/* One thread uses it. It starts as zeros. */
struct ferry_key_table {
    struct ferry_key_entry *buckets[FERRY_KEY_BUCKETS];
};

void ferry_key_insert(struct ferry_key_table *table, struct ferry_key_entry *entry);

/* Does nothing if the entry is not in the table. */
void ferry_key_remove(struct ferry_key_table *table, const struct ferry_key_entry *entry);

/* Returns NULL if there is no such entry. */
void *ferry_key_find(struct ferry_key_table *table, struct ferry_token key, enum ferry_key_kind kind);

/* Returns `address` as a pointer, or NULL if `memory` is NULL or does not allow the access. */
char *ferry_key_check(const struct ferry_key_memory *memory, uint64_t address, uint64_t bytes, bool writes);

#endif
