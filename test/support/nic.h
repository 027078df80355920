/* What the doubles of NICs share: their way to stop a test, and to reach GPU memory. */
#ifndef FERRY_TEST_SUPPORT_NIC_H
#define FERRY_TEST_SUPPORT_NIC_H

#include <stddef.h>
#include <stdint.h>

/* Names the rule, and aborts. */
__attribute__((noreturn, format(printf, 1, 2))) void broken(const char *format, ...);

/* Zeroed, or it aborts. */
void *make(size_t bytes);

/* NULL unless the CUDA driver is loaded, and knows the address as GPU memory. */
struct gpu *gpu_of(uint64_t address);
void gpu_read(struct gpu *gpu, uint64_t address, void *to, size_t bytes);
void gpu_write(struct gpu *gpu, uint64_t address, const void *from, size_t bytes);

#endif
