/* The CUDA driver API for tests and benchmarks, loaded independently of the library's own copy. */
#ifndef FERRY_HARNESS_DRIVER_H
#define FERRY_HARNESS_DRIVER_H

#include <cuda.h>
#include <cudaTypedefs.h>

typedef void (*harness_function)(void);

/* Initialises the driver on first use. Exits if there is no driver, or it lacks the function. */
harness_function harness_driver_find(const char *name, int version);
void harness_driver_check(CUresult result, const char *name);

/* DRIVER_TRY(MemAlloc, 3020, &pointer, bytes) calls that version of cuMemAlloc. DRIVER() exits on failure. */
#define DRIVER_TRY(name, version, ...) \
    ((PFN_cu##name##_v##version)harness_driver_find("cu" #name, version))(__VA_ARGS__)
#define DRIVER(name, version, ...) harness_driver_check(DRIVER_TRY(name, version, __VA_ARGS__), "cu" #name)

#endif
