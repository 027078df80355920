/*
 * Fuzzes the control messages between two ranks that start, set up, transfer, report, split and leave. The
 * input changes the messages on their way: requests, replies, agreements and the records of start-up. Calls
 * may fail, but must return and leak nothing.
 */
#include "test/fuzz/pair.h"

enum { LONG_TIMEOUT_MS = 60000, SHORT_TIMEOUT_MS = 50, MESSAGES = 128 /* about so many follow the start */ };

static struct input *script;
static unsigned to_pass;

/* The fields that matter are mostly first, and names and handles fill the rest. */
static void edit(struct ferry_message *message, bool is_near_the_start)
{
    const size_t bytes = message->header.bytes;
    apply_edit(take_edit(script), message->data, is_near_the_start && bytes > 192 ? 192 : bytes);
}

static void change(struct ferry_message **message)
{
    struct ferry_header *header = &(*message)->header;
    const uint8_t what = take_byte(script);
    if (what < 232)
        edit(*message, what % 4 > 0);
    else if (what < 244)
        pair_resize(message, (header->bytes + take_number(script)) % (32 << 10));
    else if (what < 252)
        header->code = (int32_t)take_number(script);
    else
        header->type = take_byte(script) % (FERRY_MESSAGE_TYPES + 1);
}

static void tamper(struct ferry_message **message, int asked)
{
    (void)asked;
    if ((*message)->header.bytes == 0 && to_pass == 0 && script->left % 8 > 0)
        return; /* the next has more to change */
    while (script->left > 0 && to_pass == 0) {
        change(message);
        const uint8_t gap = take_byte(script);
        to_pass = gap % 2 ? 0 : gap / 8U;
    }
    to_pass -= to_pass > 0;
}

void fuzz(struct input *input)
{
    struct pair_rank ranks[2];
    const unsigned long resources = pair_count_resources();
    const uint8_t first = take_byte(input);
    const bool is_at_start = first >= 224;
    const bool is_at_split = !is_at_start && first >= 200;
    const bool is_at_wait_chain = first >= 168 && first < 200;
    script = input;
    to_pass = first % (is_at_start ? 8U : is_at_split || is_at_wait_chain ? 24U : MESSAGES);
    pair_tamper(is_at_start ? tamper : NULL);
    pair_join(ranks, is_at_start ? SHORT_TIMEOUT_MS : LONG_TIMEOUT_MS);
    pair_set_timeout(ranks, SHORT_TIMEOUT_MS);
    pair_tamper(tamper);
    if (is_at_split) {
        pair_run(ranks, step_split);
    } else if (is_at_wait_chain) {
        pair_run(ranks, step_report);
    } else {
        pair_run(ranks, step_set_up);
        pair_run(ranks, step_transfer);
    }
    pair_run(ranks, step_leave);
    REQUIRE(pair_count_resources() == resources);
}
