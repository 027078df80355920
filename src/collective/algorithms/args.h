/*
 * The arguments of the collectives' kernels. Block b works only with block b of the other ranks, in its own
 * part of the scratch memory, so calls may differ in their number of blocks. A CPU thread is one block of one
 * thread.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_ARGS_H
#define FERRY_COLLECTIVE_ALGORITHMS_ARGS_H

#include <ferry/collective.h>

enum {
    FERRY_MAX_ISLAND = 128,
    FERRY_COLL_THREADS = 512, /* a block takes a whole SM's registers */
    FERRY_HEADER_THREADS = 32,
    FERRY_HEADER_BYTES = 64,
    FERRY_LINE_BYTES = 128, /* keeps words with different writers apart */
    FERRY_SIGNATURE_BYTES = 16,
    FERRY_P2P_SLOTS = 2,
    FERRY_MIN_P2P_SLOT = 32 << 10, /* within an island of any size */
};

/* What all ranks must agree on. */
struct ferry_signature {
    uint64_t count;
    uint64_t form; /* a ferry_call_form */
};

struct ferry_call_form {
    uint8_t kind, type, reduction, algorithm;
    uint8_t blocks, reproducible;
    uint16_t root;
};

enum ferry_coll_cause {
    FERRY_CAUSE_NONE,
    FERRY_CAUSE_P2P,    /* a send or receive waited for `peer`, a rank */
    FERRY_CAUSE_MEMBER, /* a collective waited for `peer`, a member of the island */
    FERRY_CAUSE_ISLAND, /* a collective waited on the rail to `peer`, an island */
    FERRY_CAUSE_SIZES,  /* of a send and its receive */
    FERRY_CAUSE_OVERLAP,
    FERRY_CAUSE_LOST_PEER, /* of a send or receive */
};

/* The first failure, in host memory. The status is stored last. */
struct ferry_coll_report {
    uint64_t status;
    uint64_t abort_flag; /* that this rank found set; 0 if it failed first */
    uint32_t cause, peer;
    struct ferry_signature ours, theirs;
    uint64_t has_held;            /* a call has held its stream, so no later call can complete */
    const uint64_t *lost_members; /* the scratch team's, which only failures need */
};

/* The start of the scratch memory. The inter-island buffer starts with a `flag` too. */
struct ferry_abort_words {
    uint64_t flag;                /* set by any rank to the FERRY_ABORT_FLAG() of the first to fail */
    uint64_t reported, passed_on; /* this rank has told the host, and the other ranks */
    uint64_t finished;            /* blocks of this rank, if the coll orders its streams */
    /* A failed call has let its stream go on. Later ones hold nothing, and send nothing of its output. */
    uint64_t is_stopped;
    uint64_t check; /* by which this rank's waits take turns at reading host memory */
};

#define FERRY_ABORT_FLAG(rank, status) ((uint64_t)(rank)*256 + (uint64_t)(0 - (status)))
#define FERRY_ABORT_RANK(abort_flag) ((int)((abort_flag) / 256))
#define FERRY_ABORT_STATUS(abort_flag) (-(int)((abort_flag) % 256))

/* A block's counts. They are kept in the scratch memory, because a graph's arguments never change. */
struct ferry_block_counts {
    uint64_t rounds; /* of call headers; FERRY_IN_USE while a block runs, and after it has failed */
    uint64_t barriers;
};

#define FERRY_IN_USE (~(uint64_t)0)

/* Equal parts of a memory, one after another. */
struct ferry_area {
    uint32_t offset, part_bytes;
};

/* The port channels of the p2p FIFOs to and from a rank on another island. */
struct ferry_inter_fifo {
    ferry_port data, credits;
    uint64_t slots_moved[2]; /* sent, and received */
};

/* The device-side state that all calls of a coll share. layout.c sizes its areas. */
struct ferry_dev_comm {
    ferry_team_port scratch;
    struct ferry_coll_report *report;
    uint32_t rank, size;
    uint32_t first_flag;
    uint64_t first_count; /* of a port's semaphore */
    struct ferry_area counts, headers, packets, scratch_bufs, p2p_words, p2p_slots, p2p_packets;
    uint32_t p2p_channels; /* of a p2p FIFO within the island */
    bool counts_finished, holds_stream;
    bool survives_exits;
    bool needs_only_its_peers; /* `survives_exits`, and this is the caller's own send or receive */

    /* The first `owners` members of each island have a rail: channels to the same member of the others. */
    uint32_t island, islands, owners;
    ferry_ref inter_ref;
    char *inter_buf;
    const ferry_port *rails; /* by block and island; NULL without a rail */
    struct ferry_area send_bufs, recv_bufs, result_bufs, inter_slots;
};

/* A place in a team's buffers. */
struct ferry_team_place {
    ferry_spread spread;
    uint64_t offset;
};

struct ferry_coll_args {
    struct ferry_dev_comm dev;
    struct ferry_signature signature;
    const char *input;
    char *output;
    uint64_t bytes;       /* in all blocks together */
    uint64_t block_bytes; /* a multiple of 16, as are the next two */
    uint64_t slice_bytes; /* of that, for one member to reduce */
    uint64_t round_bytes;
    uint64_t keep_from, keep_bytes; /* the part of a reduction that goes to `output` */
    uint64_t factor;
    const void *factor_at; /* where the factor lies instead; or NULL */
    uint64_t placement;    /* a hash of the two places below; 0 unless both are in teams */
    struct ferry_team_place team_input, team_output;
    uint32_t root;
    uint8_t kind, type, reduction;
    bool stores_by_multicast, reduces_by_multicast;
    bool gathers_by_packets; /* a plain two-shot sum may send its second shot as packets */
    bool outgrows_cache;     /* so the caller's data is evicted before the scratch buffers */
    bool widens;             /* what crosses a rail is f32 */
};

/* The transfers with the same peer and direction are linked in their order. */
struct ferry_p2p_transfer {
    char *data;
    uint64_t bytes;
    uint16_t peer, member;
    uint8_t receives, is_inter;
    uint8_t next;    /* 0 after the last */
    uint8_t is_lost; /* the host knows that the peer has gone, and has left nothing for it */
};

enum ferry_p2p_word {
    FERRY_P2P_SENT,
    FERRY_P2P_RECEIVED,
    FERRY_P2P_FILLED,
    FERRY_P2P_FREED,
    FERRY_P2P_WORDS
};

enum ferry_purpose { FERRY_FOR_CALLER, FERRY_FOR_COLLECTIVE };

struct ferry_exchange_args {
    struct ferry_dev_comm dev;
    struct ferry_inter_fifo *inter_fifos; /* by rank */
    uint32_t purpose;                     /* a ferry_purpose */
    uint32_t p2p_channels;                /* that the longest transfer uses */
    uint32_t first_count;
    uint8_t firsts[FERRY_TRANSFERS_AT_ONCE];
    struct ferry_p2p_transfer transfers[FERRY_TRANSFERS_AT_ONCE];
};

/* These run the kernels' algorithms on the calling thread. After false, the report has the failure. */
bool ferry_collective_on_cpu(const struct ferry_coll_args *args, bool is_one_shot);
bool ferry_exchange_on_cpu(const struct ferry_exchange_args *args);

#endif
