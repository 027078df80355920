/* Implements job.h. */
#include "test/startup/job.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>

struct shared {
    atomic_int arrivals;
    char parts[JOB_MAX_RANKS][4096];
};

int job_size = 1;
static struct shared *shared;
static void (*rank_body)(int rank);

static bool is_read_by_ferry(const char *entry)
{
    static const char *const prefixes[] = {"FERRY_",    "RANK=",         "WORLD_SIZE=", "LOCAL_",
                                           "MASTER_",   "TORCHELASTIC_", "OMPI_",       "PMI",
                                           "MPI_LOCAL", "SLURM_",        "PALS_"};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (strncmp(entry, prefixes[i], strlen(prefixes[i])) == 0)
            return true;
    return false;
}

__attribute__((constructor)) static void reset_environment(void)
{
    char **kept = environ;
    for (char **entry = environ; *entry; entry++)
        if (!is_read_by_ferry(*entry))
            *kept++ = *entry;
    *kept = NULL;
    setenv("FERRY_GPU", "none", 1);
    setenv("FERRY_SOCKET_IFNAME", "lo", 1);
    setenv("FERRY_LOG", "error", 1);
    set_number("FERRY_TIMEOUT_MS", JOB_TIMEOUT_MS);
}

void set_number(const char *variable, long value)
{
    char text[24];
    snprintf(text, sizeof(text), "%ld", value);
    setenv(variable, text, 1);
}

static void open_job(int size, void (*body)(int rank))
{
    CHECK(size <= JOB_MAX_RANKS);
    shared = test_shared_memory(sizeof(*shared));
    job_size = size;
    rank_body = body;
}

static void run_process(void *rank)
{
    rank_body(*(int *)rank);
}

static void *run_thread(void *rank)
{
    rank_body((int)(intptr_t)rank);
    return NULL;
}

void job_run_processes(int size, void (*body)(int rank))
{
    open_job(size, body);
    for (int rank = 0; rank < size; rank++)
        test_fork(run_process, &rank);
    for (int ended = 0; ended < size; ended++) {
        int wait_status = 0;
        CHECK(wait(&wait_status) > 0);
        CHECK_EQUAL(wait_status, 0);
    }
}

void job_run_threads(int size, void (*body)(int rank))
{
    pthread_t threads[JOB_MAX_RANKS];
    open_job(size, body);
    for (int rank = 0; rank < size; rank++)
        CHECK_EQUAL(pthread_create(&threads[rank], NULL, run_thread, (void *)(intptr_t)rank), 0);
    for (int rank = 0; rank < size; rank++)
        pthread_join(threads[rank], NULL);
}

void job_sync(void)
{
    const int goal = (atomic_fetch_add(&shared->arrivals, 1) / job_size + 1) * job_size;
    while (atomic_load(&shared->arrivals) < goal)
        usleep(500);
}

int job_allgather(void *rank, const void *mine, void *all, size_t bytes)
{
    CHECK(bytes <= sizeof(shared->parts[0]));
    memcpy(shared->parts[*(int *)rank], mine, bytes);
    job_sync();
    for (int from = 0; from < job_size; from++)
        memcpy((char *)all + (size_t)from * bytes, shared->parts[from], bytes);
    job_sync();
    return 0;
}

pid_t job_pid_of(int rank, int wanted)
{
    const pid_t mine = getpid();
    pid_t all[JOB_MAX_RANKS];
    job_allgather(&rank, &mine, all, sizeof(mine));
    return all[wanted];
}

ferry_id job_share_id(int rank)
{
    ferry_id mine = {{0}};
    ferry_id all[JOB_MAX_RANKS];
    if (rank == 0)
        CHECK_OK(ferry_id_create(NULL, &mine));
    job_allgather(&rank, &mine, all, sizeof(mine));
    return all[0];
}

ferry_comm *job_join(int rank)
{
    ferry_comm *comm = NULL;
    CHECK_OK(ferry_comm_create_allgather(job_allgather, &rank, rank, job_size, NULL, &comm));
    return comm;
}

/* Every rank opens to its right first, so an open that waited for the other end would deadlock. */
void signal_round_the_ring(ferry_comm *comm)
{
    const int rank = ferry_comm_rank(comm), size = ferry_comm_size(comm);
    const int left = (rank + size - 1) % size, right = (rank + 1) % size;
    ferry_channel *to_right = NULL;
    ferry_channel *to_left = NULL;
    CHECK_OK(ferry_channel_open(comm, right, NULL, &to_right));
    to_left = to_right;
    if (left != right)
        CHECK_OK(ferry_channel_open(comm, left, NULL, &to_left));
    const ferry_port out = ferry_channel_port(to_right);
    const ferry_port in = ferry_channel_port(to_left);
    CHECK_OK(ferry_signal(&out));
    CHECK_OK(ferry_wait(&in, 1));
}

void job_exercise(ferry_comm *comm, int rank)
{
    const int left = (rank + job_size - 1) % job_size;
    const int right = (rank + 1) % job_size;
    int all[JOB_MAX_RANKS];
    int got = -1;
    CHECK_EQUAL(ferry_comm_rank(comm), rank);
    CHECK_EQUAL(ferry_comm_size(comm), job_size);
    CHECK_OK(ferry_allgather(comm, &rank, all, sizeof(rank)));
    for (int from = 0; from < job_size; from++)
        CHECK_EQUAL(all[from], from);
    CHECK_OK(ferry_send(comm, right, 0, &rank, sizeof(rank)));
    CHECK_OK(ferry_recv(comm, left, 0, &got, sizeof(got), NULL));
    CHECK_EQUAL(got, left);
    signal_round_the_ring(comm);
    CHECK_OK(ferry_barrier(comm));
}

void job_finish(ferry_comm *comm, int rank)
{
    job_exercise(comm, rank);
    CHECK_OK(ferry_comm_destroy(comm));
}

struct port port_reserve(int family)
{
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } address = {.v6 = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT}};
    socklen_t length = family == AF_INET ? sizeof(address.v4) : sizeof(address.v6);
    if (family == AF_INET)
        address.v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct port port = {.fd = socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0)};
    setsockopt(port.fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(port.fd, &address.any, length) != 0 || getsockname(port.fd, &address.any, &length) != 0) {
        CHECK(family == AF_INET6);
        return (struct port){.fd = -1};
    }
    port.number = ntohs(family == AF_INET ? address.v4.sin_port : address.v6.sin6_port);
    snprintf(port.address, sizeof(port.address), "%s:%d", family == AF_INET ? "127.0.0.1" : "[::1]",
             port.number);
    return port;
}

void job_use_new_home(void (*body)(void))
{
    char home[] = "/tmp/ferry-home-XXXXXX";
    char key_file[64];
    CHECK(mkdtemp(home));
    setenv("HOME", home, 1);
    body();
    snprintf(key_file, sizeof(key_file), "%s/.ferry-key", home);
    unlink(key_file);
    CHECK(rmdir(home) == 0);
}

static struct {
    int fd, saved;
    FILE *file;
} capture;

void capture_begin(int fd)
{
    capture.fd = fd;
    capture.saved = dup(fd);
    capture.file = tmpfile();
    CHECK(capture.file && fcntl(fileno(capture.file), F_SETFL, O_APPEND) == 0);
    CHECK(dup2(fileno(capture.file), fd) == fd);
}

const char *capture_end(void)
{
    static char text[16384];
    CHECK(dup2(capture.saved, capture.fd) == capture.fd);
    close(capture.saved);
    rewind(capture.file);
    text[fread(text, 1, sizeof(text) - 1, capture.file)] = '\0';
    fclose(capture.file);
    return text;
}

int occurrences(const char *text, const char *words)
{
    int count = 0;
    for (; (text = strstr(text, words)); text++)
        count++;
    return count;
}
