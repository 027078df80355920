/*
 * Holds the writes that are not visible yet. Their packets cross the network in any order, as with adaptive
 * routing, and the NIC places each as it arrives. From there on, each kind of memory has a queue of its own.
 */
#include <stdlib.h>
#include <string.h>

#include "test/verbs/mock/internal.h"

bool coin_flip(struct queue_pair *pair)
{
    return rand_r(&pair->seed) & 1024;
}

static void append(struct held_queue *queue, struct held *held)
{
    held->older = queue->newest;
    held->newer = NULL;
    *(queue->newest ? &queue->newest->newer : &queue->oldest) = held;
    queue->newest = held;
}

static void take_out(struct held_queue *queue, const struct held *held)
{
    *(held->older ? &held->older->newer : &queue->oldest) = held->newer;
    *(held->newer ? &held->newer->older : &queue->newest) = held->older;
}

void *hold(struct queue_pair *pair, enum place place, const struct region *region, uint64_t address,
           uint64_t bytes, uint64_t request)
{
    struct held *held = malloc(sizeof(*held) + bytes);
    if (!held)
        violation("out of host memory");
    *held = (struct held){NULL, NULL, region->mr.pd, region->mr.lkey, place, false, request, address, bytes};
    append(place == OWN_GPU ? &pair->held[place] : &pair->packets, held);
    pair->held_bytes += bytes;
    request_at(pair, request)->unseen += place == PEERS_HOST;
    return held->data;
}

bool arrive(struct queue_pair *pair, uint64_t before)
{
    struct held *oldest = pair->packets.oldest;
    if (!oldest || oldest->request >= before)
        return false;
    struct held *held = coin_flip(pair) ? pair->packets.newest : oldest;
    held->has_overtaken = held != oldest;
    take_out(&pair->packets, held);
    append(&pair->held[held->place], held);
    return true;
}

static bool may_pass_all(const struct held *held)
{
    const struct held *other = held->older;
    while (other &&
           (other->address >= held->address + held->bytes || held->address >= other->address + other->bytes))
        other = other->older;
    return !other;
}

bool make_visible(struct queue_pair *pair, enum place place)
{
    struct held *held = pair->held[place].oldest;
    if (!held)
        return false;
    if (place != PEERS_HOST && !device_of(pair->qp.context)->orders_gpu &&
        may_pass_all(pair->held[place].newest))
        held = pair->held[place].newest;
    const struct region *region = region_find(held->pd, held->key, false, held->address, held->bytes, 0);
    if (region)
        region_write(region, held->address, held->data, held->bytes);
    if (place == PEERS_HOST)
        request_at(pair, held->request)->unseen--;
    pair->shows_early_word |= held->has_overtaken && held->bytes == sizeof(uint64_t);
    take_out(&pair->held[place], held);
    pair->held_bytes -= held->bytes;
    free(held);
    return true;
}

bool make_any_visible(struct queue_pair *pair)
{
    return make_visible(pair, PEERS_HOST) || make_visible(pair, PEERS_GPU) || make_visible(pair, OWN_GPU) ||
           arrive(pair, UINT64_MAX);
}

void drain_writes(struct queue_pair *pair)
{
    while (make_any_visible(pair))
        continue;
}
