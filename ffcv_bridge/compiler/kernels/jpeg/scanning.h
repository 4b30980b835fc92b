/* Finds where each block of a scan starts, by walking several parts of it at once. */
#pragma once

#include "huffman.h"

/* This many readable bytes must follow a scan. */
enum { SCAN_SLACK = 2 * MAX_BLOCK_BYTES };

/* The entropy-coded data, without its byte stuffing and its restart markers. */
typedef struct {
    uint8_t *bytes;
    uint32_t *edges; /* In bytes: where each restart interval starts, and where the last ends. */
    int64_t interval_count, block_count;
} Scan;

/* Writes block_count + 1 bit positions. Returns false if memory ran out, a symbol is invalid, or an
 * interval does not end in the last byte of its last block. Takes time linear in the scan's size.
 */
bool find_blocks(const Header *header, const Huffman *huffman, const Scan *scan, uint32_t *starts);
