#include "proxy/work.h"

#include <stdlib.h>

int ferry_work_pool_create(size_t size, struct ferry_work_pool *pool)
{
    *pool = (struct ferry_work_pool){.all = malloc(size * sizeof(struct ferry_work)), .available = size};
    return pool->all ? FERRY_OK : ferry_fail_memory("a backlog");
}

void ferry_work_pool_destroy(struct ferry_work_pool *pool)
{
    free(pool->all);
    *pool = (struct ferry_work_pool){.all = NULL};
}

int ferry_run_pool_create(size_t pieces, struct ferry_run_pool *pool)
{
    const size_t size = 2 * pieces / FERRY_RUN_PIECES;
    *pool = (struct ferry_run_pool){.all = malloc(size * sizeof(struct ferry_run)), .size = size};
    return pool->all ? FERRY_OK : ferry_fail_memory("a backlog");
}

void ferry_run_pool_destroy(struct ferry_run_pool *pool)
{
    free(pool->all);
    *pool = (struct ferry_run_pool){.all = NULL};
}
