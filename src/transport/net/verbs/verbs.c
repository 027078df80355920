/* InfiniBand and RoCE, over reliable connections. */
#include "transport/net/verbs/link.h"

static const struct ferry_network network = {
    .accept = ferry_verbs_accept,
    .establish = ferry_verbs_establish,
    .disconnect = ferry_verbs_disconnect,
    .dismiss = ferry_verbs_dismiss,
    .abort_link = ferry_verbs_abort_link,
    .register_memory = ferry_verbs_register_memory,
    .deregister_memory = ferry_verbs_deregister_memory,
    .attach = ferry_verbs_attach,
    .destroy = ferry_verbs_destroy,
};

static bool takes_run(const struct ferry_link *link, const struct ferry_op *leader, bool is_signalled)
{
    (void)link;
    return leader->kind == FERRY_OP_PUT && !is_signalled;
}

const struct ferry_transport ferry_verbs_transport = {
    .name = "verbs",
    .capabilities = FERRY_CAP_ORDERED | FERRY_CAP_GPU_MEMORY | FERRY_CAP_NEAREST_NICS,
    .start = ferry_verbs_start,
    .stop = ferry_verbs_stop,
    .connect = ferry_verbs_connect,
    .network = &network,
    .takes_run = takes_run,
    .submit = ferry_verbs_submit,
    .progress = ferry_verbs_progress,
};
