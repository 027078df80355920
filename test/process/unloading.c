/* unloading LIBRARY: a dlclose() must leave the code in which Ferry's threads run. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <ferry/ferry.h>

static int fail(const char *why)
{
    fprintf(stderr, "%s\n", why);
    return 1;
}

int main(int argc, char **argv)
{
    __typeof__(ferry_id_create_anywhere) *create = NULL;
    ferry_id id;
    setenv("FERRY_SOCKET_IFNAME", "lo", 1);
    void *library = argc == 2 ? dlopen(argv[1], RTLD_NOW | RTLD_LOCAL) : NULL;
    void *address = library ? dlsym(library, "ferry_id_create_anywhere") : NULL;
    if (!address)
        return fail("cannot load the library");
    memcpy(&create, &address, sizeof(address));
    /* The id's threads run until the ranks connect, and no call joins them. */
    if (create(NULL, &id) != FERRY_OK)
        return fail("cannot make an id");
    dlclose(library);
    if (!dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD))
        return fail("the library was unmapped under its threads");
    puts("ok 1 - the_library_stays_loaded_after_a_dlclose\n1..1");
    return 0;
}
