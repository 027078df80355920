/* Schedules the lanes of emulated warps, and implements and checks their warp instructions. */
#include "test/warps/emulator.h"

#include <errno.h>
#include <inttypes.h>
#include <semaphore.h>
#include <stdlib.h>

#include "harness/launch.h"
#include "test/support/check.h"
#include "test/warps/random.h"

enum { WARP = 32, SWITCH_ONE_IN = 4, STALL_ONE_IN = 32, LONGEST_STALL = 100 };

enum lane_state { RUNNABLE, AT_ACTIVEMASK, AT_INSTRUCTION, EXITED };

struct lane {
    sem_t turn;
    struct block *block;
    struct lane *warp; /* its first lane */
    enum lane_state state;
    uint64_t stalled_until;
    enum warp_instruction instruction;
    uint32_t mask, source;
    uint64_t value, result;
};

/* Only the lane whose turn it is touches this. Those that fill up the last warp count as exited. */
struct block {
    const struct kernel *kernel;
    const void *arguments;
    uint64_t seed, random, steps;
    unsigned threads, live;
    unsigned
        gather_delay; /* how often a lane at an activemask is passed over, on average, while others gather */
    struct lane lanes[];
};

static _Thread_local struct lane *own;

static uint32_t random_below(uint32_t limit)
{
    return random_next(&own->block->random) % limit;
}

uint32_t emulated_lane(void)
{
    return (uint32_t)(own - own->warp);
}

/* ---- Taking turns ---- */

static void await_turn(void)
{
    while (sem_wait(&own->turn) != 0)
        CHECK(errno == EINTR);
}

/* Lets `first` go on from its activemask, with all or some of the others that are there. */
static void converge(struct lane *first)
{
    struct lane *warp = first->warp;
    const uint32_t chosen = (random_below(2) ? ~0U : random_below(~0U)) | 1U << (first - warp);
    uint32_t mask = 0;
    for (unsigned i = 0; i < WARP; i++)
        mask |= (uint32_t)(warp[i].state == AT_ACTIVEMASK) << i & chosen;
    for (unsigned i = 0; i < WARP; i++)
        if (mask >> i & 1) {
            warp[i].state = RUNNABLE;
            warp[i].result = mask;
        }
}

/* There always is one, since check_masks() lets a lane wait only for lanes that can run. */
static struct lane *choose(struct block *block)
{
    for (;; block->steps++) {
        struct lane *lane = &block->lanes[random_below(block->threads)];
        if (lane->state == AT_ACTIVEMASK && random_below(block->gather_delay) == 0)
            converge(lane);
        if (lane->state == RUNNABLE && lane->stalled_until <= block->steps)
            return lane;
    }
}

static void switch_lanes(void)
{
    struct lane *next = choose(own->block);
    if (next == own)
        return;
    CHECK(sem_post(&next->turn) == 0);
    await_turn();
}

void emulated_yield(void)
{
    struct block *block = own->block;
    block->steps++;
    if (random_below(STALL_ONE_IN) == 0)
        own->stalled_until = block->steps + random_below(LONGEST_STALL * block->threads);
    if (own->stalled_until > block->steps || random_below(SWITCH_ONE_IN) == 0)
        switch_lanes();
}

/* ---- The warp's instructions ---- */

static void fail(const struct lane *lane, const char *fault)
{
    static const char *const names[] = {"match", "ballot", "shuffle", "sync"};
    test_fail(__FILE__, __LINE__, "seed %" PRIu64 ": thread %td has a %s with the mask %08x, %s",
              lane->block->seed, lane - lane->block->lanes, names[lane->instruction], lane->mask, fault);
}

static void check_named(const struct lane *lane, const struct lane *named)
{
    if (named->state == EXITED)
        fail(lane, "which names a lane that has exited or never was");
    if (named->state == AT_ACTIVEMASK ||
        (named->state == AT_INSTRUCTION &&
         (named->instruction != lane->instruction || named->mask != lane->mask)))
        fail(lane, "which names a lane that has gone on to another instruction or mask");
}

/* Whenever the caller stops being runnable. */
static void check_masks(void)
{
    for (unsigned i = 0; i < WARP; i++) {
        const struct lane *other = &own->warp[i];
        if (other->state == AT_INSTRUCTION && other->mask >> emulated_lane() & 1)
            check_named(other, own);
        if (own->state == AT_INSTRUCTION && own->mask >> i & 1)
            check_named(own, other);
    }
}

static uint64_t result_for(const struct lane *lane)
{
    if (lane->instruction == WARP_SHUFFLE)
        return lane->warp[lane->source].value;
    uint32_t bits = random_below(~0U) & ~lane->mask;
    for (unsigned i = 0; i < WARP; i++) {
        const uint64_t value = lane->warp[i].value;
        bits |=
            (uint32_t)(lane->instruction == WARP_MATCH ? value == lane->value : value != 0) << i & lane->mask;
    }
    return bits;
}

static void complete_if_all_are_there(void)
{
    struct lane *warp = own->warp;
    for (unsigned i = 0; i < WARP; i++)
        if (own->mask >> i & 1 && warp[i].state != AT_INSTRUCTION)
            return;
    for (unsigned i = 0; i < WARP; i++)
        if (own->mask >> i & 1) {
            warp[i].state = RUNNABLE;
            warp[i].result = result_for(&warp[i]);
        }
}

uint64_t emulated_instruction(enum warp_instruction instruction, uint32_t mask, uint64_t value,
                              uint32_t source)
{
    own->state = AT_INSTRUCTION;
    own->instruction = instruction;
    own->mask = mask;
    own->value = value;
    own->source = source;
    if (!(mask >> emulated_lane() & 1))
        fail(own, "which lacks its own lane");
    if (instruction == WARP_SHUFFLE && (source >= WARP || !(mask >> source & 1)))
        fail(own, "which lacks the source");
    check_masks();
    complete_if_all_are_there();
    switch_lanes();
    return own->result;
}

uint32_t emulated_activemask(void)
{
    own->state = AT_ACTIVEMASK;
    check_masks();
    switch_lanes();
    return (uint32_t)own->result;
}

/* ---- Running ---- */

static void run_lane(const void *arguments, struct worker self)
{
    struct block *block = *(struct block *const *)arguments;
    own = &block->lanes[self.id];
    await_turn();
    block->kernel->on_cpu(block->arguments, self);
    own->state = EXITED;
    check_masks();
    if (--block->live > 0)
        CHECK(sem_post(&choose(block)->turn) == 0);
}

void emulate(const struct kernel *kernel, unsigned threads, const void *arguments, uint64_t seed)
{
    static const struct kernel lanes = {run_lane, NULL, sizeof(struct block *)};
    const unsigned room = (threads + WARP - 1) / WARP * WARP;
    struct block *block = harness_alloc(1, sizeof(*block) + room * sizeof(block->lanes[0]));
    *block =
        (struct block){kernel, arguments, seed, random_state(seed, 0), .threads = threads, .live = threads};
    block->gather_delay = 1U << (2 + random_next(&block->random) % 7);
    for (unsigned i = 0; i < room; i++) {
        struct lane *lane = &block->lanes[i];
        *lane =
            (struct lane){.block = block, .warp = lane - i % WARP, .state = i < threads ? RUNNABLE : EXITED};
        CHECK(sem_init(&lane->turn, 0, i == 0) == 0);
    }
    launch_run(&lanes, (struct shape){false, 1, threads}, &block);
    for (unsigned i = 0; i < room; i++)
        sem_destroy(&block->lanes[i].turn);
    free(block);
}
