/* GPU memory access for the mocks of libibverbs and libfabric. */
#ifndef FERRY_TEST_SUPPORT_NIC_H
#define FERRY_TEST_SUPPORT_NIC_H

#include <stddef.h>
#include <stdint.h>

#include "test/support/violation.h"

/* NULL unless the CUDA driver is loaded, and knows the address as GPU memory. */
struct gpu *gpu_of(uint64_t address);
void gpu_read(struct gpu *gpu, uint64_t address, void *to, size_t bytes);
void gpu_write(struct gpu *gpu, uint64_t address, const void *from, size_t bytes);

/* What becomes of a NIC's accesses to GPU memory that it has registered. One that strays reads all ones. */
enum gpu_access { GPU_WORKS, GPU_FAILS, GPU_STRAYS, GPU_DROPS_WRITES };

enum gpu_access gpu_access_named(const char *name);

#endif
