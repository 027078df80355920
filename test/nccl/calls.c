/*
 * Tests NCCL's collectives, sends, receives and groups. test/collective has the sweeps, and these cases check
 * how each call maps to Ferry.
 */
#include "test/nccl/fixture.h"

/* Rank r's input is r * 10000 + i, over a part for each rank. */
static void try_collectives(struct rank *rank, bool in_place)
{
    const int id = rank->id, size = rank->size, root = size - 1;
    const int own = id * 10000, sum = size * (size - 1) / 2 * 10000;
    const size_t all = (size_t)size * FEW;
    const bool is_root = id == root;
    ncclComm_t comm = rank->comm;
    cudaStream_t stream = rank->stream.handle;
    int *in[8], *out[8];
    for (size_t i = 0; i < COUNT_OF(in); i++) {
        in[i] = series(rank, all, own, 1);
        out[i] = in_place ? in[i] : series(rank, all, -1, 0);
    }
    NCCL_OK(ncclAllReduce(in[0], out[0], all, ncclInt32, ncclSum, comm, stream));
    NCCL_OK(ncclReduce(in[1], is_root ? out[1] : NULL, all, ncclInt32, ncclSum, root, comm, stream));
    NCCL_OK(ncclReduceScatter(in[2], out[2] + id * FEW, FEW, ncclInt32, ncclSum, comm, stream));
    NCCL_OK(in_place ? ncclBcast(out[3], all, ncclInt32, root, comm, stream)
                     : ncclBroadcast(is_root ? in[3] : NULL, out[3], all, ncclInt32, root, comm, stream));
    NCCL_OK(ncclAllGather(in[4] + id * FEW, out[4], FEW, ncclInt32, comm, stream));
    NCCL_OK(ncclAlltoAll(in[5], out[5], FEW, ncclInt32, comm, stream));
    NCCL_OK(ncclGather(in[6] + id * FEW, is_root ? out[6] : NULL, FEW, ncclInt32, root, comm, stream));
    NCCL_OK(ncclScatter(is_root ? in[7] : NULL, out[7] + id * FEW, FEW, ncclInt32, root, comm, stream));
    if (id == 0)
        NCCL_OK(ncclAllReduce(NULL, NULL, 0, ncclInt32, ncclSum, comm, stream));

    CHECK(is_series(rank, out[0], all, sum, size));
    CHECK(!is_root || is_series(rank, out[1], all, sum, size));
    CHECK(is_series(rank, out[2] + id * FEW, FEW, sum + size * id * FEW, size));
    CHECK(is_series(rank, out[3], all, root * 10000, 1));
    for (int other = 0; other < size; other++) {
        CHECK(is_series(rank, out[4] + other * FEW, FEW, other * (10000 + FEW), 1));
        CHECK(is_series(rank, out[5] + other * FEW, FEW, other * 10000 + id * FEW, 1));
        CHECK(!is_root || is_series(rank, out[6] + other * FEW, FEW, other * (10000 + FEW), 1));
    }
    CHECK(is_series(rank, out[7] + id * FEW, FEW, root * 10000 + id * FEW, 1));
}

static void try_both_ways(struct rank *rank)
{
    try_collectives(rank, false);
    try_collectives(rank, true);
}

TEST(every_collective_in_place_and_not)
{
    run_ranks(1, true, try_both_ways);
    run_ranks(3, true, try_both_ways);
    setenv("FERRY_ISLAND_SIZE", "2", true);
    run_ranks(3, true, try_both_ways);
}

static const struct format {
    size_t bytes;
    bool is_signed;
    int exponent_bits; /* 0 for an integer */
} formats[ncclNumTypes] = {
    [ncclInt8] = {1, true, 0},     [ncclUint8] = {1, false, 0},     [ncclInt32] = {4, true, 0},
    [ncclUint32] = {4, false, 0},  [ncclInt64] = {8, true, 0},      [ncclUint64] = {8, false, 0},
    [ncclFloat16] = {2, true, 5},  [ncclFloat32] = {4, true, 8},    [ncclFloat64] = {8, true, 11},
    [ncclBfloat16] = {2, true, 8}, [ncclFloat8e4m3] = {1, true, 4}, [ncclFloat8e5m2] = {1, true, 5},
};

/* Encodes a value other than 0 that has at most three significant bits. */
static uint64_t encode(const struct format *format, int value)
{
    const int bits = 8 * (int)format->bytes;
    const int fraction_bits = bits - 1 - format->exponent_bits;
    if (format->exponent_bits == 0)
        return (uint64_t)(int64_t)value & UINT64_MAX >> (64 - bits);
    const int power = 31 - __builtin_clz((unsigned)abs(value));
    const uint64_t fraction = (uint64_t)(abs(value) - (1 << power)) << fraction_bits >> power;
    const uint64_t exponent = (uint64_t)power + (1U << (format->exponent_bits - 1)) - 1;
    return (uint64_t)(value < 0) << (bits - 1) | exponent << fraction_bits | fraction;
}

TEST_RANKS(every_type_takes_every_operator, 2, true)
{
    uint64_t *memory = buffer_of(rank, (uint64_t[2]){0}, 2 * sizeof(uint64_t));
    for (unsigned turn = 0; turn < ncclNumTypes * (ncclNumOps + 2); turn++) {
        const ncclDataType_t type = turn % ncclNumTypes;
        const struct format *format = &formats[type];
        const unsigned choice = turn / ncclNumTypes;
        /* Of -2 and 6, and with the factors 1 and 2. */
        const int results[] = {4, -12, format->is_signed ? 6 : -2, format->is_signed ? -2 : 6, 2, 10, 10};
        uint64_t words[] = {encode(format, rank->id == 0 ? -2 : 6), encode(format, rank->id + 1)};
        ncclRedOp_t op = choice;
        read_back(rank, memory, words, sizeof(words));
        if (choice >= ncclNumOps)
            NCCL_OK(choice == ncclNumOps
                        ? ncclRedOpCreatePreMulSum(&op, &words[1], type, ncclScalarHostImmediate, rank->comm)
                        : ncclRedOpCreatePreMulSum(&op, &memory[1], type, ncclScalarDevice, rank->comm));
        words[1] = 0;
        NCCL_OK(ncclGroupStart());
        NCCL_OK(ncclAllReduce(memory, memory, 1, type, op, rank->comm, rank->stream.handle));
        if (choice >= ncclNumOps)
            NCCL_OK(ncclRedOpDestroy(op, rank->comm));
        NCCL_OK(ncclGroupEnd());
        read_back(rank, words, memory, sizeof(words[0]));
        CHECK_EQUAL(words[0], encode(format, results[choice]));
    }
}

/* All send first, and the allreduce has another place in each rank's group. */
TEST_RANKS(a_groups_transfers_go_together_and_only_at_its_end, 3, true)
{
    const int next = (rank->id + 1) % 3, last = (rank->id + 2) % 3;
    struct stream other = stream_create(on_gpu);
    cudaStream_t stream = rank->stream.handle;
    int *sent = series(rank, LOTS, rank->id, 1), *received = series(rank, LOTS, 0, 0);
    int *small = series(rank, 3 * FEW, 7, 0);
    NCCL_OK(ncclGroupStart());
    for (int step = 0; step < 3; step++) {
        NCCL_OK(ncclGroupStart());
        if (step == rank->id)
            NCCL_OK(ncclAllReduce(small, small, FEW, ncclInt32, ncclSum, rank->comm, other.handle));
        NCCL_OK(step == 0   ? ncclSend(sent, LOTS, ncclInt32, next, rank->comm, other.handle)
                : step == 1 ? ncclSend(sent + 5, FEW, ncclInt32, next, rank->comm, stream)
                            : ncclRecv(received, LOTS, ncclInt32, last, rank->comm, stream));
        NCCL_OK(ncclGroupEnd());
    }
    NCCL_OK(ncclRecv(small + FEW, FEW, ncclInt32, last, rank->comm, stream));
    NCCL_OK(ncclRecv(small + 2 * FEW, FEW, ncclInt32, rank->id, rank->comm, stream));
    NCCL_OK(ncclSend(sent, FEW, ncclInt32, rank->id, rank->comm, stream));
    NCCL_OK(ncclSend(NULL, 0, ncclInt32, next, rank->comm, stream));
    NCCL_OK(ncclRecv(NULL, 0, ncclInt32, last, rank->comm, stream));
    CHECK(is_series(rank, small, 3 * FEW, 7, 0));
    NCCL_OK(ncclGroupEnd());
    CHECK(is_series(rank, received, LOTS, last, 1));
    CHECK(is_series(rank, small, FEW, 21, 0));
    CHECK(is_series(rank, small + FEW, FEW, last + 5, 1));
    CHECK(is_series(rank, small + 2 * FEW, FEW, rank->id, 1));
}

/* Each rank names first the communicator that it sends on, and all is on one stream. */
TEST_RANKS(a_groups_transfers_may_name_two_communicators_in_any_order, 2, true)
{
    ncclComm_t comms[2] = {rank->comm};
    const int peer = 1 - rank->id;
    int *sent = series(rank, LOTS, rank->id, 1), *received = series(rank, LOTS, 0, 0);
    NCCL_OK(ncclCommSplit(rank->comm, 0, 0, &comms[1], NULL));
    NCCL_OK(ncclGroupStart());
    NCCL_OK(ncclSend(sent, LOTS, ncclInt32, peer, comms[rank->id], rank->stream.handle));
    NCCL_OK(ncclRecv(received, LOTS, ncclInt32, peer, comms[peer], rank->stream.handle));
    NCCL_OK(ncclGroupEnd());
    CHECK(is_series(rank, received, LOTS, peer, 1));
    NCCL_OK(ncclCommDestroy(comms[1]));
}

/* The allreduces of two communicators alternate on one stream, and every fifth reads an earlier result. */
TEST_RANKS(a_groups_allreduces_keep_their_order_when_they_are_fused, 2, true)
{
    enum { CALLS = 250, EACH = 4 };
    ncclComm_t comms[2] = {rank->comm};
    int *data = series(rank, CALLS * EACH, rank->id, 1);
    NCCL_OK(ncclCommSplit(rank->comm, 0, 0, &comms[1], NULL));
    /* A CPU rank runs its communicators side by side. */
    const int used = on_gpu ? 2 : 1;
    NCCL_OK(ncclGroupStart());
    for (int i = 0; i < CALLS; i++)
        NCCL_OK(ncclAllReduce(data + (i - (i % 5 == 4)) * EACH, data + i * EACH, EACH, ncclInt32, ncclSum,
                              comms[i < 30 ? i / 2 % used : 0], rank->stream.handle));
    NCCL_OK(ncclGroupEnd());
    for (int i = 0; i < CALLS; i++)
        CHECK(i % 5 == 4 ? is_series(rank, data + i * EACH, EACH, 4 * (i - 1) * EACH + 2, 4)
                         : is_series(rank, data + i * EACH, EACH, 2 * i * EACH + 1, 2));
    NCCL_OK(ncclCommDestroy(comms[1]));
}

/* As nccl-tests does it: the ranks are deregistered and destroyed one after the other, outside any group. */
TEST_RANKS(one_thread_drives_several_ranks, 1, true)
{
    enum { RANKS = 3 };
    ncclComm_t comms[RANKS];
    ncclWindow_t windows[RANKS];
    struct rank each[RANKS];
    int *data[RANKS];
    NCCL_OK(ncclCommInitAll(comms, RANKS, (int[RANKS]){0}));
    NCCL_OK(ncclGroupStart());
    for (int id = 0; id < RANKS; id++) {
        each[id].stream = stream_create(on_gpu);
        data[id] = series(rank, LOTS, id, 1);
        NCCL_OK(ncclCommWindowRegister(comms[id], data[id], LOTS * sizeof(int), &windows[id],
                                       NCCL_WIN_COLL_SYMMETRIC));
    }
    NCCL_OK(ncclGroupEnd());
    NCCL_OK(ncclGroupStart());
    for (int id = 0; id < RANKS; id++) {
        cudaStream_t stream = each[id].stream.handle;
        NCCL_OK(ncclAllReduce(data[id], data[id], LOTS / 2, ncclInt32, ncclSum, comms[id], stream));
        NCCL_OK(ncclSend(data[id] + LOTS / 2, FEW, ncclInt32, (id + 1) % RANKS, comms[id], stream));
        NCCL_OK(ncclRecv(data[id] + LOTS - FEW, FEW, ncclInt32, (id + 2) % RANKS, comms[id], stream));
    }
    NCCL_OK(ncclGroupEnd());
    for (int id = 0; id < RANKS; id++) {
        CHECK(is_series(&each[id], data[id], LOTS / 2, 3, RANKS));
        CHECK(is_series(&each[id], data[id] + LOTS - FEW, FEW, (id + 2) % RANKS + LOTS / 2, 1));
    }
    NCCL_OK(ncclGroupStart());
    for (int id = 0; id < RANKS && on_gpu; id++)
        NCCL_OK(ncclBcast(data[id], FEW, ncclInt32, 0, comms[id], rank->stream.handle));
    NCCL_GIVES(ncclGroupEnd(), on_gpu ? ncclInvalidUsage : ncclSuccess, on_gpu ? "a stream each" : NULL);
    const uint64_t start = test_now_ms();
    for (int id = 0; id < RANKS; id++) {
        NCCL_OK(ncclCommWindowDeregister(comms[id], windows[id]));
        NCCL_OK(ncclCommDestroy(comms[id]));
    }
    /* A destroy that waited for the next rank's would take 3 s. */
    CHECK(test_now_ms() - start < 5900);
}

TEST_RANKS(a_buffer_works_before_while_and_after_it_is_registered, 2, true)
{
    int *data = series(rank, LOTS, 1, 0);
    ncclWindow_t window = NULL, uneven = NULL;
    void *handle = NULL;
    NCCL_OK(ncclCommRegister(rank->comm, data, LOTS * sizeof(int), &handle));
    NCCL_OK(ncclCommWindowRegister(rank->comm, data, (size_t)(rank->id + 1) * 4096, &uneven, 0));
    for (int turn = 0; turn < 4; turn++) {
        NCCL_OK(ncclAllReduce(data, data, LOTS, ncclInt32, ncclSum, rank->comm, rank->stream.handle));
        CHECK(is_series(rank, data, LOTS, 2 << turn, 0));
        if (turn % 2 == 0)
            NCCL_OK(ncclCommWindowRegister(rank->comm, data, LOTS * sizeof(int), &window,
                                           NCCL_WIN_COLL_SYMMETRIC));
        else if (turn == 1)
            NCCL_OK(ncclCommWindowDeregister(rank->comm, window));
    }
    NCCL_OK(ncclCommDeregister(rank->comm, handle));
    NCCL_GIVES(ncclCommDeregister(rank->comm, handle), ncclInvalidUsage, "deregistered before");
}
