/* <ferry/stream.h>: each call is packed here, and made by the kernel of device/port_call.cu. */
#include <ferry/stream.h>

#include "core/channel/channel.h"

static int check(const ferry_channel *channel, bool waits)
{
    int status = channel ? ferry_comm_check_alive(channel->comm) : ferry_fail_null("channel");
    if (status != FERRY_OK)
        return status;
    if (ferry_channel_is_memory(channel))
        return ferry_fail(FERRY_ERR_PORT, "calls on a stream take a port channel, not a memory channel");
    if ((waits ? channel->port.waiter_key : channel->port.fifo.key) != FERRY_PORT_KEY(FERRY_SIDE_KERNEL))
        return ferry_fail(FERRY_ERR_PORT,
                          "this call on a stream takes a channel whose %s is FERRY_SIDE_KERNEL",
                          waits ? "waiter" : "poster");
    return FERRY_OK;
}

/* The kernel would fault, and end the application's context. */
static int check_word(const ferry_comm *comm, const uint64_t *word)
{
    struct ferry_allocation allocation;
    if (!word || (uintptr_t)word % sizeof(*word) != 0)
        return ferry_fail(FERRY_ERR_ARGUMENT, "word is NULL, or not aligned to 8 bytes");
    int status = ferry_gpu_find_allocation(comm->gpu, word, &allocation);
    if (status == FERRY_OK && allocation.type == FERRY_TYPE_PAGEABLE)
        return ferry_fail(FERRY_ERR_ARGUMENT, "word is pageable or freed memory, which a kernel cannot read");
    return status;
}

int ferry_status_on_streams(ferry_channel *channel)
{
    if (!channel)
        return ferry_fail_null("channel");
    const int status = (int)__atomic_load_n(&channel->proxy.words->stream_failure, __ATOMIC_RELAXED);
    if (status == FERRY_OK || ferry_channel_status(channel) == status)
        return status;
    return ferry_fail(status, "a call on a stream ended with %s, so the later ones are skipped",
                      ferry_status_name(status));
}

static int launch(ferry_channel *channel, struct ferry_port_call call, ferry_cuda_stream stream)
{
    int status = check(channel, call.action != FERRY_CALL_POST && call.action != FERRY_CALL_FLUSH);
    if (status == FERRY_OK)
        status = ferry_status_on_streams(channel);
    if (status == FERRY_OK && call.action == FERRY_CALL_WORD_WAIT)
        status = check_word(channel->comm, call.word);
    if (status != FERRY_OK)
        return status;
    call.slots[0].word[0] |= (uint64_t)channel->port.channel << FERRY_CHANNEL_SHIFT;
    call.port = channel->port;
    call.failure = &channel->proxy.words->stream_failure;
    call.failed = &((struct ferry_watch *)channel->watches[0].address)->stream_failed;
    return ferry_port_kernel_launch(channel->comm->gpu, stream, &call);
}

/* The trigger names no channel yet. */
static int post(ferry_channel *channel, struct ferry_slot slot, const ferry_strides *strides,
                ferry_cuda_stream stream)
{
    struct ferry_port_call call = {.slots = {slot}, .action = FERRY_CALL_POST};
    if (strides)
        ferry_pack_strides(call.slots, *strides);
    return launch(channel, call, stream);
}

static int await(ferry_channel *channel, enum ferry_port_action action, const uint64_t *word, uint64_t value,
                 ferry_cuda_stream stream)
{
    return launch(channel, (struct ferry_port_call){.action = action, .word = word, .value = value}, stream);
}

int ferry_put_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, ferry_ref from,
                        uint64_t from_offset, uint64_t bytes, ferry_cuda_stream stream)
{
    return post(channel, ferry_pack_put(FERRY_OPCODE_PUT, 0, to, to_offset, from, from_offset, bytes), NULL,
                stream);
}

int ferry_put_signal_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, ferry_ref from,
                               uint64_t from_offset, uint64_t bytes, ferry_cuda_stream stream)
{
    return post(channel, ferry_pack_put(FERRY_OPCODE_PUT_SIGNAL, 0, to, to_offset, from, from_offset, bytes),
                NULL, stream);
}

int ferry_get_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, ferry_ref from,
                        uint64_t from_offset, uint64_t bytes, ferry_cuda_stream stream)
{
    return post(channel, ferry_pack_put(FERRY_OPCODE_GET, 0, to, to_offset, from, from_offset, bytes), NULL,
                stream);
}

int ferry_put_inline_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, uint64_t value,
                               uint64_t bytes, ferry_cuda_stream stream)
{
    return post(channel, ferry_pack_inline(FERRY_OPCODE_INLINE, 0, to, to_offset, value, bytes), NULL,
                stream);
}

int ferry_put_inline_signal_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset,
                                      uint64_t value, uint64_t bytes, ferry_cuda_stream stream)
{
    return post(channel, ferry_pack_inline(FERRY_OPCODE_INLINE_SIGNAL, 0, to, to_offset, value, bytes), NULL,
                stream);
}

int ferry_put_strided_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, ferry_ref from,
                                uint64_t from_offset, uint64_t bytes, ferry_strides strides,
                                ferry_cuda_stream stream)
{
    return post(channel, ferry_pack_put(FERRY_OPCODE_PUT_STRIDED, 0, to, to_offset, from, from_offset, bytes),
                &strides, stream);
}

int ferry_get_strided_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, ferry_ref from,
                                uint64_t from_offset, uint64_t bytes, ferry_strides strides,
                                ferry_cuda_stream stream)
{
    return post(channel, ferry_pack_put(FERRY_OPCODE_GET_STRIDED, 0, to, to_offset, from, from_offset, bytes),
                &strides, stream);
}

int ferry_put_list_on_stream(ferry_channel *channel, ferry_ref to, ferry_ref from, ferry_ref list,
                             uint64_t list_offset, uint64_t count, ferry_cuda_stream stream)
{
    return post(channel, ferry_pack_put(FERRY_OPCODE_PUT_LIST, 0, to, list_offset, from, list.id, count),
                NULL, stream);
}

int ferry_get_list_on_stream(ferry_channel *channel, ferry_ref to, ferry_ref from, ferry_ref list,
                             uint64_t list_offset, uint64_t count, ferry_cuda_stream stream)
{
    return post(channel, ferry_pack_put(FERRY_OPCODE_GET_LIST, 0, to, list_offset, from, list.id, count),
                NULL, stream);
}

int ferry_add_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, uint64_t value,
                        ferry_cuda_stream stream)
{
    return post(channel, ferry_pack_inline(FERRY_OPCODE_ADD, 0, to, to_offset, value, 8), NULL, stream);
}

int ferry_signal_word_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, uint64_t value,
                                ferry_cuda_stream stream)
{
    return post(channel, ferry_pack_inline(FERRY_OPCODE_SIGNAL_WORD, 0, to, to_offset, value, 8), NULL,
                stream);
}

int ferry_signal_set_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, uint64_t value,
                               ferry_cuda_stream stream)
{
    return post(channel, ferry_pack_inline(FERRY_OPCODE_SIGNAL_SET, 0, to, to_offset, value, 8), NULL,
                stream);
}

int ferry_signal_on_stream(ferry_channel *channel, ferry_cuda_stream stream)
{
    return post(channel, ferry_pack_signal(0, 1), NULL, stream);
}

int ferry_flush_on_stream(ferry_channel *channel, ferry_cuda_stream stream)
{
    return await(channel, FERRY_CALL_FLUSH, NULL, 0, stream);
}

int ferry_wait_on_stream(ferry_channel *channel, uint64_t count, ferry_cuda_stream stream)
{
    if (count > FERRY_MAX_WAIT)
        return ferry_fail(FERRY_ERR_ARGUMENT, "count is too large; allowed: up to 2^56");
    return await(channel, FERRY_CALL_WAIT, NULL, count, stream);
}

int ferry_wait_until_on_stream(ferry_channel *channel, uint64_t total, ferry_cuda_stream stream)
{
    return await(channel, FERRY_CALL_WAIT_UNTIL, NULL, total, stream);
}

int ferry_word_wait_on_stream(ferry_channel *channel, const uint64_t *word, uint64_t goal,
                              ferry_cuda_stream stream)
{
    return await(channel, FERRY_CALL_WORD_WAIT, word, goal, stream);
}
