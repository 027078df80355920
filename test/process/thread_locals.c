/*
 * Ferry's threads start in a program with large thread-local arrays, such as Fortran's threadprivate ones.
 * Every thread's stack holds a copy.
 */
#include "test/process/support.h"

static _Thread_local volatile char work_array[24 << 20];

TEST(threads_start_with_thread_local_arrays_larger_than_a_stack)
{
    work_array[0] = 1;
    run_alone();
    CHECK_EQUAL(work_array[0], 1);
}
