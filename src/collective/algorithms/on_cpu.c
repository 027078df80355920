/* The collectives on the calling thread. kernels.cu runs the same code on a GPU. */
#include "base/float_mode.h"
#include "collective/algorithms/one_shot.h"
#include "collective/algorithms/p2p.h"
#include "collective/algorithms/rounds.h"

static const ferry_crew alone = {0, 1};

bool ferry_collective_on_cpu(const struct ferry_coll_args *args, bool is_one_shot)
{
    struct block_shared shared;
    struct block self = block_of(args, &shared, alone, 0, ANY_CALL);
    const ferry_float_mode mode = ferry_float_mode_reset();
    const bool ok = is_one_shot ? run_one_shot(&self) : run_rounds(&self);
    ferry_float_mode_restore(mode);
    return ok;
}

bool ferry_exchange_on_cpu(const struct ferry_exchange_args *args)
{
    struct p2p_channel chans[FERRY_TRANSFERS_AT_ONCE];
    return run_exchange(args, chans, alone, 0, 1);
}
