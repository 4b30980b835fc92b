"""Decodes PNG files without the GIL, in C that needs no library. `png.h` is the interface."""
