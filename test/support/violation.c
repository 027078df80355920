#include "test/support/violation.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void broken(const char *format, ...)
{
    char rule[400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rule, sizeof(rule), format, arguments);
    va_end(arguments);
    fprintf(stderr, "a mock: %s\n", rule);
    abort();
}

void *make(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (!memory)
        broken("out of host memory");
    return memory;
}
