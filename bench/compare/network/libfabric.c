/* libfabric-compare SIZE...: Ferry's puts beside a loop of fi_write, on one provider. */
#include <stdio.h>
#include <stdlib.h>

#include "bench/compare/network/bare_libfabric.h"

int main(int argc, char **argv)
{
    char text[400], provider[64] = "", nic[64] = "";
    struct comparison comparison = comparison_begin(argc, argv, "libfabric");
    must(ferry_transport_describe(comparison.comm, "libfabric", text, sizeof(text)),
         "asking for the provider");
    sscanf(text, "%*[^,], %63s on %63[^,]", provider, nic);
    if (comparison.rank == 0)
        puts(text);
    comparison.bare = bare_open(comparison.comm, provider, nic, comparison.memory, FOOTPRINT);
    comparison.bare_write = bare_write;
    comparison_measure(&comparison, argc, argv);
    bare_close(comparison.bare);
    comparison_end(&comparison);
    return EXIT_SUCCESS;
}
