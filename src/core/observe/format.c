/* The phrases of a hang report. Each is written without a line's end. */
#include "core/observe/snapshot.h"

#include <inttypes.h>

#include "base/text.h"

static const char *plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}

void ferry_print_wait(FILE *out, const struct ferry_rank_wait *wait)
{
    static const char *const objects[FERRY_AWAITED_KINDS] = {
        [FERRY_AWAITS_NOTHING] = "",
        [FERRY_AWAITS_SIGNALS] = "",
        [FERRY_AWAITS_FLUSH] = "for a flush",
        [FERRY_AWAITS_WORD] = "for a word",
        [FERRY_AWAITS_PACKETS] = "for packets",
        [FERRY_AWAITS_BARRIER] = "at a team's barrier",
        [FERRY_AWAITS_COLLECTIVE] = "in a collective",
        [FERRY_AWAITS_TRANSFER] = "in a send or receive",
        [FERRY_AWAITS_MESSAGE] = "in ferry_send or ferry_recv",
        [FERRY_AWAITS_SET_UP] = "in a barrier or another collective call of set-up",
        [FERRY_AWAITS_COMPLETION] = "in a close, release or destroy, for what was posted to land",
        [FERRY_AWAITS_ANSWER] = "in an open, close, import or release",
    };
    fprintf(out, "has waited %s s for rank %d, %s", ferry_seconds_show(wait->waited_ms).text, wait->peer,
            wait->kind < FERRY_AWAITED_KINDS ? objects[wait->kind] : "");
    if (wait->kind == FERRY_AWAITS_SIGNALS)
        fprintf(out, "for %" PRIu64 " more signal%s", wait->missing, plural(wait->missing));
    if (wait->kind == FERRY_AWAITS_WORD)
        fprintf(out, " that is %" PRIu64 " short", wait->missing);
    if (wait->kind < FERRY_AWAITS_BARRIER)
        fprintf(out, " on tag %u", wait->tag);
}

static void print_amounts(FILE *out, const char *lead, ferry_amounts amounts)
{
    const struct {
        uint64_t count;
        const char *unit;
    } parts[] = {{amounts.bytes, "byte"}, {amounts.signals, "signal"}, {amounts.tickets, "ticket"}};
    const char *joint = " ";
    fputs(lead, out);
    for (size_t i = 0; i < FERRY_COUNT(parts); i++)
        if (parts[i].count > 0) {
            fprintf(out, "%s%" PRIu64 " %s%s", joint, parts[i].count, parts[i].unit, plural(parts[i].count));
            joint = ", ";
        }
    if (joint[0] == ' ')
        fputs(" nothing", out);
}

void ferry_print_traffic(FILE *out, const ferry_channel_counters *counters)
{
    const ferry_amounts *dropped = &counters->dropped;
    if (counters->in_fifo > 0)
        fprintf(out, "%" PRIu64 " trigger%s in the FIFO; ", counters->in_fifo, plural(counters->in_fifo));
    print_amounts(out, "posted", counters->posted);
    print_amounts(out, "; carried", counters->carried);
    print_amounts(out, "; completed", counters->completed);
    if (dropped->bytes | dropped->signals | dropped->tickets)
        print_amounts(out, "; dropped", *dropped);
}

/* A full FIFO is left out, since it is what a slow peer does to a sound rank. */
bool ferry_rank_is_healthy(const struct ferry_rank_health *health)
{
    return !health->is_aborted && !health->is_proxy_blocked && !health->is_proxy_stopped &&
           health->driver_ms == 0;
}

void ferry_print_health(FILE *out, const struct ferry_rank_health *health)
{
    if (health->is_aborted)
        fputs("it has aborted", out);
    else if (health->is_proxy_blocked)
        fputs("its proxy is blocked, most likely in a handler", out);
    else if (health->driver_ms > 0)
        fprintf(out, "its proxy is stuck in the driver, which %s for %s s",
                health->driver_has_accepted ? "has not run a copy" : "has not returned from a call",
                ferry_seconds_show(health->driver_ms).text);
    else
        fputs(health->is_proxy_stopped ? "its proxy is stopped" : "its proxy runs", out);
    if (health->full_ms > 0)
        fprintf(out, ", and a FIFO has been full for %s s", ferry_seconds_show(health->full_ms).text);
}
