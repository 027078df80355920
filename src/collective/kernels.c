/* Loading the collectives' kernels. A load may wait for the GPU, so all are loaded before the first call. */
#include "collective/algorithms/kernel_list.h"
#include "collective/coll.h"

#ifdef FERRY_HAS_CUDA
extern const unsigned char ferry_collective_fatbin[], ferry_sums_fatbin[], ferry_port_ops_fatbin[];
#else
static const unsigned char ferry_collective_fatbin[1], ferry_sums_fatbin[1], ferry_port_ops_fatbin[1];
#endif

struct named_kernel {
    const char *name;
    const struct ferry_kernel **kernel;
};

static int load_all(int gpu, const unsigned char *fatbin, const struct named_kernel *named)
{
    int status = FERRY_OK;
    for (; named->name && status == FERRY_OK; named++)
        status = ferry_kernel_load(gpu, fatbin, named->name, named->kernel);
    return status;
}

#define BOTH_ALGORITHMS(name, of) \
    {"ferry_" #name "_one_shot", &(of).one_shot}, {"ferry_" #name "_rounds", &(of).rounds},
#define OF_KIND(name, kind) BOTH_ALGORITHMS(name, kernels->of_kind[kind])
#define PAIRWISE(name, kind) \
    OF_KIND(name, kind){"ferry_" #name "_send_recv", &kernels->of_kind[kind].send_recv},
#define PLAIN_SUM(name, type)                                                   \
    BOTH_ALGORITHMS(name, kernels->of_plain_sum[type]){"ferry_" #name "_dense", \
                                                       &kernels->of_plain_sum[type].dense},

int ferry_coll_load_kernels(int gpu, struct ferry_coll_kernels *kernels)
{
    const struct named_kernel sums[] = {FERRY_EACH_PLAIN_SUM(PLAIN_SUM){NULL, NULL}};
    const struct named_kernel others[] = {{"ferry_barrier_rounds", &kernels->of_kind[FERRY_BARRIER].rounds},
                                          {"ferry_allreduce_fused", &kernels->fused},
                                          {"ferry_allreduce_one_shot_rails", &kernels->one_shot_rails},
                                          {"ferry_send_recv", &kernels->send_recv},
                                          {"ferry_send_recv_crews", &kernels->crews},
                                          {"ferry_send_recv_list", &kernels->list},
                                          FERRY_EACH_REDUCING(OF_KIND) FERRY_EACH_REPLICATING(OF_KIND)
                                              FERRY_EACH_PAIRWISE(PAIRWISE){NULL, NULL}};
    int status = load_all(gpu, ferry_sums_fatbin, sums);
    if (status == FERRY_OK)
        status = load_all(gpu, ferry_collective_fatbin, others);
    if (status == FERRY_OK)
        status = ferry_kernel_load(gpu, ferry_port_ops_fatbin, "ferry_put_signal_wait", &kernels->port_ops);
    return status;
}

#define ON_HOST(name, kind) {"ferry_" #name "_host", &kernels->of_kind[kind].host},
#define SUM_ON_HOST(name, type) {"ferry_" #name "_host", &kernels->of_plain_sum[type].host},

int ferry_coll_load_host_kernels(int gpu, struct ferry_coll_kernels *kernels)
{
    const struct named_kernel sums[] = {FERRY_EACH_PLAIN_SUM(SUM_ON_HOST){NULL, NULL}};
    const struct named_kernel others[] = {FERRY_EACH_REDUCING(ON_HOST) FERRY_EACH_REPLICATING(ON_HOST)
                                              FERRY_EACH_PAIRWISE(ON_HOST){NULL, NULL}};
    const int status = load_all(gpu, ferry_sums_fatbin, sums);
    return status == FERRY_OK ? load_all(gpu, ferry_collective_fatbin, others) : status;
}
