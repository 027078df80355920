/* The collective calls: each is planned, compared if that is asked for, and launched. */
#include "base/range.h"
#include "base/sized.h"
#include "collective/coll.h"

static const struct ferry_kernel *kernel_for(const ferry_coll *coll, const struct ferry_coll_args *args,
                                             bool is_one_shot)
{
    const struct ferry_kind_kernels *kernels = ferry_is_plain_sum(args)
                                                   ? &coll->kernels.of_plain_sum[args->type]
                                                   : &coll->kernels.of_kind[args->kind];
    if (is_one_shot && args->dev.islands > 1)
        return coll->kernels.one_shot_rails;
    return is_one_shot ? kernels->one_shot : kernels->rounds;
}

/* A rank with team buffers must see the headers first, since the call is direct if all have them. */
static bool has_dense_kernel(const struct ferry_coll_args *args)
{
    return args->sums_densely && args->placement == 0 &&
           ((uintptr_t)args->input | (uintptr_t)args->output) % sizeof(ferry_vector) == 0;
}

static int launch_through_host(ferry_coll *coll, struct ferry_plan *plan, ferry_cuda_stream stream)
{
    const struct ferry_kind_kernels *kernels = plan->by_host_packets
                                                   ? &coll->kernels.of_plain_sum[plan->args.type]
                                                   : &coll->kernels.of_kind[plan->args.kind];
    if (ferry_coll_is_on_gpu(coll))
        return ferry_ordered_launch(coll, kernels->host, plan->blocks, plan->threads, stream,
                                    &plan->args.dev);
    return ferry_through_host_on_cpu(&plan->args) ? FERRY_OK : ferry_coll_status(coll);
}

static int launch(ferry_coll *coll, struct ferry_plan *plan, ferry_cuda_stream stream)
{
    if (plan->goes_through_host)
        return launch_through_host(coll, plan, stream);
    const bool is_one_shot = plan->algorithm == FERRY_ALGORITHM_ONE_SHOT;
    const bool takes_rounds = (!is_one_shot && plan->args.bytes > 0) || coll->dev.islands > 1;
    const int status = takes_rounds ? ferry_island_take_scratch_bufs(coll) : FERRY_OK;
    if (status != FERRY_OK)
        return status;
    if (has_dense_kernel(&plan->args))
        return ferry_ordered_launch(coll, coll->kernels.of_plain_sum[plan->args.type].dense, plan->blocks,
                                    FERRY_DENSE_THREADS, stream, &plan->args.dev);
    if (ferry_coll_is_on_gpu(coll))
        return ferry_ordered_launch(coll, kernel_for(coll, &plan->args, is_one_shot), plan->blocks,
                                    plan->threads, stream, &plan->args.dev);
    return ferry_collective_on_cpu(&plan->args, is_one_shot) ? FERRY_OK : ferry_coll_status(coll);
}

/* A reduce-scatter as a reduce to each rank, or an allgather as a broadcast from each. The bits are the same.
 */
static int launch_by_roots(ferry_coll *coll, const ferry_collective *call, ferry_cuda_stream stream)
{
    const size_t bytes = call->count * ferry_datatype_bytes(call->type);
    const bool reduces = call->kind == FERRY_REDUCE_SCATTER;
    ferry_collective part = *call;
    struct ferry_plan plan;
    int status = FERRY_OK;
    part.kind = reduces ? FERRY_REDUCE : FERRY_BROADCAST;
    for (part.root = 0; part.root < (int)coll->dev.size && status == FERRY_OK; part.root++) {
        if (reduces)
            part.input = (const char *)call->input + (size_t)part.root * bytes;
        else
            part.output = (char *)call->output + (size_t)part.root * bytes;
        status = ferry_plan_make(coll, &part, &plan);
        if (status == FERRY_OK)
            status = launch(coll, &plan, stream);
    }
    return status;
}

static int pin_buffers(ferry_coll *coll, const struct ferry_plan *plan, struct ferry_pins *pins,
                       ferry_cuda_stream stream)
{
    int status = ferry_pins_take(coll, pins, plan->input.data, plan->input.bytes, stream);
    if (status == FERRY_OK)
        status = ferry_pins_take(coll, pins, plan->output.data, plan->output.bytes, stream);
    if (status == FERRY_OK && plan->args.factor_at)
        status =
            ferry_pins_take(coll, pins, plan->args.factor_at, ferry_datatype_bytes(plan->args.type), stream);
    return status;
}

static int run(ferry_coll *coll, const ferry_collective *call, ferry_cuda_stream stream)
{
    struct ferry_plan plan;
    struct ferry_pins pins = {NULL, 0};
    int status = ferry_coll_check_caller(coll);
    if (status != FERRY_OK)
        return status;
    FERRY_RANGE(coll->comm, ferry_collective_name(call->kind));
    status = ferry_coll_check(coll);
    if (status == FERRY_OK)
        status = ferry_plan_make(coll, call, &plan);
    if (status == FERRY_OK)
        status = pin_buffers(coll, &plan, &pins, stream);
    if (coll->options.check_calls && status != FERRY_OK)
        ferry_coll_compare(coll, status, (struct ferry_signature){0, 0});
    else if (coll->options.check_calls)
        status = ferry_coll_compare(coll, status, plan.args.signature);
    if (status == FERRY_OK)
        status = ferry_coll_launched(coll, launch(coll, &plan, stream));
    if (status == FERRY_OK && plan.copies_by_p2p)
        status = ferry_coll_launched(coll, ferry_copy_by_p2p(coll, call, stream));
    if (status == FERRY_OK && plan.goes_by_roots)
        status = ferry_coll_launched(coll, launch_by_roots(coll, call, stream));
    return ferry_pins_release(coll, &pins, stream, status);
}

int ferry_coll_run_sized(ferry_coll *coll, const ferry_collective *call, size_t size,
                         ferry_cuda_stream stream)
{
    ferry_collective full;
    if (!call)
        return ferry_fail_null("call");
    ferry_copy_sized(&full, sizeof(full), call, size);
    return run(coll, &full, stream);
}

int ferry_coll_explain_sized(ferry_coll *coll, const ferry_collective *call, size_t call_size,
                             ferry_coll_plan *plan, size_t plan_size)
{
    ferry_collective full;
    struct ferry_plan made;
    if (!coll || !call || !plan)
        return ferry_fail_null(!coll ? "coll" : call ? "plan" : "call");
    ferry_copy_sized(&full, sizeof(full), call, call_size);
    int status = ferry_plan_make(coll, &full, &made);
    const ferry_coll_plan shown = {made.algorithm, (int)made.blocks, made.args.placement != 0};
    if (status == FERRY_OK)
        ferry_copy_sized(plan, plan_size, &shown, sizeof(shown));
    return status;
}

#define CALL(...) \
    (&(const ferry_collective){.input = input, .output = output, .count = count, .type = type, __VA_ARGS__})

int ferry_coll_allreduce(ferry_coll *coll, const void *input, void *output, size_t count,
                         enum ferry_datatype type, enum ferry_reduction reduction, ferry_cuda_stream stream)
{
    return run(coll, CALL(.kind = FERRY_ALLREDUCE, .reduction = reduction), stream);
}

int ferry_coll_reduce(ferry_coll *coll, const void *input, void *output, size_t count,
                      enum ferry_datatype type, enum ferry_reduction reduction, int root,
                      ferry_cuda_stream stream)
{
    return run(coll, CALL(.kind = FERRY_REDUCE, .reduction = reduction, .root = root), stream);
}

int ferry_coll_reduce_scatter(ferry_coll *coll, const void *input, void *output, size_t count,
                              enum ferry_datatype type, enum ferry_reduction reduction,
                              ferry_cuda_stream stream)
{
    return run(coll, CALL(.kind = FERRY_REDUCE_SCATTER, .reduction = reduction), stream);
}

int ferry_coll_broadcast(ferry_coll *coll, const void *input, void *output, size_t count,
                         enum ferry_datatype type, int root, ferry_cuda_stream stream)
{
    return run(coll, CALL(.kind = FERRY_BROADCAST, .root = root), stream);
}

int ferry_coll_allgather(ferry_coll *coll, const void *input, void *output, size_t count,
                         enum ferry_datatype type, ferry_cuda_stream stream)
{
    return run(coll, CALL(.kind = FERRY_ALLGATHER), stream);
}

int ferry_coll_alltoall(ferry_coll *coll, const void *input, void *output, size_t count,
                        enum ferry_datatype type, ferry_cuda_stream stream)
{
    return run(coll, CALL(.kind = FERRY_ALLTOALL), stream);
}

int ferry_coll_gather(ferry_coll *coll, const void *input, void *output, size_t count,
                      enum ferry_datatype type, int root, ferry_cuda_stream stream)
{
    return run(coll, CALL(.kind = FERRY_GATHER, .root = root), stream);
}

int ferry_coll_scatter(ferry_coll *coll, const void *input, void *output, size_t count,
                       enum ferry_datatype type, int root, ferry_cuda_stream stream)
{
    return run(coll, CALL(.kind = FERRY_SCATTER, .root = root), stream);
}

int ferry_coll_barrier(ferry_coll *coll, ferry_cuda_stream stream)
{
    return run(coll, &(const ferry_collective){.kind = FERRY_BARRIER}, stream);
}
