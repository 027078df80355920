/* Implements nodes.h. */
#include "test/startup/nodes.h"

#include <sched.h>
#include <stdarg.h>

void nodes_shell(const char *format, ...)
{
    char command[400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(command, sizeof(command), format, arguments);
    va_end(arguments);
    CHECK(system(command) == 0);
}

void nodes_run(int size, void (*body)(int rank))
{
    /* UCX lists devices from sysfs, which shows the namespace of whoever mounted it. */
    if (unshare(CLONE_NEWNET | CLONE_NEWNS) != 0 ||
        system("mount --make-rprivate / && mount -t sysfs sysfs /sys && ip link set lo up &&"
               "ip link add probe0 type veth peer name probe1 netns $$ &&"
               "ip address add 192.0.2.9/24 dev probe0 && ip link delete probe0") != 0)
        test_skip("cannot make and configure network and mount namespaces");
    unsetenv("FERRY_SOCKET_IFNAME");
    job_run_processes(size, body);
}

static void add_veth_pair(int rank, const char *name, const char *network)
{
    if (rank == 1)
        nodes_shell("ip link add %s1 type veth peer name %s0 netns %d", name, name, (int)getppid());
    job_sync();
    if (rank < 2)
        nodes_shell("ip address add %s.%d/24 dev %s%d && ip link set %s%d up", network, rank + 1, name, rank,
                    name, rank);
    job_sync();
    if (rank < 2)
        nodes_shell("for i in $(seq 50); do ip link show %s%d | grep -q 'state UP' && break; sleep .1; done",
                    name, rank);
    job_sync();
}

void nodes_enter(int rank)
{
    if (rank == 1) {
        CHECK(unshare(CLONE_NEWNET | CLONE_NEWNS) == 0);
        nodes_shell("mount -t sysfs sysfs /sys && ip link set lo up");
    }
    add_veth_pair(rank, "wire", "192.0.2");
}

void nodes_add_data_link(int rank)
{
    add_veth_pair(rank, "data", "198.51.100");
    setenv("FERRY_SOCKET_IFNAME", rank == 1 ? "wire1" : "wire0", 1);
    setenv("FERRY_NIC", rank == 1 ? "data1" : "data0", 1);
}

void nodes_set_link(const char *name, bool is_up)
{
    nodes_shell("ip link set %s %s", name, is_up ? "up" : "down");
}

void nodes_slow_down(const char *name)
{
    nodes_shell("tc qdisc add dev %s root tbf rate 100mbit burst 32k latency 200ms", name);
}
