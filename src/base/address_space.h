/* What this process has mapped. */
#ifndef FERRY_BASE_ADDRESS_SPACE_H
#define FERRY_BASE_ADDRESS_SPACE_H

#include <stdbool.h>
#include <stdint.h>

/* Fails with FERRY_ERR_ARGUMENT, and no reason, unless the CPU can read the whole range. */
int ferry_address_space_check(uint64_t address, uint64_t bytes, bool *read_only);

#endif
