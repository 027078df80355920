/* The names of types, reductions, algorithms and calls. */
#include <ferry/collective.h>
#include <ferry/detail/number.h>

#define NAME_OF(names, value) ((unsigned)(value) < sizeof(names) / sizeof((names)[0]) ? (names)[value] : NULL)

const char *ferry_datatype_name(enum ferry_datatype type)
{
    static const char *const names[] = {"i8",  "u8",   "i16",  "u16", "i32",  "u32", "i64",
                                        "u64", "e4m3", "e5m2", "f16", "bf16", "f32", "f64"};
    return NAME_OF(names, type);
}

const char *ferry_reduction_name(enum ferry_reduction reduction)
{
    static const char *const names[] = {"sum", "product", "min", "max", "average", "premultiplied-sum"};
    return NAME_OF(names, reduction);
}

const char *ferry_algorithm_name(enum ferry_algorithm algorithm)
{
    static const char *const names[] = {"auto", "one-shot", "two-shot", "multicast", "hierarchical"};
    return NAME_OF(names, algorithm);
}

const char *ferry_collective_name(enum ferry_collective_kind kind)
{
    static const char *const names[] = {"allreduce",  "reduce", "reduce-scatter", "broadcast", "allgather",
                                        "all-to-all", "gather", "scatter",        "barrier"};
    return NAME_OF(names, kind);
}

size_t ferry_datatype_bytes(enum ferry_datatype type)
{
    return (unsigned)type <= FERRY_F64 ? ferry_element_bytes(type) : 0;
}
