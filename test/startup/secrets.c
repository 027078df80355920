/* Authentication: FERRY_SECRET in every way to start, ids, and the blobs of regions and peers. */
#include <sys/socket.h>

#include "core/state/comm.h"
#include "test/startup/added_peer.h"

static struct port port;
static ferry_id id;
static int (*create)(int rank, ferry_comm **comm);

static int at_address(int rank, ferry_comm **comm)
{
    return ferry_comm_create_address(port.address, "sesame", rank, job_size, NULL, comm);
}

static int with_id(int rank, ferry_comm **comm)
{
    return ferry_comm_create_id(&id, rank, job_size, NULL, comm);
}

static int under_launcher(int rank, ferry_comm **comm)
{
    set_number("RANK", rank);
    set_number("WORLD_SIZE", job_size);
    return ferry_comm_create(NULL, comm);
}

/* Rank 1 has everything but the secret, and tries two wrong ones before the right one. */
static void try_other_secrets_first(int rank)
{
    ferry_comm *comm = NULL;
    if (create == with_id)
        id = job_share_id(rank);
    for (int attempt = 0; rank == 1 && attempt < 2; attempt++) {
        setenv("FERRY_SECRET", attempt == 0 ? "" : "Mellon", 1);
        CHECK_FAILS(create(rank, &comm), FERRY_ERR_DENIED, "another secret");
        CHECK(strstr(ferry_last_error(), "set the same FERRY_SECRET on all ranks"));
    }
    setenv("FERRY_SECRET", "mellon", 1);
    CHECK_OK(create(rank, &comm));
    job_finish(comm, rank);
}

static void run_with(int (*way)(int rank, ferry_comm **comm))
{
    port = port_reserve(AF_INET);
    create = way;
    job_run_processes(3, try_other_secrets_first);
}

TEST(an_address_and_its_secret_are_not_enough_without_ferry_secret)
{
    run_with(at_address);
}

TEST(an_id_is_not_enough_without_ferry_secret)
{
    run_with(with_id);
}

static void try_under_launcher(void)
{
    set_number("TORCHELASTIC_RUN_ID", getpid());
    set_number("LOCAL_WORLD_SIZE", 3);
    run_with(under_launcher);
    set_number("LOCAL_WORLD_SIZE", 1);
    setenv("FERRY_ADDRESS", port_reserve(AF_INET).address, 1);
    run_with(under_launcher);
}

TEST(a_launchers_variables_are_not_enough_without_ferry_secret)
{
    job_use_new_home(try_under_launcher);
}

static void gather_with_other_secrets(int rank)
{
    ferry_comm *comm = NULL;
    for (int attempt = 0; attempt < 2; attempt++) {
        setenv("FERRY_SECRET", rank != 1 ? "mellon" : attempt == 0 ? "" : "Mellon", 1);
        CHECK_FAILS(
            ferry_comm_create_allgather(job_allgather, &rank, rank, job_size, NULL, &comm), FERRY_ERR_DENIED,
            rank == 1 ? "holds another secret than rank 1 (FERRY_SECRET)" : "rank 1 holds another secret");
    }
    setenv("FERRY_SECRET", "mellon", 1);
    job_finish(job_join(rank), rank);
}

TEST(the_callers_allgather_fails_everywhere_if_ferry_secret_differs)
{
    job_run_processes(3, gather_with_other_secrets);
}

static char recorded[4096];
static size_t recorded_bytes;

static int gather_and_record(void *unused, const void *mine, void *all, size_t bytes)
{
    (void)unused;
    CHECK(recorded_bytes + bytes <= sizeof(recorded));
    memcpy(recorded + recorded_bytes, mine, bytes);
    recorded_bytes += bytes;
    memcpy(all, mine, bytes);
    return 0;
}

static bool key_follows_from_the_allgather(const char *secret)
{
    ferry_comm *comm = NULL;
    bool follows = false;
    recorded_bytes = 0;
    setenv("FERRY_SECRET", secret, 1);
    CHECK_OK(ferry_comm_create_allgather(gather_and_record, NULL, 0, 1, NULL, &comm));
    CHECK(!memmem(recorded, recorded_bytes, &comm->key, sizeof(comm->key)));
    for (size_t at = 0; at + sizeof(comm->key) <= recorded_bytes; at++)
        follows |= ferry_token_equal(
            comm->key, ferry_token_mac((struct ferry_token){{0, 0}}, recorded + at, sizeof(comm->key)));
    CHECK_OK(ferry_comm_destroy(comm));
    return follows;
}

TEST(with_ferry_secret_the_key_cannot_be_derived_from_the_allgather)
{
    CHECK(key_follows_from_the_allgather(""));
    CHECK(!key_follows_from_the_allgather("mellon"));
}

/* Communicators of one process, with one FERRY_SECRET, and regions of the same number. */
TEST(a_region_blob_is_good_only_in_its_communicator_and_for_present_peers)
{
    ferry_comm *child = NULL;
    ferry_region *region = NULL;
    ferry_region_blob blob;
    setenv("FERRY_SECRET", "mellon", 1);
    struct side owner = side_create(comm_alone(), false);
    struct side other = side_create(comm_alone(), false);
    CHECK_OK(ferry_region_export(owner.own, &blob));
    CHECK_OK(ferry_comm_split(owner.comm, 0, 0, NULL, &child));
    CHECK_FAILS(ferry_region_import(child, &blob, &region), FERRY_ERR_ARGUMENT, "another communicator");
    CHECK_FAILS(ferry_region_import(other.comm, &blob, &region), FERRY_ERR_ARGUMENT, "another communicator");

    add_peer(owner.comm, address_of(other.comm));
    const int peer = add_peer(other.comm, address_of(owner.comm));
    CHECK_OK(ferry_region_import(other.comm, &blob, &region));
    CHECK_OK(ferry_peer_drop(other.comm, peer));
    CHECK_FAILS(ferry_region_import(other.comm, &blob, &region), FERRY_ERR_ARGUMENT, "another communicator");
    CHECK_OK(ferry_comm_destroy(child));
    side_destroy(&other);
    side_destroy(&owner);
}

TEST(an_id_with_any_bit_of_its_content_changed_is_refused)
{
    ferry_comm *comm = NULL;
    CHECK_OK(ferry_id_create(NULL, &id));
    for (size_t bit = 0; bit < 8 * (sizeof(struct ferry_address) + 2 * sizeof(struct ferry_token)); bit++) {
        ferry_id changed = id;
        changed.bytes[bit / 8] ^= (unsigned char)(1U << bit % 8);
        /* As rank 0, which connects to nobody. */
        CHECK_FAILS(ferry_comm_create_id(&changed, 0, 1, NULL, &comm), FERRY_ERR_ARGUMENT, "damaged");
    }
    CHECK_OK(ferry_comm_create_id(&id, 0, 1, NULL, &comm));
    job_finish(comm, 0);
}
