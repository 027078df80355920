/* The CUDA driver for tests and benchmarks, loaded apart from the library's own. */
#ifndef FERRY_HARNESS_DRIVER_H
#define FERRY_HARNESS_DRIVER_H

#include <cuda.h>
#include <cudaTypedefs.h>

typedef void (*harness_function)(void);

/* Starts the driver if need be. Ends the program if there is none, or it lacks the call. */
harness_function harness_driver_find(const char *name, int version);
void harness_driver_check(CUresult result, const char *name);

/* DRIVER_TRY(MemAlloc, 3020, &pointer, bytes) calls that version of cuMemAlloc. DRIVER() exits on failure. */
#define DRIVER_TRY(name, version, ...) \
    ((PFN_cu##name##_v##version)harness_driver_find("cu" #name, version))(__VA_ARGS__)
#define DRIVER(name, version, ...) harness_driver_check(DRIVER_TRY(name, version, __VA_ARGS__), "cu" #name)

#endif
