#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "test/conformance/ranks.h"

/* In a child, because a process that has started CUDA cannot fork ranks. */
static void look_for_gpu(void *unused)
{
    int count = 0;
    (void)unused;
    const int status = ferry_gpu_count(&count);
    /* A GPU that is there and does not work is no reason to skip: every case will say what is wrong. */
    if (status != FERRY_ERR_UNSUPPORTED)
        return;
    printf("ok 1 - every case # SKIP %s\n1..1\n", ferry_last_error());
    fflush(stdout);
    _exit(1);
}

static void choose_data(const char *name)
{
    suite.has_foreign_data = name != NULL;
    while (name && strcmp(name, memory_kind_names[suite.data]) != 0)
        CHECK(++suite.data < MEMORY_KINDS);
}

int main(int argc, char **argv)
{
    if (argc < 4) {
        fprintf(stderr, "Usage: conformance shm|cuda_ipc|unruly gpu|cpu processes|threads [CASE...]\n");
        return 2;
    }
    suite = (struct suite){.transport = argv[1],
                           .gpu_posts = strcmp(argv[2], "gpu") == 0,
                           .moves_gpu_memory = strcmp(argv[1], "cuda_ipc") == 0,
                           .processes = strcmp(argv[3], "processes") == 0};
    choose_data(getenv("TEST_DATA"));
    suite.has_gpu = suite.gpu_posts || suite.moves_gpu_memory || suite.data != MEMORY_PAGEABLE;
    harness_load_kernels_eagerly();
    unruly_register();
    if (suite.has_gpu) {
        const int code = test_wait(test_fork(look_for_gpu, NULL));
        if (code != 0)
            return code != 1;
    }
    return test_run_all(argc - 4, argv + 4);
}
