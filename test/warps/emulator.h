/*
 * Emulates warps on the CPU. Each lane is a thread, one runs at a time, and a seed chooses which. The
 * intrinsics do anything that a GPU's are allowed to, and fail the test where a GPU would hang or behave in
 * an undefined way.
 */
#ifndef FERRY_TEST_EMULATOR_H
#define FERRY_TEST_EMULATOR_H

#include <stdint.h>

struct kernel;

/* Runs a kernel that was compiled with intrinsics.h, as one block. It may not call worker_barrier(). */
void emulate(const struct kernel *kernel, unsigned threads, const void *arguments, uint64_t seed);

/* The rest is for the lanes. */

uint32_t emulated_lane(void);

/* May let other lanes run first, for a moment or for long. */
void emulated_yield(void);

/* Any of the warp's lanes that are in this call, the caller among them. */
uint32_t emulated_activemask(void);

enum warp_instruction { WARP_MATCH, WARP_BALLOT, WARP_SHUFFLE, WARP_SYNC };

/* A match or a ballot has arbitrary bits outside the mask. Only a shuffle has a `source`. */
uint64_t emulated_instruction(enum warp_instruction instruction, uint32_t mask, uint64_t value,
                              uint32_t source);

#endif
