/* Stands in for the one kernel of `ferry-check --death`, so that the program runs on the mock driver. */
#include "harness/driver.h"
#include "harness/gpu.h"
#include "test/mock/mock.h"
#include "tools/check/team_kernel.h"

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's name */
uint64_t __wrap_launch_run(const struct kernel *kernel, struct shape shape, const void *arguments);

uint64_t __wrap_launch_run(const struct kernel *kernel, struct shape shape, const void *arguments)
{
    const struct stamp_all_arguments *in = arguments;
    if (kernel != &stamp_all_kernel || !shape.on_gpu)
        harness_die("launching a kernel", "this build runs only the test of a death, on the mock's GPUs");
    const size_t offset = in->team.member * sizeof(ferry_vector);
    if (in->team.buffers.multicast)
        mock_multicast_store(in->team.buffers.multicast + offset, in->stamp);
    else
        harness_copy(true, in->team.own + offset, &in->stamp, sizeof(in->stamp));
    DRIVER(StreamSynchronize, 2000, NULL);
    return 0;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
