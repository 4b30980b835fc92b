/* The header of a JPEG that the seeking decoder handles: 8-bit, sequential, Huffman-coded, in one
 * scan, and either grey or YCbCr at 4:4:4, 4:2:2 or 4:2:0.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { MAX_COMPONENTS = 3, MAX_CODES = 2 * MAX_COMPONENTS };

/* The pointers lead into the JPEG's own bytes. */
typedef struct {
    int columns, rows;         /* Of blocks in an MCU. */
    const uint8_t *quantizers; /* A table as in a DQT segment, from its precision byte on. */
    int dc, ac;                /* Indices in `Header.codes`. */
} Component;

typedef struct {
    int height, width;
    int component_count;
    Component components[MAX_COMPONENTS];
    /* Each Huffman table in use, as in a DHT segment: its class, 16 counts, and the symbols. */
    const uint8_t *codes[MAX_CODES];
    int code_count;
    int mcu_rows, mcu_columns, blocks_per_mcu;
    int restart_interval; /* In MCUs. It is the whole image if there are no restart markers. */
    int64_t scan_offset;  /* Of the first entropy-coded byte. */
} Header;

static inline int64_t count_mcus(const Header *header) {
    return (int64_t)header->mcu_rows * header->mcu_columns;
}

static inline int count_luma_blocks(const Header *header) {
    return header->components[0].rows * header->components[0].columns;
}

/* Returns the component of the block at `place` in an MCU. */
static inline int find_component(const Header *header, int place) {
    int component = place + header->component_count - header->blocks_per_mcu;
    return component > 0 ? component : 0;
}

/* Returns false for any other kind of JPEG, and for any header that libjpeg rejects. */
bool parse_header(const uint8_t *data, int64_t size, Header *header);

/* Like `parse_header`, but also returns false for any other size. */
bool read_header(const uint8_t *data, int64_t size, int64_t height, int64_t width, Header *header);

/* Writes the component's quantization table in zigzag order. */
void read_quantizers(const Component *component, uint16_t out[64]);
