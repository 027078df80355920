/* ferry._native: what ctypes cannot do, or not quickly enough. The Python code checks all arguments first. */
#ifndef FERRY_PYTHON_NATIVE_H
#define FERRY_PYTHON_NATIVE_H

#define Py_LIMITED_API 0x030a0000
#include <Python.h>

/* Each adds its part to the module, and returns -1 if it has raised an exception. */
int ferry_native_add_calls(PyObject *module);
int ferry_native_add_memory(PyObject *module);
int ferry_native_add_watchdog(PyObject *module);
int ferry_native_add_type(PyObject *module, PyType_Spec *spec);

/* The monotonic clock, in seconds. */
double ferry_native_now(void);

/*
 * For how many seconds the main thread's call on `comm` may not have looked at what it waits for, because it
 * needs the GIL to look for signals. It is 0 if there is no such call. Any thread may ask, without the GIL.
 */
double ferry_native_time_since_poll(const void *comm);

#endif
