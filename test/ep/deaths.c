/* Tests a rank that dies in the middle of a call. Whatever it had sent, its part arrives whole or not at all.
 */
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "test/ep/fixture.h"

enum { RANKS = 3, VICTIM = 2, ROUNDS = 4, LAST_STEP = 2 };

static const ferry_ep_shape shape = {.max_tokens = 16, .hidden = 2048, .experts = 6, .top_k = 3};
static uint64_t round_number;
static atomic_bool is_due;
static atomic_int *finished;

static void *exit_soon(void *unused)
{
    (void)unused;
    while (!atomic_load(&is_due))
        usleep(20);
    usleep((useconds_t)(hash(round_number, 0) % 300));
    _exit(0);
}

static rank_set read_masks(const struct fixture *fixture)
{
    int32_t masks[RANKS];
    CHECK_OK(ferry_ep_get_masks(fixture->ep, masks, NULL));
    CHECK(masks[0] == 0 && masks[1] == 0);
    return masks[VICTIM] ? 1U << VICTIM : 0;
}

/* The masks after a call say whether the victim had a part in it. The two survivors may differ in that. */
static void step_by_the_masks(struct fixture *fixture, uint64_t number)
{
    struct batch *batch = &fixture->batches[0];
    const struct plan plan = {shape, .seed = number};
    const bool dies = fixture->id == VICTIM && number == LAST_STEP;
    batch_load(batch, plan, 0);
    atomic_store(&is_due, is_due || (dies && round_number % 2 == 0));
    CHECK_OK(ferry_ep_dispatch(fixture->ep, &batch->dispatch, NULL));
    const rank_set absent = read_masks(fixture);
    apply_dispatch(&batch->layout, batch->expected, absent);
    batch_check(batch);

    batch_load(batch, plan, absent);
    apply_dispatch(&batch->layout, batch->expected, absent);
    batch_upload(batch, SOURCES);
    batch_upload(batch, RANGES);
    batch_upload(batch, PACKED);
    batch_upload(batch, COUNTS);
    atomic_store(&is_due, is_due || dies);
    CHECK_OK(ferry_ep_combine(fixture->ep, &batch->combine, NULL));
    apply_combine(&batch->layout, batch->expected, read_masks(fixture));
    batch_check(batch);
}

static void lose_a_rank(struct rank *rank)
{
    struct fixture fixture;
    pthread_t thread;
    const struct setup setup = {
        .island_size = round_number < 2 ? 0 : 2, .largest = shape, .options.masks_failures = true};
    CHECK(fixture_open(&fixture, rank, setup));
    if (rank->id == VICTIM)
        CHECK(pthread_create(&thread, NULL, exit_soon, NULL) == 0);
    for (uint64_t number = 0; number <= LAST_STEP; number++)
        step_by_the_masks(&fixture, number);
    if (rank->id == VICTIM)
        pthread_join(thread, NULL);
    step(&fixture, full_plan(shape, 0), 1U << VICTIM);
    check_masks(&fixture, 1U << VICTIM);
    for (atomic_fetch_add(finished, 1); atomic_load(finished) < RANKS - 1;)
        test_sleep_ms(1);
    fixture_leave(&fixture);
    ferry_comm_destroy(fixture.comm);
    ferry_comm_destroy(rank->comm);
    rank->comm = NULL;
}

TEST(a_death_within_a_call_leaves_the_others_results_exact)
{
    if (suite.gpu_posts || !suite.processes)
        test_skip("it ends a process at any moment, which MPS does not survive and threads cannot do");
    skip_if_no_rank_may_die();
    finished = test_shared_memory(sizeof(*finished));
    for (round_number = 0; round_number < ROUNDS; round_number++) {
        atomic_store(finished, 0);
        run_ranks(RANKS, NULL, lose_a_rank);
    }
}
