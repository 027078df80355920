/*
 * Small puts and adds that travel together in one message, and that a thread at the target carries out.
 * Anyone may send to a network library's port. So they touch only the memory whose random key they bear,
 * which came over the control socket.
 */
#ifndef FERRY_TRANSPORT_NET_AM_BATCH_H
#define FERRY_TRANSPORT_NET_AM_BATCH_H

#include "base/secret.h"

enum { FERRY_SMALL_PUT = 1 << 10, FERRY_PIGEONHOLES = 4096 };

/* What a message can be addressed to. */
struct ferry_addressee {
    struct ferry_token key;
    unsigned kind; /* FERRY_GRANT, or one of the transport's own */
    struct ferry_addressee *next;
};

enum { FERRY_GRANT };

/* Registered host memory. */
struct ferry_grant {
    struct ferry_addressee addressee;
    char *base;
    uint64_t bytes;
    bool read_only;
};

/* One thread's. It starts as zeros. */
struct ferry_directory {
    struct ferry_addressee *pigeonholes[FERRY_PIGEONHOLES];
};

void ferry_directory_list(struct ferry_directory *directory, struct ferry_addressee *addressee);

/* Does nothing if it is not listed. */
void ferry_directory_unlist(struct ferry_directory *directory, const struct ferry_addressee *addressee);

/* The addressee, or NULL. */
void *ferry_directory_find(struct ferry_directory *directory, struct ferry_token key, unsigned kind);

/* NULL unless there is a grant, and it allows that. */
char *ferry_grant_reach(const struct ferry_grant *grant, uint64_t address, uint64_t bytes, bool writes);

/* Whether one load or store moves it. */
static inline bool ferry_is_word(const void *address, size_t bytes)
{
    return bytes == sizeof(uint64_t) && (uintptr_t)address % sizeof(uint64_t) == 0;
}

/* Copies, and never tears a word. */
void ferry_land(void *to, const void *from, size_t bytes);

/* In a parcel, this is ahead of each item's bytes. Neither is aligned. A key holds for the items after it. */
enum ferry_item { FERRY_ITEM_PUT, FERRY_ITEM_ADD, FERRY_ITEM_KEY };

struct __attribute__((packed)) ferry_label {
    uint64_t to;
    uint16_t bytes;
    uint8_t item;
};

/* One that is being packed. */
struct ferry_parcel {
    char *data;
    uint32_t capacity, bytes;
    struct ferry_token key; /* the last in it */
};

/* Returns false if the put is not small, or there is no room. */
bool ferry_parcel_add(struct ferry_parcel *parcel, struct ferry_token key, uint64_t to, const void *from,
                      uint64_t bytes, bool adds);

/* Carries out the items. Returns false at the first that is malformed or not allowed, or if there is none. */
bool ferry_parcel_unpack(struct ferry_directory *directory, const char *data, size_t bytes);

#endif
