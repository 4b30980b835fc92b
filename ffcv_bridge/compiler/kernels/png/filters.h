/* Undoes the filters of PNG rows, a strip of rows at a time. */
#pragma once

#include "platform.h"

enum {
    STRIP_ROWS = 16,
    MARGIN = 128, /* Work spills at most this many bytes past either end of a row. */
};

typedef struct {
    int64_t row_size;
    int step; /* The bytes of a pixel, rounded up: 1 to 4. */
    /* STRIP_ROWS rows with their margins. The last is the row above the next strip. */
    uint8_t *rows;
    int64_t pitch;
} Strip;

/* Restores `count` rows to the strip. Returns false if one has an unknown filter.
 *
 * Each row of `filtered` starts with its filter's number. There must be memory for STRIP_ROWS of
 * them and a margin.
 */
bool undo_filters(const Strip *strip, const uint8_t *filtered, int count);
