/* Implements fuzz.h. */
#include "test/fuzz/fuzz.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void take_bytes(struct input *input, void *to, size_t bytes)
{
    const size_t taken = bytes < input->left ? bytes : input->left;
    memset(to, 0, bytes);
    if (taken > 0)
        memcpy(to, input->data, taken);
    input->data += taken;
    input->left -= taken;
}

uint8_t take_byte(struct input *input)
{
    uint8_t byte;
    take_bytes(input, &byte, sizeof(byte));
    return byte;
}

uint64_t take_number(struct input *input)
{
    const uint8_t form = take_byte(input);
    uint64_t number = 0;
    if (form < 128)
        return form < 96 ? form % 16 : (uint64_t)0 - (form - 95U);
    if (form < 192)
        return ((uint64_t)1 << (form - 128)) + take_byte(input) % 3 - 1;
    take_bytes(input, &number, (size_t)1 << form % 4);
    return number;
}

struct edit take_edit(struct input *input)
{
    struct edit edit;
    take_bytes(input, &edit.at, sizeof(edit.at));
    edit.how = take_byte(input);
    edit.value = take_number(input);
    return edit;
}

/* It sets or adds to an aligned field, or fills a range, which can remove a string's terminator. */
void apply_edit(struct edit edit, void *data, size_t bytes)
{
    const size_t width = (size_t)1 << edit.how % 4;
    const unsigned action = edit.how / 4U % 4;
    uint64_t field = 0;
    if (bytes < width)
        return;
    const size_t at = edit.at % (bytes / width) * width;
    if (action == 3) {
        memset((char *)data + at, (int)(edit.value & 0xff),
               bytes - at < 64 * width ? bytes - at : 64 * width);
        return;
    }
    memcpy(&field, (char *)data + at, width);
    field = action == 2 ? field + edit.value : edit.value;
    memcpy((char *)data + at, &field, width);
}

int count_descriptors(void)
{
    int count = 0;
    for (int fd = 0; fd < 128; fd++)
        count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

void fuzz_fail(const char *file, int line, const char *text)
{
    fprintf(stderr, "%s:%d: check failed: %s (last error: %s)\n", file, line, text, ferry_last_error());
    abort();
}
