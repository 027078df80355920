/* How a channel ends. */
#include <stdlib.h>
#include <string.h>

#include "proxy/fanout.h"
#include "proxy/gate.h"
#include "proxy/queue_parts.h"

static void set_ending(struct ferry_proxy_channel *channel, int status)
{
    free(channel->reason);
    channel->reason = strdup(ferry_last_error());
    channel->ending = status;
}

/* [failure] Pairs with the acquire in ferry_source_failure(). The first failure stays. */
static bool store_failure(uint64_t *word, int status)
{
    return __atomic_compare_exchange_n(word, &(uint64_t){0}, (uint64_t)status, false, __ATOMIC_RELEASE,
                                       __ATOMIC_RELAXED);
}

bool ferry_queue_publish_failure(struct ferry_channel_words *words, int status)
{
    store_failure(&words->wait_failure, status);
    return store_failure(&words->post_failure, status);
}

void ferry_queue_report_failure(struct ferry_proxy *proxy, struct ferry_proxy_channel *channel)
{
    if (ferry_queue_publish_failure(channel->words, channel->failure))
        proxy->config.on_failure(channel);
}

void ferry_queue_end_waits(struct ferry_proxy_channel *channel, int status)
{
    if (channel->ending == FERRY_OK)
        set_ending(channel, status);
    store_failure(&channel->words->wait_failure, status);
}

void ferry_queue_fail(struct ferry_proxy_channel *channel, int status)
{
    channel->batch_key.header = 0;
    if (channel->failure == FERRY_OK) {
        channel->failure = status;
        set_ending(channel, status);
    }
    ferry_direct_leave(channel);
    if (channel->fanout)
        channel->fanout->is_due = true;
    if (channel->connection)
        activate(channel);
}

void ferry_queue_abandon(struct ferry_proxy *proxy, struct ferry_proxy_channel *channel, int status)
{
    ferry_queue_fail(channel, status);
    ferry_queue_report_failure(proxy, channel);
    channel->abandoned = true;
}
