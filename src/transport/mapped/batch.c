#include "transport/mapped/batch.h"

#include <string.h>

/* Enough to keep the GPU busy through the next launch. A longer batch would only hold up the reports. */
#define MOST_WEIGHT ((uint64_t)512 << 20)

/* Later copies may share a batch with those that a signal follows, and so delay it, up to this. */
#define MOST_AHEAD_OF_A_SIGNAL ((uint64_t)1 << 20)

/* Staged copies weigh more, or the two ends of staging would take turns: a batch has 1 MiB or 128 of them. */
enum { HOP_WEIGHT = 512, LEAST_HOP_BYTES = 8 << 10 };

/* For the copy engine each entry is a driver call. */
enum { MOST_FOR_ENGINE = 64 };

void ferry_batch_open(struct ferry_batch_builder *builder, struct ferry_batch *batch, bool is_for_engine)
{
    builder->batch = batch;
    builder->header = (struct ferry_batch_header){.entries = 0};
    builder->plan = (struct ferry_batch_plan){.is_for_engine = is_for_engine};
    builder->weight = 0;
    builder->has_long_entry = false;
    ferry_hazards_clear(&builder->hazards);
}

void ferry_batch_close(struct ferry_batch_builder *builder, uint64_t number, uint32_t turn)
{
    struct ferry_batch_header *header = &builder->header;
    header->number = number;
    header->turn = turn;
    header->pieces += header->pieces == 0;
    builder->batch->header = *header;
    memcpy(&builder->batch->entries[header->entries], builder->signals,
           header->signals * sizeof(builder->signals[0]));
    builder->batch = NULL;
}

static bool has_room(const struct ferry_batch_builder *builder, unsigned more, bool is_long)
{
    const struct ferry_batch_header *header = &builder->header;
    const unsigned count = header->entries + header->signals + more;
    return count <= (builder->plan.is_for_engine          ? MOST_FOR_ENGINE
                     : is_long || builder->has_long_entry ? FERRY_LONG_LAUNCH
                                                          : FERRY_BATCH_ENTRIES);
}

/* Stream stores to another GPU are not documented, and those to pools and managed memory are refused. */
static bool takes_stream_store(const struct ferry_op *op, bool same_gpu)
{
    const struct ferry_memory *to = op->to;
    return to->type != FERRY_TYPE_POOLED && to->type != FERRY_TYPE_MANAGED &&
           (to->reach == FERRY_REACH_PINNED || same_gpu) && (op->bytes == 4 || op->bytes == 8) &&
           ((uintptr_t)to->base + op->to_offset) % op->bytes == 0;
}

/* A semaphore's later count makes the earlier needless. */
static bool add_signal(struct ferry_batch_builder *builder, struct ferry_copy_entry signal)
{
    unsigned i = 0;
    while (i < builder->header.signals && builder->signals[i].to != signal.to)
        i++;
    if (i == builder->header.signals && (i == FERRY_BATCH_SIGNALS || !has_room(builder, 1, false)))
        return false;
    builder->signals[i] = signal;
    builder->header.signals += i == builder->header.signals;
    return true;
}

/* It joins only the latest add, since an earlier one would be seen ahead of those between them. */
static bool add_behind(struct ferry_batch_builder *builder, struct ferry_copy_entry add, uint64_t written)
{
    struct ferry_batch_header *header = &builder->header;
    struct ferry_copy_entry *next = &builder->signals[header->signals];
    if (header->signals > 0 && next[-1].form.kind == FERRY_ENTRY_ADD && next[-1].to == add.to) {
        next[-1].from += add.from;
    } else if (header->signals < FERRY_BATCH_SIGNALS && has_room(builder, 1, false)) {
        ferry_hazards_add(&builder->hazards, (struct ferry_access){{written, written + add.bytes}, {0, 0}});
        *next = add;
        header->signals++;
    } else {
        return false;
    }
    ferry_hazards_fence(&builder->hazards);
    header->has_adds = builder->plan.needs_sm = true;
    return true;
}

/* Counts an entry in, if it may join the batch. */
static inline bool admit(struct ferry_batch_builder *builder, unsigned entries, bool is_long, uint64_t bytes,
                         bool is_hop, struct ferry_access access)
{
    const struct ferry_batch_header *header = &builder->header;
    const bool has_signal = header->signals > 0;
    const uint64_t weight = is_hop ? (bytes + LEAST_HOP_BYTES) * HOP_WEIGHT : bytes;
    if (!has_room(builder, entries, is_long) ||
        (has_signal ? builder->plan.bytes + bytes > MOST_AHEAD_OF_A_SIGNAL
                    : header->entries > 0 && builder->weight + weight > MOST_WEIGHT) ||
        (builder->hazards.fenced > 0 && ferry_hazards_forbid(&builder->hazards, &access)))
        return false;
    ferry_hazards_add(&builder->hazards, access);
    builder->plan.bytes += bytes;
    builder->weight += weight;
    builder->has_long_entry |= is_long;
    return true;
}

/* Field by field: a copy of the whole would load what was just stored in parts, and so wait for the stores.
 */
static inline void append(struct ferry_batch_builder *builder, uint64_t to, uint64_t from, uint64_t bytes,
                          struct ferry_entry_form form, uint64_t pieces)
{
    struct ferry_copy_entry *entry = &builder->batch->entries[builder->header.entries++];
    form.first_piece = builder->header.pieces & 0x3fffff;
    entry->to = to;
    entry->from = from;
    entry->bytes = (uint32_t)bytes;
    entry->form = form;
    builder->header.pieces += (uint32_t)pieces;
}

static uint64_t pieces_of(uint64_t bytes)
{
    return bytes > 0 ? (bytes - 1) / FERRY_PIECE_BYTES + 1 : 1;
}

static unsigned log_of(uint64_t bytes)
{
    return (unsigned)(bytes > 1 ? 64 - __builtin_clzll(bytes - 1) : 0);
}

static bool add_entry(struct ferry_batch_builder *builder, const struct ferry_op *op,
                      struct ferry_copy_entry entry)
{
    const bool is_strided = op->strides.blocks > 0;
    const ferry_strides strides = is_strided ? op->strides : (ferry_strides){1, 0, 0};
    const uint64_t written = ferry_memory_identity(op->to) + op->to_offset;
    const uint64_t read = op->from ? ferry_memory_identity(op->from) + op->from_offset : 0;
    const struct ferry_access access = {
        {written, written + (strides.blocks - 1) * strides.to_stride + op->bytes},
        {read, op->from ? read + (strides.blocks - 1) * strides.from_stride + op->bytes : 0}};
    /* As ferry_piece_of_entry() cuts it. */
    const uint64_t packed = is_strided ? strides.blocks << entry.form.log_bytes : op->bytes;
    const uint64_t pieces = pieces_of(packed);
    if (!admit(builder, 1 + is_strided, is_strided || entry.form.is_multicast || pieces > 1,
               ferry_op_bytes(op), op->is_hop, access))
        return false;
    builder->header.has_multicast |= entry.form.is_multicast;
    append(builder, entry.to, entry.from, op->bytes, entry.form, pieces);
    if (is_strided)
        append(builder, strides.to_stride, strides.from_stride, strides.blocks, (struct ferry_entry_form){0},
               0);
    return true;
}

static bool add_run(struct ferry_batch_builder *builder, const struct ferry_op *op, uint64_t *added)
{
    const uint64_t destination = ferry_memory_identity(op->to) + op->to_offset;
    const uint64_t source = ferry_memory_identity(op->from) + op->from_offset;
    for (; *added < op->value; ++*added) {
        const ferry_piece *piece = &op->pieces[*added];
        const uint64_t to = (uintptr_t)op->to->base + op->to_offset + piece->to_offset;
        const uint64_t from = (uintptr_t)op->from->base + op->from_offset + piece->from_offset;
        const uint64_t written = destination + piece->to_offset;
        const uint64_t read = source + piece->from_offset;
        if (op->is_signalled)
            ferry_hazards_fence(&builder->hazards);
        const uint64_t pieces = pieces_of(piece->bytes);
        if (!admit(builder, 1, pieces > 1, piece->bytes, false,
                   (struct ferry_access){{written, written + piece->bytes}, {read, read + piece->bytes}}))
            return false;
        append(builder, to, from, piece->bytes, (struct ferry_entry_form){.log_bytes = FERRY_RUN_SHIFT},
               pieces);
    }
    return true;
}

static enum ferry_entry_kind kind_of(const struct ferry_op *op)
{
    return op->strides.blocks > 0                                        ? FERRY_ENTRY_STRIDED
           : op->from                                                    ? FERRY_ENTRY_COPY
           : op->kind == FERRY_OP_ADD || op->kind == FERRY_OP_ADD_BEHIND ? FERRY_ENTRY_ADD
           : op->kind == FERRY_OP_DRAIN                                  ? FERRY_ENTRY_DRAIN
                                                                         : FERRY_ENTRY_VALUE;
}

/* The driver makes a copy within one GPU with a kernel too, and may do so for managed memory. */
static bool needs_sm(const struct ferry_op *op, bool same_gpu)
{
    return ferry_op_needs_kernel(op) || op->to->type == FERRY_TYPE_MANAGED ||
           (op->from &&
            (op->from->type == FERRY_TYPE_MANAGED || (same_gpu && op->to->reach == op->from->reach)));
}

/* While no SM is free, a long put and its signal must not wait for later work that needs one. */
static bool must_stay_fit_for_engine(const struct ferry_batch_builder *builder)
{
    return !builder->plan.needs_sm && builder->header.signals > 0 && builder->plan.bytes > FERRY_PIECE_BYTES;
}

bool ferry_batch_add(struct ferry_batch_builder *builder, const struct ferry_op *op, bool same_gpu,
                     uint64_t *added)
{
    const struct ferry_copy_entry entry = {
        .to = (uintptr_t)op->to->base + op->to_offset,
        .from = op->from ? (uintptr_t)op->from->base + op->from_offset : op->value,
        .bytes = (uint32_t)op->bytes,
        .form = {.kind = kind_of(op) & 7,
                 .log_bytes = log_of(op->bytes) & 31,
                 .is_multicast = op->to->reach == FERRY_REACH_MULTICAST,
                 .takes_stream_store = !op->from && takes_stream_store(op, same_gpu)}};
    if (op->fenced)
        ferry_hazards_fence(&builder->hazards);
    if (needs_sm(op, same_gpu) && must_stay_fit_for_engine(builder))
        return false;
    if (op->kind == FERRY_OP_SIGNAL || op->kind == FERRY_OP_SIGNAL_BEHIND)
        return add_signal(builder, entry);
    if (op->kind == FERRY_OP_ADD_BEHIND)
        return add_behind(builder, entry, ferry_memory_identity(op->to) + op->to_offset);
    /* Only what has joined the batch counts. */
    const uint32_t entries = builder->header.entries;
    const bool is_in = op->pieces && op->from ? add_run(builder, op, added) : add_entry(builder, op, entry);
    builder->plan.needs_sm |= builder->header.entries > entries && needs_sm(op, same_gpu);
    return is_in;
}
