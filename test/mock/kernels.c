/*
 * The mock driver's modules and launches. The only kernel that it can run is that of src/device/copy_list.cu.
 */
#include <string.h>

#include "device/copy_list.h"
#include "test/mock/mock.h"
#include "test/mock/streams.h"

struct CUmod_st {
    CUcontext context;
    unsigned long long context_id;
};

struct CUfunc_st {
    CUmodule module;
    unsigned capacity; /* 0 for other kernels */
    bool is_solo, spreads;
};

struct list_launch {
    unsigned count;
    unsigned stores; /* at the end of a solo */
    bool spreads;
    CUdeviceptr desc_buffer;
    struct ferry_list_entry entries[FERRY_LONG_LIST];
};

bool skips_kernels;
static unsigned long long last_stream;

void mock_skip_kernels(void)
{
    pthread_mutex_lock(&lock);
    skips_kernels = true;
    pthread_mutex_unlock(&lock);
}

unsigned long long mock_last_stream(void)
{
    return last_stream;
}

static bool is_in_current_context(CUmodule module)
{
    if (module->context->destroyed || module->context->id != module->context_id)
        violation("a module is used after its context was reset or destroyed");
    return module->context == current();
}

CALL(ModuleGetLoadingMode, 11070, NEEDS_INIT, (CUmoduleLoadingMode * mode), (mode))
{
    *mode = machine.eager ? CU_MODULE_EAGER_LOADING : CU_MODULE_LAZY_LOADING;
    return CUDA_SUCCESS;
}

CALL(ModuleLoadData, 2000, NEEDS_CONTEXT, (CUmodule * module, const void *image), (module, image))
{
    *module = mock_alloc(sizeof(**module));
    **module = (struct CUmod_st){current(), current()->id};
    return CUDA_SUCCESS;
}

CALL(ModuleGetFunction, 2000, NEEDS_CONTEXT, (CUfunction * function, CUmodule module, const char *name),
     (function, module, name))
{
    REQUIRE(module && is_in_current_context(module), INVALID_HANDLE);
    REQUIRE(machine.multimem || strcmp(name, "ferry_copy_spreading_list") != 0, NOT_FOUND);
    *function = mock_alloc(sizeof(**function));
    (*function)->module = module;
    (*function)->is_solo = strcmp(name, "ferry_copy_solo") == 0;
    (*function)->spreads = strcmp(name, "ferry_copy_spreading_list") == 0;
    if ((*function)->is_solo || strcmp(name, "ferry_copy_short_list") == 0)
        (*function)->capacity = FERRY_SHORT_LIST;
    else if ((*function)->spreads || strcmp(name, "ferry_copy_long_list") == 0)
        (*function)->capacity = FERRY_LONG_LIST;
    else if (strcmp(name, "ferry_copy_desc_buffer") == 0)
        (*function)->capacity = FERRY_DESC_BUFFER_LIST;
    return CUDA_SUCCESS;
}

static void write_value(CUcontext context, const struct ferry_list_entry *entry)
{
    const size_t bytes = entry->bytes;
    if (bytes > sizeof(entry->from))
        violation("the list kernel is given a value of %zu bytes", bytes);
    if ((bytes == 8 || bytes == 4) && entry->to % bytes == 0)
        gpu_store(context, KERNEL, entry->to, entry->from, bytes);
    else
        for (size_t i = 0; i < bytes; i++)
            gpu_store(context, KERNEL, entry->to + i, entry->from >> 8 * i, 1);
}

static void copy_strided(CUcontext context, const struct ferry_list_entry *first, bool is_last)
{
    const struct ferry_list_entry *strides = first + 1;
    if (is_last || strides->kind != FERRY_ENTRY_STRIDES)
        violation("the list kernel is given a strided copy without its strides");
    for (uint64_t block = strides->bytes; block-- > 0;)
        gpu_move(context, KERNEL, first->to + block * strides->to, first->from + block * strides->from,
                 first->bytes);
}

/* Only when the kernel runs, as a GPU does. */
static void read_desc_buffer(CUcontext context, const struct list_launch *launch,
                             struct ferry_list_entry *entries)
{
    for (size_t at = 0; at < launch->count * sizeof(*entries); at += sizeof(uint64_t))
        gpu_load(context, (char *)entries + at, launch->desc_buffer + at, sizeof(uint64_t));
}

/* A list has no order, so it is carried out backwards. */
static void carry(CUcontext context, const void *arguments)
{
    const struct list_launch *launch = arguments;
    struct ferry_list_entry desc_buffer[FERRY_DESC_BUFFER_LIST];
    if (launch->desc_buffer)
        read_desc_buffer(context, launch, desc_buffer);
    for (unsigned i = launch->count - launch->stores; i-- > 0;) {
        const struct ferry_list_entry *entry = launch->desc_buffer ? &desc_buffer[i] : &launch->entries[i];
        if (entry->kind == FERRY_ENTRY_COPY)
            gpu_move(context, KERNEL, entry->to, entry->from, entry->bytes);
        else if (entry->kind == FERRY_ENTRY_STRIDED)
            copy_strided(context, entry, i + 1 == launch->count);
        else if (entry->kind == FERRY_ENTRY_VALUE)
            write_value(context, entry);
        else if (entry->kind == FERRY_ENTRY_ADD)
            gpu_add(context, entry->to, entry->from);
        else if (launch->spreads && entry->kind >= FERRY_ENTRY_SPREAD_COPY)
            gpu_spread(context, entry);
        else if (entry->kind != FERRY_ENTRY_STRIDES)
            violation("the list kernel is given an entry of kind %d", (int)entry->kind);
    }
    for (unsigned i = launch->count - launch->stores; i < launch->count; i++)
        gpu_store(context, KERNEL, launch->entries[i].to, launch->entries[i].from, launch->entries[i].bytes);
}

CALL(LaunchKernel, 4000, NEEDS_CONTEXT,
     (CUfunction function, unsigned columns, unsigned rows, unsigned layers, unsigned width, unsigned height,
      unsigned depth, unsigned shared_bytes, CUstream stream, void **arguments, void **extra),
     (function, columns, rows, layers, width, height, depth, shared_bytes, stream, arguments, extra))
{
    REQUIRE(function && is_in_current_context(function->module) && stream_context(stream) == current(),
            INVALID_HANDLE);
    if (function->capacity == 0 && skips_kernels) {
        last_stream = stream_id(stream);
        return CUDA_SUCCESS;
    }
    REQUIRE(function->capacity > 0, NOT_SUPPORTED);
    REQUIRE(columns > 0 && rows > 0 && rows <= UINT16_MAX && arguments && !extra, INVALID_VALUE);
    const bool has_desc_buffer = function->capacity == FERRY_DESC_BUFFER_LIST;
    const unsigned count = function->is_solo || has_desc_buffer ? *(const unsigned *)arguments[1] : columns;
    if (count > function->capacity || (function->is_solo && columns * rows != 1) ||
        (has_desc_buffer && (rows != 1 || columns * FERRY_DESC_BUFFER_ENTRIES_OF_BLOCK < count)) ||
        layers != 1 || width != (has_desc_buffer ? FERRY_DESC_BUFFER_THREADS : FERRY_LIST_THREADS) ||
        height != 1 || depth != 1)
        violation("the list kernel of %u entries is launched in a shape that it is not written for",
                  function->capacity);
    struct list_launch launch = {.count = count, .spreads = function->spreads};
    if (has_desc_buffer)
        launch.desc_buffer = *(const CUdeviceptr *)arguments[0];
    else
        memcpy(launch.entries, arguments[0], function->capacity * sizeof(launch.entries[0]));
    while (function->is_solo && launch.stores < count &&
           launch.entries[count - 1 - launch.stores].kind == FERRY_ENTRY_STORE)
        launch.stores++;
    return stream_submit(stream, carry, &launch, sizeof(launch), false);
}
