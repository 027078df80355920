/*
 * The copy kernel's entries that go to a multicast address, where the narrowest store is an aligned word of 4
 * bytes. It is C, so that the driver's mock runs it too. Whoever includes it has defined SPREAD_FN and:
 *
 *   ferry_vector load_vector(uint64_t from), from an address that is a multiple of 16
 *   uint32_t load_word(uint64_t from), of 4; and uint32_t load_byte(uint64_t from)
 *   void spread_vector(uint64_t to, ferry_vector value)
 *   void spread_pair(uint64_t to, uint64_t value)
 *   void spread_bits(uint64_t to, uint32_t value, uint32_t mask)
 */
#ifndef FERRY_DEVICE_SPREAD_LIST_H
#define FERRY_DEVICE_SPREAD_LIST_H

#include <ferry/detail/copy_queue.h>

/* A range has a line of 16 bytes at each end that it may fill only in part. */
enum { SPREAD_LINE = 16, SPREAD_WORD = 4, SPREAD_EDGE_WORDS = 2 * SPREAD_LINE / SPREAD_WORD };

SPREAD_FN uint32_t gather_word(uint64_t from)
{
    if (from % SPREAD_WORD == 0)
        return load_word(from);
    return load_byte(from) | load_byte(from + 1) << 8 | load_byte(from + 2) << 16 | load_byte(from + 3) << 24;
}

SPREAD_FN ferry_vector gather_vector(uint64_t from)
{
    if (from % SPREAD_LINE == 0)
        return load_vector(from);
    const ferry_vector value = {
        {gather_word(from), gather_word(from + 4), gather_word(from + 8), gather_word(from + 12)}};
    return value;
}

/* What the range has in the aligned word at `at`. With `is_value`, `from` is the bytes themselves. */
SPREAD_FN void spread_part(uint64_t at, uint64_t to, uint64_t from, uint64_t bytes, bool is_value)
{
    uint32_t value = 0;
    uint32_t mask = 0;
    for (unsigned i = 0; i < SPREAD_WORD; i++) {
        const uint64_t index = at + i - to;
        if (index >= bytes)
            continue;
        value |= (is_value ? (uint32_t)(from >> 8 * index) & 0xff : load_byte(from + index)) << 8 * i;
        mask |= 0xffU << 8 * i;
    }
    if (mask != 0)
        spread_bits(at, value, mask);
}

SPREAD_FN void spread_range(ferry_crew crew, uint64_t to, uint64_t from, uint64_t bytes)
{
    const uint64_t first_line = to / SPREAD_LINE * SPREAD_LINE;
    const uint64_t last_line = (to + bytes) / SPREAD_LINE * SPREAD_LINE;
    const uint64_t body = to == first_line ? to : first_line + SPREAD_LINE;
    for (uint64_t at = body + (uint64_t)crew.member * SPREAD_LINE; at < last_line;
         at += (uint64_t)crew.size * SPREAD_LINE)
        spread_vector(at, gather_vector(from + (at - to)));
    for (uint64_t i = crew.member; i < SPREAD_EDGE_WORDS; i += crew.size) {
        const bool is_head = i < SPREAD_EDGE_WORDS / 2;
        if (is_head ? to != first_line : last_line >= body)
            spread_part((is_head ? first_line : last_line) + i * SPREAD_WORD % SPREAD_LINE, to, from, bytes,
                        false);
    }
}

/* The crew splits into groups, each of as many as a block keeps busy. */
SPREAD_FN void spread_blocks(ferry_crew crew, struct ferry_copy_piece piece,
                             const struct ferry_copy_entry *strides)
{
    const uint64_t bytes = piece.bytes;
    const uint64_t wanted = bytes / SPREAD_LINE + 1;
    const uint32_t width = wanted < crew.size ? (uint32_t)wanted : crew.size;
    const uint32_t groups = crew.size / width;
    const ferry_crew group = {crew.member % width, width};
    if (crew.member / width >= groups)
        return;
    for (uint64_t block = crew.member / width; block < piece.blocks; block += groups)
        spread_range(group, piece.to + block * strides->to, piece.from + block * strides->from, bytes);
}

/* An aligned word is never torn. */
SPREAD_FN void spread_value(const struct ferry_copy_entry *entry)
{
    const uint64_t bytes = entry->bytes;
    if (bytes == 8 && entry->to % 8 == 0)
        spread_pair(entry->to, entry->from);
    else
        for (uint64_t at = entry->to / SPREAD_WORD * SPREAD_WORD; at < entry->to + bytes; at += SPREAD_WORD)
            spread_part(at, entry->to, entry->from, bytes, true);
}

SPREAD_FN void spread_piece(ferry_crew crew, const struct ferry_copy_entry *entry, uint32_t index)
{
    const struct ferry_copy_piece piece = ferry_piece_of_entry(entry, index);
    if (entry->form.kind != FERRY_ENTRY_VALUE && piece.blocks > 1)
        spread_blocks(crew, piece, entry + 1);
    else if (entry->form.kind != FERRY_ENTRY_VALUE && piece.bytes > 0)
        spread_range(crew, piece.to, piece.from, piece.bytes);
    else if (entry->form.kind == FERRY_ENTRY_VALUE && crew.member == 0)
        spread_value(entry);
}

#endif
