/* Communicators of some of another's ranks. They meet over the parent's control sockets, so exits show. */
#include <stdlib.h>

#include "base/settings.h"
#include "core/bootstrap/allgather.h"
#include "core/comm/lifecycle.h"

struct family {
    ferry_comm *parent;
    struct ferry_group group;
    ferry_options options;
    bool has_agreed_with_all, is_agreed; /* with the other colours of a split */
};

int ferry_child_options(const ferry_comm *parent, const ferry_options *given, ferry_options *options)
{
    *options = parent->options;
    const int status = given ? ferry_options_resolve(given, options) : FERRY_OK;
    if (options->gpu == FERRY_AUTO)
        options->gpu = ferry_gpu_ordinal(parent->gpu);
    return status;
}

static int gather(void *context, const void *mine, void *all, size_t bytes)
{
    struct family *family = context;
    return ferry_oob_group_allgather(family->parent->oob, &family->group, FERRY_OK, mine, all, bytes);
}

static int found(struct family *family, int (*agree)(void *family, int status), ferry_comm **child)
{
    const struct ferry_group *group = &family->group;
    const struct ferry_start_params params = {{group->index, group->size, family->parent->key},
                                              gather,
                                              family,
                                              family->parent->secret,
                                              {family->parent, agree, family}};
    const int status = ferry_comm_start(&params, &family->options, child);
    for (int rank = 0; rank < group->size && status == FERRY_OK; rank++)
        (*child)->peer_infos[rank].info.parent_rank = group->ranks[rank];
    return status;
}

/* A split goes by its first allgather. Shrinks are counted apart, since survivors may be at different ones.
 */
static uint64_t split_number(uint64_t count, bool shrinks)
{
    return 2 * count + shrinks;
}

void ferry_begin_child(ferry_comm *parent)
{
    ferry_oob_begin_split(parent->oob, split_number(ferry_oob_allgather_count(parent->oob), false));
}

/* ---- Splitting ---- */

struct params {
    int32_t colour, key, rank;
};

static int compare_keys(const void *first, const void *second)
{
    const struct params *a = first;
    const struct params *b = second;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->rank - b->rank;
}

/* If only some colours failed, their ranks would split again while the others went on to other calls. */
static int agree_with_all_colours(void *context, int status)
{
    struct family *family = context;
    status = ferry_oob_allgather(family->parent->oob, status, NULL, NULL, 0);
    family->has_agreed_with_all = true;
    family->is_agreed = status == FERRY_OK;
    return status;
}

static struct ferry_group draw_group(const ferry_comm *parent, struct params *all, int colour, int *ranks)
{
    /* Room for the tags of its allgathers, clear of the numbers that searches for survivors take. */
    struct ferry_group group = {.ranks = ranks, .tag = ferry_oob_allgather_count(parent->oob) << 32};
    for (int rank = 0; rank < parent->size; rank++)
        all[rank].rank = rank;
    qsort(all, (size_t)parent->size, sizeof(*all), compare_keys);
    for (const struct params *params = all; params < all + parent->size; params++) {
        if (params->rank == parent->rank)
            group.index = group.size;
        if (params->colour == colour)
            ranks[group.size++] = params->rank;
    }
    return group;
}

int ferry_comm_split(ferry_comm *parent, int colour, int key, const ferry_options *options,
                     ferry_comm **child)
{
    FERRY_RANGE(parent, "ferry_comm_split");
    if (child)
        *child = NULL;
    int status = ferry_comm_check_alive(parent);
    if (status != FERRY_OK)
        return status;
    struct family family = {.parent = parent};
    struct params *all = calloc((size_t)parent->size, sizeof(*all));
    int *ranks = calloc((size_t)parent->size, sizeof(*ranks));
    status = !child         ? ferry_fail_null("child")
             : all && ranks ? ferry_child_options(parent, options, &family.options)
                            : ferry_fail_memory("a communicator");
    if (colour < 0 && colour != FERRY_NONE)
        status = ferry_fail(FERRY_ERR_ARGUMENT, "colour is %d; allowed: 0 and more, or FERRY_NONE", colour);
    ferry_begin_child(parent);
    status = ferry_oob_allgather(parent->oob, status, &(struct params){colour, key, 0}, all, sizeof(*all));
    const bool has_begun = status == FERRY_OK;
    if (status == FERRY_OK && all && all[parent->rank].colour != colour)
        status = ferry_fail(FERRY_ERR_DENIED, "the colours of a split from rank 0 are malformed");
    if (status == FERRY_OK && child && all && ranks && colour != FERRY_NONE) {
        family.group = draw_group(parent, all, colour, ranks);
        status = found(&family, agree_with_all_colours, child);
    }
    ferry_oob_end_split(parent->oob, status);
    if (has_begun && !family.has_agreed_with_all)
        status = agree_with_all_colours(&family, status);
    else if (family.is_agreed && status != FERRY_OK)
        ferry_oob_mark_diverged(parent->oob);
    free(all);
    free(ranks);
    return status;
}

/* ---- Shrinking ---- */

static int check_excluded(const ferry_comm *parent, const int *excluded, size_t count)
{
    if (count > 0 && !excluded)
        return ferry_fail_null("excluded");
    for (size_t i = 0; i < count; i++)
        if (excluded[i] < 0 || excluded[i] >= parent->size || excluded[i] == parent->rank)
            return ferry_fail(FERRY_ERR_ARGUMENT,
                              "excluded[%zu] is %d; allowed: 0 to %d, but not the caller's rank", i,
                              excluded[i], parent->size - 1);
    return FERRY_OK;
}

/* Returns how many there are. */
static int list_candidates(const ferry_comm *parent, const int *excluded, size_t count, int *ranks)
{
    int listed = 0;
    for (int rank = 0; rank < parent->size; rank++)
        ranks[rank] = rank;
    for (size_t i = 0; i < count; i++)
        ranks[excluded[i]] = FERRY_NONE;
    for (int rank = 0; rank < parent->size; rank++)
        if (ranks[rank] != FERRY_NONE)
            ranks[listed++] = rank;
    return listed;
}

/* Each attempt but the last is ended by one more exit. */
static int shrink(ferry_comm *parent, const int *excluded, size_t count, const ferry_options *options,
                  int *ranks, ferry_comm **child)
{
    struct family family = {.parent = parent};
    int status = FERRY_ERR_PEER_GONE;
    for (int attempt = 0; attempt < parent->size && status == FERRY_ERR_PEER_GONE; attempt++) {
        const int listed = list_candidates(parent, excluded, count, ranks);
        status = ferry_oob_find_survivors(parent->oob, ferry_child_options(parent, options, &family.options),
                                          ranks, listed, &family.group);
        if (status != FERRY_OK)
            return status;
        status = found(&family, NULL, child);
    }
    return status;
}

int ferry_comm_shrink(ferry_comm *parent, const int *excluded, size_t count, const ferry_options *options,
                      ferry_comm **child)
{
    FERRY_RANGE(parent, "ferry_comm_shrink");
    if (!child)
        return ferry_fail_null("child");
    *child = NULL;
    int status = ferry_comm_check(parent);
    if (status == FERRY_OK)
        status = check_excluded(parent, excluded, count);
    if (status != FERRY_OK)
        return status;
    int *ranks = calloc((size_t)parent->size, sizeof(*ranks));
    /* The abort that has led here may not have returned yet, and must not end the shrink. */
    pthread_mutex_lock(&parent->lifecycle->aborting);
    pthread_mutex_unlock(&parent->lifecycle->aborting);
    ferry_oob_begin_split(parent->oob, split_number(++parent->lifecycle->shrinks, true));
    status =
        ranks ? shrink(parent, excluded, count, options, ranks, child) : ferry_fail_memory("a communicator");
    ferry_oob_end_split(parent->oob, status);
    free(ranks);
    return status;
}
