/* Fault injection scenarios for every way to create a communicator, and for its control messages. */
#include <limits.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "test/faults/scenarios.h"

static char address[32];

/* The socket never listens, so rank 0 can bind the port too, and nobody else is given it. */
void starts_prepare(void)
{
    struct sockaddr_in bound = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof(bound);
    const int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0);
    CHECK(bind(fd, (struct sockaddr *)&bound, length) == 0);
    CHECK(getsockname(fd, (struct sockaddr *)&bound, &length) == 0);
    snprintf(address, sizeof(address), "127.0.0.1:%d", ntohs(bound.sin_port));
}

/* A driver that fails must not leave a rank with no GPU, which the default allows. */
static ferry_options options_of(const struct rank *rank)
{
    ferry_options options;
    CHECK_OK(ferry_options_init(&options));
    if (options.gpu >= 0 && getenv("MOCK_GPUS"))
        options.gpu = rank->id;
    return options;
}

static int gather(void *rank, const void *mine, void *all, size_t bytes)
{
    ranks_gather(rank, mine, all, bytes);
    return 0;
}

void start_from_allgather(struct rank *rank)
{
    const ferry_options options = options_of(rank);
    TOGETHER(rank, ferry_comm_create_allgather(gather, rank, rank->id, rank->size, &options, &rank->comm));
}

void start_from_address(struct rank *rank)
{
    TOGETHER(rank, ferry_comm_create_address(address, "a secret", rank->id, rank->size, NULL, &rank->comm));
}

static void start_from_id_of(struct rank *rank, int maker, int (*make)(const ferry_options *, ferry_id *))
{
    ferry_id own = {{0}};
    ferry_id ids[MOST_RANKS];
    STEP(rank, rank->id == maker ? make(NULL, &own) : FERRY_OK);
    const bool is_made = !rank->has_failed;
    ranks_gather(rank, &own, ids, sizeof(own));
    TOGETHER(rank, ferry_comm_create_id(&ids[maker], rank->id, rank->size, NULL, &rank->comm));
    if (is_made && rank->has_failed)
        UNDO(rank, ferry_id_abort(&ids[maker]));
}

void start_from_id(struct rank *rank)
{
    start_from_id_of(rank, 0, ferry_id_create);
}

void start_from_id_made_elsewhere(struct rank *rank)
{
    start_from_id_of(rank, 1, ferry_id_create_anywhere);
}

static void set_number(const char *name, int number)
{
    char text[16];
    snprintf(text, sizeof(text), "%d", number);
    setenv(name, text, 1);
}

void start_from_launcher(struct rank *rank)
{
    set_number("RANK", rank->id);
    set_number("WORLD_SIZE", rank->size);
    set_number("LOCAL_WORLD_SIZE", rank->size);
    set_number("TORCHELASTIC_RUN_ID", getppid());
    TOGETHER(rank, ferry_comm_create(NULL, &rank->comm));
}

/* At a port that follows from the job. Each trial makes the key file anew, so that this fails too. */
void start_from_launcher_across_nodes(struct rank *rank)
{
    char folder[PATH_MAX];
    CHECK(getcwd(folder, sizeof(folder)));
    setenv("HOME", folder, 1);
    set_number("RANK", rank->id);
    set_number("WORLD_SIZE", rank->size);
    set_number("TORCHELASTIC_RUN_ID", getppid());
    set_number("MASTER_PORT", 1);
    setenv("MASTER_ADDR", "127.0.0.1", 1);
    unlink(".ferry-key");
    ranks_gather(rank, &rank->id, (int[MOST_RANKS]){0}, sizeof(rank->id));
    TOGETHER(rank, ferry_comm_create(NULL, &rank->comm));
}

/* ---- Messages ---- */

static void gather_and_check(struct rank *rank, size_t bytes)
{
    enum { MOST_BYTES = 20000 };
    char mine[MOST_BYTES];
    char all[MOST_RANKS * MOST_BYTES];
    memset(mine, rank->id + 1, bytes);
    TOGETHER(rank, ferry_allgather(rank->comm, mine, all, bytes));
    for (size_t i = 0; i < (size_t)rank->size * bytes && !rank->has_failed; i++)
        CHECK_EQUAL(all[i], i / bytes + 1);
}

void send_messages(struct rank *rank)
{
    int from = FERRY_NONE;
    TOGETHER(rank, ferry_barrier(rank->comm));
    gather_and_check(rank, 8);
    gather_and_check(rank, 20000); /* too long for the reserve */
    STEP(rank, ferry_send(rank->comm, rank->next, rank->pass, &rank->id, sizeof(rank->id)));
    STEP(rank, ferry_recv(rank->comm, rank->previous, rank->pass, &from, sizeof(from), NULL));
    CHECK(rank->has_failed || from == rank->previous);
}

/* ---- Children ---- */

static int check_child(ferry_comm *child, int parent_rank)
{
    int all[MOST_RANKS];
    int status = child ? ferry_allgather(child, &parent_rank, all, sizeof(parent_rank)) : FERRY_OK;
    for (int other = 0; child && status == FERRY_OK && other < ferry_comm_size(child); other++) {
        ferry_rank_info info;
        CHECK_OK(ferry_rank_query(child, other, &info));
        CHECK_EQUAL(all[other], info.parent_rank);
    }
    return status;
}

/* The last rank stays out, and the order is reversed, so that the others are not rank 0's children. */
void split(struct rank *rank)
{
    ferry_comm *child = NULL;
    STEP(rank, ferry_comm_split(rank->comm, rank->next == 0 ? FERRY_NONE : 7, -rank->id, NULL, &child));
    STEP(rank, check_child(child, rank->id));
    UNDO(rank, ferry_comm_destroy(child));
}

void shrink(struct rank *rank)
{
    const int last = rank->size - 1;
    ferry_comm *child = NULL;
    STEP(rank, ferry_comm_abort(rank->comm));
    STEP(rank, rank->id == last ? FERRY_OK : ferry_comm_shrink(rank->comm, &last, 1, NULL, &child));
    STEP(rank, check_child(child, rank->id));
    UNDO(rank, ferry_comm_destroy(child));
}

/* A grow that fails before it has used the id leaves the new rank waiting, so rank 0 then aborts the id. */
static int grow_or_join(const struct rank *rank, ferry_comm *parent, const ferry_id *id, ferry_comm **child)
{
    const int status = parent ? ferry_comm_grow(parent, rank->id == 0 ? id : NULL, rank->size, NULL, child)
                              : ferry_comm_create_id(id, rank->id, rank->size, NULL, child);
    if (status != FERRY_OK && rank->id == 0)
        CHECK_OK(ferry_id_abort(id));
    return status;
}

/* The last rank leaves by a split, and comes back as a new one. */
void grow(struct rank *rank)
{
    ferry_id own = {{0}};
    ferry_id ids[MOST_RANKS];
    ferry_comm *parent = NULL, *child = NULL;
    STEP(rank, ferry_comm_split(rank->comm, rank->next == 0 ? FERRY_NONE : 0, 0, NULL, &parent));
    STEP(rank, rank->id == 0 ? ferry_id_create(NULL, &own) : FERRY_OK);
    ranks_gather(rank, &own, ids, sizeof(own));
    TOGETHER(rank, grow_or_join(rank, parent, &ids[0], &child));
    STEP(rank, ferry_barrier(child));
    UNDO(rank, ferry_comm_destroy(child));
    UNDO(rank, ferry_comm_destroy(parent));
}
