/*
 * The types that the host API and the kernel API share: status codes, and the values that a kernel holds.
 * Every other header includes this one.
 */
#ifndef FERRY_TYPES_H
#define FERRY_TYPES_H

/*
 * NVRTC has no <stdint.h>, and the libraries that stand in for it disagree about `uint64_t`. So the kernel
 * API has its own names for `uint32_t` and `uint64_t`. clang without CUDA's headers then needs no others.
 */
#if defined(__CUDACC_RTC__) || (defined(__CUDA__) && !defined(__CUDACC__))
typedef unsigned int ferry_u32;
typedef unsigned long ferry_u64;
#else
#include <stdbool.h>
#include <stdint.h>
typedef uint32_t ferry_u32;
typedef uint64_t ferry_u64;
#endif

/*
 * Every call that can fail returns FERRY_OK or one of the negative codes. docs/troubleshooting.md has their
 * usual causes.
 */
enum ferry_status {
    FERRY_OK = 0,
    FERRY_AGAIN = -1,            /* not yet, and nothing was changed */
    FERRY_ERR_ARGUMENT = -2,     /* a wrong argument or setting */
    FERRY_ERR_TIMEOUT = -3,      /* the deadline passed */
    FERRY_ERR_ABORTED = -4,      /* ferry_comm_abort() was called */
    FERRY_ERR_PEER_GONE = -5,    /* the peer exited or aborted */
    FERRY_ERR_CLOSED = -6,       /* the peer closed the channel */
    FERRY_ERR_REMOTE = -7,       /* the peer's side of the work failed */
    FERRY_ERR_TRIGGER = -8,      /* the proxy refused a trigger */
    FERRY_ERR_PORT = -9,         /* a port of another trigger version, or for the other side (kernel, host) */
    FERRY_ERR_UNSUPPORTED = -10, /* this build, machine or kind of memory cannot do it */
    FERRY_ERR_LIMIT = -11,       /* a stated limit was reached */
    FERRY_ERR_DENIED = -12,      /* the peer has another secret or protocol version */
    FERRY_ERR_MEMORY = -13,      /* out of memory */
    FERRY_ERR_SYSTEM = -14,      /* a system call failed */
    FERRY_ERR_CUDA = -15,        /* a driver call failed */
    FERRY_ERR_STUCK = -16,       /* the driver held up a copy for FERRY_STUCK_MS */
    FERRY_ERR_MISMATCH = -17,    /* ranks disagree about a collective call */
};

/* Who makes certain calls, such as a channel's posts or its waits: kernels, or threads of the host. */
enum ferry_side {
    FERRY_SIDE_AUTO = 0, /* the kernel if the communicator has a GPU, else the host */
    FERRY_SIDE_KERNEL = 1,
    FERRY_SIDE_HOST = 2,
};

/* A timeout that never passes. An abort or the peer's exit still ends the wait. */
#define FERRY_FOREVER (~(ferry_u64)0)

/*
 * The most signals that one wait can ask for. The counts of a whole warp must add up to less than half the
 * range of a 64-bit counter.
 */
#define FERRY_MAX_WAIT ((ferry_u64)1 << 56)

/* The version of the trigger format and of ferry_port, both of which are compiled into your kernels. */
#define FERRY_TRIGGER_VERSION 2U

/* The key in a port. By it, a kernel call checks that the port is for the caller's side and version. */
#define FERRY_PORT_KEY(side) (FERRY_TRIGGER_VERSION << 8 | (ferry_u32)(side))

/*
 * Names a region in a trigger. As the destination of a put or an add, or as the source of a get, it stands
 * for the peer's memory in the region. Anywhere else it stands for this rank's.
 */
typedef struct ferry_ref {
    ferry_u32 id;
} ferry_ref;

/*
 * A region with the address of this rank's memory in it, from ferry_region_heap(). FERRY_AT() turns a pointer
 * into that memory into the region and offset that a call takes.
 */
typedef struct ferry_heap {
    void *base;
    ferry_ref ref;
} ferry_heap;

/* Names a custom trigger's handler. It comes from ferry_handler_add(). */
typedef struct ferry_handler {
    ferry_u32 id;
} ferry_handler;

/* The number of words in a ferry_payload. */
#define FERRY_PAYLOAD_WORDS 6

/* The arguments that ferry_call() hands to its handler. */
typedef struct ferry_payload {
    ferry_u64 word[FERRY_PAYLOAD_WORDS];
} ferry_payload;

/* The most pieces in one list. */
#define FERRY_MAX_PIECES (1 << 20)

/* One copy in the list of a ferry_put_list() or a ferry_get_list(). */
typedef struct ferry_piece {
    ferry_u64 to_offset, from_offset, bytes;
} ferry_piece;

/*
 * The shape of a strided copy. It has `blocks` blocks, and each starts one stride, in bytes, after the start
 * of the one before. The destination's blocks must not overlap.
 */
typedef struct ferry_strides {
    ferry_u64 blocks, to_stride, from_stride;
} ferry_strides;

/* Stands for a flush or a custom trigger that is under way. ferry_ticket_wait() waits for it. */
typedef struct ferry_ticket {
    ferry_u64 position;
} ferry_ticket;

/* What a long wait is waiting for, as ferry_channel_counters shows it. The last three belong to teams. */
enum ferry_awaited {
    FERRY_AWAITS_NOTHING,
    FERRY_AWAITS_SIGNALS,
    FERRY_AWAITS_FLUSH, /* or another ticket */
    FERRY_AWAITS_WORD,
    FERRY_AWAITS_PACKETS,
    FERRY_AWAITS_BARRIER,
    FERRY_AWAITS_COLLECTIVE,
    FERRY_AWAITS_TRANSFER, /* a collective's send or receive */
};

/* The host memory through which long waits alert the monitor thread. Use none of its fields. */
struct ferry_lookout {
    ferry_u64 tick;
    ferry_u64 patience_ns; /* a wait that has lasted this long sets `bell` */
    ferry_u64 bell;
    ferry_u64 overdue_queue; /* the address of a copy queue that waiting kernels should serve, or 0 */
};

/* Mapped memory that can be loaded and stored. */
typedef struct ferry_view {
    void *base;
    ferry_u64 bytes;
} ferry_view;

/*
 * A group of threads that make one call together. The caller is number `member`, from 0, of `size` threads.
 */
typedef struct ferry_crew {
    ferry_u32 member, size;
} ferry_crew;

/*
 * One end of a memory channel, from ferry_memory_channel_port(). It is an immutable value that you can copy
 * freely, and is valid until the channel is closed. Use only the field `peer`.
 */
typedef struct ferry_memory_port {
    ferry_view peer;      /* the peer's memory in the channel's region */
    ferry_u64 *signalled; /* the peer's `arrived` */
    const ferry_u64 *arrived;
    ferry_u64 *consumed;
    const ferry_u64 *failure; /* in host memory */
    ferry_u64 timeout_ns;
    struct ferry_lookout *lookout;
    ferry_u32 key; /* FERRY_PORT_KEY of the side that uses it */
    ferry_u32 reserved[3];
} ferry_memory_port;

/* The type of an element. The two fp8 types are those of the OCP standard, so e4m3 has no infinity. */
enum ferry_datatype {
    FERRY_I8,
    FERRY_U8,
    FERRY_I16,
    FERRY_U16,
    FERRY_I32,
    FERRY_U32,
    FERRY_I64,
    FERRY_U64,
    FERRY_E4M3,
    FERRY_E5M2,
    FERRY_F16,
    FERRY_BF16,
    FERRY_F32,
    FERRY_F64,
};

/* How elements are combined. docs/collectives.md says how each rounds, and how it treats overflow and NaN. */
enum ferry_reduction {
    FERRY_SUM,
    FERRY_PRODUCT,
    FERRY_MIN,
    FERRY_MAX,
    FERRY_AVERAGE,
    FERRY_PREMULTIPLIED_SUM, /* each rank's elements times that rank's factor; for collectives only */
};

/* 16 bytes of elements of any type, which is what one call of <ferry/multicast.h> works on. */
typedef struct __attribute__((aligned(16), may_alias)) ferry_vector {
    ferry_u32 word[4];
} ferry_vector;

/* The addresses of a buffer that every member of a team has. */
typedef struct ferry_spread {
    char *const *unicast; /* each member's address, in a table that only the team's side can read */
    char *multicast;      /* the address of all at once, for multimem instructions only; or NULL */
} ferry_spread;

/* The number of barriers that a team has, so that as many blocks can each use their own. */
#define FERRY_TEAM_BARRIERS 256U

/*
 * What the calls of <ferry/multicast.h> take, from ferry_team_port_of(). It is an immutable value that you
 * can copy freely, and is valid until the team is destroyed.
 */
typedef struct ferry_team_port {
    ferry_spread buffers;
    char *own; /* this member's buffer */
    ferry_u64 bytes;
    ferry_u32 member, size;
    ferry_u64 id; /* the same on all members, and not that of another team of these ranks; never 0 */

    /* Use no field from here on. */
    ferry_spread flags; /* FERRY_TEAM_FLAG_BYTES(size) each, zeroed */
    char *own_flags;
    const ferry_u64 *failure; /* in host memory: 0, or the status of an abort or of a member's exit */
    ferry_u64 timeout_ns;
    struct ferry_lookout *lookout;
    ferry_u32 key;           /* FERRY_PORT_KEY of the side that uses it, or 0 if the team is not mapped */
    ferry_u32 lacks_atomics; /* some member's reductions would not be atomic with the others' */
    ferry_u32 reserved[2];
} ferry_team_port;

/*
 * The size of one of a barrier's two rows, each of which has a word for every member. One row counts the
 * members' arrivals, and the other this member's own.
 */
#define FERRY_TEAM_ROW_BYTES(size) (((ferry_u64)(size) + 15) / 16 * 128)

/* The memory that each member of a team of `size` needs: all of its barriers, and a line for their waits. */
#define FERRY_TEAM_FLAG_BYTES(size) (2 * FERRY_TEAM_ROW_BYTES(size) * FERRY_TEAM_BARRIERS + 128)

/* ---- Opaque values ---- */

/*
 * The structs in this section are public only so that they can be passed by value. Use none of their fields.
 */

/* The unit of ferry_packets_put(). Each half holds 4 bytes of data, with the flag above them. */
typedef struct __attribute__((aligned(16))) ferry_packet {
    ferry_u64 half[2];
} ferry_packet;

/* A counter in host memory that has one writer. */
struct __attribute__((aligned(16))) ferry_gauge {
    ferry_u64 count;
    ferry_u64 hint; /* count + 1 while the latest signal is one that goes to the source's `behind` word */
};

/* In GPU memory: what threads that poll have last read of a counter and a failure word, for one another. */
struct ferry_sample {
    ferry_u64 round; /* odd while one of them is reading */
    ferry_u64 count, failure;
};

/*
 * A copy in GPU memory of a ferry_source's gauge. One waiter reads the counter over PCIe and publishes it
 * here, and the other waiters poll the copy.
 */
struct __attribute__((aligned(32))) ferry_watch {
    ferry_u64 value;
    ferry_u64 reader;
    ferry_u64 failure;
    ferry_u64 stream_failed; /* a call on a stream has failed */
    ferry_u64 pollers;       /* warps that are waiting for words in host memory */
    struct ferry_sample sample;
};

/* A counter that a wait polls. Its value is the gauge's count plus the two `behind` words. */
struct ferry_source {
    const struct ferry_gauge *gauge;
    const struct ferry_pair *behind; /* signals that arrive in the waiters' own memory; or NULL */
    ferry_u64 *failure;              /* in host memory: 0, or the status that ends every wait */
    struct ferry_watch *watch;       /* NULL when the host waits */
};

/* One entry of a FIFO. A trigger takes one or two. */
struct __attribute__((aligned(32))) ferry_slot {
    ferry_u64 word[4];
};

/* A FIFO as its producers see it: a ring of slots. */
struct ferry_fifo {
    ferry_u32 key;   /* FERRY_PORT_KEY of the side that posts */
    ferry_u32 shift; /* log2 of the number of slots */
    struct ferry_slot *slots;
    ferry_u64 *head; /* in the producers' own memory */
    struct ferry_source tail;
    ferry_u64 timeout_ns;
};

/*
 * One end of a port channel, from ferry_channel_port(). It is an immutable value that you can copy freely,
 * and is valid until the channel is closed.
 */
typedef struct ferry_port {
    struct ferry_fifo fifo;
    ferry_u32 channel;
    ferry_u32 waiter_key; /* FERRY_PORT_KEY of the side that waits */
    struct ferry_source flushed;
    struct ferry_source arrived;
    ferry_u64 *consumed; /* in the waiters' own memory */
    struct ferry_lookout *lookout;
    struct ferry_gate *gate;       /* in the posters' own memory; NULL if the channel has no direct path */
    struct ferry_posters *posters; /* likewise */
    ferry_u64 first_position;      /* of the FIFO */
    ferry_u64 reserved;
} ferry_port;

/*
 * Ports by peer and index, from ferry_port_table_create(). It is an immutable value that you can copy freely,
 * and is valid until ferry_port_table_destroy().
 */
typedef struct ferry_port_table {
    const ferry_port *ports;
    const ferry_u32 *first; /* the ports to rank r are first[r] up to first[r + 1] */
    ferry_u32 ranks;
    ferry_u32 key;
} ferry_port_table;

#endif
