/* Helpers for the fuzzers: reading an input, and checks whose failure libFuzzer sees as a crash. */
#ifndef FERRY_TEST_FUZZ_FUZZ_H
#define FERRY_TEST_FUZZ_FUZZ_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <ferry/ferry.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* Once it is used up, it reads as zeros. */
struct input {
    const uint8_t *data;
    size_t left;
};

/* Each fuzzer defines this. */
void fuzz(struct input *input);

void take_bytes(struct input *input, void *to, size_t bytes);
uint8_t take_byte(struct input *input);

/* Mostly small, near a power of two or just below 2^64, but it can be any. */
uint64_t take_number(struct input *input);

/* A change to some bytes, wherever they are and however many. */
struct edit {
    uint16_t at;
    uint8_t how;
    uint64_t value;
};

struct edit take_edit(struct input *input);
void apply_edit(struct edit edit, void *data, size_t bytes);

int count_descriptors(void);

__attribute__((noreturn)) void fuzz_fail(const char *file, int line, const char *text);

#define REQUIRE(health) ((health) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #health))
#define REQUIRE_OK(call) REQUIRE((call) == FERRY_OK)

#endif
