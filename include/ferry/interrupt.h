/*
 * Getting control back during a CPU thread's long wait. An interpreter uses this to run its signal handlers,
 * which it can do only on the waiting thread.
 */
#ifndef FERRY_INTERRUPT_H
#define FERRY_INTERRUPT_H

#ifdef __cplusplus
extern "C" {
#endif

/*
 * A function that runs inside a wait, while Ferry holds no lock. To end the wait, it calls
 * ferry_comm_abort(). On the communicator that is waiting, it may otherwise only make queries and ask for the
 * hang report. If it forks, the child must not return into the wait.
 */
typedef void (*ferry_interrupt_fn)(void *context);

/*
 * Has the calling thread run `function` about every 20 ms while it waits for other ranks: in a call of
 * <ferry/device.h>, in a coll's collectives, sends and receives, or in ferry_send() and ferry_recv(). The
 * waits of set-up calls do not run it. A NULL function ends that. Other threads are not affected.
 */
void ferry_interrupt_set_callback(ferry_interrupt_fn function, void *context);

#ifdef __cplusplus
}
#endif

#endif
