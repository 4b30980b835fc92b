/* Finds a JPEG's seek points in memory, for decoding at once or for a seek table. */
#pragma once

#include "seek_table.h"

/* Returns a point for every MCU, which the caller frees. Returns NULL if memory ran out, or unless
 * libjpeg-turbo would read the scan and the end marker without a warning.
 */
SeekPoint *list_seek_points(const Header *header, const uint8_t *data, int64_t size);
