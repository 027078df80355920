/* Naming the ranks that have missed a collective's deadline. */
#ifndef FERRY_CORE_BOOTSTRAP_MISSING_RANKS_H
#define FERRY_CORE_BOOTSTRAP_MISSING_RANKS_H

enum { FERRY_MOST_NAMED = 16 };

struct ferry_missing_ranks {
    int count;
    char names[FERRY_MOST_NAMED * 8];
};

void ferry_missing_ranks_add(struct ferry_missing_ranks *missing, int rank);

/* FERRY_ERR_TIMEOUT with their names, if there are any. */
int ferry_missing_ranks_check(const struct ferry_missing_ranks *missing);

#endif
