/* Adds a OOB layer's control sockets, writes to them and ends them. The caller holds the OOB layer's lock. */
#ifndef FERRY_CORE_BOOTSTRAP_SOCKS_H
#define FERRY_CORE_BOOTSTRAP_SOCKS_H

#include "core/bootstrap/oob.h"

/* Changes what the control thread waits for on `fd`. Its events carry `what`. */
int ferry_lines_watch(struct ferry_oob *oob, int operation, int fd, uint32_t events, void *what);

/* Takes `fd`, a socket whose handshake is over. */
int ferry_lines_adopt(struct ferry_oob *oob, int fd, int peer);

/* A message to or from the peer is lost for want of memory. A hang-up keeps either from waiting for it. */
void ferry_lines_give_up(struct ferry_oob *oob, int rank);

/* The peer has a sender. Returns the message's number on that line. */
uint64_t ferry_lines_enqueue(struct ferry_oob *oob, int rank, struct ferry_message *message);

/* Both do nothing if there is no line to the peer yet; a later line gets them by itself. */
void ferry_lines_send_abort(struct ferry_oob *oob, int rank);
void ferry_lines_send_withdrawal(struct ferry_oob *oob, int rank);

/* The rest is for the control thread. */

/* Takes `fd`, whose peer is not known yet. ferry_line_drop() frees the line. */
int ferry_line_add(struct ferry_oob *oob, int fd, struct ferry_line **line);
void ferry_line_give_to(struct ferry_oob *oob, struct ferry_line *line, int rank);

void ferry_line_flush(struct ferry_oob *oob, struct ferry_line *line);

/* Returns the rank that has gone with this line, or -1. Its other line may still hold messages. */
int ferry_line_drop(struct ferry_oob *oob, struct ferry_line *line);

/* This rank hangs up. A line with messages under way outlasts the call, and lingers until they are delivered.
 */
void ferry_line_end(struct ferry_oob *oob, struct ferry_line *line);
void ferry_line_linger(struct ferry_oob *oob, struct ferry_line *line);

#endif
