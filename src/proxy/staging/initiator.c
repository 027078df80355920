/* The initiator's half of staging. */
#include "proxy/staging/staging.h"

/* ---- Sending commands ---- */

#define AT(field) offsetof(struct ferry_cmd_ring, field)

static struct ferry_cmd_ring *copy_of(const struct ferry_cmd_sender *sender)
{
    return (struct ferry_cmd_ring *)sender->copy.base;
}

static int submit_hop(struct ferry_proxy_connection *connection, struct ferry_hop *hop)
{
    hop->op.is_hop = true;
    const int result = connection->transport->submit(connection->link, &hop->op);
    connection->in_flight += result == FERRY_IN_FLIGHT;
    return result;
}

static void append_cmd(struct ferry_cmd_sender *sender, const struct ferry_staging_cmd *cmd)
{
    copy_of(sender)->cmds[sender->written++ % FERRY_STAGING_CMDS] = *cmd;
}

static struct ferry_op between_cmd_rings(const struct ferry_cmd_sender *sender, enum ferry_op_kind kind,
                                         uint64_t offset, uint64_t bytes)
{
    const bool gets = kind == FERRY_OP_GET;
    return (struct ferry_op){.kind = kind,
                             .to = gets ? &sender->copy : &sender->cmd_ring,
                             .from = gets ? &sender->cmd_ring : &sender->copy,
                             .to_offset = offset,
                             .from_offset = offset,
                             .bytes = bytes};
}

/* Returns false if there is nothing to do. Steps are ordered by running one at a time. */
static bool choose_step(struct ferry_cmd_sender *sender)
{
    struct ferry_op *op = &sender->hop.op;
    const uint64_t first = sender->sent % FERRY_STAGING_CMDS;
    const uint64_t unsent = sender->written - sender->sent;
    if ((uint8_t)copy_of(sender)->answer != sender->error_bits) {
        sender->step = FERRY_STEP_ERROR_BITS;
        *op = between_cmd_rings(sender, FERRY_OP_GET, AT(failure), AT(cmds) - AT(failure));
    } else if (sender->announced != sender->sent) {
        sender->step = FERRY_STEP_COUNT;
        *op = (struct ferry_op){.kind = FERRY_OP_SIGNAL,
                                .to = &sender->cmd_ring,
                                .to_offset = AT(posted),
                                .bytes = sizeof(uint64_t),
                                .value = sender->sent};
    } else if (unsent > 0) {
        sender->step = FERRY_STEP_CMDS;
        *op = between_cmd_rings(sender, FERRY_OP_PUT, AT(cmds) + first * sizeof(struct ferry_staging_cmd),
                                (unsent < FERRY_STAGING_CMDS - first ? unsent : FERRY_STAGING_CMDS - first) *
                                    sizeof(struct ferry_staging_cmd));
    } else {
        sender->step = FERRY_STEP_ANSWER;
        *op = between_cmd_rings(sender, FERRY_OP_GET, AT(answer), sizeof(uint64_t));
    }
    return sender->done != sender->written || sender->step == FERRY_STEP_ERROR_BITS;
}

static void copy_error(const struct ferry_cmd_sender *sender, struct ferry_error *theirs,
                       struct ferry_error *ours)
{
    const int status = theirs->status < FERRY_AGAIN ? theirs->status : FERRY_ERR_REMOTE;
    ferry_error_keep(ours, ferry_fail(status, "staging on rank %d: %.*s", sender->connection->peer,
                                      (int)sizeof(theirs->reason), theirs->reason));
}

static void handle_error_bits(struct ferry_cmd_sender *sender, struct ferry_error *failure,
                              struct ferry_error *stall)
{
    struct ferry_cmd_ring *copy = copy_of(sender);
    const unsigned changed = (uint8_t)copy->answer ^ sender->error_bits;
    if (changed & FERRY_ANSWER_FAILED)
        copy_error(sender, &copy->failure, failure);
    if (changed >= FERRY_ANSWER_STALL)
        copy_error(sender, &copy->stall, stall);
    sender->error_bits = (uint8_t)copy->answer;
}

static void complete_step(struct ferry_cmd_sender *sender, struct ferry_error *failure,
                          struct ferry_error *stall)
{
    const uint64_t answer = copy_of(sender)->answer;
    sender->in_flight = false;
    if (sender->hop.op.status != FERRY_OK) {
        ferry_error_keep(failure, ferry_error_raise(&sender->connection->link->failure));
        sender->lost = true;
        return;
    }
    if (sender->step == FERRY_STEP_CMDS)
        sender->sent += sender->hop.op.bytes / sizeof(struct ferry_staging_cmd);
    else if (sender->step == FERRY_STEP_COUNT)
        sender->announced = sender->sent;
    else if (sender->step == FERRY_STEP_ERROR_BITS)
        handle_error_bits(sender, failure, stall);
    /* An answer counts once its error bits are known. Its count has lost the top bits. */
    if ((uint8_t)answer == sender->error_bits)
        sender->done += (answer - (sender->done << FERRY_ANSWER_SHIFT)) >> FERRY_ANSWER_SHIFT;
}

static void run_sender(struct ferry_cmd_sender *sender, struct ferry_error *failure,
                       struct ferry_error *stall)
{
    struct ferry_op *op = &sender->hop.op;
    while (!sender->in_flight && !sender->lost && choose_step(sender)) {
        int result = FERRY_OK;
        if (sender->connection->transport->capabilities & FERRY_CAP_MAPS)
            ferry_op_execute_on_cpu(op, 0, op->bytes);
        else
            result = submit_hop(sender->connection, &sender->hop);
        sender->in_flight = result == FERRY_IN_FLIGHT;
        if (result == FERRY_OK)
            complete_step(sender, failure, stall);
        if (result != FERRY_OK || sender->step == FERRY_STEP_ANSWER)
            break;
    }
}

/* ---- Hops ---- */

/* One end of a hop. */
struct end {
    const struct ferry_memory *memory;
    uint64_t offset, stride;
};

static bool gets(const struct ferry_work *work)
{
    return work->op.kind == FERRY_OP_GET;
}

static const struct ferry_mapping *own_mapping(const struct ferry_work *work)
{
    return gets(work) ? work->to : work->from;
}

static const struct ferry_mapping *peers_mapping(const struct ferry_work *work)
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

static void write_cmd(struct ferry_staging_initiator *initiator, struct ferry_chunk *chunk)
{
    const struct ferry_work *work = chunk->work;
    const struct end peers = in_op(chunk, !gets(work));
    const struct ferry_staging_cmd cmd = {.kind = work->op.kind,
                                          .region = peers_mapping(work)->owners_id,
                                          .offset = peers.offset,
                                          .stride = peers.stride,
                                          .place = chunk->place,
                                          .bytes = chunk->bytes,
                                          .blocks = chunk->blocks,
                                          .value = work->op.value};
    append_cmd(&initiator->cmd_sender, &cmd);
    ferry_op_queue_push(&initiator->sent_cmds, &chunk->hop.op);
}

static struct ferry_op copy_for(const struct ferry_staging_initiator *initiator,
                                const struct ferry_chunk *chunk, enum ferry_hop_kind kind)
{
    const struct ferry_work *work = chunk->work;
    const struct end local = {&initiator->local_area, chunk->place, chunk->bytes};
    const struct end targets = {&initiator->target_area, chunk->place, chunk->bytes};
    struct end own_end = in_op(chunk, gets(work));
    struct end other_end = local;
    if (kind == FERRY_HOP_LINK) {
        own_end = ferry_needs_local_area(initiator->connection, own_mapping(work)) ? local : own_end;
        other_end = ferry_needs_staging_target(peers_mapping(work), work->op.kind)
                        ? targets
                        : in_op(chunk, !gets(work));
    }
    const struct end to = gets(work) ? own_end : other_end;
    const struct end from = gets(work) ? other_end : own_end;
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

/* After a failure, the hops that are left are skipped. */
static void begin_hop(struct ferry_staging_initiator *initiator, struct ferry_chunk *chunk)
{
    if (initiator->failure.status != FERRY_OK)
        chunk->hops_done = chunk->hop_count;
    if (chunk->hops_done == chunk->hop_count)
        return;
    const enum ferry_hop_kind kind = chunk->hops[chunk->hops_done];
    if (kind == FERRY_HOP_COMMAND) {
        write_cmd(initiator, chunk);
        return;
    }
    chunk->hop.op = copy_for(initiator, chunk, kind);
    ferry_op_queue_push(&initiator->ready[kind], &chunk->hop.op);
}

static void end_hop(struct ferry_staging_initiator *initiator, struct ferry_op *op)
{
    struct ferry_chunk *chunk = (struct ferry_chunk *)op;
    if (chunk->hops[chunk->hops_done++] == FERRY_HOP_LINK && op->status != FERRY_OK)
        ferry_error_keep(&initiator->failure, ferry_error_raise(&initiator->connection->link->failure));
    begin_hop(initiator, chunk);
}

void ferry_initiator_hop_completed(struct ferry_op *op)
{
    struct ferry_staging_initiator *initiator = ((struct ferry_hop *)op)->initiator;
    if (op == &initiator->cmd_sender.hop.op)
        complete_step(&initiator->cmd_sender, &initiator->failure, &initiator->stall);
    else
        end_hop(initiator, op);
}

static void submit_ready(struct ferry_staging_initiator *initiator, enum ferry_hop_kind kind)
{
    struct ferry_op_queue *ready = &initiator->ready[kind];
    while (ready->first) {
        struct ferry_op *op = ready->first;
        struct ferry_op *next = op->next; /* the transport will use that field */
        const int result = kind == FERRY_HOP_LOCAL
                               ? ferry_loopback_submit(&initiator->loopback, op, &initiator->failure)
                               : submit_hop(initiator->connection, (struct ferry_hop *)op);
        if (result == FERRY_AGAIN)
            return;
        ready->first = next;
        if (result == FERRY_OK)
            end_hop(initiator, op);
    }
}

static bool collect_answers(struct ferry_staging_initiator *initiator)
{
    const uint64_t before = initiator->answered;
    for (; initiator->sent_cmds.first &&
           (initiator->answered != initiator->cmd_sender.done || initiator->cmd_sender.lost);
         initiator->answered++)
        end_hop(initiator, ferry_op_queue_pop(&initiator->sent_cmds));
    return initiator->answered != before;
}

/* ---- Chunks ---- */

static void plan_hops(const struct ferry_staging_initiator *initiator, struct ferry_chunk *chunk)
{
    const struct ferry_work *work = chunk->work;
    const bool needed[FERRY_HOP_KINDS] = {
        [FERRY_HOP_LOCAL] = ferry_needs_local_area(initiator->connection, own_mapping(work)),
        [FERRY_HOP_LINK] = work->from != NULL,
        [FERRY_HOP_COMMAND] = ferry_needs_staging_target(peers_mapping(work), work->op.kind)};
    chunk->hop_count = chunk->hops_done = 0;
    for (unsigned i = 0; i < FERRY_HOP_KINDS; i++) {
        const unsigned kind = gets(work) ? FERRY_HOP_KINDS - 1 - i : i;
        if (needed[kind])
            chunk->hops[chunk->hop_count++] = (uint8_t)kind;
    }
}

/* Takes as much of the op as fits in `most`: whole blocks, or a part of one. */
static void measure(struct ferry_chunk *chunk, uint64_t most)
{
    const struct ferry_op *op = &chunk->work->op;
    const uint64_t left = ferry_op_bytes(op) - op->mark;
    most = MIN(left, most);
    chunk->bytes = op->bytes - chunk->within < most ? op->bytes - chunk->within : most;
    chunk->blocks = chunk->bytes == op->bytes ? most / op->bytes : 1;
}

/* Returns false if the ring has no room. The chunk keeps the data's alignment, for wide copies. */
static bool lay_out(const struct ferry_staging_initiator *initiator, struct ferry_chunk *chunk)
{
    const struct ferry_op *op = &chunk->work->op;
    chunk->first_block = op->mark / op->bytes;
    chunk->within = op->mark % op->bytes;
    const struct end own = in_op(chunk, gets(chunk->work));
    const uint64_t skew = own.memory ? ((uintptr_t)own.memory->base + own.offset) % 16 : 0;
    const uint64_t rest = initiator->size - initiator->head % initiator->size;
    const uint64_t start = initiator->head + (rest < initiator->chunk_bytes / 4 ? rest : 0);
    const uint64_t to_end = initiator->size - start % initiator->size;
    measure(chunk, MIN(to_end, initiator->chunk_bytes) - skew);
    chunk->place = start % initiator->size + skew;
    chunk->end = start + (own.memory ? (skew + chunk->blocks * chunk->bytes + 127) / 128 * 128 : 0);
    return chunk->end - initiator->tail <= initiator->size;
}

static bool cut_chunks(struct ferry_staging_initiator *initiator)
{
    const uint64_t before = initiator->cut;
    while (initiator->uncut.first && initiator->cut - initiator->retired < FERRY_STAGING_CMDS) {
        struct ferry_op *op = initiator->uncut.first;
        struct ferry_chunk *chunk = &initiator->chunks[initiator->cut % FERRY_STAGING_CMDS];
        chunk->hop.initiator = initiator;
        chunk->work = (struct ferry_work *)op;
        if (!lay_out(initiator, chunk))
            break;
        initiator->head = chunk->end;
        initiator->cut++;
        op->mark += chunk->blocks * chunk->bytes;
        chunk->is_last = op->mark == ferry_op_bytes(op) || initiator->failure.status != FERRY_OK;
        if (chunk->is_last)
            ferry_op_queue_pop(&initiator->uncut);
        plan_hops(initiator, chunk);
        begin_hop(initiator, chunk);
    }
    return initiator->cut != before;
}

static void retire_chunks(struct ferry_staging_initiator *initiator, struct ferry_op_queue *completed)
{
    for (; initiator->retired != initiator->cut; initiator->retired++) {
        const struct ferry_chunk *chunk = &initiator->chunks[initiator->retired % FERRY_STAGING_CMDS];
        if (chunk->hops_done != chunk->hop_count)
            return;
        initiator->tail = chunk->end;
        if (chunk->is_last) {
            chunk->work->op.status = initiator->failure.status;
            ferry_op_queue_push(completed, &chunk->work->op);
        }
    }
}

void ferry_initiator_submit(struct ferry_staging_initiator *initiator, struct ferry_work *work)
{
    work->op.mark = 0;
    ferry_op_queue_push(&initiator->uncut, &work->op);
}

bool ferry_initiator_progress(struct ferry_staging_initiator *initiator, struct ferry_op_queue *completed)
{
    struct ferry_op_queue done = {NULL, NULL};
    if (!initiator->uncut.first && initiator->retired == initiator->cut)
        return false;
    bool moved = cut_chunks(initiator);
    submit_ready(initiator, FERRY_HOP_LOCAL);
    moved |= ferry_loopback_progress(&initiator->loopback, &done, &initiator->failure, &initiator->stall);
    for (struct ferry_op *op; (op = ferry_op_queue_pop(&done));)
        end_hop(initiator, op);
    if (initiator->sent_cmds.first)
        run_sender(&initiator->cmd_sender, &initiator->failure, &initiator->stall);
    moved |= collect_answers(initiator);
    submit_ready(initiator, FERRY_HOP_LINK);
    retire_chunks(initiator, completed);
    return moved;
}

void ferry_initiator_lose_target(struct ferry_staging_initiator *initiator, int status)
{
    ferry_error_keep(&initiator->failure, status);
    initiator->cmd_sender.lost = true;
}
