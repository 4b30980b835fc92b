/* The Python module. It exports only constants, and the addresses of the functions in png.h. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "png.h"

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_png", .m_size = -1};

PyMODINIT_FUNC PyInit__png(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    if (PyModule_AddIntConstant(module, "READ_HEADERS", (intptr_t)read_headers) ||
        PyModule_AddIntConstant(module, "DECODE_FILES", (intptr_t)decode_files) ||
        PyModule_AddIntMacro(module, GREY) || PyModule_AddIntMacro(module, RGB) ||
        PyModule_AddIntMacro(module, INDEXED) || PyModule_AddIntMacro(module, GREY_ALPHA) ||
        PyModule_AddIntMacro(module, RGBA) || PyModule_AddIntMacro(module, HAS_METADATA) ||
        PyModule_AddIntMacro(module, HAS_LATE_METADATA) ||
        PyModule_AddIntMacro(module, HAS_UNKNOWN_METADATA) ||
        PyModule_AddIntMacro(module, MAY_TROUBLE_LIBPNG) ||
        PyModule_AddIntMacro(module, SWAP_RED_AND_BLUE) ||
        PyModule_AddIntMacro(module, MATCH_LIBPNG))
        Py_CLEAR(module);
    return module;
}
