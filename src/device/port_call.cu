// One call of the kernel API as a kernel of its own, which is how the host puts it on a stream or in a graph.
#include <ferry/device.h>

#include "port_call.h"

static __device__ int make(const ferry_port_call &call)
{
    ferry_slot slots[] = {call.slots[0], call.slots[1]};
    ferry_ticket ticket;
    ferry_u64 seen;
    switch (call.action) {
    case FERRY_CALL_POST:
        return ferry_unpack_span(slots) == 1 ? ferry_fifo_post(&call.port.fifo, slots, 1, &ticket)
                                             : ferry_fifo_post(&call.port.fifo, slots, 2, &ticket);
    case FERRY_CALL_FLUSH:
        return ferry_flush(&call.port);
    case FERRY_CALL_WAIT:
        return ferry_wait(&call.port, call.value);
    case FERRY_CALL_WAIT_UNTIL:
        return ferry_wait_until(&call.port, call.value);
    default:
        return ferry_word_wait(&call.port, call.word, call.value, &seen);
    }
}

// Nobody gets a status from here, so after a failure later calls are skipped instead of sending bad data.
extern "C" __global__ void __launch_bounds__(1)
    ferry_make_port_call(const __grid_constant__ ferry_port_call call)
{
    const int status = ferry_load_gpu(call.failed) ? FERRY_OK : make(call);
    if (status == FERRY_OK || ferry_cas_gpu(call.failed, 0, 1) != 0)
        return;
    ferry_store_sys(call.failure, static_cast<ferry_u64>(status));
    // Through the FIFO, so that earlier posts still arrive. Where the host posts, no post is skipped, and the
    // FIFO refuses this one.
    ferry_slot slot = ferry_pack_header(FERRY_OPCODE_GIVE_UP, 1, call.port.channel, 0);
    ferry_ticket ticket;
    ferry_fifo_post(&call.port.fifo, &slot, 1, &ticket);
}
