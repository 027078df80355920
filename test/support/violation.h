/* Lets a mock abort the test when the code under test breaks a rule of the mocked API. */
#ifndef FERRY_TEST_SUPPORT_VIOLATION_H
#define FERRY_TEST_SUPPORT_VIOLATION_H

#include <stddef.h>

/* Prints the rule that was broken, and aborts. */
__attribute__((noreturn, format(printf, 1, 2))) void violation(const char *format, ...);

/* Returns zeroed memory, or aborts. */
void *mock_alloc(size_t bytes);

#endif
