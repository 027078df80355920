/* Implements support.h. */
#include "test/process/support.h"

#include <glob.h>

void run_alone(void)
{
    job_size = 1;
    job_finish(comm_alone(), 0);
}

static char folder[] = "/tmp/ferry-process-XXXXXX";
static pid_t owner;

static void remove_folder(void)
{
    if (getpid() == owner)
        test_remove_tree(folder);
}

const char *enter_new_folder(void)
{
    CHECK(mkdtemp(folder) && chdir(folder) == 0);
    owner = getpid();
    atexit(remove_folder);
    return folder;
}

const char *read_only_file(const char *pattern)
{
    static char text[4 << 20];
    glob_t found;
    CHECK(glob(pattern, 0, NULL, &found) == 0 && found.gl_pathc == 1);
    FILE *file = fopen(found.gl_pathv[0], "re");
    CHECK(file);
    text[fread(text, 1, sizeof(text) - 1, file)] = '\0';
    CHECK(feof(file));
    fclose(file);
    globfree(&found);
    return text;
}
