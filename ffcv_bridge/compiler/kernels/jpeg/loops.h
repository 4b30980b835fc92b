/* The hot loops of the seeking decoder and of round trips, compiled for each instruction set. */
#pragma once

#include "huffman.h"
#include "seeking.h"

enum {
    STREAMS = 5,
    /* A stream decodes at most this many blocks at a time. Every size of MCU divides it. */
    CHUNK_BLOCKS = 24,
    /* A cursor is 64 * block + zigzag index of the latest coefficient. A chunk of any length ends
     * with block CHUNK_BLOCKS. The blocks around the chunk catch the writes of idle streams and of
     * invalid runs.
     */
    IDLE_CURSOR = 0,
    LAST_CURSOR = 64 * CHUNK_BLOCKS + 63,
    CURSOR_COUNT = 64 * (CHUNK_BLOCKS + 2),
    /* The loops round their work up to whole vectors, so their buffers need this much slack. */
    MAX_VECTOR_SIZE = 64,
};

/* Several independent positions in one scan, and all that is needed to advance them. */
typedef struct {
    _Alignas(64) int16_t coefficients[STREAMS][CURSOR_COUNT];
    /* By cursor: the next symbol's lookup table, and the index in `coefficients`. */
    uint16_t lookups[CURSOR_COUNT], places[CURSOR_COUNT];
    BitReader readers[STREAMS];
    uint64_t cursors[STREAMS];
    Huffman huffman;
} Streams;

typedef struct {
    const int16_t *coefficients; /* In the order of `place_coefficient`. */
    uint8_t *samples;
} Block;

typedef struct {
    const int16_t *samples; /* Centred on 0. */
    int16_t *coefficients;  /* In the order of `place_coefficient`. */
} SourceBlock;

/* The samples for one row of pixels. Each pointer is at the row's first pixel, an even column. */
typedef struct {
    const uint8_t *luma;
    /* Cb and Cr, or NULL for grey. `far` is the second nearest row, or else the same as `near`. */
    const uint8_t *near[2], *far[2];
    Order order;
    /* The rest applies if chroma has half the width. */
    bool is_subsampled;
    int reach;            /* The distance to the samples that are blended in: 1, or 0 for none. */
    uint16_t rounding[2]; /* In sixteenths, for even and odd columns. */
    int16_t *blend[2];    /* Scratch space for a row of each chroma component. */
} RowSamples;

typedef struct {
    /* Advances all streams until one meets an entry whose shift is 0. Returns that stream. */
    int (*decode_symbols)(Streams *streams);
    /* Dequantizes blocks and writes their 8 x 8 samples. Returns false if one overflowed. */
    bool (*transform_blocks)(const Block *blocks, int count, const int16_t *quantizers,
                             int64_t stride);
    /* Writes `width` pixels. May overwrite what follows them, up to `room` bytes in all. */
    void (*convert_row)(const RowSamples *row, int width, uint8_t *out, int64_t room);
    /* Converts `width` RGB pixels to YCbCr samples that are centred on 0. */
    void (*split_row)(const uint8_t *rgb, int width, int16_t *luma, int16_t *cb, int16_t *cr);
    /* Transforms blocks of 8 x 8 samples, and quantizes their coefficients. */
    void (*analyse_blocks)(const SourceBlock *blocks, int count, const float *divisors,
                           int64_t stride);
} Loops;

extern const Loops LOOPS_128, LOOPS_256, LOOPS_512;

/* Returns NULL unless this processor has vectors of that many bits. */
const Loops *choose_loops(int64_t vector_bits);
