/* The main() of the suites that take a transport, a producer and a kind of rank on the command line. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "test/conformance/ranks.h"
#ifdef FERRY_HAS_LIBFABRIC
#include "transport/net/ofi/library.h"
#include "transport/net/ofi/provider.h"
#endif

enum { SKIPPED_ALL = 3 };

static void skip_all(void)
{
    printf("ok 1 - every case # SKIP %s\n1..1\n", ferry_last_error());
    fflush(stdout);
    _exit(SKIPPED_ALL);
}

/* In a child, because a process that has started CUDA cannot fork ranks. */
static void look_for_gpu(void *unused)
{
    int count = 0;
    (void)unused;
    const int status = ferry_gpu_count(&count);
    /* A GPU that is there and does not work is no reason to skip: every case will say what is wrong. */
    if (status == FERRY_ERR_UNSUPPORTED)
        skip_all();
}

static void look_for_network(void *unused)
{
    ferry_options options = suite_options();
    ferry_comm *comm = NULL;
    (void)unused;
    CHECK_OK(ferry_options_set(&options, "FERRY_TRANSPORT", "auto"));
    CHECK_OK(ferry_comm_create_allgather(test_allgather_alone, NULL, 0, 1, &options, &comm));
    if (ferry_transport_status(comm, suite.transport) != FERRY_OK)
        skip_all();
    CHECK_OK(ferry_comm_destroy(comm));
}

static void choose_data(const char *name)
{
    suite.has_foreign_data = name != NULL;
    while (name && strcmp(name, memory_kind_names[suite.data]) != 0)
        CHECK(++suite.data < MEMORY_KINDS);
}

#ifdef FERRY_HAS_LIBFABRIC
/* Done once for all cases, because Debian's libfabric takes 0.2 s to load and as long to start. With a GPU it
 * would start CUDA. */
static void warm_up_libfabric(void)
{
    struct ferry_ofi_handlers handlers;
    struct ferry_ofi_providers providers;
    CHECK_OK(ferry_ofi_load());
    ferry_ofi_save_handlers(&handlers);
    if (!suite.has_gpu)
        CHECK_OK(ferry_ofi_list_providers(&providers));
    ferry_ofi_restore_handlers(&handlers);
}
#endif

int main(int argc, char **argv)
{
    if (argc < 4) {
        fprintf(stderr, "Usage: conformance TRANSPORT gpu|cpu processes|threads [CASE...]\n");
        return 2;
    }
    suite = (struct suite){.transport = argv[1],
                           .gpu_posts = strcmp(argv[2], "gpu") == 0,
                           .moves_gpu_memory = strcmp(argv[1], "cuda_ipc") == 0,
                           .processes = strcmp(argv[3], "processes") == 0};
    suite.is_network =
        !suite.moves_gpu_memory && strcmp(argv[1], "shm") != 0 && strcmp(argv[1], "reorder") != 0;
    suite.is_slow_machine = getenv("TEST_SLOW_MACHINE") != NULL;
    choose_data(getenv("TEST_DATA"));
    suite.has_gpu = suite.gpu_posts || suite.moves_gpu_memory || suite.data != MEMORY_PAGEABLE;
    harness_load_kernels_eagerly(); /* cases run kernels of one process that wait for each other */
    reorder_register();
    int code = suite.has_gpu ? test_wait(test_fork(look_for_gpu, NULL)) : 0;
    if (code == 0 && suite.is_network)
        code = test_wait(test_fork(look_for_network, NULL));
    if (code != 0)
        return code != SKIPPED_ALL;
#ifdef FERRY_HAS_LIBFABRIC
    if (strcmp(suite.transport, "libfabric") == 0 && getenv("FI_PROVIDER"))
        warm_up_libfabric();
#endif
    return test_run_all(argc - 4, argv + 4);
}
