/*
 * The arguments of the list kernel, which makes many copies in one launch. A list that fits is passed by
 * value, so that it is not read over PCIe. A longer one lies in a descriptor buffer, in pinned memory.
 */
#ifndef FERRY_DEVICE_COPY_LIST_H
#define FERRY_DEVICE_COPY_LIST_H

#include <stdbool.h>
#include <stdint.h>

enum ferry_entry_kind {
    FERRY_ENTRY_COPY,
    FERRY_ENTRY_VALUE,   /* writes the low `bytes` of `from` */
    FERRY_ENTRY_ADD,     /* adds `from` to a word */
    FERRY_ENTRY_STRIDED, /* the first block of a copy. The next entry is its FERRY_ENTRY_STRIDES: */
    FERRY_ENTRY_STRIDES, /* the two strides, and the number of blocks in place of `bytes` */
    FERRY_ENTRY_STORE,   /* in a solo: a value for an aligned word, once all before it is visible */
    /* Three of those, to a multicast address. */
    FERRY_ENTRY_SPREAD_COPY,
    FERRY_ENTRY_SPREAD_VALUE,
    FERRY_ENTRY_SPREAD_STRIDED,
};

struct ferry_list_entry {
    uint64_t to, from;
    uint64_t bytes : 56, kind : 8;
};

enum {
    FERRY_DESC_BUFFER_LIST = 1024,
    FERRY_LONG_LIST = 170, /* what fits in a kernel's 4 KiB of arguments */
    FERRY_SHORT_LIST = 8,  /* a launch takes longer the more of them it has */
    FERRY_LIST_THREADS = 256,
    FERRY_LIST_SLICE = FERRY_LIST_THREADS * 64, /* the bytes that a block has in flight */
    FERRY_DESC_BUFFER_THREADS = 128, /* they take twice the registers, and must fit where the others do */
    FERRY_DESC_BUFFER_ENTRIES_OF_BLOCK = FERRY_DESC_BUFFER_THREADS / 32,
};

/* Entries run in no order. A solo is a short list that one block runs in order. */
struct ferry_copy_list {
    struct ferry_list_entry entries[FERRY_LONG_LIST];
    struct ferry_list_entry
        *desc_buffer; /* or NULL; replaces `entries`, with no multicast and none above a slice */
    unsigned count;
    bool is_solo;
    uint64_t longest; /* the most bytes of one entry */
    bool spreads;     /* an entry goes to a multicast address, so it is no solo */
};

#endif
