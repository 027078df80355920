/* Generates an allreduce's inputs and its expected result. */
#include "bench/allreduce/test_data.h"

#include <string.h>

enum { FACTOR = 2, LARGEST = 7 };

static uint64_t scramble(uint64_t value)
{
    value *= 0x9e3779b97f4a7c15;
    return (value ^ value >> 29) * 0xbf58476d1ce4e5b9 >> 32;
}

/* In a product all ranks but one have 1, or it would overflow. */
static unsigned number_at(enum ferry_reduction reduction, size_t index, int rank, int size)
{
    if (reduction == FERRY_PRODUCT && scramble(index) % (unsigned)size != (unsigned)rank)
        return 1;
    return 1 + (unsigned)(scramble((uint64_t)(rank + 1) << 32 | index) % LARGEST);
}

static uint64_t in_wide_type(enum ferry_datatype type, unsigned number)
{
    const float single = (float)number;
    const double twice = number;
    uint64_t bits = 0;
    if (type == FERRY_F64)
        memcpy(&bits, &twice, sizeof(twice));
    else if (ferry_wide_type(type) == FERRY_F32)
        memcpy(&bits, &single, sizeof(single));
    else
        bits = number;
    return bits;
}

static void store(enum ferry_datatype type, void *elements, size_t index, uint64_t wide)
{
    const uint64_t bits = ferry_is_narrow_float(type) ? ferry_narrow(type, (ferry_u32)wide) : wide;
    memcpy((char *)elements + index * ferry_element_bytes(type), &bits, ferry_element_bytes(type));
}

void test_data_make(struct test_data *test_data, enum ferry_datatype type, enum ferry_reduction reduction,
                    int rank, int size)
{
    const enum ferry_datatype wide = ferry_wide_type(type);
    const enum ferry_reduction fold = reduction > FERRY_MAX ? FERRY_SUM : reduction;
    const unsigned factor = reduction == FERRY_PREMULTIPLIED_SUM ? FACTOR : 1;
    for (size_t index = 0; index < sizeof(test_data->input) / ferry_element_bytes(type); index++) {
        uint64_t total = in_wide_type(type, factor * number_at(reduction, index, 0, size));
        for (int other = 1; other < size; other++)
            total = ferry_fold(wide, fold, total,
                               in_wide_type(type, factor * number_at(reduction, index, other, size)));
        if (reduction == FERRY_AVERAGE)
            total = ferry_divide(wide, total, (ferry_u32)size);
        store(type, test_data->input, index, in_wide_type(type, number_at(reduction, index, rank, size)));
        store(type, test_data->result, index, total);
    }
}

void test_data_factor(enum ferry_datatype type, void *factor)
{
    store(type, factor, 0, in_wide_type(type, FACTOR));
}
