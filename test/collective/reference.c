/* The reference arithmetic for reductions of every type. */
#include "test/collective/reference.h"

#include <math.h>
#include <string.h>

const struct number_format formats[TYPES] = {
    [FERRY_I8] = {1, true, 0},   [FERRY_U8] = {1, false, 0},  [FERRY_I16] = {2, true, 0},
    [FERRY_U16] = {2, false, 0}, [FERRY_I32] = {4, true, 0},  [FERRY_U32] = {4, false, 0},
    [FERRY_I64] = {8, true, 0},  [FERRY_U64] = {8, false, 0}, [FERRY_E4M3] = {1, true, 3},
    [FERRY_E5M2] = {1, true, 2}, [FERRY_F16] = {2, true, 10}, [FERRY_BF16] = {2, true, 7},
    [FERRY_F32] = {4, true, 23}, [FERRY_F64] = {8, true, 52}};

uint64_t largest_float(enum ferry_datatype type)
{
    /* e4m3 gives only its last pattern to NaN, and the others their whole last exponent. */
    return sign_bit(type) - 1 - (type == FERRY_E4M3 ? 1 : (uint64_t)1 << formats[type].fraction_bits);
}

bool is_nan(enum ferry_datatype type, uint64_t element)
{
    return is_float(type) && (element & ~sign_bit(type)) > largest_float(type) + (type != FERRY_E4M3);
}

static int bias_of(enum ferry_datatype type)
{
    return (int)(sign_bit(type) >> formats[type].fraction_bits) / 2 - 1;
}

/* Of a pattern with no sign. Beyond the largest, it goes on as if there were more exponents. */
static double magnitude_of(enum ferry_datatype type, uint64_t pattern)
{
    const int bits = formats[type].fraction_bits;
    const int exponent = (int)(pattern >> bits);
    const uint64_t one = (uint64_t)1 << bits;
    const uint64_t significand = pattern % one + (exponent > 0 ? one : 0);
    return ldexp((double)significand, (exponent > 0 ? exponent : 1) - bias_of(type) - bits);
}

static double value_of(enum ferry_datatype type, uint64_t element)
{
    const uint64_t pattern = element & ~sign_bit(type);
    if (is_nan(type, element))
        return NAN;
    const double magnitude = pattern > largest_float(type) ? INFINITY : magnitude_of(type, pattern);
    return element == pattern ? magnitude : -magnitude;
}

static uint64_t nearest_pattern(enum ferry_datatype type, double magnitude)
{
    uint64_t below = 0;
    uint64_t above = largest_float(type) + (formats[type].bytes > 1); /* infinity, but fp8 saturates */
    while (above - below > 1) {
        const uint64_t middle = (below + above) / 2;
        *(magnitude_of(type, middle) <= magnitude ? &below : &above) = middle;
    }
    const double halfway = (magnitude_of(type, below) + magnitude_of(type, above)) / 2;
    return magnitude < halfway || (magnitude == halfway && below % 2 == 0) ? below : above;
}

uint64_t float_from(enum ferry_datatype type, double value)
{
    const float single = (float)value;
    uint64_t element = 0;
    if (type == FERRY_F64)
        memcpy(&element, &value, sizeof(value));
    else if (type == FERRY_F32)
        memcpy(&element, &single, sizeof(single));
    else if (isnan(value))
        element = sign_bit(type) - 1;
    else
        element = nearest_pattern(type, fabs(value)) | (signbit(value) ? sign_bit(type) : 0);
    return element;
}

/* A double has enough bits that one sum or product of floats, rounded again, is the float's own. */
static double in_wide_type(const struct reduction *how, double value)
{
    const volatile double unfused = value;
    return how->type == FERRY_F64 ? unfused : (double)(float)unfused;
}

static double combine_floats(const struct reduction *how, double one, double other)
{
    if (how->reduction == FERRY_PRODUCT)
        return in_wide_type(how, one * other);
    if (how->reduction != FERRY_MIN && how->reduction != FERRY_MAX)
        return in_wide_type(how, one + other);
    if (isnan(one) || isnan(other))
        return isnan(one) ? other : one;
    const bool is_below = one < other || (one == other && signbit(one));
    return is_below == (how->reduction == FERRY_MIN) ? one : other;
}

static double reduce_island(const struct reduction *how, const uint64_t *elements, int first)
{
    double total = 0;
    for (int rank = first; rank < first + how->island_size && rank < how->ranks; rank++) {
        double term = value_of(how->type, elements[rank]);
        if (how->reduction == FERRY_PREMULTIPLIED_SUM)
            term = in_wide_type(how, term * value_of(how->type, how->factors[rank]));
        total = rank == first ? term : combine_floats(how, total, term);
    }
    return total;
}

static uint64_t reduce_floats(const struct reduction *how, const uint64_t *elements)
{
    double total = reduce_island(how, elements, 0);
    for (int first = how->island_size; first < how->ranks; first += how->island_size)
        total = combine_floats(how, total, reduce_island(how, elements, first));
    if (how->reduction == FERRY_AVERAGE)
        total = in_wide_type(how, total * in_wide_type(how, 1.0 / how->ranks));
    return float_from(how->type, total);
}

static bool is_negative(enum ferry_datatype type, uint64_t element)
{
    return formats[type].is_signed && (element & sign_bit(type));
}

static uint64_t combine_integers(const struct reduction *how, uint64_t one, uint64_t other)
{
    if (how->reduction == FERRY_PRODUCT)
        return one * other;
    if (how->reduction != FERRY_MIN && how->reduction != FERRY_MAX)
        return one + other;
    const bool signs_differ = is_negative(how->type, one) != is_negative(how->type, other);
    const bool is_below = signs_differ ? is_negative(how->type, one) : one < other;
    return is_below == (how->reduction == FERRY_MIN) ? one : other;
}

static uint64_t reduce_integers(const struct reduction *how, const uint64_t *elements)
{
    const uint64_t mask = all_bits(how->type);
    const uint64_t ranks = (uint64_t)how->ranks;
    uint64_t total = 0;
    for (uint64_t rank = 0; rank < ranks; rank++) {
        const uint64_t factor = how->reduction == FERRY_PREMULTIPLIED_SUM ? how->factors[rank] : 1;
        total =
            (rank == 0 ? elements[0] * factor : combine_integers(how, total, elements[rank] * factor)) & mask;
    }
    if (how->reduction != FERRY_AVERAGE || ranks < 2)
        return total;
    return is_negative(how->type, total) ? -((-total & mask) / ranks) & mask : total / ranks;
}

uint64_t reduce(const struct reduction *how, const uint64_t *elements)
{
    return is_float(how->type) ? reduce_floats(how, elements) : reduce_integers(how, elements);
}
