/*
 * What posting threads and the proxy share so that the threads can reach a peer's memory themselves, and the
 * posters' rare work on it. The proxy's half is src/proxy/gate.c, and test/model/gate.pml models both.
 *
 * A poster touches a region only while it is counted in its connection's gate. To take anything away, the
 * proxy closes the gate and waits until the count is zero. Posters then open it again, in a new generation,
 * in which all that they had copied from host memory is out of date.
 */
#ifndef FERRY_DETAIL_GATE_H
#define FERRY_DETAIL_GATE_H

#include "trigger.h"

/* ---- Regions ---- */

/* A region has the slot of its id modulo this. One whose slot is taken goes through the proxy. */
enum { FERRY_GATE_SLOTS = 256 };

enum ferry_whose { FERRY_OWN, FERRY_PEERS };

/*
 * An entry is a pair. Each word carries the generation's low byte, so a torn entry is never taken for valid:
 *
 *   word 0   address (48), id bits 8 to 15, generation (8)
 *   word 1   size (38), rights (2), id bits 16 to 31, generation (8)
 *
 * A region that posters cannot reach has a size of 0.
 */
enum {
    FERRY_DIRENT_ADDRESS_BITS = 48,
    FERRY_DIRENT_SIZE_BITS = 38,
    FERRY_DIRENT_ID_SHIFT = 40,
    FERRY_DIRENT_STAMP_SHIFT = 56,
};

enum ferry_rights { FERRY_MAY_READ = 0, FERRY_MAY_WRITE = 1, FERRY_MAY_ADD = 2 };

FERRY_FN struct ferry_pair ferry_dirent_of(ferry_u32 id, ferry_u64 address, ferry_u64 bytes, ferry_u64 rights)
{
    const ferry_u64 size =
        address >> FERRY_DIRENT_ADDRESS_BITS ? 0 : ferry_saturate(bytes, FERRY_DIRENT_SIZE_BITS);
    const struct ferry_pair entry = {
        {ferry_bits(address, 0, FERRY_DIRENT_ADDRESS_BITS) | ferry_bits(id, 8, 8)
                                                                 << FERRY_DIRENT_ADDRESS_BITS,
         size | rights << FERRY_DIRENT_SIZE_BITS | ferry_bits(id, 16, 16) << FERRY_DIRENT_ID_SHIFT}};
    return entry;
}

FERRY_FN struct ferry_pair ferry_dirent_stamp(struct ferry_pair entry, ferry_u32 generation)
{
    for (int i = 0; i < 2; i++)
        entry.word[i] = ferry_bits(entry.word[i], 0, FERRY_DIRENT_STAMP_SHIFT) |
                        (ferry_u64)generation << FERRY_DIRENT_STAMP_SHIFT;
    return entry;
}

FERRY_FN bool ferry_dirent_is_of(struct ferry_pair entry, ferry_u32 generation)
{
    const ferry_u64 stamp = (ferry_u64)generation << FERRY_DIRENT_STAMP_SHIFT;
    return ((entry.word[0] ^ stamp) | (entry.word[1] ^ stamp)) >> FERRY_DIRENT_STAMP_SHIFT == 0;
}

/* Whether the entry is that region's, holds the range and gives the rights. */
FERRY_FN bool ferry_dirent_allows(struct ferry_pair entry, ferry_u32 id, ferry_u64 offset, ferry_u32 bytes,
                                  ferry_u64 rights)
{
    const ferry_u64 size = ferry_bits(entry.word[1], 0, FERRY_DIRENT_SIZE_BITS);
    const ferry_u32 found = (ferry_u32)(ferry_bits(entry.word[0], FERRY_DIRENT_ADDRESS_BITS, 8) |
                                        ferry_bits(entry.word[1], FERRY_DIRENT_ID_SHIFT, 16) << 8);
    return (found == id >> 8) & ((~entry.word[1] >> FERRY_DIRENT_SIZE_BITS & rights) == 0) & (offset < size) &
           (offset + bytes <= size);
}

FERRY_FN ferry_u64 ferry_dirent_address(ferry_u64 first_word, ferry_u64 offset)
{
    return ferry_bits(first_word, 0, FERRY_DIRENT_ADDRESS_BITS) + offset;
}

/* ---- The gate ---- */

/* The stamp of a directory's entries, by which they differ from empty slots. */
enum { FERRY_IN_DIRECTORY = 1 };

/* In host memory. An entry leaves it only while the gate is closed and empty. */
struct ferry_directory {
    ferry_u64 permit; /* the generation in which posters may open the gate, or 0. Its low byte is not 0. */
    ferry_u64 opened; /* the last one in which they have set about it */
    struct ferry_pair entries[2][FERRY_GATE_SLOTS];
};

/* In the posters' own memory. */
struct ferry_gate {
    ferry_u64 state;  /* from the lowest: the threads inside (32), the generation or 0 (31), closed (1) */
    ferry_u64 opener; /* 1 while a poster is opening it */
    struct ferry_directory *directory;
    struct ferry_pair entries[2][FERRY_GATE_SLOTS] __attribute__((aligned(128))); /* copied on first use */
};

#define FERRY_GATE_CLOSED ((ferry_u64)1 << 63)

/* The generation in which the gate is open, or else a number below 1. */
FERRY_FN int ferry_gate_generation(ferry_u64 state)
{
    return (int)(state >> 32);
}

/* ---- A channel ---- */

/* In host memory. Positions here and below count from the FIFO's first. */
struct ferry_grant {
    ferry_u64 complete; /* the channel's triggers before this position have all arrived */
    ferry_u64 signal;   /* the address of the peer's word for direct signals, or 0 */
    ferry_u64 channel;  /* its id, while it may go direct */
};

enum { FERRY_POSTED, FERRY_COMPLETE };
enum { FERRY_PASS, FERRY_SIGNAL };

/* In the posters' own memory. */
struct ferry_posters {
    struct ferry_pair positions; /* the end of the channel's last trigger, and a copy of `complete` */
    struct ferry_pair granted; /* ferry_pass_of() the generation that has the grant, and a copy of `signal` */
    ferry_u64 signals, bytes, tickets; /* that have gone direct, laid out as ferry_amounts */
    ferry_u64 reader;                  /* 1 while a poster is reading `complete` */
    ferry_u64 posted_ns;
    ferry_u64 checker;    /* 1 while a poster is reading the channel's failure word */
    ferry_u64 checked_us; /* when one last found no failure there */
    const struct ferry_grant *grant;
    const ferry_u64 *failure; /* these two are the port's, here so that no register has to hold them */
    const struct ferry_lookout *lookout;
};

FERRY_FN ferry_u64 ferry_pass_of(int generation, ferry_u32 channel)
{
    return (ferry_u64)(ferry_u32)generation << 32 | channel;
}

/* The one rule of order: a channel goes direct only while it has nothing outstanding at the proxy. */
FERRY_FN bool ferry_nothing_outstanding(struct ferry_pair positions)
{
    return positions.word[FERRY_POSTED] <= positions.word[FERRY_COMPLETE];
}

/* ---- The posters' rare work ---- */

/* No poster depends on another for longer than this many polls. It goes through the proxy instead. */
#define FERRY_GATE_POLLS 1024U

/* No trigger is complete sooner after its post, so a stream of them pays for no read over PCIe. */
#define FERRY_QUICKEST_TRIGGER_NS 2000U

FERRY_FN void ferry_await_zero(const ferry_u64 *word)
{
    FERRY_NO_UNROLL
    for (ferry_u32 polls = 0; polls < FERRY_GATE_POLLS && (ferry_u32)ferry_load_gpu(word) != 0; polls++)
        ferry_relax(polls);
}

/* Returns true with the lock, or else false once the thread that had it has done the work. */
FERRY_FN bool ferry_lock_or_await(ferry_u64 *lock)
{
    if (ferry_cas_gpu(lock, 0, 1) == 0) {
        ferry_acquire_gpu(lock); /* [unlock] */
        return true;
    }
    ferry_await_zero(lock);
    return false;
}

/* Returns whether the channel has nothing outstanding, as far as the proxy has said by now. */
FERRY_FN bool ferry_posters_catch_up(struct ferry_posters *posters)
{
    const ferry_u64 posted_ns = ferry_load_gpu(&posters->posted_ns);
    if (ferry_nothing_outstanding(ferry_load_pair_gpu(&posters->positions)))
        return true;
    /* CPU threads leave the time at 0. */
    if (posted_ns != 0 && ferry_now_ns() - posted_ns < FERRY_QUICKEST_TRIGGER_NS)
        return false;
    if (ferry_lock_or_await(&posters->reader)) {
        const ferry_u64 signal = ferry_load_sys(&posters->grant->signal);
        /* [complete] Pairs with the release in ferry_direct_publish(), and passes it on to all posters. */
        const ferry_u64 complete = ferry_acquire_sys(&posters->grant->complete);
        ferry_store_gpu(&posters->granted.word[FERRY_SIGNAL], signal);
        ferry_release_gpu(&posters->positions.word[FERRY_COMPLETE], complete);
        ferry_release_gpu(&posters->reader, 0); /* [unlock] */
    }
    return ferry_nothing_outstanding(ferry_load_pair_gpu(&posters->positions));
}

/*
 * [opening] Pairs with close_gate(): either the proxy sees `opened` and closes the gate, or the opener
 * sees that the permit has gone. The opener clears the closed bit first, so it never undoes that close.
 */
FERRY_FN void ferry_gate_open(struct ferry_gate *gate)
{
    struct ferry_directory *directory = gate->directory;
    const struct ferry_pair empty = {{0, 0}};
    const ferry_u64 permit = ferry_acquire_sys(&directory->permit);
    if (permit == 0 || ferry_gate_generation(ferry_load_gpu(&gate->state)) > 0)
        return;
    ferry_and_gpu(&gate->state, ~(ferry_u32)0);
    if (ferry_store_then_load_sys(&directory->opened, permit, &directory->permit) != permit)
        return;
    /* The stamps come round again after 255 generations. */
    FERRY_NO_UNROLL
    for (int slot = 0; slot < FERRY_GATE_SLOTS; slot++) {
        ferry_store_pair_gpu(&gate->entries[FERRY_OWN][slot], empty);
        ferry_store_pair_gpu(&gate->entries[FERRY_PEERS][slot], empty);
    }
    ferry_add_release_gpu(&gate->state, permit << 32); /* [open] */
}

/* Inside the gate. An id of 0 stands for no region. */
FERRY_FN void ferry_gate_copy_dirent(struct ferry_gate *gate, int whose, ferry_u32 id, int generation)
{
    struct ferry_pair *copy = &gate->entries[whose][id % FERRY_GATE_SLOTS];
    if (id == 0 || ferry_dirent_is_of(ferry_load_pair_gpu(copy), (ferry_u32)generation))
        return;
    const struct ferry_pair entry =
        ferry_load_pair_sys(&gate->directory->entries[whose][id % FERRY_GATE_SLOTS]);
    if (ferry_dirent_is_of(entry, FERRY_IN_DIRECTORY))
        ferry_store_pair_gpu(copy, ferry_dirent_stamp(entry, (ferry_u32)generation));
}

/* Inside the gate. */
FERRY_FN void ferry_posters_copy_grant(struct ferry_posters *posters, ferry_u32 channel, int generation)
{
    const ferry_u64 pass = ferry_pass_of(generation, channel);
    if (ferry_load_gpu(&posters->granted.word[FERRY_PASS]) == pass)
        return;
    const struct ferry_pair granted = {{pass, ferry_load_sys(&posters->grant->signal)}};
    if (ferry_load_sys(&posters->grant->channel) == channel)
        ferry_store_pair_gpu(&posters->granted, granted);
}

/*
 * For a poster that has found something out of date, and has left the gate. It renews what it can, and
 * returns whether another try is of use.
 */
FERRY_RARE_FN bool ferry_gate_renew(struct ferry_gate *gate, struct ferry_posters *posters, ferry_u32 channel,
                                    ferry_u32 own_id, ferry_u32 peers_id, int generation)
{
    /* Threads that keep trying a closed gate would keep its count from ever being zero. */
    if (generation <= 0)
        ferry_await_zero(&gate->state);
    if (!ferry_posters_catch_up(posters))
        return false;
    if (generation <= 0 && ferry_lock_or_await(&gate->opener)) {
        ferry_gate_open(gate);
        ferry_release_gpu(&gate->opener, 0); /* [unlock] */
    }
    generation = ferry_gate_generation(ferry_gate_enter(&gate->state, 1));
    if (generation > 0) {
        ferry_acquire_gpu(&gate->state); /* [open] */
        ferry_posters_copy_grant(posters, channel, generation);
        FERRY_NO_UNROLL
        for (int whose = FERRY_OWN; whose <= FERRY_PEERS; whose++)
            ferry_gate_copy_dirent(gate, whose, whose == FERRY_OWN ? own_id : peers_id, generation);
    }
    ferry_add_release_gpu(&gate->state, (ferry_u64)-1); /* [left] */
    return generation > 0;
}

#endif
