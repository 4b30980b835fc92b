/* Byte stuffing: in a scan, a zero follows each 0xFF that is not part of a marker. */
#pragma once

#include <stdint.h>

/* Copies data[*offset, stop) to `out` without those zeros, and returns the number of bytes written.
 * Stops early at a marker. Moves *offset past what it has read. `out` needs room for the range.
 *
 * If `zeros` is given, appends the offset of each zero to *zeros, and may overwrite one more entry.
 */
int64_t unstuff(const uint8_t *data, int64_t size, int64_t *offset, int64_t stop, uint8_t *out,
                uint32_t **zeros);
