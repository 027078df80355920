/* Copying and reducing spans on a CPU. Reductions take a tile at a time, in loops that become vector code. */
#include "collective/algorithms/platform.h"

/* Only with constants for the type and the reduction does a loop become vector code. */
#define SPECIALISED static inline __attribute__((always_inline))

enum { TILE = 512 };

/* Elements in their wide type. */
union tile {
    uint8_t u8[TILE];
    uint16_t u16[TILE];
    uint32_t u32[TILE];
    uint64_t u64[TILE];
};

#define ANY_ALIGNMENT __attribute__((aligned(1), may_alias))
typedef uint16_t ANY_ALIGNMENT any_u16;
typedef uint32_t ANY_ALIGNMENT any_u32;
typedef uint64_t ANY_ALIGNMENT any_u64;

/* NOLINTBEGIN(clang-analyzer-core.uninitialized.UndefReturn): it cannot follow what put() has stored */
SPECIALISED uint64_t get(enum ferry_datatype type, const void *from, size_t i)
{
    switch (ferry_element_bytes(type)) {
    case 1:
        return ((const uint8_t *)from)[i];
    case 2:
        return ((const any_u16 *)from)[i];
    case 4:
        return ((const any_u32 *)from)[i];
    default:
        return ((const any_u64 *)from)[i];
    }
}
/* NOLINTEND(clang-analyzer-core.uninitialized.UndefReturn) */

SPECIALISED void put(enum ferry_datatype type, void *to, size_t i, uint64_t value)
{
    switch (ferry_element_bytes(type)) {
    case 1:
        ((uint8_t *)to)[i] = (uint8_t)value;
        break;
    case 2:
        ((any_u16 *)to)[i] = (uint16_t)value;
        break;
    case 4:
        ((any_u32 *)to)[i] = (uint32_t)value;
        break;
    default:
        ((any_u64 *)to)[i] = value;
    }
}

/* A source's elements in the wide type, with its factor: where they lie if that will do, or in `room`. */
SPECIALISED const void *fetch(enum ferry_datatype type, const struct arithmetic *how,
                              const struct places *from, uint32_t source, size_t first, size_t count,
                              union tile *room)
{
    const enum ferry_datatype wide = ferry_wide_type(type);
    const void *elements = place_at(from, source) + first * ferry_element_bytes(from->is_wide ? wide : type);
    if (wide != type && !from->is_wide) {
        for (size_t i = 0; i < count; i++)
            room->u32[i] = ferry_widen(type, (uint32_t)get(type, elements, i));
        elements = room;
    }
    if (!how->factors)
        return elements;
    const uint64_t factor = how->factors[source];
    for (size_t i = 0; i < count; i++)
        put(wide, room, i, ferry_fold(wide, FERRY_PRODUCT, get(wide, elements, i), factor));
    return room;
}

SPECIALISED void fold_by(enum ferry_datatype wide, enum ferry_reduction reduction, union tile *to,
                         const void *one, const void *other, size_t count)
{
    for (size_t i = 0; i < count; i++)
        put(wide, to, i, ferry_fold(wide, reduction, get(wide, one, i), get(wide, other, i)));
}

SPECIALISED void fold(enum ferry_datatype wide, enum ferry_reduction reduction, union tile *to,
                      const void *one, const void *other, size_t count)
{
    if (reduction == FERRY_MIN)
        fold_by(wide, FERRY_MIN, to, one, other, count);
    else if (reduction == FERRY_MAX)
        fold_by(wide, FERRY_MAX, to, one, other, count);
    else if (reduction == FERRY_PRODUCT)
        fold_by(wide, FERRY_PRODUCT, to, one, other, count);
    else
        fold_by(wide, FERRY_SUM, to, one, other, count);
}

/* Which NaN a sum keeps depends on the order of its operands, and the compiler may swap those in a tail. */
SPECIALISED uint64_t final_bits(enum ferry_datatype type, uint64_t total)
{
    if (ferry_is_narrow_float(type))
        return ferry_narrow(type, (uint32_t)total);
    if (type == FERRY_F32)
        return ferry_pick((int32_t)(total & INT32_MAX) > 0x7f800000, INT32_MAX, (uint32_t)total);
    return type == FERRY_F64 && (int64_t)(total & INT64_MAX) > 0x7ff0000000000000 ? INT64_MAX : total;
}

SPECIALISED void reduce_tile(enum ferry_datatype type, const struct arithmetic *how, const struct places *to,
                             const struct places *from, size_t first, size_t count)
{
    const enum ferry_datatype wide = ferry_wide_type(type);
    const size_t element_bytes = ferry_element_bytes(to->is_wide ? wide : type);
    _Alignas(64) union tile room, tile;
    const void *totals = NULL;
    uint32_t source = 0;
    do {
        const void *more = fetch(type, how, from, source, first, count, source == 0 ? &tile : &room);
        if (source > 0)
            fold(wide, how->reduction, &tile, totals, more, count);
        totals = source == 0 ? more : &tile;
    } while (++source < from->count);
    const uint32_t divisor = how->divisor;
    for (size_t i = 0; divisor && i < count; i++)
        put(wide, &tile, i, ferry_divide(wide, get(wide, totals, i), divisor));
    totals = divisor ? &tile : totals;
    char *result = place_at(to, 0) + first * element_bytes;
    if (to->is_wide)
        memcpy(result, totals, count * element_bytes);
    else
        for (size_t i = 0; i < count; i++)
            put(type, result, i, final_bits(type, get(wide, totals, i)));
    for (uint32_t i = 1; i < to->count; i++)
        memcpy(place_at(to, i) + first * element_bytes, result, count * element_bytes);
}

typedef void tile_fn(const struct arithmetic *how, const struct places *to, const struct places *from,
                     size_t first, size_t count);

#define EACH_TYPE(X) \
    X(I8) X(U8) X(I16) X(U16) X(I32) X(U32) X(I64) X(U64) X(E4M3) X(E5M2) X(F16) X(BF16) X(F32) X(F64)

#define TILE_FN(name, type)                                                                            \
    static void name(const struct arithmetic *how, const struct places *to, const struct places *from, \
                     size_t first, size_t count)                                                       \
    {                                                                                                  \
        reduce_tile(FERRY_##type, how, to, from, first, count);                                        \
    }

#define DEFINE_PLAIN(type) TILE_FN(plain_##type, type)
#define LIST_PLAIN(type) plain_##type,
EACH_TYPE(DEFINE_PLAIN)
static tile_fn *const plain_tiles[] = {EACH_TYPE(LIST_PLAIN)};

#ifdef __x86_64__
#define DEFINE_AVX2(type) __attribute__((target("avx2"))) TILE_FN(avx2_##type, type)
#define LIST_AVX2(type) avx2_##type,
EACH_TYPE(DEFINE_AVX2)
static tile_fn *const avx2_tiles[] = {EACH_TYPE(LIST_AVX2)};
#define BEST_TILES (__builtin_cpu_supports("avx2") ? avx2_tiles : plain_tiles)
#else
#define BEST_TILES plain_tiles
#endif

void ferry_reduce_span(struct arithmetic how, struct places to, struct places from, uint64_t bytes)
{
    tile_fn *const reduce = BEST_TILES[how.type];
    const size_t count = bytes / ferry_element_bytes(how.type);
    for (size_t first = 0; first < count; first += TILE)
        reduce(&how, &to, &from, first, least_of(count - first, TILE));
}

void ferry_copy_span(char *to, const char *from, uint64_t bytes)
{
    if (bytes > 0)
        memmove(to, from, bytes);
}

void ferry_copy_to_all(struct places to, const char *from, uint64_t bytes)
{
    for (uint32_t i = 0; i < to.count; i++)
        ferry_copy_span(place_at(&to, i), from, bytes);
}
