/* Adding a peer from outside the communicator, by the address blob that it has exported. */
#include "base/interface.h"
#include "core/comm/addresses.h"

/* A blob begins with this in every version. */
struct heading {
    char magic[4];
    uint32_t version;
    struct ferry_token checksum; /* of the whole blob, with zeros here */
};

struct blob_content {
    struct heading heading;
    struct ferry_token secret;
    struct ferry_token comm_name;
    struct ferry_peer_info peer_info;
};

static_assert(sizeof(struct blob_content) <= sizeof(ferry_address_blob), "a blob must hold its content");

static const char magic[4] = {'F', 'E', 'R', 'A'};

/* The same on all ranks, and it does not lead back to the key. */
static struct ferry_token name_of(const ferry_comm *comm)
{
    static const char purpose[] = "a communicator's name";
    return ferry_token_mac(comm->key, purpose, sizeof(purpose));
}

static struct ferry_token checksum_of(const ferry_address_blob *blob)
{
    ferry_address_blob covered = *blob;
    memset(covered.bytes + offsetof(struct heading, checksum), 0, sizeof(struct ferry_token));
    return ferry_token_mac((struct ferry_token){{0, 0}}, &covered, sizeof(covered));
}

/* ---- Exporting ---- */

/* Under `adding`. Nothing says on which network an added peer is, so the job's own addresses are not enough.
 */
static int listen_for_added_peers(ferry_comm *comm)
{
    struct ferry_address_list all = comm->peer_infos[comm->rank].network_addresses;
    struct ferry_address_list usable;
    struct ferry_address_list more = {{0}};
    struct ferry_address_list fitting = all;
    int status = ferry_interface_addresses(comm->options.socket_ifname, NULL, &usable);
    for (int index = 0; status == FERRY_OK && index < ferry_address_list_count(&usable); index++) {
        const int before = ferry_address_list_count(&fitting);
        ferry_address_list_add(&fitting, ferry_address_list_at(&usable, index));
        if (ferry_address_list_count(&fitting) > before)
            ferry_address_list_add(&more, ferry_address_list_at(&usable, index));
    }
    const struct ferry_address first = ferry_address_list_at(&fitting, 0);
    if (status == FERRY_OK)
        status = ferry_interface_of(&first, comm->lifecycle->nic, sizeof(comm->lifecycle->nic));
    if (status == FERRY_OK)
        status = ferry_oob_listen(comm->oob, &more);
    for (int index = 0; index < ferry_address_list_count(&more); index++)
        ferry_address_list_add(&all, ferry_address_list_at(&more, index));
    if (status == FERRY_OK)
        comm->lifecycle->exported = all;
    return status;
}

static int describe_self(ferry_comm *comm, struct ferry_peer_info *peer_info)
{
    struct ferry_lifecycle *lifecycle = comm->lifecycle;
    memcpy(peer_info, &comm->peer_infos[comm->rank], sizeof(*peer_info));
    pthread_mutex_lock(&comm->adding);
    int status = ferry_address_list_count(&lifecycle->exported) > 0 ? FERRY_OK : listen_for_added_peers(comm);
    peer_info->network_addresses = lifecycle->exported;
    memcpy(peer_info->info.nic, lifecycle->nic, sizeof(lifecycle->nic));
    pthread_mutex_unlock(&comm->adding);
    return status;
}

int ferry_address_export(ferry_comm *comm, ferry_address_blob *blob)
{
    struct blob_content content;
    memset(&content, 0, sizeof(content));
    int status = blob ? ferry_comm_check_alive(comm) : ferry_fail_null("blob");
    if (status == FERRY_OK)
        status = describe_self(comm, &content.peer_info);
    if (status != FERRY_OK)
        return status;
    memcpy(content.heading.magic, magic, sizeof(magic));
    content.heading.version = FERRY_PROTOCOL_VERSION;
    content.secret = comm->secret;
    content.comm_name = name_of(comm);
    memset(blob, 0, sizeof(*blob));
    memcpy(blob, &content, sizeof(content));
    content.heading.checksum = checksum_of(blob);
    memcpy(blob, &content.heading, sizeof(content.heading));
    return FERRY_OK;
}

/* ---- Adding ---- */

#define IS_TEXT(array) (memchr(array, '\0', sizeof(array)) != NULL)

static bool is_sound(const struct ferry_peer_info *peer_info)
{
    return peer_info->local_address.length <= sizeof(peer_info->local_address.room) &&
           IS_TEXT(peer_info->info.host) && IS_TEXT(peer_info->info.nic) &&
           IS_TEXT(peer_info->info.gpu_uuid) && IS_TEXT(peer_info->locality.gpu_uuid);
}

static int open_blob(const ferry_comm *comm, const ferry_address_blob *blob, struct blob_content *content)
{
    const struct heading *heading = &content->heading;
    memcpy(content, blob, sizeof(*content));
    if (memcmp(heading->magic, magic, sizeof(magic)) == 0 && heading->version != FERRY_PROTOCOL_VERSION)
        return ferry_fail(FERRY_ERR_DENIED,
                          "the blob is for protocol version %u, and this rank speaks version %u",
                          heading->version, FERRY_PROTOCOL_VERSION);
    if (!ferry_token_equal(heading->checksum, checksum_of(blob)) || !is_sound(&content->peer_info))
        return ferry_fail(FERRY_ERR_ARGUMENT, "the blob is damaged, or is not from ferry_address_export()");
    if (ferry_token_equal(content->secret, comm->secret))
        return ferry_fail(FERRY_ERR_ARGUMENT, "the blob is this rank's own; each side adds the other's");
    if (ferry_token_equal(content->comm_name, name_of(comm)))
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "the blob is from rank %d of this communicator, which needs no add",
                          content->peer_info.locality.rank);
    return FERRY_OK;
}

/* Under `adding`, as is the next. */
static int choose_number(const ferry_comm *comm, struct ferry_token secret, int *number)
{
    *number = comm->peer_count;
    for (int peer = *number - 1; peer >= comm->size; peer--) {
        if (comm->peers[peer].added_state == FERRY_ADDED_PEER_VACANT)
            *number = peer;
        else if (ferry_token_equal(comm->peers[peer].secret, secret))
            return ferry_fail(FERRY_ERR_ARGUMENT, "the blob's rank has been added already, as peer %d", peer);
    }
    if (*number - comm->size == FERRY_MAX_ADDED_PEERS)
        return ferry_fail(FERRY_ERR_LIMIT,
                          "a rank has at most %d peers from outside its communicator at once",
                          FERRY_MAX_ADDED_PEERS);
    return FERRY_OK;
}

static int node_of(const ferry_comm *comm, struct ferry_token node)
{
    for (int rank = 0; rank < comm->size; rank++)
        if (ferry_token_equal(comm->peer_infos[rank].locality.node, node))
            return comm->peer_infos[rank].info.node;
    return FERRY_NONE;
}

static void fill_entry(ferry_comm *comm, int peer, const struct blob_content *content)
{
    struct ferry_peer_info *peer_info = &comm->peer_infos[peer];
    struct ferry_peer *peer_state = &comm->peers[peer];
    *peer_info = content->peer_info;
    peer_info->locality.rank = peer;
    peer_info->info.node = node_of(comm, peer_info->locality.node);
    peer_info->info.parent_rank = FERRY_NONE;
    peer_state->secret = content->secret;
    if (peer == comm->peer_count) {
        pthread_mutex_init(&peer_state->setup, NULL);
        comm->peer_count++;
    }
    /* Its requests may come as soon as the control thread knows it. */
    peer_state->added_state = FERRY_ADDED_PEER_PRESENT;
    ferry_oob_add_peer(comm->oob, peer, ferry_addresses_of(comm, peer), content->secret);
}

int ferry_peer_add(ferry_comm *comm, const ferry_address_blob *blob, int *peer)
{
    struct blob_content content;
    int number = 0;
    if (!blob || !peer)
        return ferry_fail_null(blob ? "peer" : "blob");
    *peer = FERRY_NONE;
    int status = ferry_comm_check_alive(comm);
    if (status == FERRY_OK)
        status = open_blob(comm, blob, &content);
    if (status != FERRY_OK)
        return status;
    pthread_mutex_lock(&comm->adding);
    status = choose_number(comm, content.secret, &number);
    if (status == FERRY_OK) {
        fill_entry(comm, number, &content);
        *peer = number;
    }
    pthread_mutex_unlock(&comm->adding);
    return status;
}
