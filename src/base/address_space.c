#include "base/address_space.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "base/status.h"

/* MADV_POPULATE_READ and _WRITE of Linux 5.14, which older headers lack and older kernels refuse. */
enum { POPULATE_FOR_READING = 22, POPULATE_FOR_WRITING = 23 };

/* Up to this, faulting a range in is cheaper than reading a list of all the mappings. */
enum { SMALL_RANGE = 2 << 20 };

/* Likewise the start of PROCMAP_QUERY's argument, of Linux 6.11. The request's number has its full size. */
struct mapping_query {
    uint64_t size, flags, address;
    uint64_t begin, end, rights;
};

#define QUERY_MAPPING _IOC(_IOC_READ | _IOC_WRITE, 'f', 17, 104U)
enum { MAY_READ = 1, MAY_WRITE = 2 };

/* The part of a range that has yet to be found readable. */
struct walk {
    uint64_t next, end;
    bool read_only;
};

static int populate(uint64_t address, uint64_t bytes, int how)
{
    const uint64_t into_page = address % (uint64_t)sysconf(_SC_PAGESIZE);
    return madvise((void *)(uintptr_t)(address - into_page), into_page + bytes, how) == 0 ? 0 : errno;
}

/* Returns false if the kernel cannot be asked. */
static bool ask_kernel(int maps, struct walk *walk)
{
    while (walk->next < walk->end) {
        struct mapping_query query = {.size = sizeof(query), .address = walk->next};
        if (ioctl(maps, QUERY_MAPPING, &query) != 0)
            return errno == ENOENT;
        if (!(query.rights & MAY_READ))
            break;
        walk->read_only |= !(query.rights & MAY_WRITE);
        walk->next = query.end;
    }
    return true;
}

/* Lines read "first-last rwxp ...", in rising order. */
static void read_list(FILE *maps, struct walk *walk)
{
    char *line = NULL;
    size_t capacity = 0;
    while (walk->next < walk->end && getdelim(&line, &capacity, '\n', maps) > 0) {
        char *rest = NULL;
        const uint64_t first = strtoull(line, &rest, 16);
        const uint64_t last = strtoull(rest + 1, &rest, 16);
        if (last <= walk->next)
            continue;
        if (first > walk->next || rest[1] != 'r')
            break;
        walk->read_only |= rest[2] != 'w';
        walk->next = last;
    }
    free(line);
}

static int check(uint64_t address, uint64_t bytes, bool *read_only)
{
    struct walk walk = {address, address + bytes, false};
    ferry_descriptors_reserve_standard();
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return ferry_fail_errno("cannot look up host memory in /proc/self/maps");
    if (!ask_kernel(fileno(maps), &walk)) {
        /* An emulator may accept any advice, and then even the page at 0 seems to be there. */
        if (bytes <= SMALL_RANGE && populate(address, bytes, POPULATE_FOR_WRITING) == 0 &&
            populate(0, 1, POPULATE_FOR_WRITING) != 0)
            walk.next = walk.end;
        read_list(maps, &walk);
    }
    fclose(maps);
    *read_only = walk.read_only;
    /* A mapping can run past the end of its file. */
    if (walk.next < walk.end || walk.end < address ||
        populate(walk.end - 1, 1, POPULATE_FOR_READING) == EFAULT)
        return FERRY_ERR_ARGUMENT;
    return FERRY_OK;
}

/* While other threads map and unmap, qemu-user's list of mappings can lack one that has not changed. */
int ferry_address_space_check(uint64_t address, uint64_t bytes, bool *read_only)
{
    enum { MOST_TRIES = 4 };
    int status = FERRY_ERR_ARGUMENT;
    for (int tries = 0; tries < MOST_TRIES && status == FERRY_ERR_ARGUMENT; tries++)
        status = check(address, bytes, read_only);
    return status;
}
