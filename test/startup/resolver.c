/* Start-up with a name resolver that is slow, silent or late. The test overrides the C library's
 * getaddrinfo(). */
#include <arpa/inet.h>
#include <netdb.h>
#include <stdatomic.h>

#include "test/startup/job.h"

enum { LONGEST_SILENCE_MS = 20000 };

static atomic_bool may_answer;
static atomic_int answers;
static atomic_int denials; /* still to give */

/* Every host is the loopback address. */
__attribute__((visibility("default"))) int getaddrinfo(const char *name, const char *service,
                                                       const struct addrinfo *req, struct addrinfo **pai)
{
    static _Thread_local struct sockaddr_in address;
    static _Thread_local struct addrinfo entry;
    (void)name, (void)service, (void)req;
    for (const uint64_t began = test_now_ms(); !may_answer && test_now_ms() - began < LONGEST_SILENCE_MS;)
        test_sleep_ms(5);
    if (denials > 0)
        return denials-- % 2 ? EAI_NONAME : EAI_AGAIN;
    address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    entry = (struct addrinfo){.ai_family = AF_INET, .ai_addr = (struct sockaddr *)&address};
    *pai = &entry;
    return 0;
}

__attribute__((visibility("default"))) void freeaddrinfo(struct addrinfo *ai)
{
    (void)ai;
    answers++;
}

TEST(a_start_gives_up_on_a_silent_resolver_and_may_be_made_again)
{
    ferry_comm *comm = NULL;
    set_number("FERRY_TIMEOUT_MS", 200);
    CHECK_FAILS(ferry_comm_create_address("node0:1", "s", 0, 1, NULL, &comm), FERRY_ERR_TIMEOUT, "node0");
    may_answer = true;
    while (answers == 0)
        test_sleep_ms(5);
    set_number("FERRY_TIMEOUT_MS", JOB_TIMEOUT_MS);
    CHECK_OK(ferry_comm_create_address("node0:1", "s", 0, 1, NULL, &comm));
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(a_name_that_is_unknown_at_first_is_tried_again)
{
    ferry_comm *comm = NULL;
    may_answer = true;
    denials = 3;
    CHECK_OK(ferry_comm_create_address("node0:1", "s", 0, 1, NULL, &comm));
    CHECK_EQUAL(denials, 0);
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(a_name_that_stays_unknown_is_reported_at_the_deadline)
{
    ferry_comm *comm = NULL;
    may_answer = true;
    denials = 1000;
    set_number("FERRY_TIMEOUT_MS", 600);
    set_number("RANK", 1);
    set_number("WORLD_SIZE", 2);
    set_number("MASTER_PORT", 29500);
    setenv("MASTER_ADDR", "node0", 1);
    const uint64_t began = test_now_ms();
    CHECK_FAILS(ferry_comm_create(NULL, &comm), FERRY_ERR_ARGUMENT, "cannot resolve the host \"node0\"");
    CHECK(test_now_ms() - began >= 400 && strstr(ferry_last_error(), "FERRY_ADDRESS overrides"));
}
