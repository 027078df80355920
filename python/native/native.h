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

#endif
