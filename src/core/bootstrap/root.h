/*
 * The bootstrap root, for an id whose maker need not be rank 0. A thread in the maker's process learns where
 * rank 0 listens, and tells the other ranks. It ends once all have asked, or one has left without its answer.
 */
#ifndef FERRY_CORE_BOOTSTRAP_ROOT_H
#define FERRY_CORE_BOOTSTRAP_ROOT_H

#include "core/bootstrap/rendezvous.h"

/* Takes the listener, even if it fails. */
int ferry_bootstrap_root_start(int listener, struct ferry_token key, const ferry_options *options);

/* Replaces the root's address in the rendezvous with rank 0's. On rank 0 it also opens the listener. */
int ferry_bootstrap_root_ask(struct ferry_rendezvous *rendezvous, const ferry_options *options);

#endif
