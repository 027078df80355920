/* Settings from the environment, from ferry_options_set() and from the fields of ferry_options. */
#include <ferry/team.h>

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

static void check_spelling(const char *name, const char *spelling, const char *meaning)
{
    const ferry_options options = with(name, spelling);
    if (strcmp(look_up(&options, name).value, meaning) != 0)
        test_fail(__FILE__, __LINE__, "%s=%s gives %s, not %s", name, spelling, look_up(&options, name).value,
                  meaning);
}

TEST(every_setting_with_a_yes_or_a_no_takes_the_same_spellings)
{
    static const char *const spellings[][2] = {
        {"Yes", "No"},          {"y", "N"},        {"1", "0"},
        {"ON", "off"},          {"True", "FALSE"}, {"enable", "disable"},
        {"enabled", "disabled"}};
    int found = 0;
    for (int index = 0; index < ferry_setting_count(); index++) {
        ferry_setting_info info;
        CHECK_OK(ferry_setting_query(NULL, index, &info));
        if (!strstr(info.allowed, "yes"))
            continue;
        found++;
        for (size_t i = 0; i < COUNT_OF(spellings); i++) {
            check_spelling(info.name, spellings[i][0],
                           strcmp(info.name, "FERRY_GPU_DIRECT") ? "yes" : "auto");
            check_spelling(info.name, spellings[i][1], "no");
        }
    }
    CHECK(found >= 8);
    check_spelling("FERRY_GPU", "0", "0");
    check_spelling("FERRY_GPU", "1", "1");
}

TEST(numbers_may_be_hexadecimal)
{
    check_spelling("FERRY_IB_PKEY", "0x7fff", "32767");
    check_spelling("FERRY_IB_PKEY", "0X800B", "32779");
    check_spelling("FERRY_IB_TRAFFIC_CLASS", "010", "10");
    check_spelling("FERRY_FIFO_SIZE", "0x1000", "4096");
    check_spelling("FERRY_TIMEOUT_MS", "0x1d", "29");
    check_spelling("FERRY_COUNTER_START", "0xFFFFFFFFFFFFFFFF", "18446744073709551615");
}

TEST(durations_may_have_a_unit)
{
    static const char *const milliseconds[][2] = {
        {"30s", "30000"},   {"1.5s", "1500"},        {".25 S", "250"},     {"2min", "120000"},
        {"10m", "600000"},  {"5 minutes", "300000"}, {"1h30m", "5400000"}, {"1 min 0.1 sec", "60100"},
        {"0.1h", "360000"}, {"2d", "172800000"},     {"750ms\r\n", "750"}, {"250us", "1"},
        {"1.0001s", "1001"}};
    for (size_t i = 0; i < COUNT_OF(milliseconds); i++)
        check_spelling("FERRY_TIMEOUT_MS", milliseconds[i][0], milliseconds[i][1]);
    check_spelling("FERRY_KEEPALIVE_MS", "2s", "2000");
    check_spelling("FERRY_SLEEP_US", "250us", "250");
    check_spelling("FERRY_SLEEP_US", "250\u00b5s", "250");
    check_spelling("FERRY_SPIN_US", "1.5ms", "1500");
    check_spelling("FERRY_SPIN_US", "0s", "0");
    setenv("FERRY_REPORT_MS", "45s", 1);
    CHECK_EQUAL(initial().report_ms, 45000);
}

TEST(the_error_for_a_bad_value_says_what_is_allowed)
{
    static const struct {
        const char *name, *allowed, *values[8];
    } cases[] = {
        {"FERRY_FIFO_SIZE",
         "a power of two from 2 to 1048576",
         {"1", "3", "2M", "-4", "4x", "k", "16777216T"}},
        {"FERRY_TIMEOUT_MS", "1 to 1000000000, never", {"0", "0s", "1.5", "1000000001", "12d", "10k", "-1s"}},
        {"FERRY_SPIN_US",
         "0 to 1000000000, or a time in that range with a unit",
         {"s", ".s", "1m30", "1,5s", "1.2.3s", "18446744073709551616ns", "213504d"}},
        {"FERRY_MULTICAST", "auto, yes, no", {"2", "ye", "yes no", "0x1"}},
        {"FERRY_IB_PKEY", "1 to 65535, auto", {"0x", "0x10000", "7fff", "0xg", "on", "1s"}},
        {"FERRY_GPU", "0 to 1023, auto, none", {"-1", "1024", "cuda:0"}},
        {"FERRY_LOG", "error, warn, info, debug", {"2", "verbose"}},
        {"FERRY_COUNTER_START", "0 to 18446744073709551615", {"18446744073709551616", "0x10000000000000000"}},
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

/* Only rank 1 excludes shm, and that binds both. */
static void exclude_shm(int rank)
{
    ferry_channel *channel = NULL;
    ferry_team *team = NULL;
    ferry_team_info info;
    setenv("FERRY_TRANSPORT", rank == 1 ? "^SHM, verbs" : "^cuda_ipc,verbs", 1);
    ferry_comm *comm = job_join(rank);
    CHECK(ferry_transport_status(comm, "verbs") != FERRY_OK);
    CHECK(strstr(ferry_last_error(), "excluded") || strstr(ferry_last_error(), "this build has no"));
    CHECK_FAILS(ferry_channel_open(comm, 1 - rank, &(ferry_channel_options){.transport = "shm"}, &channel),
                FERRY_ERR_UNSUPPORTED, rank == 1 ? "excluded by ^SHM" : "the peer cannot use it");
    CHECK_OK(ferry_team_create(comm, 4096, NULL, &team));
    CHECK_OK(ferry_team_query(team, &info));
    CHECK(!info.is_mapped && (rank == 0 || strstr(info.reason, "excluded by")));
    CHECK_OK(ferry_team_destroy(team));
    CHECK_OK(ferry_comm_destroy(comm));

    setenv("FERRY_TRANSPORT", "^cuda_ipc", 1);
    comm = job_join(rank);
    CHECK_OK(ferry_channel_open(comm, 1 - rank, &(ferry_channel_options){.tag = 9}, &channel));
    CHECK_EQUAL(strcmp(ferry_channel_transport(channel), "shm"), 0);
    job_finish(comm, rank);
}

TEST(an_excluded_transport_serves_no_channel_and_no_team)
{
    job_run_processes(2, exclude_shm);
    ferry_options options = with("FERRY_TRANSPORT", "^shm,pigeon");
    check_refused(&options, "no transport \"pigeon\"");
    options = with("FERRY_TRANSPORT", "^");
    check_refused(&options, "no transport follows the ^");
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
