/*
 * A halo exchange in one persistent kernel. The ranks form a ring, and each owns a strip of a grid. In each
 * step of the stencil, the edge rows travel to the neighbours while the inner rows are computed. Run it
 * alone, or with: mpirun -np 4 halo
 */
#include "example.h"

enum { ROWS = 32, COLUMNS = 256, STEPS = 50, THREADS = 256 };

/* A step reads one grid and writes the other. Rows 0 and ROWS + 1 are the halo, which neighbours write. */
struct strip {
    uint32_t grid[2][ROWS + 2][COLUMNS];
};

/* The values are integers that wrap around, so that the result can be checked exactly. */
KERNEL_FN uint32_t stencil(const uint32_t *above, const uint32_t *row, const uint32_t *below, unsigned x)
{
    return 3 * above[x] + 5 * below[x] + row[(x + 1) % COLUMNS] + 2 * row[(x + COLUMNS - 1) % COLUMNS];
}

KERNEL_FN void compute(struct strip *strip, int now, ferry_crew block, int first_row, int last_row)
{
    uint32_t(*from)[COLUMNS] = strip->grid[now];
    for (int y = first_row; y <= last_row; y++)
        for (unsigned x = block.member; x < COLUMNS; x += block.size)
            strip->grid[!now][y][x] = stencil(from[y - 1], from[y], from[y + 1], x);
}

KERNEL_FN int send_row(const ferry_port *port, ferry_ref ref, const struct strip *strip, int now, int to,
                       int from)
{
    return ferry_put_signal(port, ref, ferry_offset(strip, strip->grid[now][to]), ref,
                            ferry_offset(strip, strip->grid[now][from]), sizeof(strip->grid[now][from]));
}

/*
 * The kernel needs no flush and no barrier between ranks. A neighbour signals a step only after it has
 * finished the previous one. By then it has read the halo that this rank writes next, and has received the
 * row that this rank overwrites next.
 */
KERNEL relax(ferry_port up, ferry_port down, ferry_ref ref, struct strip *strip, int *kernel_status)
{
    const ferry_crew block = ferry_block();
    const bool is_leader = block.member == 0;
    int status = FERRY_OK;
    for (int step = 0; step < STEPS && !sync_failed(status); step++) {
        const int now = step % 2;
        if (is_leader)
            status = send_row(&up, ref, strip, now, ROWS + 1, 1);
        if (is_leader && status == FERRY_OK)
            status = send_row(&down, ref, strip, now, 0, ROWS);

        compute(strip, now, block, 2, ROWS - 1);

        if (is_leader && status == FERRY_OK)
            status = ferry_wait(&up, 1);
        if (is_leader && status == FERRY_OK)
            status = ferry_wait(&down, 1);
        if (sync_failed(status))
            break;
        compute(strip, now, block, 1, 1);
        compute(strip, now, block, ROWS, ROWS);
    }
    if (is_leader)
        *kernel_status = status;
}

static uint32_t first_value(int y, unsigned x)
{
    return (uint32_t)y * 2654435761U + x * x;
}

/* Every rank computes the whole ring by itself, as a reference. */
static bool is_right(const struct strip *strip, int rank, int size)
{
    const int rows = size * ROWS;
    uint32_t(*ring)[COLUMNS] = (uint32_t(*)[COLUMNS])calloc(2 * (size_t)rows, sizeof(*ring));
    require(ring != NULL, "out of memory");
    for (int y = 0; y < rows; y++)
        for (unsigned x = 0; x < COLUMNS; x++)
            ring[y][x] = first_value(y, x);
    for (int step = 0; step < STEPS; step++) {
        uint32_t(*from)[COLUMNS] = ring + step % 2 * rows, (*to)[COLUMNS] = ring + (step + 1) % 2 * rows;
        for (int y = 0; y < rows; y++)
            for (unsigned x = 0; x < COLUMNS; x++)
                to[y][x] = stencil(from[(y + rows - 1) % rows], from[y], from[(y + 1) % rows], x);
    }
    const bool right =
        memcmp(strip->grid[STEPS % 2][1], ring[STEPS % 2 * rows + rank * ROWS], ROWS * sizeof(*ring)) == 0;
    free(ring);
    return right;
}

int main(void)
{
    static struct strip on_host;
    ferry_comm *comm = create_comm();
    const int rank = ferry_comm_rank(comm), size = ferry_comm_size(comm);

    struct strip *strip;
    int *kernel_status;
    check(ferry_alloc(comm, FERRY_MEMORY_AUTO, sizeof(*strip), (void **)&strip));
    check(ferry_alloc(comm, FERRY_MEMORY_HOST, sizeof(*kernel_status), (void **)&kernel_status));
    for (int y = 0; y < ROWS; y++)
        for (unsigned x = 0; x < COLUMNS; x++)
            on_host.grid[0][1 + y][x] = first_value(rank * ROWS + y, x);
    copy(strip, &on_host, sizeof(on_host));

    /* Sharing is collective, so no neighbour writes before the copy above is done. */
    ferry_region *region;
    ferry_channel *up, *down;
    check(ferry_region_share(comm, strip, sizeof(*strip), &region));
    check(ferry_channel_open(comm, (rank + size - 1) % size, NULL, &up));
    check(ferry_channel_open(comm, (rank + 1) % size, NULL, &down));

    RUN(relax, THREADS, ferry_channel_port(up), ferry_channel_port(down), ferry_region_ref(region), strip,
        kernel_status);
    check_port(*kernel_status);
    copy(&on_host, strip, sizeof(on_host));
    require(is_right(&on_host, rank, size), "the strip is wrong");
    printf("rank %d: right after %d steps\n", rank, STEPS);

    check(ferry_comm_destroy(comm));
    check(ferry_free(strip));
    check(ferry_free(kernel_status));
    return 0;
}
