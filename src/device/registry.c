#include "device/registry.h"

#include <search.h>
#include <string.h>

#include "base/fork.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *by_name, *by_address; /* balanced trees */
static struct ferry_buffer *owned; /* those that have an owner */

static int compare_names(const void *one, const void *other)
{
    uint64_t keys[2][5];
    for (int i = 0; i < 2; i++) {
        const struct ferry_buffer *buffer = i == 0 ? one : other;
        const struct ferry_buffer_name *name = &buffer->name;
        /* GPU memory is mapped once for each of our GPUs, or by legacy IPC for each context. */
        const int gpu = name->type == FERRY_TYPE_PLAIN ? buffer->gpu : ferry_gpu_ordinal(buffer->gpu);
        const uint64_t key[] = {name->serial, name->process.word[0], name->process.word[1], name->type,
                                (uint64_t)gpu};
        memcpy(keys[i], key, sizeof(key));
    }
    return memcmp(keys[0], keys[1], sizeof(keys[0]));
}

/* Ranges that overlap are equal. */
static int compare_ranges(const void *one, const void *other)
{
    const struct ferry_buffer *a = one;
    const struct ferry_buffer *b = other;
    if ((uintptr_t)a->base < (uintptr_t)b->base)
        return (uintptr_t)b->base - (uintptr_t)a->base < a->name.bytes ? 0 : -1;
    return (uintptr_t)a->base - (uintptr_t)b->base < b->name.bytes ? 0 : 1;
}

static struct ferry_buffer *buffer_at(const void *node)
{
    return node ? *(struct ferry_buffer *const *)node : NULL;
}

/* ---- Forks ---- */

static struct ferry_buffer *inherited; /* the stale ones, which are never freed */
static bool has_stale_entries;

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
}

static void after_fork(void)
{
    pthread_mutex_unlock(&lock);
}

static void inherit(const void *node, VISIT order, int depth)
{
    struct ferry_buffer *buffer = buffer_at(node);
    (void)depth;
    if (order != postorder && order != leaf)
        return;
    /* The user's reference is the only one that the child can give back. */
    buffer->held_by_user = ferry_buffer_inherit(buffer);
    buffer->references = buffer->held_by_user;
    if (buffer->held_by_user || buffer->is_stale)
        return;
    buffer->is_stale = has_stale_entries = true;
    buffer->next_inherited = inherited;
    inherited = buffer;
}

static void in_child(void)
{
    twalk(by_name, inherit);
    owned = NULL;
    after_fork();
}

FERRY_AT_FORK(before_fork, after_fork, in_child)

/* Stale entries leave the trees here, because a fork handler must not call the allocator. */
void ferry_registry_lock(void)
{
    pthread_mutex_lock(&lock);
    for (struct ferry_buffer *stale = inherited; has_stale_entries && stale; stale = stale->next_inherited) {
        if (buffer_at(tfind(stale, &by_name, compare_names)) != stale)
            continue;
        tdelete(stale, &by_name, compare_names);
        if (stale->origin == FERRY_ORIGIN_MADE)
            tdelete(stale, &by_address, compare_ranges);
    }
    has_stale_entries = false;
}

void ferry_registry_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

/* ---- Owners ---- */

static void disown(struct ferry_buffer *buffer)
{
    struct ferry_buffer **link = &owned;
    while (*link != buffer)
        link = &(*link)->next_owned;
    *link = buffer->next_owned;
}

void ferry_registry_set_owner(struct ferry_buffer *buffer, const void *owner)
{
    ferry_registry_lock();
    if (owner) {
        buffer->next_owned = owned;
        owned = buffer;
    } else {
        disown(buffer);
    }
    buffer->owner = owner;
    pthread_mutex_unlock(&lock);
}

struct ferry_buffer *ferry_registry_next_owned(const void *owner, uint64_t serial)
{
    struct ferry_buffer *found = NULL;
    ferry_registry_lock();
    for (struct ferry_buffer *buffer = owned; buffer; buffer = buffer->next_owned)
        if (buffer->owner == owner && buffer->name.serial > serial &&
            (!found || buffer->name.serial < found->name.serial))
            found = buffer;
    if (found)
        found->references++;
    pthread_mutex_unlock(&lock);
    return found;
}

/* ---- Entries ---- */

struct ferry_buffer *ferry_registry_add(struct ferry_buffer *buffer)
{
    ferry_registry_lock();
    struct ferry_buffer *entered = buffer_at(tsearch(buffer, &by_name, compare_names));
    if (buffer->origin == FERRY_ORIGIN_MADE && entered == buffer &&
        !tsearch(buffer, &by_address, compare_ranges)) {
        tdelete(buffer, &by_name, compare_names);
        entered = NULL;
    }
    if (entered)
        entered->references++;
    pthread_mutex_unlock(&lock);
    return entered;
}

bool ferry_registry_drop(struct ferry_buffer *buffer)
{
    ferry_registry_lock();
    const bool last = --buffer->references == 0;
    if (last)
        tdelete(buffer, &by_name, compare_names);
    if (last && buffer->origin == FERRY_ORIGIN_MADE)
        tdelete(buffer, &by_address, compare_ranges);
    if (last && buffer->owner)
        disown(buffer);
    pthread_mutex_unlock(&lock);
    return last;
}

struct ferry_buffer *ferry_registry_find(const struct ferry_buffer_name *name, int gpu)
{
    const struct ferry_buffer key = {.name = *name, .gpu = gpu};
    ferry_registry_lock();
    struct ferry_buffer *found = buffer_at(tfind(&key, &by_name, compare_names));
    if (found)
        found->references++;
    pthread_mutex_unlock(&lock);
    return found;
}

static struct ferry_buffer *made_around(const void *pointer)
{
    const struct ferry_buffer key = {.name.bytes = 1, .base = (char *)pointer};
    return buffer_at(tfind(&key, &by_address, compare_ranges));
}

struct ferry_buffer *ferry_registry_around(const void *pointer)
{
    ferry_registry_lock();
    struct ferry_buffer *found = made_around(pointer);
    if (found && found->held_by_user)
        found->references++;
    else
        found = NULL;
    pthread_mutex_unlock(&lock);
    return found;
}

bool ferry_registry_holds(const void *pointer)
{
    ferry_registry_lock();
    const bool holds = made_around(pointer) != NULL;
    pthread_mutex_unlock(&lock);
    return holds;
}

void ferry_registry_give_to_user(struct ferry_buffer *buffer)
{
    ferry_registry_lock();
    buffer->held_by_user = true;
    pthread_mutex_unlock(&lock);
}

struct ferry_buffer *ferry_registry_take_from_user(const void *base)
{
    ferry_registry_lock();
    struct ferry_buffer *found = made_around(base);
    if (found && found->base == base && found->held_by_user)
        found->held_by_user = false;
    else
        found = NULL;
    pthread_mutex_unlock(&lock);
    return found;
}
