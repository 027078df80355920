#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/state/comm.h"
#include "device/nvtx.h"

ferry_range ferry_range_begin(ferry_comm *comm, const char *name)
{
    /* [observations] Pairs with the store in switch_to(): the event ring and NVTX are ready. */
    const unsigned on =
        comm && name ? atomic_load_explicit(&comm->ranges.observations, memory_order_acquire) : 0;
    if (on & FERRY_OBSERVE_NVTX)
        ferry_nvtx_push(name);
    return (ferry_range){comm, name, on & FERRY_OBSERVE_TRACE ? ferry_now_ns() : 0, on};
}

static void record(const ferry_range *range)
{
    struct ferry_ranges *ranges = &range->comm->ranges;
    struct ferry_range_record made = {range->begin_ns, ferry_now_ns(), (int32_t)syscall(SYS_gettid), ""};
    memcpy(made.name, range->name, strnlen(range->name, sizeof(made.name) - 1));
    pthread_mutex_lock(&ranges->lock);
    *FERRY_EVENT_RING_NEXT(&ranges->events, struct ferry_range_record) = made;
    pthread_mutex_unlock(&ranges->lock);
}

void ferry_range_end(const ferry_range *range)
{
    if (range && range->observations & FERRY_OBSERVE_TRACE && !ferry_comm_is_inherited(range->comm))
        record(range);
    if (range && range->observations & FERRY_OBSERVE_NVTX)
        ferry_nvtx_pop();
}
