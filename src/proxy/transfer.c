#include "proxy/transfer.h"

#include <inttypes.h>
#include <string.h>

#include "proxy/queue.h"
#include "proxy/staging/staging.h"

/* A trigger on its way to the queue. */
struct transfer {
    struct ferry_proxy *proxy;
    struct ferry_proxy_channel *channel;
    const struct ferry_proxy_connection *connection; /* that reaches the peer's memory */
    const char *noun;                                /* "a put" */
    struct ferry_transfer_args args;
    bool packs; /* it is staged at both ends, so the transport sees no strides */
};

/* ---- Regions ---- */

static inline int find_remote(struct transfer *transfer, const char *role, uint32_t id,
                              struct ferry_mapping **mapping)
{
    const struct ferry_proxy_channel *channel = transfer->channel;
    const struct ferry_proxy_region *region = ferry_table_find(&transfer->proxy->regions, id);
    if (transfer->proxy->is_suspended)
        return ferry_refuse("%s was posted while the communicator was suspended", transfer->noun);
    if (!region)
        return ferry_refuse("%s's %s, region %u, was released or never existed", transfer->noun, role, id);
    transfer->connection = ferry_connection_for(region, channel->connection);
    transfer->args.by_network = transfer->connection != channel->connection;
    *mapping = ferry_mapping_on(region, transfer->connection);
    if (!*mapping)
        return ferry_refuse("%s's %s, region %u, has no memory on rank %d", transfer->noun, role, id,
                            channel->peer);
    if ((*mapping)->refused)
        return ferry_refuse("%s cannot reach region %u on rank %d: %s", transfer->connection->transport->name,
                            id, channel->peer, (*mapping)->reason ? (*mapping)->reason : "");
    if (!(*mapping)->usable)
        return ferry_refuse("%s's %s, region %u on rank %d, was released", transfer->noun, role, id,
                            channel->peer);
    return FERRY_OK;
}

static int find_local(const struct transfer *transfer, const char *role, uint32_t id,
                      struct ferry_mapping **mapping)
{
    struct ferry_proxy_region *region = ferry_table_find(&transfer->proxy->regions, id);
    if (!region || !region->own.usable)
        return ferry_refuse("%s's %s, region %u, was released, is an imported one or never existed",
                            transfer->noun, role, id);
    *mapping = &region->own;
    return FERRY_OK;
}

/* The core has made a staging initiator wherever one is needed. */
static void choose_initiator(struct transfer *transfer)
{
    const struct ferry_proxy_connection *connection = transfer->connection;
    struct ferry_transfer_args *args = &transfer->args;
    const struct ferry_mapping *peers = args->kind == FERRY_OP_GET ? args->from : args->to;
    const bool at_target = ferry_needs_staging_target(peers, args->kind);
    const bool at_initiator =
        ferry_needs_local_area(connection, args->kind == FERRY_OP_GET ? args->to : args->from);
    args->initiator = at_target      ? peers->initiator
                      : at_initiator ? connection->initiators[FERRY_STAGING_ON_HOST]
                                     : NULL;
    transfer->packs = at_target && at_initiator;
}

static int find_regions(struct transfer *transfer, const struct ferry_put_fields *fields)
{
    const enum ferry_op_kind kind = transfer->args.kind;
    int status = kind == FERRY_OP_GET ? find_local(transfer, "destination", fields->to, &transfer->args.to)
                                      : find_remote(transfer, "destination", fields->to, &transfer->args.to);
    if (status == FERRY_OK && kind == FERRY_OP_PUT)
        status = find_local(transfer, "source", fields->from, &transfer->args.from);
    if (status == FERRY_OK && kind == FERRY_OP_GET)
        status = find_remote(transfer, "source", fields->from, &transfer->args.from);
    if (status != FERRY_OK)
        return status;
    if (transfer->args.to->memory.read_only)
        return ferry_refuse("%s's destination, region %u, is read-only", transfer->noun, fields->to);
    choose_initiator(transfer);
    return FERRY_OK;
}

/* ---- Ranges ---- */

static const char *at_least(uint64_t extent)
{
    return extent == ferry_saturate(UINT64_MAX, FERRY_EXTENT_BITS) ? "at least " : "";
}

static int check_range(const struct transfer *transfer, const char *role, const struct ferry_memory *memory,
                       uint64_t offset, uint64_t bytes)
{
    if (offset <= memory->bytes && bytes <= memory->bytes - offset)
        return FERRY_OK;
    return ferry_refuse(
        "%s of %s%" PRIu64 " bytes at offset %s%" PRIu64 " runs past its %s, which has %" PRIu64,
        transfer->noun, at_least(bytes), bytes, at_least(offset), offset, role, memory->bytes);
}

/* Sets and checks the transfer's range. */
static inline int set_range(struct transfer *transfer, ferry_piece piece)
{
    struct ferry_transfer_args *args = &transfer->args;
    args->to_offset = piece.to_offset;
    args->from_offset = piece.from_offset;
    args->bytes = piece.bytes;
    int status = check_range(transfer, "destination", &args->to->memory, piece.to_offset, piece.bytes);
    if (status == FERRY_OK && args->from)
        status = check_range(transfer, "source", &args->from->memory, piece.from_offset, piece.bytes);
    return status;
}

static void queue(const struct transfer *transfer)
{
    if (transfer->args.bytes > 0)
        ferry_queue_transfer(transfer->channel, &transfer->args);
}

static bool has_room(const struct transfer *transfer)
{
    return ferry_queue_room(transfer->channel) > 0;
}

/* ---- The forms ---- */

static int take_whole(struct transfer *transfer, const struct ferry_put_fields *fields)
{
    int status = set_range(transfer, (ferry_piece){fields->to_offset, fields->from_offset, fields->bytes});
    if (status == FERRY_OK)
        queue(transfer);
    return status;
}

static int take_inline(struct transfer *transfer, const struct ferry_put_fields *fields)
{
    if (fields->bytes > sizeof(fields->value))
        return ferry_refuse("an inline put carries at most 8 bytes");
    return take_whole(transfer, fields);
}

static int take_word(struct transfer *transfer, struct ferry_put_fields fields)
{
    const struct ferry_memory *to = &transfer->args.to->memory;
    fields.bytes = sizeof(uint64_t);
    if (((uintptr_t)to->base + fields.to_offset) % sizeof(uint64_t) != 0)
        return ferry_refuse("%s's word, at offset %s%" PRIu64 " of region %u, is not aligned to 8 bytes",
                            transfer->noun, at_least(fields.to_offset), fields.to_offset, fields.to);
    return take_whole(transfer, &fields);
}

/* The first block is in range. */
static int check_last_block(const struct transfer *transfer, const char *role,
                            const struct ferry_memory *memory, uint64_t offset, uint64_t blocks,
                            uint64_t stride)
{
    uint64_t distance;
    if (!__builtin_mul_overflow(blocks - 1, stride, &distance) &&
        distance <= memory->bytes - offset - transfer->args.bytes)
        return FERRY_OK;
    return ferry_refuse(
        "%s of %s%" PRIu64 " blocks with a stride of %s%" PRIu64 " runs past its %s, which has %" PRIu64,
        transfer->noun, at_least(blocks), blocks, at_least(stride), stride, role, memory->bytes);
}

static int check_strides(const struct transfer *transfer, ferry_strides strides)
{
    const struct ferry_transfer_args *args = &transfer->args;
    if (strides.blocks > 1 && strides.to_stride < args->bytes)
        return ferry_refuse("%s's blocks of %" PRIu64 " bytes overlap: the destination's stride is %" PRIu64,
                            transfer->noun, args->bytes, strides.to_stride);
    int status = check_last_block(transfer, "destination", &args->to->memory, args->to_offset, strides.blocks,
                                  strides.to_stride);
    if (status == FERRY_OK)
        status = check_last_block(transfer, "source", &args->from->memory, args->from_offset, strides.blocks,
                                  strides.from_stride);
    return status;
}

static int take_strided(struct transfer *transfer, const struct ferry_put_fields *fields,
                        ferry_strides strides, uint64_t *block)
{
    struct ferry_transfer_args *args = &transfer->args;
    int status = set_range(transfer, (ferry_piece){fields->to_offset, fields->from_offset,
                                                   strides.blocks > 0 ? fields->bytes : 0});
    if (status != FERRY_OK || args->bytes == 0)
        return status;
    status = check_strides(transfer, strides);
    if (status != FERRY_OK)
        return status;

    if (strides.blocks == 1 || (strides.to_stride == args->bytes && strides.from_stride == args->bytes)) {
        args->bytes *= strides.blocks;
        queue(transfer);
        return FERRY_OK;
    }
    if (transfer->connection->transport->capabilities & FERRY_CAP_STRIDES || transfer->packs) {
        args->strides = &strides;
        queue(transfer);
        args->strides = NULL;
        return FERRY_OK;
    }
    for (; *block < strides.blocks && has_room(transfer); ++*block) {
        args->to_offset = fields->to_offset + *block * strides.to_stride;
        args->from_offset = fields->from_offset + *block * strides.from_stride;
        queue(transfer);
    }
    return *block == strides.blocks ? FERRY_OK : FERRY_AGAIN;
}

static int find_list(const struct transfer *transfer, const struct ferry_put_fields *fields,
                     const char **pieces)
{
    struct ferry_mapping *list = NULL;
    const uint32_t id = (uint32_t)ferry_saturate(fields->from_offset, FERRY_ID_BITS);
    int status = find_local(transfer, "list", id, &list);
    if (status != FERRY_OK)
        return status;
    if (list->memory.reach == FERRY_REACH_GPU)
        return ferry_refuse("%s's list, region %u, is GPU memory; allowed: host memory", transfer->noun, id);
    if (fields->bytes > FERRY_MAX_PIECES)
        return ferry_refuse("%s's list has %s%" PRIu64 " pieces; allowed: up to %d", transfer->noun,
                            at_least(fields->bytes), fields->bytes, FERRY_MAX_PIECES);
    if (fields->to_offset > list->memory.bytes ||
        fields->bytes * sizeof(ferry_piece) > list->memory.bytes - fields->to_offset)
        return ferry_refuse("%s's list of %" PRIu64 " pieces runs past region %u, which has %" PRIu64
                            " bytes",
                            transfer->noun, fields->bytes, id, list->memory.bytes);
    *pieces = fields->bytes > 0 ? list->memory.base + fields->to_offset : NULL;
    return FERRY_OK;
}

static int set_piece_range(struct transfer *transfer, const char *pieces, uint64_t index)
{
    ferry_piece piece;
    memcpy(&piece, pieces + index * sizeof(piece), sizeof(piece));
    int status = set_range(transfer, piece);
    return status == FERRY_OK ? status
                              : ferry_refuse("piece %" PRIu64 " of a list: %s", index, ferry_last_error());
}

/* Each piece is checked twice: so that a bad list moves nothing, and in case it has been changed since. */
static int take_list(struct transfer *transfer, const struct ferry_put_fields *fields, uint64_t *piece)
{
    const uint64_t count = fields->bytes;
    const char *pieces = NULL;
    int status = find_list(transfer, fields, &pieces);
    for (uint64_t i = 0; *piece == 0 && i < count && status == FERRY_OK; i++)
        status = set_piece_range(transfer, pieces, i);
    for (; status == FERRY_OK && *piece < count && has_room(transfer); ++*piece) {
        status = set_piece_range(transfer, pieces, *piece);
        if (status == FERRY_OK)
            queue(transfer);
    }
    return status == FERRY_OK && *piece < count ? FERRY_AGAIN : status;
}

enum form { WHOLE, INLINE, WORD, STRIDED, LIST };

static const struct {
    const char *noun;
    enum ferry_op_kind kind;
    enum form form;
    bool signals;
} opcodes[1 << FERRY_OPCODE_BITS] = {
    [FERRY_OPCODE_PUT] = {"a put", FERRY_OP_PUT, WHOLE, false},
    [FERRY_OPCODE_PUT_SIGNAL] = {"a put", FERRY_OP_PUT, WHOLE, true},
    [FERRY_OPCODE_INLINE] = {"a put", FERRY_OP_INLINE, INLINE, false},
    [FERRY_OPCODE_INLINE_SIGNAL] = {"a put", FERRY_OP_INLINE, INLINE, true},
    [FERRY_OPCODE_GET] = {"a get", FERRY_OP_GET, WHOLE, false},
    [FERRY_OPCODE_PUT_STRIDED] = {"a put", FERRY_OP_PUT, STRIDED, false},
    [FERRY_OPCODE_GET_STRIDED] = {"a get", FERRY_OP_GET, STRIDED, false},
    [FERRY_OPCODE_PUT_LIST] = {"a put", FERRY_OP_PUT, LIST, false},
    [FERRY_OPCODE_GET_LIST] = {"a get", FERRY_OP_GET, LIST, false},
    [FERRY_OPCODE_ADD] = {"an add", FERRY_OP_ADD, WORD, false},
    [FERRY_OPCODE_SIGNAL_WORD] = {"an add", FERRY_OP_ADD_BEHIND, WORD, false},
    [FERRY_OPCODE_SIGNAL_SET] = {"a set", FERRY_OP_INLINE, WORD, false},
};

int ferry_transfer_take(struct ferry_proxy *proxy, struct ferry_proxy_channel *channel,
                        const struct ferry_slot *trigger, uint64_t *parts_taken)
{
    const uint32_t opcode = ferry_unpack_opcode(trigger);
    const enum form form = opcodes[opcode].form;
    if (!opcodes[opcode].noun)
        return ferry_refuse("opcode %u is not one of trigger version %u", opcode, FERRY_TRIGGER_VERSION);
    const struct ferry_put_fields fields =
        form == INLINE || form == WORD ? ferry_unpack_inline(trigger) : ferry_unpack_put(trigger);
    struct transfer transfer; /* an initialiser would first clear it, which takes longer */
    transfer.proxy = proxy;
    transfer.channel = channel;
    transfer.noun = opcodes[opcode].noun;
    transfer.args.kind = opcodes[opcode].kind;
    transfer.args.from = NULL;
    transfer.args.value = fields.value;
    transfer.args.strides = NULL;
    transfer.args.pieces = NULL;
    transfer.args.goes_last = opcode == FERRY_OPCODE_SIGNAL_SET;
    int status = find_regions(&transfer, &fields);
    if (status != FERRY_OK)
        return status;
    switch (form) {
    case WHOLE:
        status = take_whole(&transfer, &fields);
        break;
    case INLINE:
        status = take_inline(&transfer, &fields);
        break;
    case WORD:
        return take_word(&transfer, fields);
    case STRIDED:
        return take_strided(&transfer, &fields, ferry_unpack_strides(trigger), parts_taken);
    case LIST:
        return take_list(&transfer, &fields, parts_taken);
    }
    if (status == FERRY_OK && opcodes[opcode].signals)
        ferry_queue_signal(channel, 1);
    return status;
}
