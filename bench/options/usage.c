/* Reports bad usage, and exits. */
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "bench/options/flags.h"

void usage_error(const char *format, ...)
{
    char text[400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    fprintf(stderr, "ferry-bench: %s (see --help)\n", text);
    /* The communicator's threads may be running. */
    fflush(stdout);
    _exit(EXIT_USAGE);
}
