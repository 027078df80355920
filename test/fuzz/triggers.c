/*
 * Fuzzes the proxy with triggers of any bits, posted through the FIFO, for memory that is mapped, staged,
 * behind a NIC and a team's. Each region lies between guards, which nothing may read or write. A channel ends
 * flushed or failed.
 */
#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <string.h>

#include <ferry/device.h>
#include <ferry/team.h>

#include "test/fuzz/pair.h"

enum {
    GUARD_BYTES = 256,
    REGION_BYTES = 6000 /* more than a staging area */,
    GUARD = 0xa5,
    MOST_TRIGGERS = 256
};
enum { TEAMS = MEMORIES, REGIONS, CHANNELS = TRANSPORTS + 1 };

static struct pair_rank ranks[2];
static char *regions[2][REGIONS];
static ferry_channel *channels[2][CHANNELS];
static uint32_t targets[REGIONS + 1]; /* rank 0's ids: the regions, and a handler */

static void poison_guards(const char *region)
{
    ASAN_POISON_MEMORY_REGION(region - GUARD_BYTES, GUARD_BYTES);
    ASAN_POISON_MEMORY_REGION(region + REGION_BYTES, GUARD_BYTES);
}

__attribute__((no_sanitize_address)) static bool is_guarded(const volatile char *region)
{
    bool is_whole = true;
    for (int i = 0; i < GUARD_BYTES; i++)
        is_whole &= region[-1 - i] == (char)GUARD && region[REGION_BYTES + i] == (char)GUARD;
    return is_whole;
}

static void set_up_rank(struct pair_rank *self)
{
    enum { BYTES = REGION_BYTES + 2 * GUARD_BYTES };
    for (int i = 0; i < REGIONS; i++) {
        char *memory = i == STAGED ? malloc(BYTES) : NULL;
        if (!memory)
            REQUIRE_OK(ferry_alloc(self->comm, FERRY_MEMORY_HOST, BYTES, (void **)&memory));
        memset(memory, GUARD, BYTES);
        char *region = regions[self->rank][i] = memory + GUARD_BYTES;
        poison_guards(region);
        REQUIRE_OK(i == TEAMS ? ferry_team_create(self->comm, REGION_BYTES,
                                                  &(ferry_team_options){.pointer = region}, &self->team)
                              : ferry_region_share(self->comm, region, REGION_BYTES, &self->regions[i]));
    }
    ferry_view view;
    REQUIRE_OK(ferry_region_map(self->regions[MAPPED], 1 - self->rank, FERRY_SIDE_HOST, &view));
    poison_guards(view.base);
    poison_guards(ferry_team_address(self->team, 1 - self->rank));
}

static void open_channel(uint32_t which)
{
    for (int rank = 0; rank < 2; rank++)
        REQUIRE_OK(ferry_channel_close(channels[rank][which]));
    for (int rank = 0; rank < 2; rank++)
        REQUIRE_OK(which == TRANSPORTS
                       ? ferry_team_channel_open(ranks[rank].team, NULL, &channels[rank][which])
                       : ferry_channel_open(
                             ranks[rank].comm, 1 - rank,
                             (&(ferry_channel_options){.tag = which, .transport = transport_names[which]}),
                             &channels[rank][which]));
}

/* It posts what the payload says, which is checked as a trigger is. */
static int handle(void *context, ferry_channel *channel, const ferry_payload *payload, ferry_ticket ticket)
{
    const ferry_ref ref = {(uint32_t)payload->word[3]};
    (void)context;
    (void)ticket;
    const int status =
        ferry_handler_put(channel, ref, payload->word[0], ref, payload->word[1], payload->word[2]);
    return status == FERRY_AGAIN ? FERRY_OK : status;
}

static void set_up(void)
{
    ferry_handler handler;
    pair_join(ranks, 600000);
    REQUIRE(ranks[0].comm && ranks[1].comm);
    pair_run(ranks, set_up_rank);
    for (uint32_t which = 0; which < CHANNELS; which++)
        open_channel(which);
    REQUIRE_OK(ferry_handler_add(ranks[0].comm, handle, NULL, &handler));
    for (int i = 0; i < MEMORIES; i++)
        targets[i] = ferry_region_ref(ranks[0].regions[i]).id;
    targets[TEAMS] = ferry_team_ref(ranks[0].team).id;
    targets[REGIONS] = handler.id;
}

/* ---- A bad trigger ends its channel's part in the input, so most are good, or miss by little. ---- */

static uint64_t take_size(struct input *input)
{
    const uint8_t form = take_byte(input);
    return form < 176 ? form % 9U : form < 232 ? (form - 176U) * 107 : take_number(input);
}

static uint64_t take_offset(struct input *input, uint64_t reach)
{
    const uint8_t form = take_byte(input);
    if (form < 96)
        return form % 16U * 8;
    return form < 232 ? REGION_BYTES - reach + (form >= 208) : form % 2 * REGION_BYTES + take_number(input);
}

/* A team has a region of flags too, with no guards. It stays out. */
static ferry_ref take_ref(struct input *input, uint32_t usual)
{
    const uint8_t which = take_byte(input);
    if (which >= 252)
        return (ferry_ref){(uint32_t)(take_number(input) * 64)};
    return (ferry_ref){targets[which < 224 ? usual : which % COUNT_OF(targets)]};
}

static ferry_piece take_piece(struct input *input, ferry_strides strides)
{
    ferry_piece piece = {.bytes = take_size(input)};
    piece.to_offset = take_offset(input, (strides.blocks - 1) * strides.to_stride + piece.bytes);
    piece.from_offset = take_offset(input, (strides.blocks - 1) * strides.from_stride + piece.bytes);
    return piece;
}

/* Returns the span that the opcode has. */
static uint32_t pack(struct input *input, enum ferry_opcode opcode, uint32_t which, struct ferry_slot *slots)
{
    const uint32_t channel = ferry_channel_port(channels[0][which]).channel;
    const ferry_ref to = take_ref(input, opcode == FERRY_OPCODE_CALL ? REGIONS
                                         : which == TRANSPORTS       ? TEAMS
                                                                     : take_byte(input) % REGIONS);
    const ferry_ref from = take_ref(input, take_byte(input) % REGIONS);
    const bool is_strided = opcode == FERRY_OPCODE_PUT_STRIDED || opcode == FERRY_OPCODE_GET_STRIDED;
    ferry_strides strides = {1, 0, 0};
    if (is_strided) {
        strides.blocks = take_size(input);
        strides.to_stride = take_size(input) + 7;
        strides.from_stride = take_size(input);
    }
    ferry_piece piece = take_piece(input, strides);
    switch (opcode) {
    case FERRY_OPCODE_CALL:
        ferry_pack_call(slots, channel, (ferry_handler){to.id},
                        &(ferry_payload){{piece.to_offset, piece.from_offset, piece.bytes, from.id}});
        return FERRY_CALL_SPAN;
    case FERRY_OPCODE_INLINE:
    case FERRY_OPCODE_INLINE_SIGNAL:
    case FERRY_OPCODE_ADD:
    case FERRY_OPCODE_SIGNAL_WORD:
    case FERRY_OPCODE_SIGNAL_SET:
        slots[0] = ferry_pack_inline(opcode, channel, to, piece.to_offset, piece.from_offset, piece.bytes);
        return 1;
    case FERRY_OPCODE_PUT_LIST:
    case FERRY_OPCODE_GET_LIST:
        piece.to_offset = take_byte(input) % 2 ? 0 : take_offset(input, piece.bytes * sizeof(piece));
        piece.from_offset = take_ref(input, MAPPED).id;
        break;
    default:
        break;
    }
    slots[0] = ferry_pack_put(opcode, channel, to, piece.to_offset, from, piece.from_offset, piece.bytes);
    if (is_strided)
        ferry_pack_strides(slots, strides);
    return is_strided ? FERRY_STRIDED_SPAN : 1;
}

/* Makes the call that would post the trigger, if that call may go direct. */
static bool post_as_call(const ferry_port *port, const struct ferry_slot *slot)
{
    struct ferry_post post = ferry_post_of(ferry_unpack_opcode(slot));
    if (!ferry_post_copies(&post) && !ferry_post_is_inline(&post) && !ferry_post_adds(&post) &&
        post.opcode != FERRY_OPCODE_SIGNAL_SET)
        return false;
    const struct ferry_put_fields put =
        ferry_post_copies(&post) ? ferry_unpack_put(slot) : ferry_unpack_inline(slot);
    const uint64_t bytes = ferry_post_copies(&post) || ferry_post_is_inline(&post) ? put.bytes : 8;
    post = (struct ferry_post){post.opcode,     {put.to}, {put.from}, 0,    put.to_offset,
                               put.from_offset, bytes,    put.value,  false};
    REQUIRE_OK(ferry_post_by_thread(port, post));
    return true;
}

static void post(struct input *input)
{
    struct ferry_slot slots[FERRY_MAX_SPAN] = {{{0}}};
    ferry_ticket ticket;
    const uint8_t form = take_byte(input);
    const uint32_t which = take_byte(input) % CHANNELS;
    const ferry_port port = ferry_channel_port(channels[0][which]);
    const uint32_t usual = form % 15 ? form % 15U : FERRY_OPCODE_SIGNAL_SET;
    uint32_t span = pack(input, form < 252 ? usual : take_byte(input) % 32U, which, slots);
    const uint8_t flaw = take_byte(input);
    if (flaw < 114 && post_as_call(&port, slots))
        return;
    if (flaw >= 252) {
        span = 1U + flaw % FERRY_MAX_SPAN;
        slots[0].word[0] &= ~((uint64_t)(FERRY_MAX_SPAN - 1) << FERRY_SPAN_SHIFT);
        slots[0].word[0] |= (uint64_t)(span - 1) << FERRY_SPAN_SHIFT;
    } else if (flaw >= 248) { /* a channel that does not exist */
        slots[0].word[0] ^= (uint64_t)take_byte(input) << 16 << FERRY_CHANNEL_SHIFT;
    } else if (flaw >= 228) {
        apply_edit(take_edit(input), (char *)slots + sizeof(uint64_t),
                   span * sizeof(slots[0]) - sizeof(uint64_t));
    }
    for (uint32_t i = 0; i < 4 * span; i++)
        slots[i / 4].word[i % 4] &= ~FERRY_LAP_BIT;
    REQUIRE_OK(ferry_post_slots(&port, slots, span, false, &ticket));
}

void fuzz(struct input *input)
{
    if (!ranks[0].comm)
        set_up();
    for (int i = 0; i < 2 * REGIONS; i++)
        memset(regions[i % 2][i / 2], 0, REGION_BYTES);
    /* What a list is read from. */
    for (int i = 0, pieces = take_byte(input) % 3; i < pieces; i++)
        ((ferry_piece *)regions[0][MAPPED])[i] = take_piece(input, (ferry_strides){1, 0, 0});
    for (int i = 0; i < MOST_TRIGGERS && input->left > 0; i++)
        post(input);
    for (uint32_t which = 0; which < CHANNELS; which++) {
        const ferry_port port = ferry_channel_port(channels[0][which]);
        const int status = ferry_flush(&port);
        REQUIRE(status == FERRY_OK || status == FERRY_ERR_TRIGGER);
        if (status != FERRY_OK)
            open_channel(which);
    }
    for (int i = 0; i < 2 * REGIONS; i++)
        REQUIRE(is_guarded(regions[i % 2][i / 2]));
}
