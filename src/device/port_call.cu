// One call of the kernel API as a kernel of its own, which is how the host puts it on a stream or in a graph.
#include <ferry/device.h>

#include "port_call.h"

static __device__ int post(const ferry_port *port, const ferry_slot *trigger)
{
    const ferry_u32 opcode = ferry_unpack_opcode(trigger);
    ferry_slot slots[] = {trigger[0], trigger[1]};
    ferry_ticket ticket;
    if (ferry_unpack_span(trigger) > 1)
        return ferry_post_slots(port, slots, 2, false, &ticket);
    ferry_post post = ferry_post_of(opcode);
    if (opcode == FERRY_OPCODE_PUT_LIST || opcode == FERRY_OPCODE_GET_LIST)
        return ferry_post_slots(port, slots, 1, false, &ticket);
    if (ferry_post_has_data(&post)) {
        const ferry_put_fields put =
            ferry_post_copies(&post) ? ferry_unpack_put(trigger) : ferry_unpack_inline(trigger);
        post = {opcode, {put.to}, {put.from}, 0, put.to_offset, put.from_offset, put.bytes, put.value, false};
    }
    return ferry_post_by_thread(port, post);
}

static __device__ int make(const ferry_port_call &call)
{
    ferry_u64 seen;
    switch (call.action) {
    case FERRY_CALL_POST:
        return post(&call.port, call.slots);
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
    ferry_post_slot(&call.port, ferry_pack_header(FERRY_OPCODE_GIVE_UP, 1, call.port.channel, 0), nullptr);
}
