/* Tests which NIC a GPU selects, on synthetic sysfs trees. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "test/support/check.h"
#include "transport/net/nics.h"
#include "transport/net/topology.h"

enum { MOST = 16, PATH_BYTES = 400 };

static char root[] = "/tmp/ferry-sysfs-XXXXXX";
static char names[MOST][16];
static const char *nics[MOST];
static unsigned nic_count;

static void remove_tree(void)
{
    test_remove_tree(root);
}

static void make_parents(char *path)
{
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
}

static void write_file(const char *folder, const char *name, const char *format, int value)
{
    char path[2 * PATH_BYTES];
    snprintf(path, sizeof(path), "%s/%s", folder, name);
    make_parents(path);
    FILE *file = fopen(path, "w");
    CHECK(file && fprintf(file, format, value) > 0 && fclose(file) == 0);
}

/* On switch `bridge` of host bridge `host`. Its address is 0000:<bus>:00.0. */
static void add_device(int host, int bridge, int bus, int numa_node, int vendor, int class, char *folder)
{
    char link[PATH_BYTES];
    if (strstr(root, "XXXXXX"))
        CHECK(mkdtemp(root) && atexit(remove_tree) == 0);
    snprintf(folder, PATH_BYTES,
             "%s/devices/pci0000:%02x/0000:%02x:%02x.0/0000:f%x:00.0/0000:e%x:%02x.0/0000:%02x:00.0", root,
             host, host, bridge, bridge, bridge, bus, bus);
    write_file(folder, "numa_node", "%d\n", numa_node);
    write_file(folder, "vendor", "%#06x\n", vendor);
    write_file(folder, "class", "%#08x\n", class);
    snprintf(link, sizeof(link), "%s/bus/pci/devices/0000:%02x:00.0", root, bus);
    make_parents(link);
    CHECK(symlink(folder, link) == 0);
}

static void add_gpu(int host, int bridge, int bus, int numa_node)
{
    char folder[PATH_BYTES];
    add_device(host, bridge, bus, numa_node, 0x10de, 0x030200, folder);
}

static void add_nic(int host, int bridge, int bus, int numa_node)
{
    char folder[PATH_BYTES];
    char link[PATH_BYTES];
    add_device(host, bridge, bus, numa_node, 0x15b3, 0x020700, folder);
    snprintf(names[nic_count], sizeof(names[0]), "nic%u", nic_count);
    snprintf(link, sizeof(link), "%s/class/infiniband/nic%u/device", root, nic_count);
    make_parents(link);
    CHECK(symlink(folder, link) == 0);
    nics[nic_count] = names[nic_count];
    nic_count++;
}

/* In capitals, as CUDA writes it. A bus of 0 is no GPU. */
static int nic_for(int bus, struct ferry_nic_params params)
{
    char pci[32] = "";
    if (bus != 0)
        snprintf(pci, sizeof(pci), "0000:%02X:00.0", bus);
    params.sysfs = root;
    params.gpu_pci = pci;
    return ferry_nic_nearest(&params, nics, nic_count);
}

#define NIC_FOR(bus, ...) nic_for(bus, (struct ferry_nic_params){__VA_ARGS__})

static void add_switches_with_two_of_each(int numa_node)
{
    for (int i = 0; i < 8; i++) {
        add_gpu(i / 4, i / 2, 0x1a + i, numa_node < 0 ? -1 : i / 4);
        add_nic(i / 4, i / 2, 0x30 + i, numa_node < 0 ? -1 : i / 4);
    }
}

TEST(two_gpus_and_two_nics_on_each_switch_are_paired_off_whatever_the_ranks_see)
{
    add_switches_with_two_of_each(0);
    for (int gpu = 0; gpu < 8; gpu++)
        for (unsigned local_rank = 0; local_rank < 8; local_rank++)
            CHECK_EQUAL(NIC_FOR(0x1a + gpu, .local_rank = local_rank), gpu);
}

TEST(switches_count_where_the_numa_node_is_unknown)
{
    add_switches_with_two_of_each(-1);
    for (int gpu = 0; gpu < 8; gpu++)
        CHECK_EQUAL(NIC_FOR(0x1a + gpu, .local_rank = 0), gpu);
}

TEST(further_nics_go_round_the_nearest_or_round_all_that_were_named)
{
    add_switches_with_two_of_each(0);
    CHECK_EQUAL(NIC_FOR(0x1d, .nic_index = 1), 2);
    CHECK_EQUAL(NIC_FOR(0x1d, .nic_index = 2), 3);
    CHECK_EQUAL(NIC_FOR(0x1d, .nic_index = 1, .includes_far_nics = true), 2);
    CHECK_EQUAL(NIC_FOR(0x1d, .nic_index = 2, .includes_far_nics = true), 0);
}

static void set_port(unsigned nic, bool is_active)
{
    char folder[PATH_BYTES];
    snprintf(folder, sizeof(folder), "%s/class/infiniband/nic%u/ports/1", root, nic);
    write_file(folder, "state", is_active ? "%d: ACTIVE\n" : "%d: DOWN\n", is_active ? 4 : 1);
}

TEST(by_default_a_gpu_uses_all_its_nearest_nics_that_are_up)
{
    const ferry_options options = {0};
    static const int nics_on_switch[] = {1, 4, 9};
    for (int bridge = 0; bridge < 3; bridge++) {
        add_gpu(0, bridge, 0x1a + bridge, 0);
        for (int i = 0; i < nics_on_switch[bridge]; i++)
            add_nic(0, bridge, 0x30 + (int)nic_count, 0);
    }
    CHECK_EQUAL(ferry_count_nearest_nics(root, "0000:1B:00.0", &options), 1);
    for (unsigned nic = 0; nic < nic_count; nic++)
        set_port(nic, true);
    CHECK_EQUAL(ferry_count_nearest_nics(root, "0000:1A:00.0", &options), 1);
    CHECK_EQUAL(ferry_count_nearest_nics(root, "0000:1B:00.0", &options), 4);
    CHECK_EQUAL(ferry_count_nearest_nics(root, "0000:1C:00.0", &options), 8);
    CHECK_EQUAL(ferry_count_nearest_nics(root, "", &options), 1);
    set_port(2, false);
    CHECK_EQUAL(ferry_count_nearest_nics(root, "0000:1B:00.0", &options), 3);
}

static void set_link(unsigned nic, int gbit, bool is_roce)
{
    char folder[PATH_BYTES];
    snprintf(folder, sizeof(folder), "%s/class/infiniband/nic%u/ports/1", root, nic);
    write_file(folder, "rate", "%d Gb/sec (4X)\n", gbit);
    write_file(folder, "link_layer", is_roce ? "Ethernet\n" : "InfiniBand\n", 0);
    set_port(nic, true);
}

#define COUNT_WITH(...) ferry_count_nearest_nics(root, "0000:1A:00.0", &(ferry_options){__VA_ARGS__})

/* The first NIC is on the GPU's switch, and the other four are on the next. */
TEST(the_automatic_count_leaves_out_the_ports_that_a_rank_would_not_choose)
{
    add_gpu(0, 0, 0x1a, 0);
    for (unsigned nic = 0; nic < 5; nic++) {
        add_nic(0, nic > 0, 0x30 + (int)nic, 0);
        set_link(nic, 400, false);
    }
    CHECK_EQUAL(COUNT_WITH(.nic = ""), 1);
    CHECK_EQUAL(COUNT_WITH(.nic = "^nic0"), 4);
    CHECK_EQUAL(COUNT_WITH(.nic = "nic1:1,nic3,nic4:2"), 2);
    CHECK_EQUAL(COUNT_WITH(.ib_hca = "^nic0,nic1"), 3);
    set_link(0, 100, false);
    CHECK_EQUAL(COUNT_WITH(.nic = ""), 4);
    CHECK_EQUAL(COUNT_WITH(.nic = "nic0,nic1,nic2"), 1);
    CHECK_EQUAL(COUNT_WITH(.nic = "eth0"), 1);
    set_link(4, 400, true);
    CHECK_EQUAL(COUNT_WITH(.nic = ""), 3);
}

TEST(eight_gpus_share_one_nic)
{
    add_nic(1, 3, 0x30, 1);
    for (int gpu = 0; gpu < 8; gpu++)
        add_gpu(gpu / 4, gpu / 2, 0x10 + gpu, gpu / 4);
    for (int gpu = 0; gpu < 8; gpu++)
        CHECK_EQUAL(NIC_FOR(0x10 + gpu, .nic_index = (unsigned)gpu), 0);
}

TEST(the_numa_node_decides_between_host_bridges)
{
    add_nic(8, 0, 0x30, 1);
    add_nic(9, 1, 0x31, 0);
    for (int gpu = 0; gpu < 4; gpu++)
        add_gpu(gpu, 2 + gpu, 0x10 + gpu, gpu / 2);
    for (int gpu = 0; gpu < 4; gpu++)
        CHECK_EQUAL(NIC_FOR(0x10 + gpu, .local_rank = 0), gpu < 2);
}

TEST(an_unknown_numa_node_is_near_nothing)
{
    add_nic(8, 0, 0x30, -1);
    add_nic(9, 1, 0x31, 0);
    for (int gpu = 0; gpu < 4; gpu++)
        add_gpu(gpu, 2 + gpu, 0x10 + gpu, -1);
    for (int gpu = 0; gpu < 4; gpu++)
        CHECK_EQUAL(NIC_FOR(0x10 + gpu, .local_rank = 0), gpu % 2);
}

TEST(a_gpu_with_a_choice_leaves_a_nic_to_one_without)
{
    char folder[PATH_BYTES];
    add_nic(0, 0, 0x30, 0);
    add_nic(0, 1, 0x31, 0);
    add_device(0, 1, 0x0f, 0, 0x10de, 0x068000, folder); /* an NVSwitch */
    add_gpu(0, 2, 0x10, 0);
    add_gpu(0, 0, 0x11, 0);
    CHECK_EQUAL(NIC_FOR(0x10, .local_rank = 0), 1);
    CHECK_EQUAL(NIC_FOR(0x11, .local_rank = 1), 0);
}

TEST(ranks_without_a_known_gpu_take_turns)
{
    add_switches_with_two_of_each(0);
    for (unsigned rank = 0; rank < 16; rank++) {
        CHECK_EQUAL(NIC_FOR(0, .local_rank = rank), rank % 8);
        CHECK_EQUAL(NIC_FOR(0x77, .local_rank = rank, .nic_index = 1), (rank + 1) % 8);
    }
}

static enum ferry_distance distance_to(unsigned nic)
{
    return ferry_nic_distance(&(struct ferry_nic_params){.sysfs = root, .gpu_pci = "0000:1A:00.0"},
                              nics[nic]);
}

static bool is_coherent;

static int check_level(unsigned nic, const char *level, const char *method)
{
    ferry_options options;
    CHECK_OK(ferry_options_init(&options));
    CHECK_OK(ferry_options_set(&options, "FERRY_GPU_DIRECT_LEVEL", level));
    CHECK_OK(ferry_options_set(&options, "FERRY_GPU_DIRECT", method));
    return ferry_nic_check_distance(&(struct ferry_nic_params){.sysfs = root, .gpu_pci = "0000:1A:00.0"},
                                    nics[nic], &options, is_coherent);
}

TEST(gpu_direct_ends_at_the_level_that_is_set)
{
    char folder[PATH_BYTES], link[PATH_BYTES];
    add_gpu(0, 1, 0x1a, 0);
    add_nic(0, 1, 0x1b, 0);
    add_nic(0, 2, 0x1c, 0);
    add_nic(1, 1, 0x1d, 0);
    add_nic(2, 1, 0x1e, 1);
    /* Behind a second switch, which hangs from the GPU's. */
    snprintf(
        folder, sizeof(folder),
        "%s/devices/pci0000:00/0000:00:01.0/0000:f1:00.0/0000:e1:02.0/0000:d0:00.0/0000:d1:00.0/0000:d2:00.0",
        root);
    write_file(folder, "numa_node", "%d\n", 0);
    snprintf(link, sizeof(link), "%s/class/infiniband/nested/device", root);
    make_parents(link);
    CHECK(symlink(folder, link) == 0);
    nics[4] = "nested";
    nics[5] = "virtual";
    const enum ferry_distance wanted[] = {FERRY_DISTANCE_PIX, FERRY_DISTANCE_PHB, FERRY_DISTANCE_PHB,
                                          FERRY_DISTANCE_SYS, FERRY_DISTANCE_PXB, FERRY_DISTANCE_SYS};
    for (unsigned nic = 0; nic < COUNT_OF(wanted); nic++)
        CHECK_EQUAL(distance_to(nic), wanted[nic]);
    CHECK_OK(check_level(4, "pxb", "auto"));
    CHECK_FAILS(check_level(4, "pix", "auto"), FERRY_ERR_UNSUPPORTED, "from nested to the GPU is pxb");
    CHECK_OK(check_level(4, "pix", "dmabuf"));
    CHECK_OK(check_level(3, "sys", "auto"));

    CHECK_OK(check_level(4, "", "auto"));
    CHECK_FAILS(check_level(1, "", "auto"), FERRY_ERR_UNSUPPORTED, "is auto, which here means pxb");
    CHECK_OK(check_level(5, "", "auto"));
    is_coherent = true;
    CHECK_OK(check_level(2, "", "auto"));
    CHECK_FAILS(check_level(3, "", "auto"), FERRY_ERR_UNSUPPORTED, "is auto, which here means phb");
}

TEST(by_default_a_hidden_topology_does_not_end_gpu_direct)
{
    char folder[PATH_BYTES], link[PATH_BYTES];
    add_nic(1, 1, 0x1d, 1);
    snprintf(folder, sizeof(folder), "%s/devices/pci0000:1a/0000:1a:00.0", root);
    write_file(folder, "numa_node", "%d\n", 0);
    snprintf(link, sizeof(link), "%s/bus/pci/devices/0000:1a:00.0", root);
    CHECK(symlink(folder, link) == 0);
    CHECK_EQUAL(distance_to(0), FERRY_DISTANCE_SYS);
    CHECK_OK(check_level(0, "", "auto"));
}
