#include "proxy/staging/initiator.h"

/* One end of a leg. */
struct end {
    const struct ferry_memory *memory;
    uint64_t offset, stride;
};

static bool gets(const struct ferry_work *work)
{
    return work->op.kind == FERRY_OP_GET;
}

static const struct ferry_window *own_window(const struct ferry_work *work)
{
    return gets(work) ? work->to : work->from;
}

static const struct ferry_window *peers_window(const struct ferry_work *work)
{
    return gets(work) ? work->from : work->to;
}

/* Where the chunk lies in the op's destination or in its source. */
static struct end in_op(const struct ferry_chunk *chunk, bool destination)
{
    const struct ferry_op *op = &chunk->work->op;
    const uint64_t stride = destination ? op->strides.to_stride : op->strides.from_stride;
    return (struct end){destination ? op->to : op->from,
                        (destination ? op->to_offset : op->from_offset) + chunk->first_block * stride +
                            chunk->within,
                        stride};
}

/* ---- Legs ---- */

static void write_order(struct ferry_stage *stage, struct ferry_chunk *chunk)
{
    const struct ferry_work *work = chunk->work;
    const struct end peers = in_op(chunk, !gets(work));
    const struct ferry_order order = {.kind = work->op.kind,
                                      .region = peers_window(work)->owners_id,
                                      .offset = peers.offset,
                                      .stride = peers.stride,
                                      .place = chunk->place,
                                      .bytes = chunk->bytes,
                                      .blocks = chunk->blocks,
                                      .value = work->op.value};
    ferry_courier_write(&stage->courier, &order);
    ferry_op_queue_push(&stage->ordered, &chunk->leg.op);
}

static struct ferry_op copy_for(const struct ferry_stage *stage, const struct ferry_chunk *chunk,
                                enum ferry_leg_kind kind)
{
    const struct ferry_work *work = chunk->work;
    const struct end local = {&stage->local_area, chunk->place, chunk->bytes};
    const struct end desks = {&stage->desks_area, chunk->place, chunk->bytes};
    struct end near = in_op(chunk, gets(work));
    struct end far = local;
    if (kind == FERRY_LEG_CARRY) {
        near = ferry_needs_local_area(stage->connection, own_window(work)) ? local : near;
        far = ferry_needs_desk(peers_window(work), work->op.kind) ? desks : in_op(chunk, !gets(work));
    }
    const struct end to = gets(work) ? near : far;
    const struct end from = gets(work) ? far : near;
    const bool is_one_range =
        chunk->blocks == 1 || (to.stride == chunk->bytes && from.stride == chunk->bytes);
    return (struct ferry_op){.kind = work->op.kind,
                             .to = to.memory,
                             .from = from.memory,
                             .to_offset = to.offset,
                             .from_offset = from.offset,
                             .bytes = is_one_range ? chunk->blocks * chunk->bytes : chunk->bytes,
                             .strides = {is_one_range ? 0 : chunk->blocks, to.stride, from.stride}};
}

/* After a failure, the legs that are left are skipped. */
static void begin_leg(struct ferry_stage *stage, struct ferry_chunk *chunk)
{
    if (stage->failure.status != FERRY_OK)
        chunk->legs_done = chunk->leg_count;
    if (chunk->legs_done == chunk->leg_count)
        return;
    const enum ferry_leg_kind kind = chunk->legs[chunk->legs_done];
    if (kind == FERRY_LEG_ORDER) {
        write_order(stage, chunk);
        return;
    }
    chunk->leg.op = copy_for(stage, chunk, kind);
    ferry_op_queue_push(&stage->ready[kind], &chunk->leg.op);
}

static void end_leg(struct ferry_stage *stage, struct ferry_op *op)
{
    struct ferry_chunk *chunk = (struct ferry_chunk *)op;
    if (chunk->legs[chunk->legs_done++] == FERRY_LEG_CARRY && op->status != FERRY_OK)
        ferry_outcome_keep(&stage->failure, ferry_outcome_raise(&stage->connection->link->failure));
    begin_leg(stage, chunk);
}

void ferry_stage_leg_landed(struct ferry_op *op)
{
    struct ferry_stage *stage = ((struct ferry_leg *)op)->stage;
    if (op == &stage->courier.leg.op)
        ferry_courier_return(&stage->courier, &stage->failure, &stage->stall);
    else
        end_leg(stage, op);
}

static void submit_ready(struct ferry_stage *stage, enum ferry_leg_kind kind)
{
    struct ferry_op_queue *ready = &stage->ready[kind];
    while (ready->first) {
        struct ferry_op *op = ready->first;
        struct ferry_op *next = op->next; /* the transport will use that field */
        const int result = kind == FERRY_LEG_LOCAL
                               ? ferry_mover_submit(&stage->mover, op, &stage->failure)
                               : ferry_leg_submit(stage->connection, (struct ferry_leg *)op);
        if (result == FERRY_AGAIN)
            return;
        ready->first = next;
        if (result == FERRY_OK)
            end_leg(stage, op);
    }
}

static bool collect_answers(struct ferry_stage *stage)
{
    const uint64_t before = stage->answered;
    for (; stage->ordered.first && (stage->answered != stage->courier.done || stage->courier.lost);
         stage->answered++)
        end_leg(stage, ferry_op_queue_pop(&stage->ordered));
    return stage->answered != before;
}

/* ---- Chunks ---- */

static void plan_legs(const struct ferry_stage *stage, struct ferry_chunk *chunk)
{
    const struct ferry_work *work = chunk->work;
    const bool needed[FERRY_LEG_KINDS] = {
        [FERRY_LEG_LOCAL] = ferry_needs_local_area(stage->connection, own_window(work)),
        [FERRY_LEG_CARRY] = work->from != NULL,
        [FERRY_LEG_ORDER] = ferry_needs_desk(peers_window(work), work->op.kind)};
    chunk->leg_count = chunk->legs_done = 0;
    for (unsigned i = 0; i < FERRY_LEG_KINDS; i++) {
        const unsigned kind = gets(work) ? FERRY_LEG_KINDS - 1 - i : i;
        if (needed[kind])
            chunk->legs[chunk->leg_count++] = (uint8_t)kind;
    }
}

/* Takes as much of the op as fits in `most`: whole blocks, or a part of one. */
static void measure(struct ferry_chunk *chunk, uint64_t most)
{
    const struct ferry_op *op = &chunk->work->op;
    const uint64_t left = ferry_op_bytes(op) - op->mark;
    most = left < most ? left : most;
    chunk->bytes = op->bytes - chunk->within < most ? op->bytes - chunk->within : most;
    chunk->blocks = chunk->bytes == op->bytes ? most / op->bytes : 1;
}

/* Returns false if the ring has no room. The place is aligned as the data is, which keeps copies wide. */
static bool lay_out(const struct ferry_stage *stage, struct ferry_chunk *chunk)
{
    const struct ferry_op *op = &chunk->work->op;
    chunk->first_block = op->mark / op->bytes;
    chunk->within = op->mark % op->bytes;
    const struct end own = in_op(chunk, gets(chunk->work));
    const uint64_t skew = own.memory ? ((uintptr_t)own.memory->base + own.offset) % 16 : 0;
    const uint64_t rest = stage->size - stage->head % stage->size;
    const uint64_t start = stage->head + (rest < stage->chunk_bytes / 4 ? rest : 0);
    const uint64_t to_end = stage->size - start % stage->size;
    measure(chunk, (to_end < stage->chunk_bytes ? to_end : stage->chunk_bytes) - skew);
    chunk->place = start % stage->size + skew;
    chunk->end = start + (own.memory ? (skew + chunk->blocks * chunk->bytes + 127) / 128 * 128 : 0);
    return chunk->end - stage->tail <= stage->size;
}

static bool cut_chunks(struct ferry_stage *stage)
{
    const uint64_t before = stage->cut;
    while (stage->uncut.first && stage->cut - stage->retired < FERRY_ORDERS) {
        struct ferry_op *op = stage->uncut.first;
        struct ferry_chunk *chunk = &stage->chunks[stage->cut % FERRY_ORDERS];
        chunk->leg.stage = stage;
        chunk->work = (struct ferry_work *)op;
        if (!lay_out(stage, chunk))
            break;
        stage->head = chunk->end;
        stage->cut++;
        op->mark += chunk->blocks * chunk->bytes;
        chunk->is_last = op->mark == ferry_op_bytes(op) || stage->failure.status != FERRY_OK;
        if (chunk->is_last)
            ferry_op_queue_pop(&stage->uncut);
        plan_legs(stage, chunk);
        begin_leg(stage, chunk);
    }
    return stage->cut != before;
}

static void retire_chunks(struct ferry_stage *stage, struct ferry_op_queue *completed)
{
    for (; stage->retired != stage->cut; stage->retired++) {
        const struct ferry_chunk *chunk = &stage->chunks[stage->retired % FERRY_ORDERS];
        if (chunk->legs_done != chunk->leg_count)
            return;
        stage->tail = chunk->end;
        if (chunk->is_last) {
            chunk->work->op.status = stage->failure.status;
            ferry_op_queue_push(completed, &chunk->work->op);
        }
    }
}

void ferry_stage_submit(struct ferry_stage *stage, struct ferry_work *work)
{
    work->op.mark = 0;
    ferry_op_queue_push(&stage->uncut, &work->op);
}

bool ferry_stage_progress(struct ferry_stage *stage, struct ferry_op_queue *completed)
{
    struct ferry_op_queue landed = {NULL, NULL};
    if (!stage->uncut.first && stage->retired == stage->cut)
        return false;
    bool moved = cut_chunks(stage);
    submit_ready(stage, FERRY_LEG_LOCAL);
    moved |= ferry_mover_progress(&stage->mover, &landed, &stage->failure, &stage->stall);
    for (struct ferry_op *op; (op = ferry_op_queue_pop(&landed));)
        end_leg(stage, op);
    if (stage->ordered.first)
        ferry_courier_run(&stage->courier, &stage->failure, &stage->stall);
    moved |= collect_answers(stage);
    submit_ready(stage, FERRY_LEG_CARRY);
    retire_chunks(stage, completed);
    return moved;
}

void ferry_stage_lose_desk(struct ferry_stage *stage, int status)
{
    ferry_outcome_keep(&stage->failure, status);
    stage->courier.lost = true;
}
