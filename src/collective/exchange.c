/* Groups of sends and receives: checking them, ordering them, and launching their kernels. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/range.h"
#include "collective/algorithms/rings.h"
#include "collective/coll.h"
#include "device/memory.h"

static_assert(sizeof(struct ferry_exchange_args) <= 4096, "a kernel's arguments have a limit");

enum { LEAST_LIST = 2048 }; /* transfers */

/*
 * Both ends of a transfer give it the same distance round the ring of ranks. So ranks that launch a group
 * with very many peers distance by distance cannot deadlock.
 */
struct entry {
    uint32_t distance;
    const ferry_transfer *transfer;
};

/* A group that is being launched. */
struct exchange {
    ferry_coll *coll;
    enum ferry_purpose purpose;
    const struct ferry_kernel *kernel;
    ferry_cuda_stream stream;
    struct entry *entries;             /* by FIFO, and within one in the caller's order */
    struct ferry_p2p_transfer *linked; /* of the part that is being launched */
    struct ferry_p2p_channel *chans;   /* on a CPU */
};

static int order_of(uint64_t one, uint64_t other)
{
    return (one > other) - (one < other);
}

static uint64_t fifo_of(const struct entry *entry)
{
    return 2 * (uint64_t)entry->distance + (entry->transfer->receives != 0);
}

static int compare_fifos(const void *one, const void *other)
{
    const struct entry *a = one, *b = other;
    return fifo_of(a) != fifo_of(b) ? order_of(fifo_of(a), fifo_of(b))
                                    : order_of((uintptr_t)a->transfer, (uintptr_t)b->transfer);
}

static void sort_into_fifos(const ferry_coll *coll, const ferry_transfer *transfers, size_t count,
                            struct entry *entries)
{
    const uint32_t size = coll->dev.size;
    for (size_t i = 0; i < count; i++) {
        const uint32_t ahead = ((uint32_t)transfers[i].peer + size - coll->dev.rank) % size;
        entries[i] = (struct entry){transfers[i].receives ? (size - ahead) % size : ahead, &transfers[i]};
    }
    qsort(entries, count, sizeof(*entries), compare_fifos);
}

/* ---- The kernel's arguments ---- */

static bool is_inter(const ferry_coll *coll, int peer)
{
    return coll->coords[peer].island != coll->dev.island;
}

/* A lost member's last sends are still in this rank's memory, as are another island's if its FIFO opened. */
static bool is_lost(const ferry_coll *coll, const ferry_transfer *transfer)
{
    const uint32_t member = coll->coords[transfer->peer].member;
    if (is_inter(coll, transfer->peer))
        return !coll->inter.fifos[2 * ferry_inter_fifo_index(coll, FERRY_FOR_CALLER, transfer->peer)];
    const uint64_t *word = &coll->dev.report->lost_members[member / 64];
    return !transfer->receives && (__atomic_load_n(word, __ATOMIC_RELAXED) >> member % 64 & 1);
}

static bool needs_only_its_peers(const ferry_coll *coll, enum ferry_purpose purpose)
{
    return coll->dev.survives_exits && purpose == FERRY_FOR_CALLER;
}

/* Whether the transfers with other ranks go on after `status`. */
static bool lets_others_go_on(const ferry_coll *coll, enum ferry_purpose purpose, int status)
{
    return status == FERRY_OK || (status == FERRY_ERR_PEER_GONE && needs_only_its_peers(coll, purpose));
}

static struct ferry_p2p_transfer describe(const struct exchange *exchange, const ferry_transfer *transfer)
{
    const ferry_coll *coll = exchange->coll;
    const struct ferry_p2p_layout *layout = &coll->p2p[exchange->purpose];
    const bool is_far = is_inter(coll, transfer->peer);
    const uint32_t member = coll->coords[transfer->peer].member;
    const uint32_t own = coll->dev.scratch.member;
    struct ferry_p2p_transfer described = {
        .data = transfer->data,
        .bytes = transfer->bytes & (2 * FERRY_MAX_BYTES - 1),
        .stamp = coll->list_stamp,
        .peer = (uint16_t)transfer->peer,
        .member = (uint8_t)member,
        .route = is_far ? FERRY_BETWEEN_ISLANDS : FERRY_IN_ISLAND,
        .receives = transfer->receives != 0,
        .is_lost = needs_only_its_peers(coll, exchange->purpose) && is_lost(coll, transfer),
    };
    if (is_far)
        described.ring =
            coll->inter.rings[2 * ferry_inter_fifo_index(coll, exchange->purpose, transfer->peer) +
                              described.receives];
    else if (member != own)
        described.ring = ferry_layout_ring(&layout->in_island, transfer->receives ? member : own,
                                           transfer->receives ? own : member);
    return described;
}

/* A send to this rank itself is one copy to its receive. */
static void add_receive(struct ferry_p2p_transfer *send, const ferry_transfer *receive)
{
    send->route = receive->bytes == send->bytes ? FERRY_TO_SELF : FERRY_TO_SELF_UNEQUAL;
    if (send->route == FERRY_TO_SELF)
        send->copy_to = receive->data;
    else
        send->other_bytes = receive->bytes;
}

/* The receives from this rank itself have no FIFO. */
static bool starts_fifo(const struct entry *entries, size_t index)
{
    return fifo_of(&entries[index]) != 1 &&
           (index == 0 || fifo_of(&entries[index]) != fifo_of(&entries[index - 1]));
}

/* How many of its FIFO's channels a transfer keeps busy. */
static uint32_t channels_for(const struct exchange *exchange, const ferry_transfer *transfer)
{
    const ferry_coll *coll = exchange->coll;
    const uint32_t most = coll->p2p[exchange->purpose].areas.channels;
    const uint64_t records = ferry_divide_up(transfer->bytes, FERRY_MAX_RECORD - FERRY_LINE_BYTES);
    if (records <= 1 || is_inter(coll, transfer->peer))
        return 1;
    if (transfer->peer == (int)coll->dev.rank)
        return (uint32_t)MIN(records, most);
    return 1 + striping_of(transfer->bytes, describe(exchange, transfer).ring.part_bytes, most).stripes;
}

/* The most for any transfer of the FIFO that starts at `first`. */
static uint32_t channels_of_fifo(const struct exchange *exchange, const struct entry *entries, size_t first,
                                 size_t count)
{
    uint32_t most = 1;
    for (size_t i = first; i < count && fifo_of(&entries[i]) == fifo_of(&entries[first]); i++) {
        const uint32_t channels = channels_for(exchange, entries[i].transfer);
        most = MAX(channels, most);
    }
    return most;
}

/*
 * Fills in `linked` and the counts in `args`. Returns how many transfers that makes. Only FIFOs with a long
 * transfer are wide, so the blocks are divided among those.
 */
static uint32_t link_transfers(const struct exchange *exchange, const struct entry *entries, size_t count,
                               struct ferry_exchange_args *args)
{
    size_t own_sends = 0;
    for (size_t i = 0; i < count; i++) {
        const uint32_t channels = starts_fifo(entries, i) ? channels_of_fifo(exchange, entries, i, count) : 0;
        own_sends += fifo_of(&entries[i]) == 0;
        args->fifos += channels > 0;
        args->wide_fifos += channels > 1;
        args->channels = MAX(channels, args->channels);
    }
    uint32_t next_wide = 0, next_narrow = args->wide_fifos, end = args->fifos, last = 0;
    for (size_t i = 0; i < count; i++) {
        if (fifo_of(&entries[i]) == 1)
            continue;
        struct ferry_p2p_transfer added = describe(exchange, entries[i].transfer);
        if (i < own_sends)
            add_receive(&added, entries[own_sends + i].transfer);
        if (!starts_fifo(entries, i))
            last = exchange->linked[last].next = end++;
        else
            last = channels_of_fifo(exchange, entries, i, count) > 1 ? next_wide++ : next_narrow++;
        exchange->linked[last] = added;
    }
    return end;
}

/* ---- Launching ---- */

/*
 * Kernels write the list from their own arguments, just before it is read. So a graph brings its transfers
 * with it, and all calls can share the memory.
 */
static int write_list(const struct exchange *exchange, const struct ferry_p2p_transfer *transfers,
                      uint32_t count, struct ferry_p2p_transfer **list)
{
    ferry_coll *coll = exchange->coll;
    struct ferry_list_args args = {.dev = coll->dev};
    int order = 0, status = FERRY_OK;
    while ((uint64_t)LEAST_LIST << order < count)
        order++;
    if (!coll->lists[order])
        status = ferry_alloc(coll->comm, FERRY_MEMORY_HOST, (LEAST_LIST * sizeof(*transfers)) << order,
                             &coll->lists[order]);
    *list = coll->lists[order];
    for (uint32_t first = 0; first < count && status == FERRY_OK; first += FERRY_TRANSFERS_IN_ARGS) {
        const uint32_t part = MIN(count - first, FERRY_TRANSFERS_IN_ARGS);
        args.to = *list + first;
        memcpy(args.transfers, transfers + first, part * sizeof(*transfers));
        status = ferry_ordered_launch(coll, coll->kernels.list, 1, part, exchange->stream, &args.dev);
    }
    return status;
}

static bool is_one_record(const struct ferry_p2p_transfer *transfer, uint32_t channels)
{
    const uint32_t ring_bytes = transfer->ring.part_bytes;
    return transfer->bytes + FERRY_LINE_BYTES <= FERRY_RECORD_BYTES(ring_bytes) ||
           striping_of(transfer->bytes, ring_bytes, channels).stripes > 0;
}

/*
 * Whether algorithms/p2p_crews.h should run the `linked` transfers. A crew never gets more threads, so one
 * transfer that long outlasts the others is better off with whole blocks.
 */
static bool suits_crews(const struct ferry_exchange_args *args, uint32_t linked, uint32_t blocks)
{
    enum { LONG_TRANSFER = 1 << 20 };
    uint64_t longest = 0, total = 0;
    if (args->dev.is_on_host || linked != args->fifos || linked > FERRY_TRANSFERS_IN_ARGS ||
        FERRY_CHANNELS_IN(args) > blocks * FERRY_CREWS_OF_A_BLOCK)
        return false;
    for (const struct ferry_p2p_transfer *transfer = args->transfers; transfer < args->transfers + linked;
         transfer++) {
        const bool is_in_island =
            transfer->route == FERRY_IN_ISLAND && is_one_record(transfer, args->areas.channels);
        if (transfer->is_lost || (!is_in_island && transfer->route != FERRY_TO_SELF))
            return false;
        longest = MAX(longest, (uint64_t)transfer->bytes);
        total += transfer->bytes;
    }
    return longest <= LONG_TRANSFER || longest * args->wide_fifos <= 2 * total;
}

static int launch_part(const struct exchange *exchange, const struct entry *entries, size_t count)
{
    ferry_coll *coll = exchange->coll;
    struct ferry_exchange_args args = {coll->dev, coll->p2p[exchange->purpose].areas, .channels = 1,
                                       .stamp = ++coll->list_stamp};
    args.dev.needs_only_its_peers = needs_only_its_peers(coll, exchange->purpose);
    if (coll->inter.tables)
        args.inter_fifos = (struct ferry_inter_fifo *)coll->inter.tables +
                           ferry_inter_fifo_index(coll, exchange->purpose, 0);
    const uint32_t linked = link_transfers(exchange, entries, count, &args);
    const uint32_t in_args = MIN(linked, FERRY_TRANSFERS_IN_ARGS);
    memcpy(args.transfers, exchange->linked, in_args * sizeof(*args.transfers));
    args.list = exchange->linked + in_args;
    if (!ferry_coll_is_on_gpu(coll))
        return ferry_exchange_on_cpu(&args, exchange->chans) ? FERRY_OK : ferry_coll_status(coll);
    const int status =
        linked > in_args ? write_list(exchange, args.list, linked - in_args, &args.list) : FERRY_OK;
    const uint32_t blocks = MIN(coll->blocks, FERRY_CHANNELS_IN(&args));
    const struct ferry_kernel *kernel =
        exchange->purpose == FERRY_FOR_CALLER && suits_crews(&args, linked, blocks) ? coll->kernels.crews
                                                                                    : exchange->kernel;
    return status == FERRY_OK
               ? ferry_ordered_launch(coll, kernel, blocks, FERRY_COLL_THREADS, exchange->stream, &args.dev)
               : status;
}

/* Where the part from `first` on ends. A GPU's blocks have room for only so many channels. */
static size_t end_of_part(const struct exchange *exchange, size_t first, size_t count)
{
    const ferry_coll *coll = exchange->coll;
    const struct entry *entries = exchange->entries;
    size_t chans = 0, of_distance = first;
    for (size_t i = first; i < count && ferry_coll_is_on_gpu(coll); i++) {
        of_distance = entries[i].distance == entries[of_distance].distance ? of_distance : i;
        if (starts_fifo(entries, i))
            chans += channels_of_fifo(exchange, entries, i, count) > 1
                         ? coll->p2p[exchange->purpose].areas.channels
                         : 1;
        if (chans > (size_t)coll->blocks * FERRY_CHANNELS_OF_A_BLOCK)
            return of_distance;
    }
    return count;
}

static int open_inter_fifos(ferry_coll *coll, const ferry_transfer *transfers, size_t count,
                            enum ferry_purpose purpose)
{
    for (size_t i = 0; i < count; i++) {
        const int peer = transfers[i].peer;
        const int status = is_inter(coll, peer) ? ferry_inter_open_fifo(coll, purpose, peer) : FERRY_OK;
        if (!lets_others_go_on(coll, purpose, status))
            return status;
    }
    return FERRY_OK;
}

int ferry_exchange_launch(ferry_coll *coll, const ferry_transfer *transfers, size_t count,
                          enum ferry_purpose purpose, const struct ferry_kernel *kernel,
                          ferry_cuda_stream stream)
{
    struct exchange exchange = {coll, purpose, kernel, stream, NULL, NULL, NULL};
    const size_t wide_fifos = MIN(count, 2 * (size_t)coll->dev.scratch.size);
    const size_t chans =
        ferry_coll_is_on_gpu(coll) ? 0 : count + wide_fifos * (coll->p2p[purpose].areas.channels - 1);
    exchange.entries = calloc(1, (count + 1) * (sizeof(*exchange.entries) + sizeof(*exchange.linked)) +
                                     chans * sizeof(*exchange.chans));
    if (!exchange.entries)
        return ferry_fail_memory("a group of transfers");
    exchange.linked = (struct ferry_p2p_transfer *)(exchange.entries + count);
    exchange.chans = (struct ferry_p2p_channel *)(exchange.linked + count);
    int status = open_inter_fifos(coll, transfers, count, purpose);
    sort_into_fifos(coll, transfers, count, exchange.entries);
    for (size_t first = 0, end; first < count && lets_others_go_on(coll, purpose, status); first = end) {
        end = end_of_part(&exchange, first, count);
        const int of_part = launch_part(&exchange, exchange.entries + first, end - first);
        status = of_part != FERRY_OK ? of_part : status;
    }
    free(exchange.entries);
    return status;
}

/* ---- The calls ---- */

static int check_transfers(const ferry_coll *coll, const ferry_transfer *transfers, size_t count)
{
    int64_t own_balance = 0;
    if (count > 0 && !transfers)
        return ferry_fail_null("transfers");
    if (count > UINT32_MAX)
        return ferry_fail(FERRY_ERR_LIMIT, "count is %zu; a group has fewer than 2^32 transfers", count);
    for (size_t i = 0; i < count; i++) {
        const ferry_transfer *transfer = &transfers[i];
        if ((unsigned)transfer->peer >= coll->dev.size)
            return ferry_fail(FERRY_ERR_ARGUMENT, "the peer of transfer %zu is %d; allowed: 0 to %u", i,
                              transfer->peer, coll->dev.size - 1);
        if (transfer->bytes > FERRY_MAX_BYTES)
            return ferry_fail(FERRY_ERR_LIMIT, "transfer %zu has %zu bytes; the most is 64 TiB", i,
                              transfer->bytes);
        if (transfer->bytes > 0 && !transfer->data)
            return ferry_fail(FERRY_ERR_ARGUMENT, "the data of transfer %zu is NULL", i);
        if (transfer->peer == (int)coll->dev.rank)
            own_balance += transfer->receives ? -1 : 1;
    }
    if (own_balance != 0)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "a transfer to this rank itself needs both its ends in one group");
    return FERRY_OK;
}

int ferry_coll_exchange(ferry_coll *coll, const ferry_transfer *transfers, size_t count,
                        ferry_cuda_stream stream)
{
    struct ferry_pins pins = {NULL, 0};
    int status = ferry_coll_check_caller(coll);
    if (status != FERRY_OK)
        return status;
    FERRY_RANGE(coll->comm, "sends and receives");
    status = ferry_coll_check_p2p(coll);
    if (status == FERRY_OK)
        status = check_transfers(coll, transfers, count);
    for (size_t i = 0; i < count && status == FERRY_OK; i++)
        status = ferry_pins_take(coll, &pins, transfers[i].data, transfers[i].bytes, stream);
    if (status == FERRY_OK)
        status = ferry_coll_launched(coll, ferry_exchange_launch(coll, transfers, count, FERRY_FOR_CALLER,
                                                                 coll->kernels.send_recv, stream));
    return ferry_pins_release(coll, &pins, stream, status);
}

int ferry_coll_send(ferry_coll *coll, int peer, const void *input, size_t bytes, ferry_cuda_stream stream)
{
    return ferry_coll_exchange(coll, &(ferry_transfer){peer, false, (void *)input, bytes}, 1, stream);
}

int ferry_coll_recv(ferry_coll *coll, int peer, void *output, size_t bytes, ferry_cuda_stream stream)
{
    return ferry_coll_exchange(coll, &(ferry_transfer){peer, true, output, bytes}, 1, stream);
}
