/* Settings from the environment, from ferry_options_set() and from the fields of ferry_options. */
#include "test/startup/job.h"

static ferry_options initial(void)
{
    ferry_options options;
    CHECK_OK(ferry_options_init(&options));
    return options;
}

static ferry_options with(const char *name, const char *value)
{
    ferry_options options = initial();
    CHECK_OK(ferry_options_set(&options, name, value));
    return options;
}

static ferry_setting_info look_up(const ferry_options *options, const char *name)
{
    ferry_setting_info info;
    for (int index = 0;; index++) {
        CHECK_OK(ferry_setting_query(options, index, &info));
        if (strcmp(info.name, name) == 0)
            return info;
    }
}

static void check_refused(const ferry_options *options, const char *words)
{
    ferry_comm *comm = NULL;
    CHECK_FAILS(ferry_comm_create(options, &comm), FERRY_ERR_ARGUMENT, words);
}

TEST(an_unset_or_empty_variable_gives_the_default)
{
    clearenv();
    setenv("FERRY_FIFO_SIZE", "", 1);
    for (int index = 0; index < ferry_setting_count(); index++) {
        ferry_setting_info info;
        CHECK_OK(ferry_setting_query(NULL, index, &info));
        CHECK(strcmp(info.value, info.default_value) == 0 && info.help[0] && info.allowed[0]);
    }
    CHECK_EQUAL(initial().timeout_ms, 600000);
}

TEST(the_struct_overrides_the_environment)
{
    setenv("FERRY_FIFO_SIZE", "64", 1);
    ferry_options options = initial();
    CHECK_EQUAL(options.fifo_size, 64);
    options.fifo_size = 128;
    CHECK(strcmp(look_up(&options, "FERRY_FIFO_SIZE").value, "128") == 0);
}

TEST(letter_case_does_not_matter)
{
    CHECK_EQUAL(with("FERRY_LOG", "Debug").log, FERRY_LOG_DEBUG);
    CHECK_EQUAL(with("ferry_gpu", "AUTO").gpu, FERRY_AUTO);
    CHECK_EQUAL(with("FERRY_TIMEOUT_MS", "Never").timeout_ms, FERRY_NONE);
    CHECK_EQUAL(with("FERRY_PROXY_AUTOSTART", "oFF").proxy_autostart, 0);
    const ferry_options options = with("FERRY_TRANSPORT", "SHM");
    ferry_comm *comm = NULL;
    CHECK_OK(ferry_comm_create(&options, &comm));
    job_finish(comm, 0);
}

TEST(sizes_have_several_spellings)
{
    static const char *const spellings[] = {"4096", "4k", "4K", "4KiB", "4KB", "4kib", "4096B", " 4 k\r\n"};
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        CHECK_EQUAL(with("FERRY_FIFO_SIZE", spellings[i]).fifo_size, 4096);
        setenv("FERRY_FIFO_SIZE", spellings[i], 1);
        CHECK_EQUAL(initial().fifo_size, 4096);
        unsetenv("FERRY_FIFO_SIZE");
    }
    CHECK_EQUAL(with("FERRY_FIFO_SIZE", "1M").fifo_size, 1 << 20);
    CHECK_EQUAL(with("FERRY_COUNTER_START", "18446744073709551615").counter_start, UINT64_MAX);
}

TEST(the_error_for_a_bad_value_says_what_is_allowed)
{
    static const struct {
        const char *name, *allowed, *values[8];
    } cases[] = {
        {"FERRY_FIFO_SIZE",
         "a power of two from 2 to 1048576",
         {"1", "3", "2M", "-4", "4x", "k", "16777216T"}},
        {"FERRY_TIMEOUT_MS", "1 to 1000000000, never", {"0", "10m", "1.5", "1000000001"}},
        {"FERRY_GPU", "0 to 1023, auto, none", {"-1", "1024", "cuda:0"}},
        {"FERRY_LOG", "error, warn, info, debug", {"2", "verbose"}},
        {"FERRY_COUNTER_START", "0 to 18446744073709551615", {"18446744073709551616"}},
        {"FERRY_TRANSPORT", "up to 31 characters", {"0123456789abcdef0123456789abcdef"}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        for (const char *const *value = cases[i].values; *value; value++) {
            char message[200];
            const ferry_options before = initial();
            ferry_options options = before;
            snprintf(message, sizeof(message), "%s cannot be \"%s\"; allowed: %s", cases[i].name, *value,
                     cases[i].allowed);
            CHECK_FAILS(ferry_options_set(&options, cases[i].name, *value), FERRY_ERR_ARGUMENT, message);
            CHECK(memcmp(&options, &before, sizeof(options)) == 0);
            setenv(cases[i].name, *value, 1);
            CHECK_FAILS(ferry_options_init(&options), FERRY_ERR_ARGUMENT, message);
            check_refused(NULL, message);
            setenv(cases[i].name, look_up(&before, cases[i].name).value, 1);
        }
}

TEST(a_value_that_this_machine_lacks_is_named)
{
    ferry_id id;
    ferry_options options = with("FERRY_TRANSPORT", "pigeon");
    check_refused(&options, "FERRY_TRANSPORT cannot be pigeon");
    check_refused(&options, "shm");
    options = with("FERRY_NUMA_NODE", "1023");
    check_refused(&options, "FERRY_NUMA_NODE is 1023");
    options = with("FERRY_SOCKET_IFNAME", "nowhere");
    CHECK_FAILS(ferry_id_create(&options, &id), FERRY_ERR_ARGUMENT,
                "FERRY_SOCKET_IFNAME \"nowhere\" matches no");
}

TEST(the_interfaces_are_a_filter)
{
    static const char *const passing[] = {"nowhere,lo", "=lo", "=nowhere, lo"};
    ferry_id id;
    for (size_t i = 0; i < COUNT_OF(passing); i++) {
        const ferry_options options = with("FERRY_SOCKET_IFNAME", passing[i]);
        CHECK_OK(ferry_id_create(&options, &id));
        CHECK_OK(ferry_id_abort(&id));
    }
    static const char *const failing[] = {"=l", "^*", ","};
    for (size_t i = 0; i < COUNT_OF(failing); i++) {
        const ferry_options options = with("FERRY_SOCKET_IFNAME", failing[i]);
        CHECK_FAILS(ferry_id_create(&options, &id), FERRY_ERR_ARGUMENT, "matches no interface");
    }
}

TEST(the_warning_for_a_misspelt_name_suggests_the_nearest)
{
    unsetenv("FERRY_LOG");
    setenv("FERRY_FIFO_SZIE", "4", 1);
    setenv("FERRY_TIMEOUT", "4", 1);
    capture_begin(STDERR_FILENO);
    initial();
    ferry_options options = initial();
    const char *log = capture_end();
    CHECK(strstr(log, "FERRY_FIFO_SZIE is not a setting and is ignored; the nearest is FERRY_FIFO_SIZE"));
    CHECK(strstr(log, "FERRY_TIMEOUT is not a setting and is ignored; the nearest is FERRY_TIMEOUT_MS"));
    CHECK_EQUAL(occurrences(log, "\n"), 2);
    CHECK_FAILS(ferry_options_set(&options, "FERRY_SPIN", "1"), FERRY_ERR_ARGUMENT,
                "nearest is FERRY_SPIN_US");
}

TEST(fields_are_checked_like_variables)
{
    ferry_options options = initial();
    options.fifo_size = 100;
    check_refused(&options, "FERRY_FIFO_SIZE cannot be \"100\"; allowed: a power of two");
    options = initial();
    options.timeout_ms = -7;
    check_refused(&options, "FERRY_TIMEOUT_MS cannot be \"-7\"");
    options = initial();
    options.log = 9;
    check_refused(&options, "FERRY_LOG cannot be \"9\"");
    options = initial();
    memset(options.transport, 'x', sizeof(options.transport));
    check_refused(&options, "allowed: up to 31 characters");
}

TEST(uninitialised_options_are_refused)
{
    for (int fill = 0; fill <= 0xff; fill += 0xff) {
        ferry_options options;
        memset(&options, fill, sizeof(options));
        check_refused(&options, "ferry_options_init()");
        CHECK_FAILS(ferry_options_set(&options, "FERRY_LOG", "info"), FERRY_ERR_ARGUMENT,
                    "ferry_options_init()");
    }
}

TEST(an_older_struct_gets_the_rest_from_the_environment)
{
    const size_t old_size = offsetof(ferry_options, spin_us);
    ferry_options options;
    ferry_comm *comm = NULL;
    memset(&options, 0x55, sizeof(options));
    setenv("FERRY_SPIN_US", "77", 1);
    CHECK_OK(ferry_options_init_sized(&options, old_size));
    CHECK_OK(ferry_options_set(&options, "FERRY_FIFO_SIZE", "8"));
    CHECK_FAILS(ferry_options_set(&options, "FERRY_SPIN_US", "1"), FERRY_ERR_ARGUMENT, "newer");
    CHECK_EQUAL(options.spin_us, 0x5555555555555555);
    CHECK(strcmp(look_up(&options, "FERRY_FIFO_SIZE").value, "8") == 0);
    CHECK(strcmp(look_up(&options, "FERRY_SPIN_US").value, "77") == 0);
    CHECK_OK(ferry_comm_create(&options, &comm));
    job_finish(comm, 0);
}

TEST(a_secret_is_never_shown)
{
    char long_secret[300] = "";
    ferry_options options = with("FERRY_SECRET", " sesame ");
    CHECK(strcmp(options.secret, " sesame ") == 0);
    CHECK(strcmp(look_up(&options, "FERRY_SECRET").value, "(hidden)") == 0);
    memset(long_secret, 'z', sizeof(long_secret) - 1);
    CHECK_FAILS(ferry_options_set(&options, "FERRY_SECRET", long_secret), FERRY_ERR_ARGUMENT, "FERRY_SECRET");
    CHECK(!strstr(ferry_last_error(), "zz"));
    memset(options.secret, 'z', sizeof(options.secret));
    check_refused(&options, "FERRY_SECRET");
    CHECK(!strstr(ferry_last_error(), "zz"));
}
