/*
 * Tests that the application's floating-point modes change no result on the CPU, and are still set
 * afterwards.
 */
#include <fenv.h>
#include <string.h>

#include "test/collective/fixture.h"

enum { CASES = 5, FEW = 8 * CASES, MANY = 20000 * CASES };

/* The two ranks' bits and their sum's: a tie, a near miss, subnormals, an overflow, and opposite infinities.
 */
static const uint32_t sums[CASES][3] = {{0x3f800000, 0x33800000, 0x3f800000},
                                        {0x3f800000, 0x00800000, 0x3f800000},
                                        {0x00000001, 0x00000002, 0x00000003},
                                        {0x7f7fffff, 0x7f7fffff, 0x7f800000},
                                        {0x7f800000, 0xff800000, 0x7fffffff}};

/* As a library that was built with -ffast-math does when it is loaded. */
static void flush_to_zero(void)
{
    fenv_t state;
    CHECK(fegetenv(&state) == 0);
#ifdef __x86_64__
    state.__mxcsr |= 0x8040;
#else
    state.__fpcr |= 1U << 24;
#endif
    CHECK(fesetenv(&state) == 0);
}

static bool flushes_to_zero(void)
{
    const volatile float least = 0x1p-149F;
    const volatile float twice = least + least;
    uint32_t bits;
    memcpy(&bits, &(float){twice}, sizeof(bits));
    return bits == 0;
}

static bool rounds_up(void)
{
    const volatile float little = 0x1p-40F;
    return 1 + little > 1;
}

static void sum_in_odd_modes(struct rank *rank)
{
    static const size_t counts[] = {FEW, MANY};
    ferry_coll *coll = NULL;
    uint32_t *data = alloc_host(rank, MANY * sizeof(*data));
    CHECK(fesetround(FE_UPWARD) == 0);
    flush_to_zero();
    feenableexcept(FE_INVALID | FE_OVERFLOW | FE_DIVBYZERO); /* most Arm cores have no traps */
    CHECK_OK(ferry_coll_create(rank->comm, &(ferry_coll_options){.side = FERRY_SIDE_HOST}, &coll));
    for (size_t size = 0; size < COUNT_OF(counts); size++) {
        for (size_t i = 0; i < counts[size]; i++)
            data[i] = sums[i % CASES][rank->id];
        CHECK_OK(ferry_coll_allreduce(coll, data, data, counts[size], FERRY_F32, FERRY_SUM, NULL));
        for (size_t i = 0; i < counts[size]; i++)
            CHECK_EQUAL(data[i], sums[i % CASES][2]);
        CHECK(rounds_up() && flushes_to_zero());
    }
    CHECK_OK(ferry_coll_destroy(coll));
    CHECK(fesetenv(FE_DFL_ENV) == 0);
}

TEST(floating_point_modes_change_no_bit)
{
    if (suite.has_gpu)
        test_skip("a GPU has no such modes");
    run_ranks(2, NULL, sum_in_odd_modes);
}
