#include "device/buffer.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "base/output.h"
#include "base/placement.h"
#include "base/rounding.h"
#include "base/status.h"
#include "device/backing.h"
#include "device/registry.h"

/* ---- The life of a buffer ---- */

static int new_buffer(const struct ferry_buffer_name *name, enum ferry_origin origin, int gpu,
                      struct ferry_buffer **buffer)
{
    *buffer = calloc(1, sizeof(**buffer) + (name->segments + 1) * sizeof(struct ferry_part));
    if (!*buffer)
        return ferry_fail_memory("a buffer");
    **buffer = (struct ferry_buffer){.name = *name,
                                     .origin = origin,
                                     .gpu = gpu,
                                     .changing = PTHREAD_MUTEX_INITIALIZER,
                                     .pinned_through = FERRY_NONE};
    return FERRY_OK;
}

static void unmap(struct ferry_buffer *buffer)
{
    switch (buffer->name.type) {
    case FERRY_TYPE_SHARED:
        if (buffer->pinned_through >= 0)
            ferry_gpu_unpin(buffer->pinned_through, buffer->base);
        munmap(buffer->base, buffer->name.bytes);
        break;
    case FERRY_TYPE_PLAIN:
        ferry_gpu_close_ipc(buffer->gpu, buffer->base);
        break;
    case FERRY_TYPE_POOLED:
        ferry_gpu_free_pooled(buffer->gpu, buffer->base);
        break;
    case FERRY_TYPE_POOL:
        ferry_gpu_destroy_pool(buffer->gpu, buffer->base);
        break;
    default:
        ferry_buffer_unback(buffer);
        ferry_gpu_unreserve(buffer->gpu, buffer->base, buffer->name.bytes);
    }
}

static void destroy(struct ferry_buffer *buffer)
{
    if (buffer->base && buffer->origin != FERRY_ORIGIN_USER)
        unmap(buffer);
    for (size_t i = 0; i < buffer->part_count; i++)
        ferry_close(&buffer->parts[i].fd);
    pthread_mutex_destroy(&buffer->changing);
    free(buffer->host_copy);
    free(buffer);
}

static void drop(struct ferry_buffer *buffer)
{
    if (buffer && ferry_registry_drop(buffer))
        destroy(buffer);
}

/* A pointer must not be imported into its pool again while it is being freed. */
void ferry_buffer_release(struct ferry_buffer *buffer)
{
    struct ferry_buffer *pool = buffer ? buffer->pool : NULL;
    if (pool)
        pthread_mutex_lock(&pool->changing);
    drop(buffer);
    if (pool)
        pthread_mutex_unlock(&pool->changing);
    drop(pool);
}

/* Enters a buffer that was set up with `status` into the registry, or destroys it. */
static int finish(struct ferry_buffer *buffer, int status, struct ferry_buffer **result)
{
    struct ferry_error error = {FERRY_OK, ""};
    ferry_error_keep(&error, status);
    *result = status == FERRY_OK ? ferry_registry_add(buffer) : NULL;
    if (status == FERRY_OK && !*result)
        ferry_error_keep(&error, ferry_fail_memory("a buffer"));
    if (*result != buffer)
        destroy(buffer);
    return ferry_error_raise(&error);
}

static struct ferry_part *next_part(struct ferry_buffer *buffer, uint64_t bytes)
{
    struct ferry_part *part = &buffer->parts[buffer->part_count++];
    *part = (struct ferry_part){{.bytes = bytes}, -1};
    return part;
}

static struct ferry_buffer_name own_name(enum ferry_memory_type type, uint64_t serial, uint64_t bytes,
                                         int gpu)
{
    return (struct ferry_buffer_name){
        .process = ferry_process_token(), .serial = serial, .bytes = bytes, .type = type, .gpu = gpu};
}

int ferry_buffer_part(const struct ferry_buffer *buffer, uint64_t index, struct ferry_part *part)
{
    *part = (struct ferry_part){.fd = -1};
    if (!buffer || index >= buffer->part_count)
        return index == 0 ? FERRY_OK : ferry_fail(FERRY_ERR_ARGUMENT, "the memory has no such segment");
    ferry_registry_lock();
    const int fd = buffer->parts[index].fd;
    part->segment = buffer->parts[index].segment;
    part->fd = fd < 0 ? fd : fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    ferry_registry_unlock();
    return fd >= 0 && part->fd < 0 ? ferry_fail_errno("cannot export a buffer") : FERRY_OK;
}

/* Not by mmap(): UCX hooks that, and takes a lock which a thread of the parent's may have held at the fork.
 */
static bool map_in_child(const struct ferry_buffer *buffer, long flags, long fd)
{
    const long access = PROT_READ | PROT_WRITE;
    return syscall(SYS_mmap, buffer->base, buffer->name.bytes, access, flags | MAP_FIXED, fd, 0L) != -1;
}

/* The pages are mapped anew, because a child may lack those that were pinned or registered with a NIC. */
bool ferry_buffer_inherit(struct ferry_buffer *buffer)
{
    pthread_mutex_init(&buffer->changing, NULL);
    buffer->pinned_through = FERRY_NONE;
    if (buffer->held_by_user && buffer->name.type == FERRY_TYPE_SHARED &&
        map_in_child(buffer, MAP_SHARED, buffer->parts[0].fd))
        return true;
    if (buffer->fail_in_child && map_in_child(buffer, MAP_PRIVATE | MAP_ANONYMOUS, -1))
        buffer->fail_in_child(buffer->base, buffer->name.bytes);
    for (size_t i = 0; i < buffer->part_count; i++)
        ferry_close(&buffer->parts[i].fd);
    return false;
}

/* ---- Ferry's own ---- */

static uint64_t new_serial(void)
{
    static _Atomic uint64_t last;
    return ++last;
}

static int map_shared(struct ferry_buffer *buffer, int fd)
{
    void *pages = mmap(NULL, buffer->name.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (pages == MAP_FAILED)
        return ferry_fail_errno("cannot map %zu bytes of shared memory", (size_t)buffer->name.bytes);
    buffer->base = pages;
    return FERRY_OK;
}

int ferry_buffer_pin(struct ferry_buffer *buffer, int gpu)
{
    int status = FERRY_OK;
    pthread_mutex_lock(&buffer->changing);
    /* A reset unpins what was pinned through its context. */
    if (gpu >= 0 && (buffer->pinned_through < 0 || ferry_gpu_is_lost(buffer->pinned_through))) {
        status = ferry_gpu_pin(gpu, buffer->base, buffer->name.bytes);
        buffer->pinned_through = status == FERRY_OK ? gpu : FERRY_NONE;
    }
    pthread_mutex_unlock(&buffer->changing);
    return status;
}

/* `ulimit -f` applies to shared memory too. */
static bool resize(int fd, size_t bytes)
{
    struct ferry_signal_guard guard;
    ferry_signal_guard_begin(&guard);
    const bool is_done = ftruncate(fd, (off_t)bytes) == 0;
    ferry_signal_guard_end(&guard);
    return is_done;
}

int ferry_buffer_create_host(size_t bytes, int gpu, int numa_node, struct ferry_buffer **buffer)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const struct ferry_buffer_name name =
        own_name(FERRY_TYPE_SHARED, new_serial(), ferry_round_up(bytes, page), FERRY_NONE);
    struct ferry_buffer *made = NULL;
    int status = new_buffer(&name, FERRY_ORIGIN_MADE, FERRY_NONE, &made);
    if (status != FERRY_OK)
        return status;
    const int fd = next_part(made, name.bytes)->fd = FERRY_NEW_DESCRIPTOR(memfd_create("ferry", MFD_CLOEXEC));
    status = fd < 0 || !resize(fd, name.bytes)
                 ? ferry_fail_errno("cannot make %zu bytes of shared memory", bytes)
                 : map_shared(made, fd);
    if (status == FERRY_OK) {
        ferry_descriptors_make_room(fd);
        ferry_pages_prefer(made->base, name.bytes, numa_node);
        status = ferry_buffer_pin(made, gpu);
    }
    return finish(made, status, buffer);
}

static int export_segment(struct ferry_buffer *buffer, void *base, uint64_t bytes)
{
    struct ferry_part *part = next_part(buffer, bytes);
    ferry_descriptors_reserve_standard();
    int status = ferry_gpu_export_segment(buffer->gpu, base, &part->segment, &part->fd);
    status = ferry_close_on_exec(status, part->fd);
    if (status == FERRY_OK && !ferry_descriptors_make_room(part->fd) && buffer->origin == FERRY_ORIGIN_USER)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "each of its segments takes a descriptor, and too few are left "
                          "(raise `ulimit -n`)");
    buffer->name.first = buffer->parts[0].segment;
    return status;
}

int ferry_buffer_create_extensible(size_t bytes, size_t extension_bytes, int gpu,
                                   struct ferry_buffer **buffer)
{
    struct ferry_buffer_name name = own_name(FERRY_TYPE_VMM, new_serial(), 0, gpu);
    struct ferry_buffer *made = NULL;
    void *base = NULL;
    name.segments = 1;
    name.extension_bytes = extension_bytes;
    int status = new_buffer(&name, FERRY_ORIGIN_MADE, gpu, &made);
    if (status != FERRY_OK)
        return status;
    status = ferry_gpu_create_vmm(gpu, &bytes, extension_bytes, &base);
    made->base = base;
    made->name.bytes = bytes + extension_bytes;
    made->mapped_parts = status == FERRY_OK;
    if (status == FERRY_OK)
        status = export_segment(made, base, bytes);
    if (status == FERRY_OK && extension_bytes > 0)
        next_part(made, extension_bytes);
    return finish(made, status, buffer);
}

int ferry_buffer_create_gpu(size_t bytes, int gpu, struct ferry_buffer **buffer)
{
    return ferry_buffer_create_extensible(bytes, 0, gpu, buffer);
}

/* ---- The application's ---- */

int ferry_buffer_export_segments(const struct ferry_allocation *segments, size_t count,
                                 struct ferry_buffer **buffer)
{
    struct ferry_buffer_name name = own_name(FERRY_TYPE_VMM, 0, 0, segments[0].gpu);
    struct ferry_token digest = name.process;
    struct ferry_buffer *made = NULL;
    /* Any one of them may have been unmapped and backed anew, so the name stands for them all. */
    for (; name.segments < count; name.segments++) {
        digest = ferry_token_mac(digest, &segments[name.segments].serial, sizeof(uint64_t));
        name.bytes += segments[name.segments].bytes;
    }
    name.serial = digest.word[0];
    *buffer = ferry_registry_find(&name, name.gpu);
    int status = *buffer ? FERRY_OK : new_buffer(&name, FERRY_ORIGIN_USER, name.gpu, &made);
    if (!made)
        return status;
    made->base = segments[0].base;
    for (size_t i = 0; i < count && status == FERRY_OK; i++)
        status = export_segment(made, segments[i].base, segments[i].bytes);
    return finish(made, status, buffer);
}

int ferry_buffer_export_pool(const struct ferry_allocation *allocation, struct ferry_buffer **buffer)
{
    const struct ferry_buffer_name name =
        own_name(FERRY_TYPE_POOL, (uintptr_t)allocation->pool, 0, allocation->gpu);
    struct ferry_buffer *made = NULL;
    *buffer = ferry_registry_find(&name, name.gpu);
    int status = *buffer ? FERRY_OK : new_buffer(&name, FERRY_ORIGIN_USER, name.gpu, &made);
    if (!made)
        return status;
    struct ferry_part *part = next_part(made, 0);
    ferry_descriptors_reserve_standard();
    status = ferry_gpu_export_pool(name.gpu, allocation->pool, &part->fd);
    return finish(made, ferry_close_on_exec(status, part->fd), buffer);
}

/* ---- A peer's ---- */

static int malformed(const char *why)
{
    return ferry_fail(FERRY_ERR_DENIED, "the memory handle is malformed: %s", why);
}

static int check_name(const struct ferry_buffer_name *name, int fd)
{
    enum { LEAST_SEGMENT_BYTES = 4096, MOST_SEGMENTS = 1 << 25 /* of 2 MiB, in the largest region */ };
    struct stat file;
    const uint32_t type = name->type;
    if (type != FERRY_TYPE_SHARED && type != FERRY_TYPE_PLAIN && type != FERRY_TYPE_VMM &&
        type != FERRY_TYPE_POOLED)
        return malformed("no such memory can be mapped");
    if (type == FERRY_TYPE_VMM ? name->segments == 0 || name->segments > MOST_SEGMENTS ||
                                     name->segments > name->bytes / LEAST_SEGMENT_BYTES
                               : name->segments != 0)
        return malformed("it cannot have so many segments");
    if (name->extension_bytes > 0 && (type != FERRY_TYPE_VMM || name->extension_bytes >= name->bytes))
        return malformed("it cannot have such an extension");
    if (fd < 0 && (type == FERRY_TYPE_SHARED || type == FERRY_TYPE_POOLED))
        return ferry_fail(FERRY_ERR_SYSTEM, "the memory's descriptor did not arrive (raise `ulimit -n`)");
    if (type != FERRY_TYPE_SHARED)
        return FERRY_OK;
    /* A store past the file's end would raise SIGBUS. */
    if (fstat(fd, &file) != 0)
        return ferry_fail_errno("cannot query shared memory");
    return name->bytes > 0 && name->bytes <= (uint64_t)file.st_size ? FERRY_OK
                                                                    : malformed("its size is not its file's");
}

/* Leaves out the extension. */
static int map_segments(struct ferry_buffer *buffer, const struct ferry_segment_source *source)
{
    const uint64_t bytes = buffer->name.bytes - buffer->name.extension_bytes;
    void *base = NULL;
    int status = ferry_gpu_reserve(buffer->gpu, buffer->name.bytes, &base);
    buffer->base = base;
    for (uint64_t i = 0, mapped = 0; i < buffer->name.segments && status == FERRY_OK; i++) {
        struct ferry_part part = {buffer->name.first, -1};
        status = i > 0 ? source->fetch(source, i, &part) : FERRY_OK;
        const int fd = i > 0 ? part.fd : source->first_fd;
        if (status == FERRY_OK && part.segment.bytes > bytes - mapped)
            status = malformed("a segment runs past its buffer");
        if (status == FERRY_OK)
            status = ferry_gpu_map_segment(buffer->gpu, buffer->base + mapped, &part.segment, fd);
        if (status == FERRY_OK)
            mapped += next_part(buffer, part.segment.bytes)->segment.bytes;
        buffer->by_fabric |= fd < 0;
        ferry_close(&part.fd);
    }
    buffer->mapped_parts = buffer->part_count;
    if (status == FERRY_OK && buffer->name.extension_bytes > 0)
        next_part(buffer, buffer->name.extension_bytes);
    return status;
}

static int import_pool(const struct ferry_buffer_name *pooled, int fd, int gpu, struct ferry_buffer **pool)
{
    const struct ferry_buffer_name name = {
        .process = pooled->process, .serial = pooled->pool, .type = FERRY_TYPE_POOL};
    struct ferry_buffer *made = NULL;
    void *handle = NULL;
    *pool = ferry_registry_find(&name, gpu);
    int status = *pool ? FERRY_OK : new_buffer(&name, FERRY_ORIGIN_IMPORTED, gpu, &made);
    if (!made)
        return status;
    status = ferry_gpu_import_pool(gpu, fd, &handle);
    made->base = handle;
    return finish(made, status, pool);
}

static int map_imported(struct ferry_buffer *buffer, const struct ferry_segment_source *source)
{
    const struct ferry_handle *handle = &buffer->name.first.handle;
    void *base = NULL;
    if (buffer->name.type == FERRY_TYPE_VMM)
        return map_segments(buffer, source);
    if (buffer->name.type == FERRY_TYPE_SHARED)
        return map_shared(buffer, source->first_fd);
    int status = buffer->pool ? ferry_gpu_import_pooled(buffer->gpu, buffer->pool->base, handle, &base)
                              : ferry_gpu_open_ipc(buffer->gpu, handle, &base);
    buffer->base = base;
    return status;
}

static int find_or_map(const struct ferry_buffer_name *name, const struct ferry_segment_source *source,
                       int gpu, struct ferry_buffer *pool, struct ferry_buffer **buffer)
{
    struct ferry_buffer *made = NULL;
    *buffer = ferry_registry_find(name, gpu);
    int status = *buffer ? FERRY_OK : new_buffer(name, FERRY_ORIGIN_IMPORTED, gpu, &made);
    if (!made)
        return status;
    made->pool = pool;
    return finish(made, map_imported(made, source), buffer);
}

static int import_pooled(const struct ferry_buffer_name *name, const struct ferry_segment_source *source,
                         int gpu, struct ferry_buffer **buffer)
{
    struct ferry_buffer *pool = NULL;
    int status = import_pool(name, source->first_fd, gpu, &pool);
    if (!pool)
        return status;
    pthread_mutex_lock(&pool->changing);
    status = find_or_map(name, source, gpu, pool, buffer);
    pthread_mutex_unlock(&pool->changing);
    if (status != FERRY_OK)
        drop(pool);
    return status;
}

int ferry_buffer_import(const struct ferry_buffer_name *name, const struct ferry_segment_source *source,
                        int gpu, struct ferry_buffer **buffer)
{
    const bool on_host = name->type == FERRY_TYPE_SHARED;
    int status = check_name(name, source->first_fd);
    if (status != FERRY_OK)
        return status;
    if (name->type == FERRY_TYPE_POOLED)
        return import_pooled(name, source, gpu, buffer);
    status = find_or_map(name, source, on_host ? FERRY_NONE : gpu, NULL, buffer);
    if (*buffer && on_host)
        status = ferry_buffer_pin(*buffer, gpu);
    /* Its other references may all be suspended. */
    if (*buffer && name->type == FERRY_TYPE_VMM && (*buffer)->origin == FERRY_ORIGIN_IMPORTED)
        status = ferry_buffer_map(*buffer, (*buffer)->name.segments, source, &name->first);
    if (status != FERRY_OK) {
        drop(*buffer);
        *buffer = NULL;
    }
    return status;
}
