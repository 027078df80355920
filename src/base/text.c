#include "base/text.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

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

/* Returns what follows the digits, or NULL. */
static const char *read_digits(const char *text, uint64_t *value)
{
    text = skip_blanks(text);
    if (!isdigit((unsigned char)*text))
        return NULL;
    for (*value = 0; isdigit((unsigned char)*text); text++)
        if (__builtin_mul_overflow(*value, 10, value) || __builtin_add_overflow(*value, *text - '0', value))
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
        if (length + has_star > 0 && strncmp(name, entry, length) == 0 &&
            (!is_exact || has_star || !name[length]) && (*rest != ':' || strtoul(rest + 1, NULL, 10) == port))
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
