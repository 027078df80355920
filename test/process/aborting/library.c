/* Stands in for each network library, and ends the process when and how ABORTING_LIBRARY says. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

static void end_if(const char *when)
{
    const char *wanted = getenv("ABORTING_LIBRARY");
    if (!wanted || !strstr(wanted, when))
        return;
    fputs("last words\nand a backtrace\n", stderr);
    if (strstr(wanted, "exit"))
        exit(3);
    abort();
}

__attribute__((constructor)) static void load(void)
{
    end_if("constructor");
}

/* These load the libraries' plug-ins. */

int uct_query_components(void)
{
    end_if("plug-in");
    return 0;
}

int fi_getparams(void)
{
    end_if("plug-in");
    return 0;
}

void *ibv_get_device_list(void)
{
    end_if("plug-in");
    return NULL;
}
