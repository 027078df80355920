#include "native.h"

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ferry._native", .m_size = -1};
    PyObject *module = PyModule_Create(&definition);
    if (module && (ferry_native_add_calls(module) < 0 || ferry_native_add_memory(module) < 0))
        Py_CLEAR(module);
    return module;
}
