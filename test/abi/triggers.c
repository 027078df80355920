/*
 * Pins the binary format of triggers. It is compiled into users' kernels, so these words may never change
 * within a version. They are worked out from the table in detail/trigger.h.
 */
#include <stddef.h>
#include <string.h>

#include <ferry/device.h>

#include "test/support/check.h"

enum { CHANNEL = 0x1234567 };

static const ferry_ref to = {0x89abcde}, from = {0x7654321};

/* Word 0 of a one-slot trigger with opcode 0, CHANNEL and `to`. */
#define HEADER 0x44d5e6f091a2b380U

static void check_slot(struct ferry_slot slot, uint64_t header, uint64_t first, uint64_t second,
                       uint64_t third)
{
    CHECK_EQUAL(slot.word[0], header);
    CHECK_EQUAL(slot.word[1], first);
    CHECK_EQUAL(slot.word[2], second);
    CHECK_EQUAL(slot.word[3], third);
}

TEST(these_are_the_words_of_the_current_version)
{
    CHECK_EQUAL(FERRY_TRIGGER_VERSION, 2);
    CHECK_EQUAL(FERRY_PORT_KEY(FERRY_SIDE_HOST), 0x202);
    CHECK_EQUAL(sizeof(struct ferry_slot), 32);
    CHECK_EQUAL(_Alignof(struct ferry_slot), 32);
}

TEST(a_put_splits_its_source_over_two_words)
{
    check_slot(ferry_pack_put(FERRY_OPCODE_PUT, CHANNEL, to, 0x1111111111111, from, 0x1222222222222,
                              0x1333333333333),
               HEADER | 3, 0x1111111111111, 0x0643222222222222, 0x3b2b333333333333);
}

TEST(an_inline_value_has_its_size_above_its_low_half)
{
    check_slot(ferry_pack_inline(FERRY_OPCODE_INLINE, CHANNEL, to, 77, 0xfedcba9876543210, 8), HEADER | 5, 77,
               0x876543210, 0xfedcba98);
}

TEST(a_signal_has_a_count_and_no_target)
{
    check_slot(ferry_pack_signal(CHANNEL, 32), 0x91a2b382, 32, 0, 0);
}

TEST(strides_take_a_second_slot)
{
    struct ferry_slot slots[2] = {
        ferry_pack_put(FERRY_OPCODE_PUT_STRIDED, CHANNEL, to, 1, (ferry_ref){0}, 2, 3)};
    ferry_pack_strides(slots, (ferry_strides){.blocks = 4, .to_stride = 5, .from_stride = 6});
    check_slot(slots[0], HEADER | 0x20 | 9, 1, 2, 3);
    check_slot(slots[1], 4, 5, 6, 0);
}

TEST(a_payloads_top_bits_are_gathered_in_one_word)
{
    struct ferry_slot slots[2];
    const ferry_payload payload = {{FERRY_LAP_BIT | 1, 2, 3, FERRY_LAP_BIT | 4, 5, FERRY_LAP_BIT | 6}};
    ferry_pack_call(slots, CHANNEL, (ferry_handler){to.id}, &payload);
    check_slot(slots[0], HEADER | 0x20 | 7, 0x29, 1, 2);
    check_slot(slots[1], 3, 4, 5, 6);
}

TEST(the_first_lap_has_the_top_bit_and_the_second_has_not)
{
    CHECK_EQUAL(ferry_lap_tag(511, 9), 0x8000000000000000);
    CHECK_EQUAL(ferry_lap_tag(512, 9), 0);
}

/* No function's type has these two, so the record lacks them. */
TEST(a_lists_piece_is_two_offsets_and_a_size)
{
    const ferry_piece piece = {.to_offset = 1, .from_offset = 2, .bytes = 3};
    CHECK_EQUAL(sizeof(piece), 24);
    CHECK(memcmp(&piece, (uint64_t[]){1, 2, 3}, sizeof(piece)) == 0);
}

TEST(each_half_of_a_packet_has_the_flag_above_its_data)
{
    ferry_packet packet;
    ferry_packet_store(&packet, 0x1111111122222222, 7);
    CHECK_EQUAL(sizeof(packet), 16);
    CHECK_EQUAL(packet.half[0], 0x722222222);
    CHECK_EQUAL(packet.half[1], 0x711111111);
}

/* A port only points to these, so the record lacks them too. */
TEST(the_direct_paths_memory_has_the_layout_of_the_current_version)
{
    const struct ferry_pair entry =
        ferry_dirent_stamp(ferry_dirent_of(0x1234567, 0x7f0011223340, 0x2000000001, FERRY_MAY_ADD), 0x1ab);
    CHECK_EQUAL(entry.word[0], 0xab457f0011223340);
    CHECK_EQUAL(entry.word[1], 0xab0123a000000001);
    CHECK_EQUAL(offsetof(struct ferry_gate, directory), 16);
    CHECK_EQUAL(offsetof(struct ferry_gate, entries[FERRY_PEERS]), 128 + 4096);
    CHECK_EQUAL(offsetof(struct ferry_directory, entries[FERRY_PEERS]), 16 + 4096);
    CHECK_EQUAL(offsetof(struct ferry_posters, signals), 32);
    CHECK_EQUAL(offsetof(struct ferry_posters, grant), 88);
    CHECK_EQUAL(offsetof(struct ferry_grant, channel), 16);
}
