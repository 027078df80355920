/* Reports an API violation that a mock has detected. */
#include "test/support/violation.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void violation(const char *format, ...)
{
    char rule[400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rule, sizeof(rule), format, arguments);
    va_end(arguments);
    fprintf(stderr, "mock: API violation: %s\n", rule);
    abort();
}

void *mock_alloc(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (!memory)
        violation("out of host memory");
    return memory;
}
