#include "proxy/staging/target.h"

static bool fits(const struct ferry_memory *memory, uint64_t offset, uint64_t stride,
                 const struct ferry_order *order)
{
    uint64_t end;
    return !__builtin_mul_overflow(order->blocks - 1, stride, &end) &&
           !__builtin_add_overflow(end, offset, &end) && !__builtin_add_overflow(end, order->bytes, &end) &&
           end <= memory->bytes;
}

/* The peer has checked it too, so this only fails if the peer is broken. */
static bool is_sound(const struct ferry_desk *desk, const struct ferry_order *order,
                     const struct ferry_memory *memory)
{
    if (order->blocks == 0 || order->bytes == 0 || !fits(memory, order->offset, order->stride, order) ||
        (memory->read_only && order->kind != FERRY_OP_GET))
        return false;
    if (order->kind == FERRY_OP_PUT || order->kind == FERRY_OP_GET)
        return fits(&desk->area, order->place, order->bytes, order);
    if (order->kind == FERRY_OP_ADD)
        return order->blocks == 1 && order->bytes == 8 && ((uintptr_t)memory->base + order->offset) % 8 == 0;
    return order->kind == FERRY_OP_INLINE && order->blocks == 1 && order->bytes <= 8;
}

static struct ferry_op op_for(const struct ferry_desk *desk, const struct ferry_order *order,
                              const struct ferry_memory *memory)
{
    const uint64_t blocks = order->blocks > 1 ? order->blocks : 0;
    if (order->kind == FERRY_OP_GET)
        return (struct ferry_op){.kind = FERRY_OP_PUT,
                                 .to = &desk->area,
                                 .from = memory,
                                 .to_offset = order->place,
                                 .from_offset = order->offset,
                                 .bytes = order->bytes,
                                 .strides = {blocks, order->bytes, order->stride}};
    return (struct ferry_op){.kind = (enum ferry_op_kind)order->kind,
                             .to = memory,
                             .from = order->kind == FERRY_OP_PUT ? &desk->area : NULL,
                             .to_offset = order->offset,
                             .from_offset = order->place,
                             .bytes = order->bytes,
                             .value = order->value,
                             .strides = {blocks, order->stride, order->bytes}};
}

/* Returns false if there is no room for it now. */
static bool take(struct ferry_desk *desk, const struct ferry_table *regions)
{
    const struct ferry_order order = desk->book->orders[desk->taken % FERRY_ORDERS];
    struct ferry_task *task = &desk->tasks[desk->taken % FERRY_ORDERS];
    struct ferry_proxy_region *region = ferry_table_find(regions, order.region);
    task->done = true;
    if (!region || region->takes_no_orders || !is_sound(desk, &order, &region->own.memory))
        ferry_outcome_keep(&desk->failure,
                           ferry_fail(FERRY_ERR_TRIGGER, "an order does not fit region %u", order.region));
    if (!region || desk->failure.status != FERRY_OK)
        return true;
    task->op = op_for(desk, &order, &region->own.memory);
    const int result = ferry_mover_submit(&desk->mover, &task->op, &desk->failure);
    if (result == FERRY_IN_FLIGHT) {
        task->done = false;
        task->region = region;
        region->orders++;
    }
    return result != FERRY_AGAIN;
}

static void answer(struct ferry_desk *desk, const struct ferry_outcome *stall)
{
    struct ferry_order_book *book = desk->book;
    if (desk->failure.status != FERRY_OK && !(desk->alarms & FERRY_ANSWER_FAILED)) {
        book->failure = desk->failure;
        desk->alarms |= FERRY_ANSWER_FAILED;
    }
    if (stall->status != FERRY_OK) {
        book->stall = *stall;
        desk->alarms += FERRY_ANSWER_STALL;
    }
    while (desk->done != desk->taken && desk->tasks[desk->done % FERRY_ORDERS].done)
        desk->done++;
    const uint64_t word = desk->done << FERRY_ANSWER_SHIFT | desk->alarms;
    /* [word] Pairs with the stage's get: the copies have landed, and the reasons are written. */
    if (__atomic_load_n(&book->answer, __ATOMIC_RELAXED) != word)
        __atomic_store_n(&book->answer, word, __ATOMIC_RELEASE);
}

bool ferry_desk_serve(struct ferry_desk *desk, const struct ferry_table *regions)
{
    /* [signal] Pairs with the stage's signal: the orders, and the data for them, have landed. */
    const uint64_t posted =
        desk->closed ? desk->taken : __atomic_load_n(&desk->book->posted, __ATOMIC_ACQUIRE);
    const uint64_t taken = desk->taken;
    if (posted == desk->done)
        return false;
    while (desk->taken != posted && desk->taken - desk->done < FERRY_ORDERS && take(desk, regions))
        desk->taken++;

    struct ferry_op_queue completed = {NULL, NULL};
    struct ferry_outcome stall;
    stall.status = FERRY_OK;
    const bool moved = ferry_mover_progress(&desk->mover, &completed, &desk->failure, &stall);
    for (struct ferry_op *op; (op = ferry_op_queue_pop(&completed));) {
        struct ferry_task *task = (struct ferry_task *)op;
        task->done = true;
        task->region->orders--;
    }
    answer(desk, &stall);
    return moved || desk->taken != taken;
}

void ferry_desks_note_orders(struct ferry_desk *desks, int peer)
{
    for (struct ferry_desk *desk = desks; desk; desk = desk->next)
        if (desk->peer == peer)
            desk->noted = __atomic_load_n(&desk->book->posted, __ATOMIC_RELAXED);
}

bool ferry_desks_are_quiet(const struct ferry_desk *desks, int peer)
{
    for (const struct ferry_desk *desk = desks; desk; desk = desk->next)
        if (desk->peer == peer && !ferry_reached(desk->done, desk->closed ? desk->taken : desk->noted))
            return false;
    return true;
}
