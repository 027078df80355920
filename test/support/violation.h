/* How a mock stops a test. */
#ifndef FERRY_TEST_SUPPORT_VIOLATION_H
#define FERRY_TEST_SUPPORT_VIOLATION_H

#include <stddef.h>

/* Names the rule, and aborts. */
__attribute__((noreturn, format(printf, 1, 2))) void broken(const char *format, ...);

/* Zeroed, or it aborts. */
void *make(size_t bytes);

#endif
