/*
 * The trigger format, for the kernel that packs and the proxy that unpacks.
 *
 * Bit 63 of every word is the lap tag, so a slot whose stores arrive in pieces is never taken for ready,
 * and nobody has to clear a slot. The other 63 bits, from the lowest:
 *
 *   word 0   opcode (5), further slots (2), channel (28), destination region or handler (28)
 *            put, get                       inline put, add               signal   call
 *   word 1   destination offset (49)        destination offset (49)       count    the payload's top bits
 *   word 2   source offset (49), id (14)    low half (32), bytes (4)               payload word 0
 *   word 3   bytes (49), rest of id (14)    high half (32)                         payload word 1
 *
 * "id" is the source region. A call's second slot holds payload words 2 to 5, and that of a strided copy its
 * ferry_strides. A list is laid out as a put, with its own offset, region and length in words 1 to 3.
 */
#ifndef FERRY_DETAIL_TRIGGER_H
#define FERRY_DETAIL_TRIGGER_H

#include "platform.h"

/* Opcode 0 and those after the last are spare. */
enum ferry_opcode {
    FERRY_OPCODE_FLUSH = 1,
    FERRY_OPCODE_SIGNAL = 2,
    FERRY_OPCODE_PUT = 3,
    FERRY_OPCODE_PUT_SIGNAL = 4,
    FERRY_OPCODE_INLINE = 5,
    FERRY_OPCODE_INLINE_SIGNAL = 6,
    FERRY_OPCODE_CALL = 7,
    FERRY_OPCODE_GET = 8,
    FERRY_OPCODE_PUT_STRIDED = 9,
    FERRY_OPCODE_GET_STRIDED = 10,
    FERRY_OPCODE_PUT_LIST = 11,
    FERRY_OPCODE_GET_LIST = 12,
    FERRY_OPCODE_ADD = 13,
    FERRY_OPCODE_SIGNAL_WORD = 14,
    FERRY_OPCODE_GIVE_UP = 15, /* a call on a stream has failed */
    FERRY_OPCODE_SIGNAL_SET = 16,
};

enum {
    FERRY_OPCODE_BITS = 5,
    FERRY_SPAN_BITS = 2,
    FERRY_ID_BITS = 28,
    FERRY_EXTENT_BITS = 49,
    FERRY_INLINE_SIZE_BITS = 4,
    FERRY_SPAN_SHIFT = FERRY_OPCODE_BITS,
    FERRY_CHANNEL_SHIFT = FERRY_SPAN_SHIFT + FERRY_SPAN_BITS,
    FERRY_TARGET_SHIFT = FERRY_CHANNEL_SHIFT + FERRY_ID_BITS,
    FERRY_MAX_SPAN = 1 << FERRY_SPAN_BITS,
    FERRY_CALL_SPAN = 2,
    FERRY_STRIDED_SPAN = 2,
};

/* A semaphore's `behind` words, each of which has one kind of writer. */
enum { FERRY_PROXY_SIGNALS, FERRY_DIRECT_SIGNALS };

#define FERRY_LAP_BIT ((ferry_u64)1 << 63)

/* The tag that marks a slot as written for this position. Zeroed memory reads as empty on lap 0. */
FERRY_FN ferry_u64 ferry_lap_tag(ferry_u64 position, ferry_u32 shift)
{
    return (~position >> shift) << 63;
}

FERRY_FN ferry_u64 ferry_bits(ferry_u64 word, int shift, int bits)
{
    return word >> shift & (((ferry_u64)1 << bits) - 1);
}

/* A value too large for its field becomes all ones, which the proxy refuses. Nothing is truncated. */
FERRY_FN ferry_u64 ferry_saturate(ferry_u64 value, int bits)
{
    ferry_u64 most = ((ferry_u64)1 << bits) - 1;
    return value < most ? value : most;
}

FERRY_FN struct ferry_slot ferry_pack_header(enum ferry_opcode opcode, ferry_u32 span, ferry_u32 channel,
                                             ferry_u32 target)
{
    struct ferry_slot slot = {{0, 0, 0, 0}};
    slot.word[0] = (ferry_u64)opcode | (ferry_u64)(span - 1) << FERRY_SPAN_SHIFT |
                   (ferry_u64)channel << FERRY_CHANNEL_SHIFT |
                   ferry_saturate(target, FERRY_ID_BITS) << FERRY_TARGET_SHIFT;
    return slot;
}

FERRY_FN ferry_u32 ferry_unpack_opcode(const struct ferry_slot *slot)
{
    return (ferry_u32)ferry_bits(slot->word[0], 0, FERRY_OPCODE_BITS);
}

FERRY_FN ferry_u32 ferry_unpack_span(const struct ferry_slot *slot)
{
    return (ferry_u32)ferry_bits(slot->word[0], FERRY_SPAN_SHIFT, FERRY_SPAN_BITS) + 1;
}

FERRY_FN ferry_u32 ferry_unpack_channel(const struct ferry_slot *slot)
{
    return (ferry_u32)ferry_bits(slot->word[0], FERRY_CHANNEL_SHIFT, FERRY_ID_BITS);
}

FERRY_FN ferry_u32 ferry_unpack_target(const struct ferry_slot *slot)
{
    return (ferry_u32)ferry_bits(slot->word[0], FERRY_TARGET_SHIFT, FERRY_ID_BITS);
}

FERRY_FN struct ferry_slot ferry_pack_signal(ferry_u32 channel, ferry_u32 count)
{
    struct ferry_slot slot = ferry_pack_header(FERRY_OPCODE_SIGNAL, 1, channel, 0);
    slot.word[1] = count;
    return slot;
}

FERRY_FN ferry_u64 ferry_unpack_signal(const struct ferry_slot *slot)
{
    return slot->word[1];
}

/* A put of either kind: `from` and `from_offset` are for a plain one, `value` for an inline one. */
struct ferry_put_fields {
    ferry_u32 to, from;
    ferry_u64 to_offset, from_offset, bytes, value;
};

FERRY_FN struct ferry_slot ferry_pack_put(enum ferry_opcode opcode, ferry_u32 channel, ferry_ref to,
                                          ferry_u64 to_offset, ferry_ref from, ferry_u64 from_offset,
                                          ferry_u64 bytes)
{
    const int half = FERRY_ID_BITS / 2;
    ferry_u64 id = ferry_saturate(from.id, FERRY_ID_BITS);
    struct ferry_slot slot = ferry_pack_header(opcode, 1, channel, to.id);
    slot.word[1] = ferry_saturate(to_offset, FERRY_EXTENT_BITS);
    slot.word[2] = ferry_saturate(from_offset, FERRY_EXTENT_BITS) | ferry_bits(id, 0, half)
                                                                        << FERRY_EXTENT_BITS;
    slot.word[3] = ferry_saturate(bytes, FERRY_EXTENT_BITS) | (id >> half) << FERRY_EXTENT_BITS;
    return slot;
}

FERRY_FN struct ferry_put_fields ferry_unpack_put(const struct ferry_slot *slot)
{
    struct ferry_put_fields put = {ferry_unpack_target(slot), 0, slot->word[1], 0, 0, 0};
    put.from = (ferry_u32)(slot->word[2] >> FERRY_EXTENT_BITS | (slot->word[3] >> FERRY_EXTENT_BITS)
                                                                    << FERRY_ID_BITS / 2);
    put.from_offset = ferry_bits(slot->word[2], 0, FERRY_EXTENT_BITS);
    put.bytes = ferry_bits(slot->word[3], 0, FERRY_EXTENT_BITS);
    return put;
}

FERRY_FN struct ferry_slot ferry_pack_inline(enum ferry_opcode opcode, ferry_u32 channel, ferry_ref to,
                                             ferry_u64 to_offset, ferry_u64 value, ferry_u64 bytes)
{
    struct ferry_slot slot = ferry_pack_header(opcode, 1, channel, to.id);
    slot.word[1] = ferry_saturate(to_offset, FERRY_EXTENT_BITS);
    slot.word[2] = ferry_bits(value, 0, 32) | ferry_saturate(bytes, FERRY_INLINE_SIZE_BITS) << 32;
    slot.word[3] = value >> 32;
    return slot;
}

FERRY_FN struct ferry_put_fields ferry_unpack_inline(const struct ferry_slot *slot)
{
    struct ferry_put_fields put = {ferry_unpack_target(slot), 0, slot->word[1], 0, slot->word[2] >> 32, 0};
    put.value = ferry_bits(slot->word[2], 0, 32) | slot->word[3] << 32;
    return put;
}

/* Makes a strided copy of the put or get in `slots[0]`. */
FERRY_FN void ferry_pack_strides(struct ferry_slot *slots, ferry_strides strides)
{
    slots[0].word[0] |= (ferry_u64)(FERRY_STRIDED_SPAN - 1) << FERRY_SPAN_SHIFT;
    slots[1].word[0] = ferry_saturate(strides.blocks, FERRY_EXTENT_BITS);
    slots[1].word[1] = ferry_saturate(strides.to_stride, FERRY_EXTENT_BITS);
    slots[1].word[2] = ferry_saturate(strides.from_stride, FERRY_EXTENT_BITS);
    slots[1].word[3] = 0;
}

FERRY_FN ferry_strides ferry_unpack_strides(const struct ferry_slot *slots)
{
    ferry_strides strides = {slots[1].word[0], slots[1].word[1], slots[1].word[2]};
    return strides;
}

FERRY_FN void ferry_pack_call(struct ferry_slot *slots, ferry_u32 channel, ferry_handler handler,
                              const ferry_payload *payload)
{
    slots[0] = ferry_pack_header(FERRY_OPCODE_CALL, FERRY_CALL_SPAN, channel, handler.id);
    for (int i = 0; i < FERRY_PAYLOAD_WORDS; i++) {
        slots[0].word[1] |= (payload->word[i] >> 63) << i;
        slots[(i + 2) / 4].word[(i + 2) % 4] = payload->word[i] & ~FERRY_LAP_BIT;
    }
}

FERRY_FN ferry_payload ferry_unpack_call(const struct ferry_slot *slots)
{
    ferry_payload payload;
    for (int i = 0; i < FERRY_PAYLOAD_WORDS; i++)
        payload.word[i] = slots[(i + 2) / 4].word[(i + 2) % 4] | (slots[0].word[1] >> i) << 63;
    return payload;
}

#endif
