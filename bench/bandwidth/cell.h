/*
 * A cell of the bandwidth matrix is a set of copies that run at the same time. Kernels include this file too.
 */
#ifndef FERRY_BENCH_BANDWIDTH_CELL_H
#define FERRY_BENCH_BANDWIDTH_CELL_H

#include "bench/options/flags.h"
#include "harness/kernel.h"

enum { ALL_RANKS = -1 };

struct cell {
    enum bandwidth_pattern pattern;
    int from, to; /* one may be ALL_RANKS */
    int ranks;
};

/* The data goes `from` one rank `to` another, whichever of them posts. */
struct cell_copy {
    int from, to, producer;
    unsigned destination; /* copies to the same rank have one each */
    unsigned channel;     /* and so do copies with the same producer and peer */
};

/* How often the data arrives. A multicast put also reaches its sender, which does not count. */
FERRY_FN unsigned cell_arrivals(const struct cell *cell)
{
    if (cell->from == ALL_RANKS || cell->to == ALL_RANKS)
        return cell->ranks > 1 ? (unsigned)cell->ranks - 1 : 1;
    return cell->pattern == PATTERN_BOTH_WAYS ? 2 : 1;
}

/* How many copies are posted. */
FERRY_FN unsigned cell_count(const struct cell *cell)
{
    return cell->pattern == PATTERN_MULTICAST ? 1 : cell_arrivals(cell);
}

/* "All" is the other ranks, from the next one on. A rank that runs alone is its own next. */
FERRY_FN struct cell_copy cell_copy_at(const struct cell *cell, unsigned index)
{
    struct cell_copy copy = {cell->from, cell->to, 0, 0, 0};
    if (cell->to == ALL_RANKS) {
        copy.to = (cell->from + 1 + (int)index) % cell->ranks;
    } else if (cell->from == ALL_RANKS) {
        copy.from = (cell->to + 1 + (int)index) % cell->ranks;
        copy.destination = index;
    } else if (index > 0) {
        copy.from = cell->to;
        copy.to = cell->from;
        copy.destination = copy.channel = cell->from == cell->to;
    }
    copy.producer = cell->pattern == PATTERN_READ ? copy.to : copy.from;
    return copy;
}

#endif
