/* A call with a bad argument names it in the error, and leaves the communicator usable. */
#include <sys/socket.h>

#include "test/startup/job.h"

#define CHECK_REFUSED(call, words) CHECK_FAILS(call, FERRY_ERR_ARGUMENT, words)

static int fail_to_gather(void *context, const void *mine, void *all, size_t bytes)
{
    (void)context, (void)mine, (void)all, (void)bytes;
    return 42;
}

static int gather_only_mine(void *context, const void *mine, void *all, size_t bytes)
{
    (void)context;
    memcpy(all, mine, bytes);
    memcpy((char *)all + bytes, mine, bytes);
    return 0;
}

TEST(creation_refuses_null)
{
    const struct port port = port_reserve(AF_INET);
    const ferry_id id = {{0}};
    ferry_comm *comm = NULL;
    CHECK_REFUSED(ferry_comm_create(NULL, NULL), "comm");
    CHECK_REFUSED(ferry_comm_create_allgather(fail_to_gather, NULL, 0, 1, NULL, NULL), "comm");
    CHECK_REFUSED(ferry_comm_create_allgather(NULL, NULL, 0, 1, NULL, &comm), "allgather");
    CHECK_REFUSED(ferry_comm_create_address(port.address, "s", 0, 1, NULL, NULL), "comm");
    CHECK_REFUSED(ferry_comm_create_address(NULL, "s", 0, 1, NULL, &comm), "address");
    CHECK_REFUSED(ferry_comm_create_address(port.address, NULL, 0, 1, NULL, &comm), "secret");
    CHECK_REFUSED(ferry_comm_create_address(port.address, "", 0, 1, NULL, &comm), "secret is empty");
    CHECK_REFUSED(ferry_comm_create_id(&id, 0, 1, NULL, NULL), "comm");
    CHECK_REFUSED(ferry_comm_create_id(NULL, 0, 1, NULL, &comm), "id");
    CHECK_REFUSED(ferry_id_create(NULL, NULL), "id");
    CHECK_REFUSED(ferry_options_init(NULL), "options");
}

TEST(creation_refuses_a_rank_or_size_out_of_range)
{
    static const struct {
        int rank, size;
        const char *message;
    } cases[] = {{-1, 2, "rank is -1; allowed: 0 to 1"},
                 {2, 2, "rank is 2; allowed: 0 to 1"},
                 {0, 0, "size is 0; allowed: 1 to 16384"},
                 {0, 16385, "size is 16385; allowed: 1 to 16384"}};
    const struct port port = port_reserve(AF_INET);
    ferry_id id;
    CHECK_OK(ferry_id_create(NULL, &id));
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const int rank = cases[i].rank, size = cases[i].size;
        ferry_comm *comm = (ferry_comm *)&id;
        CHECK_REFUSED(ferry_comm_create_allgather(fail_to_gather, NULL, rank, size, NULL, &comm),
                      cases[i].message);
        CHECK(!comm);
        CHECK_REFUSED(ferry_comm_create_address(port.address, "s", rank, size, NULL, &comm),
                      cases[i].message);
        CHECK_REFUSED(ferry_comm_create_id(&id, rank, size, NULL, &comm), cases[i].message);
    }
}

TEST(a_malformed_address_is_refused_with_the_expected_form)
{
    static const char *const addresses[] = {"",      "127.0.0.1",   "127.0.0.1:",      ":80",
                                            "[::1]", "127.0.0.1:0", "127.0.0.1:65536", "127.0.0.1:http"};
    ferry_comm *comm = NULL;
    for (size_t i = 0; i < COUNT_OF(addresses); i++)
        CHECK_REFUSED(ferry_comm_create_address(addresses[i], "s", 0, 1, NULL, &comm),
                      "host:port or [ipv6]:port");
}

TEST(an_id_must_be_intact_and_unused)
{
    ferry_id id = {{0}};
    ferry_comm *comm = NULL;
    CHECK_REFUSED(ferry_comm_create_id(&id, 0, 1, NULL, &comm), "damaged");
    CHECK_OK(ferry_id_create(NULL, &id));
    ferry_id damaged = id;
    damaged.bytes[6] ^= 1;
    CHECK_REFUSED(ferry_comm_create_id(&damaged, 0, 1, NULL, &comm), "damaged");
    CHECK_OK(ferry_comm_create_id(&id, 0, 1, NULL, &comm));
    CHECK_OK(ferry_comm_destroy(comm));
    CHECK_REFUSED(ferry_comm_create_id(&id, 0, 1, NULL, &comm), "has not used yet");
}

TEST(a_faulty_allgather_is_reported)
{
    ferry_comm *comm = NULL;
    CHECK_FAILS(ferry_comm_create_allgather(fail_to_gather, NULL, 0, 2, NULL, &comm), FERRY_ERR_SYSTEM,
                "allgather returned 42");
    CHECK_REFUSED(ferry_comm_create_allgather(gather_only_mine, NULL, 0, 2, NULL, &comm),
                  "put rank 0 in the place of rank 1");
}

TEST(calls_refuse_a_null_communicator)
{
    ferry_rank_info info;
    ferry_counters counters;
    CHECK_REFUSED(ferry_comm_rank(NULL), "comm");
    CHECK_REFUSED(ferry_comm_size(NULL), "comm");
    CHECK_REFUSED(ferry_comm_abort(NULL), "comm");
    CHECK_REFUSED(ferry_rank_query(NULL, 0, &info), "comm");
    CHECK_REFUSED(ferry_transport_status(NULL, "shm"), "comm");
    CHECK_REFUSED(ferry_bind_thread(NULL), "comm");
    CHECK_REFUSED(ferry_barrier(NULL), "comm");
    CHECK_REFUSED(ferry_allgather(NULL, NULL, NULL, 0), "comm");
    CHECK_REFUSED(ferry_send(NULL, 0, 0, NULL, 0), "comm");
    CHECK_REFUSED(ferry_recv(NULL, 0, 0, NULL, 0, NULL), "comm");
    CHECK_REFUSED(ferry_proxy_start(NULL), "comm");
    CHECK_REFUSED(ferry_proxy_stop(NULL), "comm");
    CHECK_REFUSED(ferry_counters_query(NULL, &counters), "comm");
    CHECK_OK(ferry_comm_destroy(NULL));
}

TEST(a_communicator_survives_wrong_arguments)
{
    ferry_comm *comm = NULL;
    ferry_rank_info info;
    ferry_setting_info setting;
    char byte = 0;
    CHECK_OK(ferry_comm_create(NULL, &comm));
    for (int peer = -1; peer <= 1; peer += 2) {
        CHECK_REFUSED(ferry_rank_query(comm, peer, &info), "allowed: 0 to 0");
        CHECK_REFUSED(ferry_send(comm, peer, 0, &byte, 1), "allowed: 0 to 0");
        CHECK_REFUSED(ferry_recv(comm, peer, 0, &byte, 1, NULL), "allowed: 0 to 0");
    }
    CHECK_REFUSED(ferry_rank_query(comm, 0, NULL), "info");
    CHECK_REFUSED(ferry_send(comm, 0, 0, NULL, 1), "data");
    CHECK_REFUSED(ferry_recv(comm, 0, 0, NULL, 1, NULL), "data");
    CHECK_REFUSED(ferry_allgather(comm, &byte, NULL, 1), "all");
    CHECK_REFUSED(ferry_transport_status(comm, NULL), "name");
    CHECK_REFUSED(ferry_transport_status(comm, "pigeon"), "shm");
    CHECK_REFUSED(ferry_setting_query(NULL, ferry_setting_count(), &setting), "index");
    CHECK_FAILS(ferry_send(comm, 0, 0, &byte, ((size_t)1 << 30) + 1), FERRY_ERR_LIMIT, "1 GiB");
    CHECK_FAILS(ferry_allgather(comm, &byte, &byte, SIZE_MAX), FERRY_ERR_LIMIT, "1 GiB");
    job_finish(comm, 0);
}
