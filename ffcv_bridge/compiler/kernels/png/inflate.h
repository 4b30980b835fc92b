/* Inflates a file's zlib stream through small buffers, which stay in the processor's cache. */
#pragma once

#include "chunks.h"

typedef struct Sink Sink;
struct Sink {
    /* Returns the number of bytes that it has used, or -1 to fail. It must leave less than a
     * `unit`, which is offered again. It may load, but not use, `overrun` bytes after them.
     */
    int64_t (*consume)(Sink *sink, const uint8_t *bytes, int64_t size);
    int64_t unit, overrun;
};

/* Whether the stream is valid to zlib, has the right checksum, and has nothing after it.
 * The window that it declares must be at least `min_window` bytes, or else the largest one.
 */
bool inflate_data(DataReader reader, Sink *sink, int64_t min_window);
