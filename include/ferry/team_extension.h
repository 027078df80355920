/*
 * Teams whose buffers are followed by an extension: memory that takes only addresses on a GPU until a member
 * needs it. The collectives keep most of their scratch memory there. docs/teams.md has the details.
 */
#ifndef FERRY_TEAM_EXTENSION_H
#define FERRY_TEAM_EXTENSION_H

#include "team.h"

#ifdef __cplusplus
extern "C" {
#endif

/*
 * As ferry_team_create(), with an extension of at least `extension_bytes` behind each buffer. The extension
 * is not zeroed. Only loads and stores reach it: triggers and the calls of <ferry/multicast.h> do not.
 * Errors: the team creation errors; FERRY_ERR_ARGUMENT if the options have a `pointer`, or `extension_bytes`
 * is over 64 TiB; FERRY_ERR_MISMATCH if members disagree on `extension_bytes`.
 */
int ferry_team_create_extensible_sized(ferry_comm *comm, size_t bytes, size_t extension_bytes,
                                       const ferry_team_options *options, size_t size, ferry_team **team);
#define ferry_team_create_extensible(comm, bytes, extension_bytes, options, team)                         \
    ferry_team_create_extensible_sized(comm, bytes, extension_bytes, options, sizeof(ferry_team_options), \
                                       team)

/*
 * The same in shared host memory, which is pinned if the side is the kernel. GPUs of one node can map such a
 * team without peer access. Its extension has its memory from the start, and `extension_bytes` may be 0.
 * Errors: the team creation errors; FERRY_ERR_ARGUMENT if the options have a `pointer`, or `extension_bytes`
 * is over 64 TiB; FERRY_ERR_MISMATCH if members disagree on `extension_bytes`, or one makes its team on a
 * GPU.
 */
int ferry_team_create_on_host_sized(ferry_comm *comm, size_t bytes, size_t extension_bytes,
                                    const ferry_team_options *options, size_t size, ferry_team **team);
#define ferry_team_create_on_host(comm, bytes, extension_bytes, options, team) \
    ferry_team_create_on_host_sized(comm, bytes, extension_bytes, options, sizeof(ferry_team_options), team)

/* Where an extension lies, from the start of any member's buffer and of the multicast address. */
typedef struct ferry_extension {
    uint64_t offset, bytes;
} ferry_extension;

/* Returns the place of the team's extension, or zeros if it has none. */
ferry_extension ferry_team_extension(const ferry_team *team);

/*
 * Gives every member's extension its memory, and maps them all on this rank. It does nothing the second time.
 *
 * The call is not collective: Ferry's thread on another member allocates that member's part if it has none
 * yet. It queues no work on the GPU, so it may be called while a stream is capturing. Use an extension's
 * multicast address only once all members have made the call. After a failure it can be made again.
 * Errors: the communicator errors; the peer errors; FERRY_ERR_MEMORY or FERRY_ERR_CUDA if the driver fails on
 * a member.
 */
int ferry_team_extend(ferry_team *team);

#ifdef __cplusplus
}
#endif

#endif
