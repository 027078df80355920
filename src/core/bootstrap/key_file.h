/* The user's private key, in the home folder. The first process that needs it makes it. */
#ifndef FERRY_CORE_BOOTSTRAP_KEY_FILE_H
#define FERRY_CORE_BOOTSTRAP_KEY_FILE_H

#include <limits.h>

#include "base/secret.h"

/* Every failure's reason ends with the cure. */
int ferry_key_file_read(char path[PATH_MAX], struct ferry_token *key);

#endif
