/* What the parts of ferry-check share. */
#ifndef FERRY_CHECK_H
#define FERRY_CHECK_H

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
    const char *only;    /* the named transport, or NULL */
    ferry_comm *control; /* carries only messages, and is patient enough to wait for a pair that hangs */
    int rank, size;
    unsigned connections; /* enough to use every rank's NICs and proxy threads */
    ferry_rank_info *ranks;
    struct peer *peers; /* in the order in which this rank meets them */
    int peer_count;
};

/* One transport's turn. It has its own communicator, so what goes wrong there does not touch the next. */
struct turn {
    const char *transport;
    ferry_comm *comm;
    bool is_default; /* memory channels take the communicator's transport, and this is it */
};

/* A count of like things, and the first of them in words. */
struct instances {
    unsigned count;
    char first[TEXT_BYTES];
};

struct kind_findings {
    unsigned moved, mapped; /* pairs; the latter had a memory channel too */
    unsigned ways;          /* a bit for each ferry_way */
    double slowest, fastest;
    struct instances staged, left_out;
};

/* A rank's, or all of them added up. A pair is counted by its lower rank. */
struct findings {
    char nics[TEXT_BYTES]; /* of the lowest rank that has some */
    struct instances unusable, unconnected;
    unsigned passed, failed;
    struct kind_findings kinds[KINDS];
    unsigned failure_count;
    char failures[MOST_FAILURES][TEXT_BYTES];
};

/* schedule.c: fills in `peers`. */
void schedule_pairs(struct check *check);
const char *schedule_describe(const struct check *check);

/* pair.c: the peer makes the same call. */
void check_pair(const struct check *check, const struct turn *turn, struct peer *peer,
                struct findings *findings);

/* team.c: collective, and rank 0 prints. Takes the communicator, which was made with `status`. */
bool check_teams(const struct check *check, int status, ferry_comm *comm);

/* report.c */
__attribute__((format(printf, 2, 3))) void note_instance(struct instances *instances, const char *format,
                                                         ...);
__attribute__((format(printf, 2, 3))) void note_failure(struct findings *findings, const char *format, ...);
void note_rate(struct kind_findings *kind, double gb_per_sec);

/* These are collective, and rank 0 prints. Only its result counts: whether all is well. */
void report_header(const struct check *check);
bool report_transport(const struct check *check, const char *transport, struct findings *findings);
bool report_coverage(const struct check *check);

#endif
