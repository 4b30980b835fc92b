/* Reads a JPEG's scan, which is its entropy-coded data, to find where the blocks start. */
#pragma once

#include "huffman.h"
#include "seek_table.h"

/* This many readable bytes must follow a scan. */
enum { SCAN_SLACK = 2 * MAX_BLOCK_BYTES };

/* The entropy-coded data, without its byte stuffing and its restart markers. */
typedef struct {
    uint8_t *bytes;
    uint32_t *edges; /* In bytes: where each restart interval starts, and where the last ends. */
    int64_t interval_count, block_count;
} Scan;

/* Copies data[*offset, stop) to `out` without stuffed zeros, and returns how many bytes it wrote.
 * Stops early at a marker. Moves *offset past what it has read. `out` needs room for the range.
 *
 * If `zeros` is given, appends the offset of each zero to *zeros, and may overwrite one more entry.
 */
int64_t unstuff(const uint8_t *data, int64_t size, int64_t *offset, int64_t stop, uint8_t *out,
                uint32_t **zeros);

/* Writes block_count + 1 bit positions. Returns false if memory ran out, a symbol is invalid, or an
 * interval does not end in the last byte of its last block. Takes time linear in the scan's size.
 */
bool find_blocks(const Header *header, const Huffman *huffman, const Scan *scan, uint32_t *starts);

/* Returns a point for every MCU, which the caller frees. Returns NULL if memory ran out, or unless
 * libjpeg-turbo would read the scan and the end marker without a warning.
 */
SeekPoint *list_seek_points(const Header *header, const uint8_t *data, int64_t size);
