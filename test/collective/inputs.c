/* Generates the ranks' inputs and their reduced results. */
#include "test/collective/inputs.h"

#include <string.h>

uint64_t scramble(uint64_t one, uint64_t other)
{
    uint64_t mixed = (one + 1) * 0x9e3779b97f4a7c15 + other;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return mixed ^ mixed >> 31;
}

size_t inputs_period(const struct inputs *inputs)
{
    return inputs->data >= EVERY_PATTERN ? HALF_PATTERNS : PERIOD;
}

/* From 1/4 to 4, with either sign and any fraction. */
static uint64_t ordinary_float(enum ferry_datatype type, uint64_t random)
{
    const uint64_t octave = (uint64_t)1 << formats[type].fraction_bits;
    const uint64_t two = sign_bit(type) / 2;
    return (two - 3 * octave + random % (4 * octave)) | (random >> 63) * sign_bit(type);
}

static uint64_t extreme(enum ferry_datatype type, uint64_t random)
{
    const uint64_t largest = is_float(type) ? largest_float(type) : sign_bit(type) - 2;
    const uint64_t patterns[] = {0, 1, largest, largest + 1, sign_bit(type) - 1};
    return patterns[random % 5] | (random >> 63) * sign_bit(type);
}

static uint64_t whole_number(enum ferry_datatype type, uint64_t random)
{
    return is_float(type) ? float_from(type, (double)(1 + random % 7)) : 1 + random % 7;
}

/* The category depends only on the index, so that all ranks have zeros, or subnormals, in the same places. */
static uint64_t assorted(enum ferry_datatype type, uint64_t category, uint64_t random)
{
    switch (category % 12) {
    case 0:
        return random & all_bits(type);
    case 1:
        return extreme(type, random);
    case 2:
        return random % 4 > 0 ? sign_bit(type) : 0;
    case 3:
        return random & (sign_bit(type) | (((uint64_t)2 << formats[type].fraction_bits) - 1));
    default:
        return is_float(type) ? ordinary_float(type, random) : random & all_bits(type);
    }
}

uint64_t inputs_element(const struct inputs *inputs, int rank, size_t index)
{
    const uint64_t category = scramble(inputs->seed, index % inputs_period(inputs));
    const uint64_t random = scramble(category, (uint64_t)rank);
    switch (inputs->data) {
    case ASSORTED:
        return assorted(inputs->type, category, random);
    case WHOLE_NUMBERS:
        return whole_number(inputs->type, random);
    case EVERY_PATTERN:
        return (index * (2 * (size_t)rank + 1) + inputs->seed * (size_t)rank) & all_bits(inputs->type);
    default:
        return category % (uint64_t)inputs->ranks == (uint64_t)rank ? index & all_bits(inputs->type)
                                                                    : sign_bit(inputs->type);
    }
}

uint64_t inputs_factor(const struct inputs *inputs, int rank)
{
    const uint64_t random = scramble(~inputs->seed, (uint64_t)rank);
    if (inputs->data == WHOLE_NUMBERS)
        return whole_number(inputs->type, random);
    return is_float(inputs->type) ? ordinary_float(inputs->type, random) : random & all_bits(inputs->type);
}

/* Repeats the first period, which has been written already, over all `count` elements. */
static void repeat(const struct inputs *inputs, size_t count, unsigned char *to)
{
    const size_t bytes = count * formats[inputs->type].bytes;
    for (size_t done = inputs_period(inputs) * formats[inputs->type].bytes; done < bytes; done *= 2)
        memcpy(to + done, to, done < bytes - done ? done : bytes - done);
}

void inputs_write(const struct inputs *inputs, int rank, size_t first, size_t count, unsigned char *to)
{
    const size_t bytes = formats[inputs->type].bytes;
    for (size_t i = 0; i < count && i < inputs_period(inputs); i++) {
        const uint64_t element = inputs_element(inputs, rank, first + i);
        memcpy(to + i * bytes, &element, bytes);
    }
    repeat(inputs, count, to);
}

void inputs_write_reduced(const struct inputs *inputs, const struct reduction *how, size_t first,
                          size_t count, unsigned char *to)
{
    const size_t bytes = formats[inputs->type].bytes;
    for (size_t i = 0; i < count && i < inputs_period(inputs); i++) {
        uint64_t elements[MOST_RANKS] = {0};
        for (int rank = 0; rank < how->ranks; rank++)
            elements[rank] = inputs_element(inputs, rank, first + i);
        const uint64_t result = reduce(how, elements);
        memcpy(to + i * bytes, &result, bytes);
    }
    repeat(inputs, count, to);
}
