#include "nccl/conf.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/once.h"
#include "base/shortage.h"
#include "base/status.h"
#include "base/text.h"

#define BLANKS " \t"
#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

enum { MOST_BYTES = 1 << 20, MOST_FAULTS = 10 };

/* A line that is neither blank nor a comment. */
struct entry {
    const char *name, *value; /* in the file's text; NULL if the line has a fault */
    const char *fault;
    int line;
};

struct file {
    char path[PATH_MAX];
    bool must_exist;
    struct ferry_error error; /* why all of it is ignored */
    char *text;
    struct entry *entries;
    size_t count;
};

/* In order of precedence. Constant once they have been read. */
enum { USERS_FILE, SITES_FILE, FILES };
static struct file files[FILES];
static struct ferry_once once;

#define FOR_EACH_FILE(name) for (struct file * (name) = files; (name) < files + FERRY_COUNT(files); (name)++)
#define FOR_EACH_ENTRY(entry, file) \
    for (size_t at = 0; at < (file)->count && ((entry) = &(file)->entries[at]); at++)

/* ---- Lines. They are also taken as a shell would take them, since people copy them from job scripts. ----
 */

static char *skip_blanks(char *text)
{
    return text + strspn(text, BLANKS);
}

static bool is_blank(char character)
{
    return character == ' ' || character == '\t';
}

/* These two end the value in place, and return the fault or NULL. */
static const char *take_quoted(char *start, struct entry *entry)
{
    char *end = strchr(start + 1, *start);
    if (!end)
        return "its quote is not closed";
    const char *rest = skip_blanks(end + 1);
    *end = '\0';
    entry->value = start + 1;
    return *rest && *rest != '#' ? "there is text after its closing quote" : NULL;
}

static const char *take_value(char *after_sign, struct entry *entry)
{
    char *start = skip_blanks(after_sign);
    if (*start == '"' || *start == '\'')
        return take_quoted(start, entry);
    char *end = start;
    while (*end && !(*end == '#' && is_blank(end[-1])))
        end++;
    while (end > start && is_blank(end[-1]))
        end--;
    *end = '\0';
    entry->value = start;
    return NULL;
}

static bool is_plain_ascii(const char *text)
{
    while ((*text >= ' ' && *text <= '~') || *text == '\t')
        text++;
    return *text == '\0';
}

static struct entry parse_line(char *name, int line)
{
    struct entry entry = {.line = line};
    if (strncmp(name, "export", strlen("export")) == 0 && is_blank(name[strlen("export")]))
        name = skip_blanks(name + strlen("export"));
    const size_t length = strspn(name, NAME_CHARACTERS);
    char *sign = skip_blanks(name + length);
    entry.fault =
        length > 0 && *sign == '=' ? take_value(sign + 1, &entry) : "it is not of the form NAME=value";
    name[length] = '\0';
    /* Such as a typographic quote or a no-break space. Only a path has a use for those. */
    if (!entry.fault && !is_plain_ascii(entry.value) && !strchr(entry.value, '/') && !strstr(name, "_FILE"))
        entry.fault = "its value has a character that is not plain ASCII";
    entry.name = entry.fault ? NULL : name;
    return entry;
}

static int parse(struct file *file)
{
    size_t lines = 1;
    for (const char *at = file->text; *at; at++)
        lines += *at == '\n' || *at == '\r';
    file->entries = calloc(lines, sizeof(*file->entries));
    if (!file->entries)
        return ferry_fail_memory("NCCL's configuration");
    char *next = file->text;
    for (int line = 1; *next; line++) {
        char *start = next;
        char *end = start + strcspn(start, "\r\n");
        next = end + (end[0] == '\r' && end[1] == '\n' ? 2 : end[0] != '\0');
        *end = '\0';
        /* Files that were joined have one in the middle. */
        if (strncmp(start, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
            start += strlen(BYTE_ORDER_MARK);
        start = skip_blanks(start);
        if (*start && *start != '#')
            file->entries[file->count++] = parse_line(start, line);
    }
    return FERRY_OK;
}

/* ---- Files ---- */

/* A shortage may pass, so it fails the caller. Any other error stays with the file. */
static int fail_to_read(struct file *file)
{
    if (ferry_errno_is_shortage())
        return ferry_fail_errno("cannot read %.200s", file->path);
    ferry_error_keep(&file->error, ferry_fail_errno("cannot read it"));
    return FERRY_OK;
}

static int check_text(const char *text, size_t bytes)
{
    int line = 1;
    for (const char *at = text; *at; at++)
        line += *at == '\n';
    if (strlen(text) < bytes)
        return ferry_fail(FERRY_ERR_ARGUMENT, "line %d has a zero byte; save the file as UTF-8 text", line);
    return bytes > MOST_BYTES ? ferry_fail(FERRY_ERR_LIMIT, "it has more than 1 MiB") : FERRY_OK;
}

static int read_stream(struct file *file, FILE *stream)
{
    file->text = malloc(MOST_BYTES + 2);
    if (!file->text)
        return ferry_fail_memory("NCCL's configuration");
    const size_t bytes = fread(file->text, 1, MOST_BYTES + 1, stream);
    if (ferror(stream))
        return fail_to_read(file);
    file->text[bytes] = '\0';
    char *shorter = realloc(file->text, bytes + 1);
    file->text = shorter ? shorter : file->text;
    ferry_error_keep(&file->error, check_text(file->text, bytes));
    return file->error.status == FERRY_OK ? parse(file) : FERRY_OK;
}

static int read_file(struct file *file)
{
    /* In a container, HOME is often another user's folder, which cannot even be searched. */
    if (!file->must_exist && access(file->path, F_OK) != 0)
        return ferry_errno_is_shortage() ? fail_to_read(file) : FERRY_OK;
    FILE *stream = fopen(file->path, "re");
    if (!stream)
        return fail_to_read(file);
    const int status = read_stream(file, stream);
    fclose(stream);
    return status;
}

static int read_files(void)
{
    const char *named = getenv("NCCL_CONF_FILE");
    const char *home = getenv("HOME");
    int status = FERRY_OK;
    FOR_EACH_FILE (file) {
        free(file->text);
        free(file->entries);
        *file = (struct file){.text = NULL};
    }
    files[USERS_FILE].must_exist = named && named[0];
    if (files[USERS_FILE].must_exist)
        ferry_append(files[USERS_FILE].path, PATH_MAX, "%s", named);
    else if (home)
        ferry_append(files[USERS_FILE].path, PATH_MAX, "%s/.nccl.conf", home);
    ferry_append(files[SITES_FILE].path, PATH_MAX, "/etc/nccl.conf");
    FOR_EACH_FILE (file)
        if (status == FERRY_OK && file->path[0])
            status = read_file(file);
    return status;
}

static int check_file(const struct file *file)
{
    const struct entry *entry;
    if (file->error.status != FERRY_OK)
        return ferry_fail(FERRY_ERR_ARGUMENT, "%.200s: %s", file->path, file->error.reason);
    FOR_EACH_ENTRY (entry, file)
        if (entry->fault)
            return ferry_fail(FERRY_ERR_ARGUMENT, "%.200s, line %d: %s", file->path, entry->line,
                              entry->fault);
    return FERRY_OK;
}

/* A user cannot repair the site's file, so a fault there is only logged. */
int ferry_nccl_conf_read(void)
{
    const int status = ferry_once_run(&once, read_files);
    return status == FERRY_OK ? check_file(&files[USERS_FILE]) : status;
}

/* ---- Variables ---- */

/* The line that gives the variable its value. As in NCCL, that is the first one that names it. */
static const struct entry *find(const char *name, const struct file **in)
{
    const struct entry *entry;
    if (getenv(name) || !once.is_done)
        return NULL;
    FOR_EACH_FILE (file) {
        *in = file;
        FOR_EACH_ENTRY (entry, file)
            if (entry->name && strcmp(entry->name, name) == 0)
                return entry;
    }
    return NULL;
}

static bool is_in_effect(const struct entry *entry)
{
    const struct file *file = NULL;
    return entry->name && find(entry->name, &file) == entry;
}

const char *ferry_nccl_getenv(const char *name)
{
    const struct file *file = NULL;
    const struct entry *entry = find(name, &file);
    return entry ? entry->value : getenv(name);
}

void ferry_nccl_warn_of(const char *name, const char *format, ...)
{
    char text[FERRY_REASON_BYTES + 64];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    const struct file *file = NULL;
    const struct entry *entry = find(name, &file);
    if (entry)
        ferry_log(FERRY_LOG_WARN, "%s, line %d: %s %s", file->path, entry->line, name, text);
    else
        ferry_log(FERRY_LOG_WARN, "%s %s", name, text);
}

static bool has_prefix(const char *name, const char *prefix)
{
    return strncmp(name, prefix, strlen(prefix)) == 0;
}

void ferry_nccl_conf_apply(ferry_options *options)
{
    const struct entry *entry;
    FOR_EACH_FILE (file)
        FOR_EACH_ENTRY (entry, file)
            if (entry->name && has_prefix(entry->name, "FERRY_") && is_in_effect(entry) &&
                ferry_options_set(options, entry->name, entry->value) != FERRY_OK)
                ferry_nccl_warn_of(entry->name, "is ignored: %s", ferry_last_error());
}

/* ---- The log ---- */

static void log_variable(const struct file *file, const struct entry *entry)
{
    const char *name = entry->name;
    if (!is_in_effect(entry))
        ferry_log(FERRY_LOG_INFO, "%s, line %d: %s is set already, by the environment or an earlier line",
                  file->path, entry->line, name);
    /* The last prefix is that of NCCL's network plugin, which nothing loads. */
    else if (has_prefix(name, "NCCL_") || has_prefix(name, "FERRY_") || has_prefix(name, "OFI_NCCL_"))
        ferry_log(FERRY_LOG_INFO, "%s, line %d: %s is %s", file->path, entry->line, name,
                  strstr(name, "SECRET") ? "(hidden)" : entry->value);
    else
        ferry_nccl_warn_of(name, "is ignored: only NCCL_ and FERRY_ variables count in a file");
}

static void log_file(const struct file *file)
{
    const struct entry *entry;
    int faults = 0;
    if (file->error.status != FERRY_OK)
        ferry_log(FERRY_LOG_WARN, "%s is ignored: %s", file->path, file->error.reason);
    FOR_EACH_ENTRY (entry, file)
        if (!entry->fault)
            log_variable(file, entry);
        else if (++faults <= MOST_FAULTS)
            ferry_log(FERRY_LOG_WARN, "%s, line %d is ignored: %s", file->path, entry->line, entry->fault);
    if (faults > MOST_FAULTS)
        ferry_log(FERRY_LOG_WARN, "%s has %d more lines that are ignored", file->path, faults - MOST_FAULTS);
}

void ferry_nccl_conf_log(void)
{
    static atomic_flag has_logged = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&has_logged))
        FOR_EACH_FILE (file)
            log_file(file);
}
