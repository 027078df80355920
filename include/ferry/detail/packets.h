/* Packets, which carry their own flag, for memory channels and port channels alike. */
#ifndef FERRY_DETAIL_PACKETS_H
#define FERRY_DETAIL_PACKETS_H

#include "await.h"
#include "copy.h"

FERRY_FN ferry_packet ferry_packet_of(ferry_u64 value, ferry_u32 flag)
{
    const ferry_packet packet = {
        {(ferry_u64)flag << 32 | (ferry_u32)value, (ferry_u64)flag << 32 | value >> 32}};
    return packet;
}

FERRY_FN bool ferry_packet_read(const ferry_packet *from, ferry_u32 flag, ferry_u64 *value)
{
    const ferry_packet packet = ferry_load_packet_sys(from);
    *value = packet.half[1] << 32 | (ferry_u32)packet.half[0];
    return packet.half[0] >> 32 == flag && packet.half[1] >> 32 == flag;
}

/* Waits for the caller's share of the packets, and unpacks it. The timer names the failure word. */
FERRY_FN int ferry_await_packets(ferry_crew crew, void *to, const void *packets, ferry_u64 bytes,
                                 ferry_u32 flag, ferry_u64 *check, ferry_u64 *pollers,
                                 struct ferry_timer *timer)
{
    int status = FERRY_OK;
    if (crew.member >= crew.size || (!to && bytes > 0) || flag == 0 || !packets ||
        (ferry_u64)packets % sizeof(ferry_packet) != 0)
        return FERRY_ERR_ARGUMENT;
    for (ferry_u64 i = crew.member; 8 * i < bytes; i += crew.size) {
        ferry_u64 value;
        struct ferry_pace pace = ferry_pace_of(pollers);
        for (ferry_u64 polls = 1; !ferry_packet_read((const ferry_packet *)packets + i, flag, &value);
             polls++) {
            if (status != FERRY_OK) {
                ferry_pace_leave(&pace);
                return status;
            }
            status = ferry_between_polls(polls, timer->record.failure, check, &pace, timer, 0);
        }
        ferry_pace_leave(&pace);
        ferry_word_to_bytes((char *)to + 8 * i, value, bytes - 8 * i);
    }
    return FERRY_OK;
}

#endif
