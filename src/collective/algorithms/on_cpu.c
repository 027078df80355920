/* The collectives on the calling thread. kernels.cu runs the same code on a GPU. */
#include "base/float_mode.h"
#include "collective/algorithms/fused.h"
#include "collective/algorithms/one_shot_rails.h"
#include "collective/algorithms/p2p.h"
#include "collective/algorithms/rounds.h"
#include "collective/algorithms/through_host.h"

static const ferry_crew alone = {0, 1};

bool ferry_collective_on_cpu(const struct ferry_coll_args *args, bool is_one_shot)
{
    struct block_shared shared;
    struct block self = block_of(args, &shared, alone, 0, args->kind, args->type);
    const ferry_float_mode mode = ferry_float_mode_reset();
    const bool ok = !is_one_shot ? run_rounds(&self)
                    : args->dev.islands > 1
                        ? run_one_shot_on_rails(&self, &(struct shots_shared){{NULL}, {{0}}})
                        : run_one_shot(&self);
    ferry_float_mode_restore(mode);
    return ok;
}

bool ferry_through_host_on_cpu(const struct ferry_coll_args *args)
{
    struct block_shared shared;
    struct block self = block_of(args, &shared, alone, 0, args->kind, args->type);
    const ferry_float_mode mode = ferry_float_mode_reset();
    const bool ok = run_through_host(&self);
    ferry_float_mode_restore(mode);
    return ok;
}

bool ferry_fused_on_cpu(const struct ferry_fused_args *args)
{
    struct block_shared shared;
    struct block self = block_of(&args->rest, &shared, alone, 0, FERRY_ALLREDUCE, FERRY_U8);
    const ferry_float_mode mode = ferry_float_mode_reset();
    const bool ok = run_fused(&self, args, args->calls);
    ferry_float_mode_restore(mode);
    return ok;
}

bool ferry_exchange_on_cpu(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chans)
{
    return run_exchange(args, chans, alone, 0, 1);
}
