/* Tests creating and destroying colls repeatedly, and running two at once. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "test/collective/sweeps.h"

enum { CYCLES = 12 };

/* A leak would grow with every cycle, and what the library's threads have yet to close does not. */
static void recreate_repeatedly(const struct rank *rank, int island_size)
{
    struct fixture fixture = fixture_open(rank, (struct setup){.island_size = island_size});
    int descriptors = 0;
    int mappings = 0;
    for (int cycle = -2; cycle < CYCLES; cycle++) {
        if (cycle == 0) {
            descriptors = test_count_descriptors();
            mappings = test_count_shared_mappings();
        }
        fixture_renew(&fixture);
        run_and_check(&fixture,
                      with_layout((struct test_call){.type = FERRY_I32, .count = cycle % 2 ? 13 : 30011}, 0));
    }
    CHECK(test_count_descriptors() < descriptors + CYCLES);
    CHECK(test_count_shared_mappings() < mappings + CYCLES);
    fixture_close(&fixture);
}

static void *queue(void *batch)
{
    batch_queue(batch);
    return NULL;
}

/* On a GPU each has a stream, and on the CPU a thread. */
static void run_side_by_side(const struct rank *rank, int island_size)
{
    struct fixture first =
        fixture_open(rank, (struct setup){.island_size = island_size,
                                          .blocks = 4,
                                          .checks_calls = island_size == 0 && !suite.gpu_posts});
    struct fixture second = fixture_open_beside(&first);
    struct batch batches[2] = {{.fixture = &first}, {.fixture = &second}};
    pthread_t thread;
    for (size_t turn = 0; turn < 80; turn++)
        batch_add(&batches[turn % 2],
                  with_layout((struct test_call){.type = FERRY_U32, .count = turn % 3 ? 101 : 40009}, turn));
    for (int i = 0; i < 2; i++)
        batch_write_inputs(&batches[i]);
    if (suite.gpu_posts) {
        batch_queue(&batches[0]);
        batch_queue(&batches[1]);
    } else {
        CHECK(pthread_create(&thread, NULL, queue, &batches[0]) == 0);
        batch_queue(&batches[1]);
        CHECK(pthread_join(thread, NULL) == 0);
    }
    for (int i = 0; i < 2; i++)
        batch_verify(&batches[i]);
    fixture_close(&second);
    sweep_briefly(&first, 101);
    fixture_close(&first);
}

TEST_RANKS(colls_are_recreated_without_leaks_and_run_side_by_side, 2)
{
    for (int island_size = 0; island_size <= 1; island_size++) {
        recreate_repeatedly(rank, island_size);
        run_side_by_side(rank, island_size);
    }
}
