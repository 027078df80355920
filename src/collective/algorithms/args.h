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
    FERRY_MAX_SHOT_ISLANDS = 64, /* of a one-shot allreduce */
    FERRY_COLL_THREADS = 512,    /* a block takes a whole SM's registers */
    FERRY_HEADER_THREADS = 32,
    FERRY_DENSE_THREADS = FERRY_COLL_THREADS + FERRY_HEADER_THREADS,
    FERRY_DENSE_BLOCK_BYTES = 32 << 10, /* the most that a block sums as dense packets */
    FERRY_HEADER_BYTES = 64,
    FERRY_LINE_BYTES = 128, /* keeps words with different writers apart */
    FERRY_SIGNATURE_BYTES = 16,
    FERRY_STRIP_BYTES = 512, /* see host_packets.h */
    FERRY_STRIP_DATA_BYTES = 480,
    FERRY_RAIL_SLOTS = 4, /* of a block, for each other island and direction */
    FERRY_KEPT_PIECES =
        FERRY_RAIL_SLOTS / 2 + 1, /* one for each message under way, and one that is being made */
    FERRY_MAX_RECORD = 128 << 10, /* of a p2p ring, with its header's line */
    FERRY_PACKET_BUFS = 2,        /* of a p2p FIFO */
    FERRY_MAX_RING = (4 << 20) - FERRY_LINE_BYTES,
    FERRY_MOST_STRIPES = 31,
    FERRY_CHANNELS_OF_A_BLOCK = FERRY_TRANSFERS_AT_ONCE,
    FERRY_CREWS_OF_A_BLOCK = 8, /* of p2p_crews.h; each takes one of the block's 16 barriers */
    /* A kernel's arguments hold 4 KiB. */
    FERRY_TRANSFERS_IN_ARGS = 96,
    FERRY_MOST_FUSED = 104,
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

/* The start of the scratch memory, and of `local`. The inter-island buffer starts with a `flag` too. */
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

/*
 * The p2p FIFOs to and from a rank on another island. Their records take turns on several data ports,
 * which go by different NICs. A sender writes each record in its send buffer, and puts it from
 * there.
 */
struct ferry_inter_fifo {
    ferry_port credits;
    const ferry_port *data; /* by data port */
    uint64_t positions[2];  /* sent, and received */
    uint64_t freed;         /* the position up to which the sender has counted the credits */
    struct ferry_area send_buf;
    uint32_t send_at; /* of the next record, in that buffer */
    uint32_t lengths; /* the offset of a uint16_t for each line of the ring: the lines of the record there */
    uint8_t ports;
    uint8_t open_ports; /* fewer if the peer has gone, and left nothing in the others */
    uint8_t unflushed;  /* a bit for each data port */
};

/* The device-side state that all calls of a coll share. layout.c sizes its areas. */
struct ferry_dev_comm {
    ferry_team_port scratch;
    char *local; /* stands for `scratch.own` where only this rank uses a word */
    struct ferry_coll_report *report;
    uint32_t rank, size;
    uint32_t first_flag;
    uint64_t first_count; /* of a port's semaphore */
    struct ferry_area counts, headers, packets, scratch_bufs;
    bool counts_finished, holds_stream;
    bool is_on_host; /* the scratch memory is, for lack of peer access; `local` is then on the GPU */
    bool survives_exits;
    bool needs_only_its_peers; /* `survives_exits`, and this is the caller's own send or receive */

    /* The first `owners` members of each island have a rail: channels to the same member of the others. */
    uint32_t island, islands, owners;
    ferry_ref inter_ref;
    char *inter_buf;
    const ferry_port *rails; /* by block and island; NULL without a rail */
    char **rail_sources;     /* by block and island; see all_islands() */
    /* Island i has the ranks from ranks_by_island[island_starts[i]] on. A last start ends the last island. */
    const uint32_t *island_starts, *ranks_by_island;
    struct ferry_area rail_slots; /* each has a signature, and then data */
};

/* A place in a team's buffers. */
struct ferry_team_place {
    ferry_spread spread;
    uint64_t offset;
};

/* How the hierarchical algorithm divides a round. See pieces.h. */
struct ferry_piece_shape {
    uint32_t bytes;                    /* of a piece; or, with parts, of each rank's part in a round */
    uint32_t share_bytes;              /* of such a part, on each rail, if its rank has no rail */
    uint32_t holders;                  /* islands */
    uint32_t widening;                 /* a partial has this many bytes for each of the caller's */
    uint32_t result_at, message_bytes; /* a message has a partial, and then a result */
    uint32_t kept_at;                  /* in the scratch buffer, where the round ends */
    uint32_t root_island, root_member;
    bool is_relayed; /* the islands other than the root's hold the pieces */
    bool sends_partials, sends_results;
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
    struct ferry_piece_shape pieces;
    uint64_t factor;
    const void *factor_at; /* where the factor lies instead; or NULL */
    uint64_t placement;    /* a hash of the two places below; 0 unless both are in teams */
    struct ferry_team_place team_input, team_output;
    uint32_t root;
    uint8_t kind, type, reduction;
    uint8_t relays; /* the members that pass on a block's share of a broadcast; 0 if the root serves all */
    bool stores_by_multicast, reduces_by_multicast;
    bool spreads_input;      /* through the scratch memory, a broadcast or an allgather stores by multicast */
    bool gathers_by_packets; /* a plain two-shot sum may send its second shot as packets */
    bool outgrows_cache;     /* so the caller's data is evicted before the scratch buffers */
    bool widens;             /* what crosses a rail is f32 */
    bool sums_densely;       /* a plain two-shot sum goes as dense packets, unless it is direct */
    struct ferry_area dense; /* where those arrive: two parts for each block */
};

/* One allreduce of those that are fused. */
struct ferry_fused_call {
    const char *input;
    char *output;
    uint32_t begin; /* if all calls' data lay end to end, each at a multiple of 16 */
    uint32_t bytes, block_bytes;
    uint8_t type, reduction, blocks, reproducible;
};

struct ferry_fused_args {
    struct ferry_coll_args rest; /* all calls but the first, as one call without buffers */
    uint64_t hash;               /* of the calls' signatures; never 0 */
    uint32_t count;              /* at least 2 */
    struct ferry_fused_call calls[FERRY_MOST_FUSED];
};

enum ferry_p2p_route {
    FERRY_IN_ISLAND,
    FERRY_BETWEEN_ISLANDS,
    FERRY_TO_SELF,        /* a send together with its receive */
    FERRY_TO_SELF_UNEQUAL /* the same, of different sizes */
};

/* The transfers with the same peer and direction are linked in their order. */
struct ferry_p2p_transfer {
    char *data;
    union {
        struct ferry_area ring; /* at the receiver */
        char *copy_to;          /* FERRY_TO_SELF */
        uint64_t other_bytes;   /* FERRY_TO_SELF_UNEQUAL */
    };
    uint64_t bytes : 48, stamp : 16; /* the stamp is that of its call */
    uint32_t next;                   /* 0 after the last */
    uint16_t peer;
    uint8_t member;
    uint8_t route : 2, receives : 1;
    uint8_t is_lost : 1; /* the host knows that the peer has gone, and has left nothing for it */
};

/* One end of a p2p channel while a call runs. One thread polls it, and the whole block copies for it. */
struct ferry_p2p_channel {
    struct ferry_p2p_transfer transfer;
    uint64_t at;         /* in the transfer's data */
    uint64_t position;   /* in the ring, over all calls so far; after channel 0, a count of chunks */
    uint64_t *kept;      /* where that is between calls */
    char *peers_scratch; /* within the island; a copy, because an acquire empties a GPU's cache */
    uint32_t chunk_bytes;
    uint32_t record, turn; /* of a stripe: its record's offset in the ring, and its chunks so far */
    uint16_t index;
    uint8_t stripes;    /* of the transfer, or 0 */
    bool waits_locally; /* channel 0 for its stripes to end, or a stripe for its start */
    bool is_open;       /* until all its transfers are done */
    bool is_ready, by_packets;
    bool is_unflushed; /* it has sent to another island */
    bool is_dropped;   /* because its peer has gone */
};

/* A rank has a row of each for each member. The first four have a word for each channel. */
enum ferry_p2p_word {
    FERRY_P2P_SENT,
    FERRY_P2P_RECEIVED,
    FERRY_P2P_FILLED,
    FERRY_P2P_FREED,
    FERRY_P2P_PACKET_HEADERS,
    FERRY_P2P_HANDOVERS,
    FERRY_P2P_WORDS
};

/* Each has FIFOs of its own, so that a collective can pass a send that has not been received yet. */
enum ferry_purpose { FERRY_FOR_CALLER, FERRY_FOR_COLLECTIVE, FERRY_PURPOSES };

/* The parts of one purpose's FIFOs that the transfers do not name. layout.c sizes them. */
struct ferry_p2p_areas {
    struct ferry_area words, packets;
    uint32_t channels; /* of a FIFO within the island */
};

struct ferry_exchange_args {
    struct ferry_dev_comm dev;
    struct ferry_p2p_areas areas;
    struct ferry_inter_fifo *inter_fifos; /* by rank */
    struct ferry_p2p_transfer *list;      /* the transfers after those below */
    uint32_t fifos;                       /* whose first transfers come before all others */
    uint32_t wide_fifos;                  /* the first of those, which have several channels */
    uint32_t channels;                    /* that the longest transfer uses */
    uint16_t stamp;
    struct ferry_p2p_transfer transfers[FERRY_TRANSFERS_IN_ARGS];
};

/* Of the kernel that writes a part of such a list, with a thread for each transfer. */
struct ferry_list_args {
    struct ferry_dev_comm dev;
    struct ferry_p2p_transfer *to;
    struct ferry_p2p_transfer transfers[FERRY_TRANSFERS_IN_ARGS];
};

/* A ring holds at least two records. */
#define FERRY_RECORD_BYTES(ring_bytes)                                 \
    ((ring_bytes) >= 2 * FERRY_MAX_RECORD ? (uint32_t)FERRY_MAX_RECORD \
                                          : (ring_bytes) / (2 * FERRY_LINE_BYTES) * FERRY_LINE_BYTES)

#define FERRY_CHANNELS_IN(args) ((args)->fifos + (args)->wide_fifos * ((args)->channels - 1))

/* These run the kernels' algorithms on the calling thread. After false, the report has the failure. */
bool ferry_collective_on_cpu(const struct ferry_coll_args *args, bool is_one_shot);
bool ferry_through_host_on_cpu(const struct ferry_coll_args *args);
bool ferry_fused_on_cpu(const struct ferry_fused_args *args);
bool ferry_exchange_on_cpu(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chans);

#endif
