/* The types and functions that the parts of ferry-check share. */
#ifndef FERRY_CHECK_H
#define FERRY_CHECK_H

#include <sys/types.h>

#include <ferry/ferry.h>

enum { TEXT_BYTES = 700, MOST_FAILURES = 16, MOST_FOR_ALL_PAIRS = 32 };
enum { TAG_PAIR, TAG_REPORT };

/* The kinds of memory in which a pair is checked. */
enum kind { KIND_HOST, KIND_PAGEABLE, KIND_GPU, KIND_PLAIN, KINDS };
extern const char *const kind_names[KINDS];

struct peer {
    int rank;
    bool is_reached; /* by some transport */
    bool is_lost;    /* messages to it have failed, so the two may be out of step */
};

struct check {
    ferry_options options;
    bool tests_death; /* and nothing else */
    const char *only; /* the named transport, or NULL */
    ferry_comm
        *control; /* carries only messages, and has a timeout long enough to wait for a pair that hangs */
    int rank, size;
    unsigned connections; /* enough to use every rank's NICs and proxy threads */
    ferry_rank_info *ranks;
    struct peer *peers; /* in the order in which this rank checks them */
    int peer_count;
};

/* The check of one transport. It has its own communicator, so a failure there does not affect the next. */
struct transport_run {
    const char *transport;
    ferry_comm *comm;
    bool is_default; /* memory channels take the communicator's transport, and this is it */
};

/* How often something has happened, and a description of the first time. */
struct instances {
    unsigned count;
    char first[TEXT_BYTES];
};

struct kind_results {
    unsigned moved, mapped; /* pairs; the latter had a memory channel too */
    unsigned ways;          /* a bit for each ferry_way */
    double slowest, fastest;
    struct instances staged, left_out;
};

/* One rank's results, or the sum over all ranks. A pair is counted by its lower rank. */
struct results {
    char nics[TEXT_BYTES]; /* of the lowest rank that has some */
    struct instances unusable, unconnected;
    unsigned passed, failed;
    struct kind_results kinds[KINDS];
    unsigned failure_count;
    char failures[MOST_FAILURES][TEXT_BYTES];
};

/* schedule.c: fills in `peers`. */
void schedule_pairs(struct check *check);
const char *schedule_describe(const struct check *check);

/* pair.c: the peer makes the same call. */
void check_pair(const struct check *check, const struct transport_run *run, struct peer *peer,
                struct results *results);

/* team.c: collective, and rank 0 prints. Takes the communicator, which was made with `status`. */
bool check_teams(const struct check *check, int status, ferry_comm *comm);

/* A child of this rank, which the test of a death may kill. */
struct member_process {
    pid_t id; /* or 0 */
    int socket;
    int error; /* the errno, if it could not be started */
};

/* death.c. The first forks, so it comes before any thread. The second is collective, and rank 0 prints. */
struct member_process start_member(const ferry_options *options);
bool check_death(const struct check *check, struct member_process process);

/* report.c */
__attribute__((format(printf, 2, 3))) void record_instance(struct instances *instances, const char *format,
                                                           ...);
__attribute__((format(printf, 2, 3))) void record_failure(struct results *results, const char *format, ...);
void record_rate(struct kind_results *kind, double gb_per_sec);

/* These are collective, and rank 0 prints. Only rank 0's return value counts: whether the check has passed.
 */
void report_header(const struct check *check);
bool report_transport(const struct check *check, const char *transport, struct results *results);
bool report_coverage(const struct check *check);

#endif
