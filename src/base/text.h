/* Reading numbers, sizes, durations and names as people write them. */
#ifndef FERRY_BASE_TEXT_H
#define FERRY_BASE_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Decimal digits, or hexadecimal ones after 0x, with blanks around them at most. */
bool ferry_parse_number(const char *text, uint64_t *value);

/* Also takes K, M, G or T, alone or with B or iB, in any case. All are powers of 1024. */
bool ferry_parse_size(const char *text, uint64_t *value);

/* A number of `unit_ns`, or a time with units, such as "1.5s" or "1h 30min", which it rounds up to those. */
bool ferry_parse_duration(const char *text, uint64_t unit_ns, uint64_t *value);

/* Also takes 1 and 0, on and off, true and false, and the like, in any case. */
bool ferry_parse_yes_or_no(const char *text, bool *is_yes);

/* These two ignore the case of ASCII letters. In a Turkish locale, strcasecmp() tells "I" from "i". */
bool ferry_text_starts_with(const char *text, const char *start);
bool ferry_text_equal(const char *one, const char *other);

/* Edits that turn one into the other, ignoring case. Looks at the first 63 characters. */
int ferry_edit_distance(const char *a, const char *b);

/*
 * A filter is a list like "mlx5_0:1,mlx4", which passes the names that start with an entry, on its port if it
 * has one. After "=" they are whole names, and after "^" or "^=" it passes all others. A star may end an
 * entry's name. An empty filter passes all.
 */
bool ferry_filter_passes(const char *filter, const char *name, unsigned port);

/* For a setting that may be a plain list of names too. */
bool ferry_is_filter(const char *list);

struct ferry_seconds_text {
    char text[24];
};

/* With one decimal, and with a point in every locale. */
struct ferry_seconds_text ferry_seconds_show(uint64_t ms);

/* The first line of a file, without its end. */
bool ferry_read_line(const char *path, char *line, size_t capacity);

/* Appends to a terminated string, cutting what does not fit. */
void ferry_append(char *text, size_t capacity, const char *format, ...) __attribute__((format(printf, 3, 4)));

#endif
