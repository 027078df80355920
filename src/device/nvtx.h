/* Ranges for NVIDIA's profilers, in the domain "Ferry". They take no driver, and are idle unless profiled. */
#ifndef FERRY_DEVICE_NVTX_H
#define FERRY_DEVICE_NVTX_H

/* Comes before the others. It fails in a build that lacked NVTX's header. */
int ferry_nvtx_start(void);

void ferry_nvtx_push(const char *name);
void ferry_nvtx_pop(void);

#endif
