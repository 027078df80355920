/* Groups of sends and receives: checking them, ordering them, and launching algorithms/p2p.h. */
#include <assert.h>
#include <stdlib.h>

#include "base/range.h"
#include "collective/coll.h"
#include "device/memory.h"

static_assert(sizeof(struct ferry_exchange_args) <= 4096, "a kernel's arguments have a limit");

/*
 * Both ends of a transfer give it the same step: its distance round the ring of ranks, and its number among
 * those of that distance. So ranks that launch a large group step by step cannot deadlock.
 */
struct entry {
    uint32_t distance, number;
    const ferry_transfer *transfer;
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

static int compare_steps(const void *one, const void *other)
{
    const struct entry *a = one, *b = other;
    return a->distance != b->distance ? order_of(a->distance, b->distance) : order_of(a->number, b->number);
}

static void sort_into_steps(const ferry_coll *coll, const ferry_transfer *transfers, size_t count,
                            struct entry *entries)
{
    const uint32_t size = coll->dev.size;
    for (size_t i = 0; i < count; i++) {
        const uint32_t ahead = ((uint32_t)transfers[i].peer + size - coll->dev.rank) % size;
        entries[i] = (struct entry){transfers[i].receives ? (size - ahead) % size : ahead, 0, &transfers[i]};
    }
    qsort(entries, count, sizeof(*entries), compare_fifos);
    for (size_t i = 1; i < count; i++)
        entries[i].number = fifo_of(&entries[i]) == fifo_of(&entries[i - 1]) ? entries[i - 1].number + 1 : 0;
    qsort(entries, count, sizeof(*entries), compare_steps);
}

static bool is_inter(const ferry_coll *coll, int peer)
{
    return coll->coords[peer].island != coll->dev.island;
}

/* A lost member's last sends are still in this rank's memory, as are another island's if its FIFO opened. */
static bool is_lost(const ferry_coll *coll, const ferry_transfer *transfer)
{
    const uint32_t member = coll->coords[transfer->peer].member;
    if (is_inter(coll, transfer->peer))
        return !coll->inter.fifos[2 * transfer->peer];
    const uint64_t *word = &coll->dev.report->lost_members[member / 64];
    return !transfer->receives && (__atomic_load_n(word, __ATOMIC_RELAXED) >> member % 64 & 1);
}

static void add_transfer(const ferry_coll *coll, struct ferry_exchange_args *args,
                         const ferry_transfer *transfer, uint8_t index)
{
    const struct ferry_p2p_transfer added = {
        .data = transfer->data,
        .bytes = transfer->bytes,
        .peer = (uint16_t)transfer->peer,
        .member = (uint16_t)coll->coords[transfer->peer].member,
        .receives = transfer->receives != 0,
        .is_inter = is_inter(coll, transfer->peer),
        .is_lost = args->dev.needs_only_its_peers && is_lost(coll, transfer),
    };
    const uint64_t chunks = ferry_divide_up(added.bytes, coll->dev.p2p_slots.part_bytes - FERRY_LINE_BYTES);
    args->p2p_channels =
        (uint32_t)ferry_clamp(added.is_inter ? 1 : chunks, args->p2p_channels, coll->dev.p2p_channels);
    args->transfers[index] = added;
    for (int earlier = index - 1; earlier >= 0; earlier--)
        if (args->transfers[earlier].peer == added.peer &&
            args->transfers[earlier].receives == added.receives) {
            args->transfers[earlier].next = index;
            return;
        }
    args->firsts[args->first_count++] = index;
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

static int launch_part(ferry_coll *coll, const struct entry *entries, size_t count,
                       enum ferry_purpose purpose, ferry_cuda_stream stream)
{
    struct ferry_exchange_args args = {coll->dev, (struct ferry_inter_fifo *)coll->inter.tables, purpose,
                                       .p2p_channels = 1};
    args.dev.needs_only_its_peers = needs_only_its_peers(coll, purpose);
    for (size_t i = 0; i < count; i++)
        add_transfer(coll, &args, entries[i].transfer, (uint8_t)i);
    /* The scratch memory may have been laid out for more blocks than the rails allow. */
    const uint32_t blocks =
        (uint32_t)ferry_clamp(coll->blocks, args.p2p_channels, args.first_count * args.p2p_channels);
    if (ferry_coll_is_on_gpu(coll))
        return ferry_ordered_launch(coll, coll->exchange, blocks, FERRY_COLL_THREADS, stream, &args.dev);
    return ferry_exchange_on_cpu(&args) ? FERRY_OK : ferry_coll_status(coll);
}

static int open_inter_fifos(ferry_coll *coll, const ferry_transfer *transfers, size_t count,
                            enum ferry_purpose purpose)
{
    for (size_t i = 0; i < count; i++) {
        const int peer = transfers[i].peer;
        const int status = is_inter(coll, peer) ? ferry_inter_open_fifo(coll, peer) : FERRY_OK;
        if (!lets_others_go_on(coll, purpose, status))
            return status;
    }
    return FERRY_OK;
}

int ferry_exchange_launch(ferry_coll *coll, const ferry_transfer *transfers, size_t count,
                          enum ferry_purpose purpose, ferry_cuda_stream stream)
{
    struct entry *entries = calloc(count + 1, sizeof(*entries));
    if (!entries)
        return ferry_fail_memory("a group of transfers");
    int status = open_inter_fifos(coll, transfers, count, purpose);
    sort_into_steps(coll, transfers, count, entries);
    for (size_t first = 0, end; first < count && lets_others_go_on(coll, purpose, status); first = end) {
        end = ferry_clamp(count, 0, first + FERRY_TRANSFERS_AT_ONCE);
        if (end < count && compare_steps(&entries[end - 1], &entries[end]) == 0)
            end--;
        const int of_part = launch_part(coll, entries + first, end - first, purpose, stream);
        status = of_part != FERRY_OK ? of_part : status;
    }
    free(entries);
    return status;
}

static int check_transfers(const ferry_coll *coll, const ferry_transfer *transfers, size_t count)
{
    int64_t own_balance = 0;
    if (count > 0 && !transfers)
        return ferry_fail_null("transfers");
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
        status = ferry_coll_launched(coll,
                                     ferry_exchange_launch(coll, transfers, count, FERRY_FOR_CALLER, stream));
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
