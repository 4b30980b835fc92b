/* The seek table: the state of the entropy decoder at regular places in each MCU row.
 *
 *   2 bytes   the JPEG's size modulo 65536, which exposes most tables of other files
 *   2 bytes   the spacing: every MCU row has a point at each multiple of this many MCUs
 *   4 bytes   the widths in bits of a point's four fields
 *   the rest  the points in raster order, without padding between them
 *
 * A point's fields are its position and the three DC predictors in two's complement. Integers are
 * little-endian, and fields fill each byte from its least significant bit.
 */
#pragma once

#include "header.h"

typedef struct {
    uint32_t position; /* In bits from the start of the file, so stuffed bytes count. */
    int16_t predictors[MAX_COMPONENTS];
} SeekPoint;

typedef struct {
    const uint8_t *bytes;
    int64_t size;
    int spacing, points_per_row, point_bits;
    uint8_t widths[1 + MAX_COMPONENTS];
    const SeekPoint *unpacked; /* If given, it replaces `bytes`. */
} SeekTable;

/* Returns a table that borrows a point for every MCU. */
static inline SeekTable borrow_points(const Header *header, const SeekPoint *points) {
    return (SeekTable){.spacing = 1, .points_per_row = header->mcu_columns, .unpacked = points};
}

/* Returns a capacity in which `write_seek_table` leaves out no useful point. */
int64_t bound_seek_table(const Header *header);

/* Given a point for every MCU, writes as many as fit. Returns the table's size, or 0. */
int64_t write_seek_table(const Header *header, int64_t file_size, const SeekPoint *points,
                         uint8_t *out, int64_t capacity);

/* Returns false unless the bytes have the form of a table for this header and size of file. */
bool open_seek_table(const Header *header, int64_t file_size, const uint8_t *bytes, int64_t size,
                     SeekTable *table);

/* `index` must be below mcu_rows * points_per_row. The result is as untrusted as the table. */
SeekPoint read_seek_point(const SeekTable *table, int64_t index);
