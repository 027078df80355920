/* The addresses of a window: this rank's own, its peers' as mapped here, and the multicast address. */
#include <inttypes.h>

#include "nccl/comm.h"

enum target { OWN, WORLD_RANK, LSA_RANK, MULTICAST };

static int check_offset(const struct ferry_nccl_buffer *window, int rank, size_t offset)
{
    if (offset >= window->parts[rank].bytes)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "offset is %zu, but the window of rank %d has %" PRIu64 " bytes", offset, rank,
                          window->parts[rank].bytes);
    return FERRY_OK;
}

static int map(struct ferry_nccl_buffer *window, int peer, char **base)
{
    ferry_view view;
    *base = window->parts[peer].mapped;
    if (*base)
        return FERRY_OK;
    const int status = ferry_region_map(window->region, peer, FERRY_SIDE_AUTO, &view);
    if (status != FERRY_OK)
        return status;
    /* Another thread may have mapped it meanwhile. */
    if (!atomic_compare_exchange_strong(&window->parts[peer].mapped, base, view.base))
        return ferry_region_unmap(window->region, peer);
    *base = view.base;
    return FERRY_OK;
}

/* As in NCCL, a rank that loads and stores do not reach has no address, and that is no error. */
static int find_peer(ncclComm_t comm, struct ferry_nccl_buffer *window, int peer, char **base)
{
    const int lsa_size = ferry_nccl_lsa_team(comm).nRanks;
    *base = peer == comm->rank ? window->base : NULL;
    if (peer == comm->rank || peer / lsa_size != comm->rank / lsa_size)
        return FERRY_OK;
    const int status = map(window, peer, base);
    if (status != FERRY_ERR_UNSUPPORTED)
        return status;
    ferry_log(FERRY_LOG_INFO, "the window of rank %d has no address here: %s", peer, ferry_last_error());
    return FERRY_OK;
}

static char *multicast_of(ncclComm_t comm, const struct ferry_nccl_buffer *window)
{
    ferry_team_info team;
    const bool has_team = window->team && ferry_team_query(window->team, &team) == FERRY_OK;
    return has_team && ferry_nccl_lsa_has_multicast(comm) ? team.multicast : NULL;
}

static int to_world_rank(ncclComm_t comm, enum target target, int *rank)
{
    if (target == WORLD_RANK)
        return ferry_nccl_check_rank(comm, "peer", *rank);
    const ncclTeam_t lsa = ferry_nccl_lsa_team(comm);
    if (target == LSA_RANK && (*rank < 0 || *rank >= lsa.nRanks))
        return ferry_fail(FERRY_ERR_ARGUMENT, "lsaRank is %d; allowed: 0 to %d", *rank, lsa.nRanks - 1);
    *rank = target == LSA_RANK ? comm->rank - lsa.rank + *rank : comm->rank;
    return FERRY_OK;
}

static int find_in_window(ncclComm_t comm, struct ferry_nccl_buffer *window, enum target target, int rank,
                          size_t offset, void **pointer)
{
    char *base = NULL;
    int status = to_world_rank(comm, target, &rank);
    if (status == FERRY_OK)
        status = check_offset(window, rank, offset);
    if (status == FERRY_OK && target == MULTICAST)
        base = multicast_of(comm, window);
    else if (status == FERRY_OK)
        status = find_peer(comm, window, rank, &base);
    if (status == FERRY_OK && target == LSA_RANK && !base)
        return ferry_fail_usage("the window of rank %d cannot be mapped; allocate it with ncclMemAlloc",
                                rank);
    *pointer = status == FERRY_OK && base ? base + offset : NULL;
    return status;
}

/* Only the call for this rank's own address names the communicator. */
static int find(ncclComm_t comm, ncclWindow_t handle, enum target target, int rank, size_t offset,
                void **pointer)
{
    struct ferry_nccl_buffer *window = NULL;
    if (!pointer || !handle)
        return ferry_fail_null(pointer ? "the window" : "the place for the pointer");
    *pointer = NULL;
    if (target != OWN && !(comm = ferry_nccl_comm_of_buffer(handle)))
        return ferry_fail(FERRY_ERR_ARGUMENT, "the handle is no window, or was deregistered before");
    int status = ferry_nccl_comm_hold(comm, target == OWN ? FERRY_NCCL_CONNECTED : FERRY_NCCL_READY);
    if (status != FERRY_OK)
        return status;
    status = ferry_nccl_window_take(comm, handle, &window);
    if (status == FERRY_OK) {
        status = find_in_window(comm, window, target, rank, offset, pointer);
        window->users--;
    }
    ferry_nccl_comm_release(comm);
    return status;
}

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t win, void **pointer)
{
    return RESULT_OF(find(comm, win, OWN, 0, 0, pointer));
}
NCCL_TWIN(ncclWinGetUserPtr);

ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t win, size_t offset, int peer, void **pointer)
{
    return RESULT_OF(find(NULL, win, WORLD_RANK, peer, offset, pointer));
}
NCCL_TWIN(ncclGetPeerDevicePointer);

ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t win, size_t offset, int lsa_rank, void **pointer)
{
    return RESULT_OF(find(NULL, win, LSA_RANK, lsa_rank, offset, pointer));
}
NCCL_TWIN(ncclGetLsaDevicePointer);

ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t win, size_t offset, void **pointer)
{
    return RESULT_OF(find(NULL, win, MULTICAST, 0, offset, pointer));
}
NCCL_TWIN(ncclGetLsaMultimemDevicePointer);
