/* Reading the counters, and the records that long waits leave. */
#include "core/channel/channel.h"
#include "core/observe/snapshot.h"

#include <ferry/detail/wait_record.h>

#include "base/sized.h"
#include "proxy/fanout.h"
#include "proxy/gate.h"
#include "proxy/queue.h"

/* A waiter that has lost its core or its turn on the GPU misses a tick. */
enum { FRESH_TICKS = 2 };

struct ferry_recorded_wait ferry_wait_record_read(const ferry_comm *comm, const uint64_t *failure,
                                                  unsigned index)
{
    const uint64_t record = ferry_load_gpu(failure + 1 + index);
    const uint64_t age = ferry_load_gpu(&comm->lookout->tick) - (record >> FERRY_RECORD_TICK_SHIFT);
    if (ferry_bits(age, 0, FERRY_RECORD_TICK_BITS) > FRESH_TICKS || ferry_load_gpu(failure) != 0)
        return (struct ferry_recorded_wait){FERRY_AWAITS_NOTHING, 0, 0};
    return (struct ferry_recorded_wait){
        (enum ferry_awaited)ferry_bits(record, 0, FERRY_RECORD_KIND_BITS),
        ferry_bits(record, FERRY_RECORD_AMOUNT_SHIFT, FERRY_RECORD_AMOUNT_BITS),
        (ferry_bits(record, FERRY_RECORD_TIME_SHIFT, FERRY_RECORD_TIME_BITS) << FERRY_RECORD_TIME_UNIT) /
            FERRY_MS};
}

void ferry_channel_count(const ferry_channel *channel, ferry_channel_counters *counters)
{
    const struct ferry_recorded_wait wait =
        ferry_wait_record_read(channel->comm, &channel->proxy.words->wait_failure, 0);
    ferry_queue_count(&channel->proxy, counters);
    if (wait.kind == FERRY_AWAITS_NOTHING || wait.waited_ms < counters->waited_ms)
        return;
    counters->awaited = wait.kind;
    counters->missing = wait.kind == FERRY_AWAITS_SIGNALS || wait.kind == FERRY_AWAITS_WORD ? wait.amount : 0;
    counters->waited_ms = wait.waited_ms;
}

struct search {
    uint32_t channel;
    uint64_t found;
};

static void count_if_sought(void *context, uint32_t channel)
{
    struct search *search = context;
    search->found += channel == search->channel;
}

int ferry_channel_counters_query_sized(ferry_channel *channel, ferry_channel_counters *counters, size_t size)
{
    if (!channel || !counters)
        return ferry_fail_null(channel ? "counters" : "channel");
    const int status = ferry_channel_check_thread(channel);
    if (status != FERRY_OK)
        return status;
    const struct ferry_fanout *fanout = channel->of_team ? channel->proxy.fanout : NULL;
    struct search search = {channel->proxy.entry.id, 0};
    ferry_channel_counters sum = {.in_fifo = 0};
    ferry_direct_collect(channel->comm->proxy, &channel->proxy, FERRY_FOREVER, FERRY_COLLECTING_NS);
    ferry_proxy_lock(channel->comm->proxy);
    const struct ferry_ring *ring = fanout ? fanout->ring : channel->proxy.ring;
    if (ring)
        ferry_ring_count(ring, count_if_sought, &search);
    ferry_channel_count(channel, &sum);
    for (unsigned member = 0; fanout && member < fanout->size; member++)
        ferry_channel_count((const ferry_channel *)fanout->member_channels[member], &sum);
    ferry_proxy_unlock(channel->comm->proxy);
    sum.in_fifo = search.found;
    ferry_copy_sized(counters, size, &sum, sizeof(sum));
    return FERRY_OK;
}

int ferry_counters_query_sized(ferry_comm *comm, ferry_counters *counters, size_t size)
{
    if (!comm || !counters)
        return ferry_fail_null(comm ? "counters" : "comm");
    const int status = ferry_comm_check_process(comm);
    if (status != FERRY_OK)
        return status;
    if (comm->options.proxy_threads > 1 && ferry_proxy_this_thread(comm->proxy))
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "with several proxy threads, a handler must not make this call");
    ferry_counters sum = {.triggers = 0};
    if (atomic_load(&comm->ranges.observations) & FERRY_OBSERVE_COUNTERS)
        ferry_direct_collect(comm->proxy, NULL, FERRY_FOREVER, FERRY_COLLECTING_NS);
    ferry_proxy_lock(comm->proxy);
    for (unsigned i = 0; i < comm->proxy->config.threads; i++) {
        const ferry_counters *part = &comm->proxy->threads[i].observer.counters;
        sum.triggers += part->triggers;
        sum.transport_ops += part->transport_ops;
        sum.batches += part->batches;
        sum.busy_ns += part->busy_ns;
        sum.largest_batch = MAX(part->largest_batch, sum.largest_batch);
        ferry_amounts_add(&sum.completed, part->completed);
    }
    ferry_proxy_unlock(comm->proxy);
    ferry_copy_sized(counters, size, &sum, sizeof(sum));
    return FERRY_OK;
}
