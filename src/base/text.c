#include "base/text.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/clock.h"
#include "base/descriptor.h"

static const char *skip_blanks(const char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    return text;
}

static int lower(char letter)
{
    return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
}

bool ferry_text_starts_with(const char *text, const char *start)
{
    for (; *start; text++, start++)
        if (lower(*text) != lower(*start))
            return false;
    return true;
}

bool ferry_text_equal(const char *one, const char *other)
{
    return strlen(one) == strlen(other) && ferry_text_starts_with(one, other);
}

/* 16 for anything but a digit. */
static unsigned digit_value(char digit)
{
    const int letter = lower(digit);
    return (unsigned)(letter >= '0' && letter <= '9'   ? letter - '0'
                      : letter >= 'a' && letter <= 'f' ? letter - 'a' + 10
                                                       : 16);
}

/* Returns what follows the digits, or NULL. */
static const char *read_digits(const char *text, uint64_t *value)
{
    text = skip_blanks(text);
    const unsigned base = ferry_text_starts_with(text, "0x") ? 16 : 10;
    text += base == 16 ? 2 : 0;
    if (digit_value(*text) >= base)
        return NULL;
    for (*value = 0; digit_value(*text) < base; text++)
        if (__builtin_mul_overflow(*value, base, value) ||
            __builtin_add_overflow(*value, digit_value(*text), value))
            return NULL;
    return skip_blanks(text);
}

bool ferry_parse_number(const char *text, uint64_t *value)
{
    const char *rest = read_digits(text, value);
    return rest && *rest == '\0';
}

bool ferry_parse_size(const char *text, uint64_t *value)
{
    static const char units[] = "kmgt";
    const char *rest = read_digits(text, value);
    if (!rest)
        return false;
    const char *unit = *rest ? strchr(units, lower(*rest)) : NULL;
    if (unit) {
        if (__builtin_mul_overflow(*value, (uint64_t)1 << 10 * (unit - units + 1), value))
            return false;
        rest += ferry_text_starts_with(rest + 1, "ib") ? 2 : 1;
    }
    if (lower(*rest) == 'b')
        rest++;
    return *skip_blanks(rest) == '\0';
}

/* Whether the first `length` characters of the text are one of the words, which blanks separate. */
static bool is_among(const char *text, size_t length, const char *words)
{
    for (; *words; words = skip_blanks(words + strcspn(words, " "))) {
        size_t same = 0;
        while (same < length && lower(text[same]) == words[same])
            same++;
        if (same == length && length == strcspn(words, " "))
            return true;
    }
    return false;
}

bool ferry_parse_yes_or_no(const char *text, bool *is_yes)
{
    *is_yes = is_among(text, strlen(text), "yes y 1 on true enable enabled");
    return *is_yes || is_among(text, strlen(text), "no n 0 off false disable disabled");
}

/* In nanoseconds, or 0 if there is no such unit. */
static uint64_t time_unit(const char *name, size_t length)
{
    static const struct {
        uint64_t ns;
        const char *names;
    } units[] = {
        {1, "ns nsec nanosecond nanoseconds"},
        /* The micro sign and the Greek letter look the same. */
        {FERRY_US, "us \u00b5s \u03bcs usec usecs microsecond microseconds"},
        {FERRY_MS, "ms msec msecs millisecond milliseconds"},
        {FERRY_SECOND, "s sec secs second seconds"},
        {60 * FERRY_SECOND, "m min mins minute minutes"},
        {3600 * FERRY_SECOND, "h hr hrs hour hours"},
        {86400 * FERRY_SECOND, "d day days"},
    };
    for (size_t i = 0; i < sizeof(units) / sizeof(units[0]); i++)
        if (is_among(name, length, units[i].names))
            return units[i].ns;
    return 0;
}

/* Reads one part, such as "1.5 min". Returns what follows it, or NULL. strtod() would follow the locale. */
static const char *read_time(const char *text, uint64_t *ns)
{
    static const char digits[] = "0123456789";
    const char *point = text + strspn(text, digits);
    const char *fraction = point + (*point == '.');
    const char *end = fraction + strspn(fraction, digits);
    const char *name = skip_blanks(end);
    const size_t name_length = strcspn(name, "0123456789. \t\r\n");
    const uint64_t unit_ns = time_unit(name, name_length);
    if (unit_ns == 0 || (point == text && end == fraction))
        return NULL;
    for (*ns = 0; text < point; text++)
        if (__builtin_mul_overflow(*ns, 10, ns) ||
            __builtin_add_overflow(*ns, digit_value(*text) * unit_ns, ns))
            return NULL;
    uint64_t fraction_ns = 0;
    while (end > fraction)
        fraction_ns = (fraction_ns + digit_value(*--end) * unit_ns) / 10;
    return __builtin_add_overflow(*ns, fraction_ns, ns) ? NULL : skip_blanks(name + name_length);
}

bool ferry_parse_duration(const char *text, uint64_t unit_ns, uint64_t *value)
{
    uint64_t total_ns = 0;
    if (ferry_parse_number(text, value))
        return true;
    text = skip_blanks(text);
    do {
        uint64_t ns = 0;
        text = read_time(text, &ns);
        if (!text || __builtin_add_overflow(total_ns, ns, &total_ns))
            return false;
    } while (*text);
    *value = total_ns / unit_ns + (total_ns % unit_ns != 0);
    return true;
}

int ferry_edit_distance(const char *a, const char *b)
{
    int row[64];
    int a_length = (int)strnlen(a, 63);
    int b_length = (int)strnlen(b, 63);
    for (int j = 0; j < 64; j++)
        row[j] = j;
    for (int i = 1; i <= a_length; i++) {
        int diagonal = row[0];
        row[0] = i;
        for (int j = 1; j <= b_length; j++) {
            int replace = diagonal + (lower(a[i - 1]) != lower(b[j - 1]));
            diagonal = row[j];
            row[j] = MIN(replace, MIN(row[j], row[j - 1]) + 1);
        }
    }
    return row[b_length];
}

bool ferry_filter_passes(const char *filter, const char *name, unsigned port)
{
    const bool excludes = filter[0] == '^';
    const bool is_exact = filter[excludes] == '=';
    if (!filter[0])
        return true;
    for (const char *entry = filter + excludes + is_exact; *entry; entry += strcspn(entry, ", ")) {
        entry += strspn(entry, ", ");
        /* An interface's alias has a colon, and no port. */
        const size_t length = strcspn(entry, port > 0 ? ":*, " : "*, ");
        const bool has_star = entry[length] == '*';
        const char *rest = entry + length + has_star;
        /* NCCL's entries may go on with a rail and a plane, and may then leave the port empty. */
        const bool has_port = *rest == ':' && rest[1] >= '0' && rest[1] <= '9';
        if (length + has_star > 0 && strncmp(name, entry, length) == 0 &&
            (!is_exact || has_star || !name[length]) && (!has_port || strtoul(rest + 1, NULL, 10) == port))
            return !excludes;
    }
    return excludes;
}

bool ferry_is_filter(const char *list)
{
    return strpbrk(list, "^=*") != NULL;
}

struct ferry_seconds_text ferry_seconds_show(uint64_t ms)
{
    struct ferry_seconds_text shown;
    const uint64_t tenths = ms / 100 + (ms % 100 >= 50);
    snprintf(shown.text, sizeof(shown.text), "%" PRIu64 ".%u", tenths / 10, (unsigned)(tenths % 10));
    return shown;
}

bool ferry_read_line(const char *path, char *line, size_t capacity)
{
    ferry_descriptors_reserve_standard();
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    bool got = fgets(line, (int)capacity, file) != NULL;
    fclose(file);
    if (got)
        line[strcspn(line, "\n")] = '\0';
    return got;
}

void ferry_append(char *text, size_t capacity, const char *format, ...)
{
    size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, capacity - used, format, arguments);
    va_end(arguments);
}
