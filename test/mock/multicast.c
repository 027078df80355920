/*
 * The mock driver's multicast objects. An object's state lives in a block, so that all members' processes
 * share it.
 */
#include <sched.h>
#include <stddef.h>
#include <string.h>
#include <time.h>

#include "test/mock/memory.h"

#if CUDA_VERSION < 12010
typedef struct {
    unsigned numDevices;
    size_t size;
    unsigned long long handleTypes, flags;
} CUmulticastObjectProp;
typedef int CUmulticastGranularity_flags;
typedef CUresult (*PFN_cuMulticastGetGranularity_v12010)(size_t *, const CUmulticastObjectProp *, int);
typedef CUresult (*PFN_cuMulticastCreate_v12010)(CUmemGenericAllocationHandle *,
                                                 const CUmulticastObjectProp *);
typedef CUresult (*PFN_cuMulticastAddDevice_v12010)(CUmemGenericAllocationHandle, CUdevice);
typedef CUresult (*PFN_cuMulticastBindMem_v12010)(CUmemGenericAllocationHandle, size_t,
                                                  CUmemGenericAllocationHandle, size_t, size_t,
                                                  unsigned long long);
typedef CUresult (*PFN_cuMulticastUnbind_v12010)(CUmemGenericAllocationHandle, CUdevice, size_t, size_t);
#endif

enum { MOST_BINDINGS = 256, RECOMMENDED_GRAIN = 512 << 20, TIMEOUT_MS = 20000 };

struct binding {
    size_t offset, bytes, within;
    struct block_id memory;
    struct block *held; /* in the process that bound it */
};

struct member {
    int node, gpu;
    unsigned count;
    struct binding bindings[MOST_BINDINGS];
};

struct object {
    atomic_flag is_locked;
    unsigned size;
    atomic_uint added;
    struct member members[MOST_GPUS];
};

static int slots_taken[MOST_GPUS];

static size_t grain(void)
{
    return (size_t)machine.multicast_mib << 20;
}

static struct object *lock_object(struct block *block)
{
    struct object *object = (struct object *)block_data(block);
    while (atomic_flag_test_and_set(&object->is_locked))
        sched_yield();
    return object;
}

static CUresult unlock_object(struct object *object, CUresult result)
{
    atomic_flag_clear(&object->is_locked);
    return result;
}

static struct member *member_of(struct object *object, int gpu)
{
    for (unsigned i = 0; i < object->added; i++)
        if (object->members[i].node == machine.node && object->members[i].gpu == gpu)
            return &object->members[i];
    return NULL;
}

static struct binding *binding_over(struct member *member, size_t offset, size_t bytes)
{
    for (struct binding *binding = member->bindings; binding < member->bindings + member->count; binding++)
        if (offset < binding->offset + binding->bytes && binding->offset < offset + bytes)
            return binding;
    return NULL;
}

/* The driver would wait for ever. */
static void await_all_added(struct block *block, const char *call)
{
    struct object *object = (struct object *)block_data(block);
    for (int waited_ms = 0; atomic_load(&object->added) < object->size; waited_ms++) {
        if (waited_ms == TIMEOUT_MS)
            violation("%s blocks: only %u of a multicast object's %u GPUs were added", call, object->added,
                      object->size);
        pthread_mutex_unlock(&lock);
        nanosleep(&(struct timespec){0, 1000000}, NULL);
        pthread_mutex_lock(&lock);
    }
}

static CUresult check_properties(const CUmulticastObjectProp *properties)
{
    REQUIRE(grain() > 0, NOT_SUPPORTED);
    REQUIRE(properties && properties->flags == 0, INVALID_VALUE);
    REQUIRE(properties->numDevices > 1 && properties->numDevices <= MOST_GPUS, INVALID_VALUE);
    return check_handle_types((unsigned)properties->handleTypes);
}

CALL(MulticastGetGranularity, 12010, NEEDS_INIT,
     (size_t * bytes, const CUmulticastObjectProp *properties, CUmulticastGranularity_flags which),
     (bytes, properties, which))
{
    TRY(check_properties(properties));
    *bytes = which == 0 ? grain() : RECOMMENDED_GRAIN;
    return CUDA_SUCCESS;
}

CALL(MulticastCreate, 12010, NEEDS_INIT,
     (CUmemGenericAllocationHandle * handle, const CUmulticastObjectProp *properties), (handle, properties))
{
    struct block *block = NULL;
    TRY(check_properties(properties));
    REQUIRE(properties->size > 0 && properties->size % grain() == 0, INVALID_VALUE);
    TRY(block_create(MAPPING, 0, sizeof(struct object), (unsigned)properties->handleTypes, &block));
    struct object *object = memset(block_data(block), 0, offsetof(struct object, members));
    object->size = properties->numDevices;
    block->multicast_bytes = properties->size;
    *handle = handle_create(block);
    return CUDA_SUCCESS;
}

static CUresult add(struct object *object, int gpu)
{
    REQUIRE(object->added < object->size && !member_of(object, gpu), INVALID_VALUE);
    struct member *member = &object->members[object->added];
    member->node = machine.node;
    member->gpu = gpu;
    member->count = 0;
    object->added++;
    return CUDA_SUCCESS;
}

CALL(MulticastAddDevice, 12010, NEEDS_INIT, (CUmemGenericAllocationHandle handle, CUdevice gpu),
     (handle, gpu))
{
    struct block *block = handle_block(handle, "cuMulticastAddDevice");
    REQUIRE(block->multicast_bytes > 0, INVALID_VALUE);
    REQUIRE(is_gpu(gpu), INVALID_DEVICE);
    struct object *object = lock_object(block);
    return unlock_object(object, add(object, gpu));
}

static CUresult bind_at(struct member *member, struct binding binding)
{
    REQUIRE(member, INVALID_DEVICE);
    REQUIRE(!binding_over(member, binding.offset, binding.bytes), INVALID_VALUE);
    REQUIRE(member->count < MOST_BINDINGS, OUT_OF_MEMORY);
    REQUIRE(member->count > 0 || slots_taken[member->gpu] < machine.switch_slots, OUT_OF_MEMORY);
    binding.held = block_open(&binding.memory, MAPPING);
    REQUIRE(binding.held, OUT_OF_MEMORY);
    slots_taken[member->gpu] += member->count == 0;
    member->bindings[member->count++] = binding;
    outstanding++;
    return CUDA_SUCCESS;
}

CALL(MulticastBindMem, 12010, NEEDS_INIT,
     (CUmemGenericAllocationHandle handle, size_t offset, CUmemGenericAllocationHandle memory_handle,
      size_t within, size_t bytes, unsigned long long flags),
     (handle, offset, memory_handle, within, bytes, flags))
{
    struct block *block = handle_block(handle, "cuMulticastBindMem");
    const struct block *memory = handle_block(memory_handle, "cuMulticastBindMem");
    REQUIRE(block->multicast_bytes > 0 && memory->multicast_bytes == 0 && flags == 0, INVALID_VALUE);
    REQUIRE(bytes > 0 && offset % grain() == 0 && within % grain() == 0 && bytes % grain() == 0,
            INVALID_VALUE);
    REQUIRE(offset + bytes <= block->multicast_bytes && within + bytes <= memory->bytes, INVALID_VALUE);
    REQUIRE(memory->node == machine.node && (memory->handle_types || !block->handle_types), INVALID_VALUE);
    await_all_added(block, "cuMulticastBindMem");
    struct object *object = lock_object(block);
    return unlock_object(object, bind_at(member_of(object, memory->gpu),
                                         (struct binding){offset, bytes, within, memory->id, NULL}));
}

CALL(MulticastUnbind, 12010, NEEDS_INIT,
     (CUmemGenericAllocationHandle handle, CUdevice gpu, size_t offset, size_t bytes),
     (handle, gpu, offset, bytes))
{
    struct block *block = handle_block(handle, "cuMulticastUnbind");
    REQUIRE(block->multicast_bytes > 0, INVALID_VALUE);
    struct object *object = lock_object(block);
    struct member *member = member_of(object, gpu);
    struct binding *binding = member ? binding_over(member, offset, bytes) : NULL;
    if (!binding || binding->offset != offset || binding->bytes != bytes)
        violation("cuMulticastUnbind: no bind had exactly %zu bytes at offset %zu", bytes, offset);
    block_drop(binding->held);
    *binding = member->bindings[--member->count];
    slots_taken[gpu] -= member->count == 0;
    outstanding--;
    return unlock_object(object, CUDA_SUCCESS);
}

CUresult multicast_check_mapping(struct block *object, CUdeviceptr address, size_t bytes)
{
    REQUIRE(address % grain() == 0 && bytes % grain() == 0, INVALID_VALUE);
    await_all_added(object, "cuMemMap");
    return CUDA_SUCCESS;
}

/*
 * Bindings are alike within a grain. The driver takes away those of a process that has ended, but leaves its
 * GPU in the object. CUDA does not say what an access does then, and the mock takes the worse case.
 */
struct targets targets_find(CUcontext context, CUdeviceptr address)
{
    const struct range *range = range_at(address);
    if (!range || !range->block || !range->block->multicast_bytes ||
        range_access(range, context) != CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        violation("a multimem instruction names %#llx, which is no multicast address of GPU %d", address,
                  context->gpu);
    const size_t offset = (address - range->base) / grain() * grain();
    struct targets targets = {.begin = range->base + offset, .end = range->base + offset + grain()};
    struct object *object = lock_object(range->block);
    if (!member_of(object, context->gpu))
        violation("a multimem instruction names %#llx on GPU %d, which is no member", address, context->gpu);
    for (unsigned i = 0; i < object->added; i++) {
        const struct binding *binding = binding_over(&object->members[i], offset, 1);
        if (!binding)
            violation("a multimem instruction names %#llx, where a member has nothing bound", address);
        struct block *block = block_open(&binding->memory, MAPPING);
        context->has_faulted |= !block && machine.death_faults;
        if (!block)
            continue;
        targets.blocks[targets.count] = block;
        targets.data[targets.count++] = block_data(block) + binding->within + (offset - binding->offset);
    }
    unlock_object(object, CUDA_SUCCESS);
    return targets;
}

void targets_drop(struct targets *targets)
{
    for (unsigned i = 0; i < targets->count; i++)
        block_drop(targets->blocks[i]);
    *targets = (struct targets){.count = 0};
}
