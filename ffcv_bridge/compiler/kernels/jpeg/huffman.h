/* Huffman lookup tables, and the bit reader that they are used with.
 *
 * A symbol is a code followed by the bits of a coefficient's value. One lookup gives everything
 * needed to consume both without a branch.
 */
#pragma once

#include "header.h"
#include "integers.h"

enum {
    DC_LOOKUP_BITS = 8,
    AC_LOOKUP_BITS = 11,
    SYMBOLS_PER_REFILL = 3,
    /* A refill guarantees 56 bits, so longer symbols than this are left to `decode_slowly`. */
    MAX_FAST_LENGTH = 56 / SYMBOLS_PER_REFILL,
    /* No block is longer, even in invalid data: 64 symbols of at most 16 + 15 bits. */
    MAX_BLOCK_BYTES = 256,
    /* Each table may be moved by up to 63 entries. See `Codebook.lookup`. */
    ENTRY_COUNT = 128 + MAX_COMPONENTS * ((1 << DC_LOOKUP_BITS) + (1 << AC_LOOKUP_BITS) + 128),
    /* Tables of two entries. The first always asks for the slow path; the second does nothing. */
    STOP_LOOKUP = 63,
    IDLE_LOOKUP = 127,
};

enum { END_OF_BLOCK = 0x00, SIXTEEN_ZEROS = 0xF0 };

typedef struct {
    uint8_t length;  /* Of the symbol, in bits. */
    uint8_t shift;   /* 64 - length, or 0 if the symbol needs `decode_slowly` or is invalid. */
    uint8_t advance; /* The run of zeros, plus one. */
    uint8_t skip;    /* 63 at the end of a block, else 0. It is ORed into the zigzag position. */
    int32_t bias;    /* The value, minus the symbol's bits as an integer. */
} Entry;

typedef struct {
    /* The index of the lookup table's first entry. Tables are placed so that the low six bits of
     * this index are also the shift that turns the next 64 bits into an offset in the table.
     */
    uint16_t lookup;
    bool is_dc;
    const uint8_t *symbols;
    /* By code length - 1: the first longer code, left-aligned in 16 bits, and what to add to a code
     * of this length for its index in `symbols`.
     */
    uint16_t limits[16];
    int32_t offsets[16];
} Codebook;

typedef struct {
    Entry entries[ENTRY_COUNT + 1];
    Codebook codebooks[MAX_CODES]; /* In the order of `Header.codes`. */
} Huffman;

/* `bits` holds the unread part of the eight bytes at `at`, left-aligned. Their last bit is replaced
 * by a 1, whose position tells how many bits were consumed, so that no counter is needed.
 */
typedef struct {
    uint64_t bits;
    const uint8_t *at;
} BitReader;

/* Returns at least 57 bits from a bit position on, left-aligned. */
INLINE uint64_t peek(const uint8_t *bytes, uint32_t position) {
    return load_be64(bytes + position / 8) << position % 8;
}

INLINE BitReader start_reading(const uint8_t *at, unsigned bit) {
    at += bit / 8;
    return (BitReader){(load_be64(at) | 1) << bit % 8, at};
}

INLINE void refill(BitReader *reader) {
    *reader = start_reading(reader->at, __builtin_ctzll(reader->bits));
}

INLINE int64_t count_bits_since(const BitReader *reader, const uint8_t *start) {
    return 8 * (reader->at - start) + __builtin_ctzll(reader->bits);
}

INLINE const Entry *look_up(const Huffman *huffman, uint64_t lookup, uint64_t bits) {
    return &huffman->entries[lookup + (bits >> lookup % 64)];
}

/* Consumes the symbol that `entry` describes, and returns its value. */
INLINE int take_value(uint64_t *bits, const Entry *entry) {
    uint32_t symbol = *bits >> entry->shift;
    *bits <<= entry->length;
    return symbol + entry->bias;
}

/* Returns false if a table of the header is invalid. `ac_bits` is at most AC_LOOKUP_BITS. */
bool build_huffman(const Header *header, int ac_bits, Huffman *huffman);

/* Returns the entry for any symbol at the start of `bits`. Its shift is 0 if that is invalid. */
Entry decode_slowly(const Codebook *codebook, uint64_t bits);
