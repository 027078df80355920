/* How a communicator's ranks are connected, as NCCL's teams and properties say it. */
#include <string.h>

#include "device/gpu.h"
#include "nccl/comm.h"

static int common_divisor(int one, int other)
{
    while (other != 0) {
        const int rest = one % other;
        one = other;
        other = rest;
    }
    return one;
}

/* The greatest size that divides every run of consecutive ranks that map each other's memory. */
ncclTeam_t ferry_nccl_lsa_team(ncclComm_t comm)
{
    ferry_coll_info info;
    int size = ferry_coll_query(comm->coll, &info) == FERRY_OK && info.host_islands > 0 ? 1 : comm->size;
    for (int rank = 1; rank < comm->size && size > 1; rank++)
        if (ferry_coll_island(comm->coll, rank) != ferry_coll_island(comm->coll, rank - 1))
            size = common_divisor(size, rank);
    return (ncclTeam_t){size, comm->rank % size, 1};
}

bool ferry_nccl_lsa_has_multicast(ncclComm_t comm)
{
    ferry_coll_info info;
    return ferry_coll_query(comm->coll, &info) == FERRY_OK && info.has_multicast &&
           info.island_size == ferry_nccl_lsa_team(comm).nRanks;
}

/* ---- Teams ---- */

enum team_kind { WORLD, LSA, RAIL };

/* After a failure the team has no ranks. */
static ncclTeam_t team_of(const char *call, ncclComm_t comm, enum team_kind kind)
{
    const int status = ferry_nccl_comm_hold(comm, kind == WORLD ? FERRY_NCCL_STARTED : FERRY_NCCL_CONNECTED);
    if (ferry_nccl_result(call, status) != ncclSuccess)
        return (ncclTeam_t){0, 0, 1};
    ncclTeam_t team = kind == WORLD ? (ncclTeam_t){comm->size, comm->rank, 1} : ferry_nccl_lsa_team(comm);
    if (kind == RAIL)
        team = (ncclTeam_t){comm->size / team.nRanks, comm->rank / team.nRanks, team.nRanks};
    ferry_nccl_comm_release(comm);
    return team;
}

/* The number in `own` of the member `rank` of `team`. */
static int translate(ncclTeam_t own, ncclTeam_t team, int rank)
{
    return own.nRanks > 0 ? own.rank + (rank - team.rank) * team.stride : -1;
}

ncclTeam_t ncclTeamWorld(ncclComm_t comm)
{
    return team_of(__func__, comm, WORLD);
}
NCCL_TWIN(ncclTeamWorld);

ncclTeam_t ncclTeamLsa(ncclComm_t comm)
{
    return team_of(__func__, comm, LSA);
}
NCCL_TWIN(ncclTeamLsa);

ncclTeam_t ncclTeamRail(ncclComm_t comm)
{
    return team_of(__func__, comm, RAIL);
}
NCCL_TWIN(ncclTeamRail);

int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank)
{
    return translate(team_of(__func__, comm, WORLD), team, rank);
}
NCCL_TWIN(ncclTeamRankToWorld);

int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int rank)
{
    return translate(team_of(__func__, comm, LSA), team, rank);
}
NCCL_TWIN(ncclTeamRankToLsa);

/* ---- Properties ---- */

static int nvml_index_of(ncclComm_t comm)
{
    ferry_gpu_info gpu;
    const int index =
        comm->gpu >= 0 && ferry_gpu_query(comm->gpu, &gpu) == FERRY_OK ? ferry_nvml_index(gpu.uuid) : -1;
    return MAX(index, -1);
}

/* The fields of the device API stay zero, which means that it is not supported. */
static void describe(ncclComm_t comm, ncclCommProperties_t *properties)
{
    properties->rank = comm->rank;
    properties->nRanks = comm->size;
    properties->cudaDev = MAX(comm->gpu, -1);
    properties->nvmlDev = nvml_index_of(comm);
    properties->multimemSupport = ferry_nccl_lsa_has_multicast(comm);
    properties->nLsaTeams = comm->size / ferry_nccl_lsa_team(comm).nRanks;
    properties->hostRmaSupport =
        comm->details->signal_limits.contexts > 0 && comm->details->signal_limits.indexes > 0;
    properties->commHash = comm->hash;
}

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *properties)
{
    const size_t head = offsetof(ncclCommProperties_t, rank);
    ncclCommProperties_t known;
    if (!properties)
        return RESULT_OF(ferry_fail_null("props"));
    if (properties->size < head || properties->magic != NCCL_CONFIG_MAGIC)
        return RESULT_OF(ferry_fail_usage("props is not from NCCL_COMM_PROPERTIES_INITIALIZER"));
    const int status = ferry_nccl_comm_hold(comm, FERRY_NCCL_CONNECTED);
    if (status != FERRY_OK)
        return RESULT_OF(status);
    memset(&known, 0, sizeof(known)); /* an older release has a field in the padding */
    describe(comm, &known);
    ferry_nccl_comm_release(comm);
    memcpy((char *)properties + head, (char *)&known + head, MIN(properties->size, sizeof(known)) - head);
    return ncclSuccess;
}
NCCL_TWIN(ncclCommQueryProperties);
