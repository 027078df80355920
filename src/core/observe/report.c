/* The hang report's text. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/observe/snapshot.h"

enum { BRIEF_ROWS = 16 };

static bool is_at_rest(const struct ferry_channel_row *row)
{
    const ferry_channel_counters *counters = &row->counters;
    return counters->awaited == FERRY_AWAITS_NOTHING && counters->in_fifo == 0 && row->ending == FERRY_OK &&
           memcmp(&counters->posted, &counters->completed, sizeof(counters->posted)) == 0;
}

static void print_row(FILE *out, const struct ferry_channel_row *row)
{
    const ferry_channel_counters *counters = &row->counters;
    fprintf(out, "  %s channel to rank %d with tag %u", row->is_memory ? "memory" : "port", row->peer,
            row->tag);
    if (row->transport)
        fprintf(out, " over %s", row->transport);
    fputs(!row->is_open_here    ? ": opened only there"
          : !row->is_open_there ? ": opened only here"
                                : ": open",
          out);
    if (!row->is_memory && row->is_open_here) {
        fputs("; ", out);
        ferry_print_traffic(out, counters);
    }
    if (counters->awaited != FERRY_AWAITS_NOTHING) {
        fputs("; ", out);
        ferry_print_wait(out, &(struct ferry_rank_wait){row->peer, counters->awaited, counters->missing,
                                                        counters->waited_ms, row->tag, 0});
    }
    if (row->ending != FERRY_OK)
        fprintf(out, "; ended with %s: %s", ferry_status_name(row->ending), row->reason);
    fputc('\n', out);
}

static void print_all(ferry_comm *comm, const struct ferry_snapshot *snapshot, bool is_brief, FILE *out)
{
    size_t shown = 0;
    fprintf(out, "hang report of rank %d of %d on %.63s, process %d: ", comm->rank, comm->size,
            comm->peer_infos[comm->rank].info.host, (int)getpid());
    ferry_print_health(out, &snapshot->health);
    if (snapshot->in_fifos > 0)
        fprintf(out, "; triggers in its FIFOs: %" PRIu64, snapshot->in_fifos);
    fputc('\n', out);
    ferry_print_wait_chains(comm, snapshot, out);
    for (size_t i = 0; i < snapshot->row_count; i++)
        if (!is_brief || (shown < BRIEF_ROWS && !is_at_rest(&snapshot->rows[i]))) {
            print_row(out, &snapshot->rows[i]);
            shown++;
        }
    if (shown < snapshot->row_count)
        fprintf(out, "  other channels, which ferry_hang_report() lists: %zu\n", snapshot->row_count - shown);
}

int ferry_report_compose(ferry_comm *comm, bool is_brief, char **text)
{
    struct ferry_snapshot snapshot;
    size_t bytes = 0;
    *text = NULL;
    FILE *out = ferry_snapshot_take(comm, &snapshot) == FERRY_OK ? open_memstream(text, &bytes) : NULL;
    if (out)
        print_all(comm, &snapshot, is_brief, out);
    ferry_snapshot_free(&snapshot);
    const bool is_whole = out && !ferror(out);
    if (out && fclose(out) == 0 && is_whole && *text)
        return FERRY_OK;
    free(*text);
    *text = NULL;
    return ferry_fail_memory("a hang report");
}

int ferry_hang_report(ferry_comm *comm, char **text)
{
    if (!text)
        return ferry_fail_null("text");
    *text = NULL;
    const int status = ferry_comm_check(comm);
    return status == FERRY_OK ? ferry_report_compose(comm, false, text) : status;
}
