/* The Huffman codes of a deflate block, as lookup tables. Positions in the input count bits. */
#pragma once

#include "platform.h"

enum {
    MAX_CODE_BITS = 15,
    MAX_SYMBOLS = 288,
    MAX_DISTANCES = 32,
    END_OF_BLOCK = 256,
    LINK_BITS = 10, /* The bits that choose a `Link`. */
    PAIR_BITS = 12,
    MAX_HEADER_BYTES = 1024, /* `read_codes` reads no further than this. */
};

/* If it is neither a literal nor a match, it is END_OF_BLOCK or invalid, and its `bits` are 0. */
typedef struct {
    uint8_t bits; /* Those of the code, and the extra ones that follow it. */
    uint8_t code_bits;
    uint8_t is_literal;
    uint8_t match_mask; /* 255 for a match. */
    uint32_t value;     /* A literal, or the least length or distance. */
} Entry;

/* The first bits of a word lead to an entry, or to a subtable that is indexed by the next bits. */
typedef struct {
    uint16_t index, mask;
} Link;

typedef struct {
    Link links[1 << LINK_BITS];
    /* In a complete code, each subtable serves at least two symbols. */
    Entry entries[1 + (MAX_SYMBOLS / 2 << (MAX_CODE_BITS - LINK_BITS))];
} Table;

/* The one or two whole literals that some bits start with. If there is none, it is all zeros. */
typedef struct {
    _Alignas(4) uint8_t bits;
    uint8_t count;
    uint8_t literals[2];
} Pair;

typedef struct {
    Pair pairs[1 << PAIR_BITS];
    Table symbols, distances;
    bool has_many_matches;
} Codes;

/* Returns at least 57 bits, the first of them lowest. */
INLINE uint64_t peek_bits(const uint8_t *input, int64_t position) {
    return load_le64(input + (position >> 3)) >> (position & 7);
}

INLINE uint64_t keep_bits(uint64_t bits, int count) { return bits & ((1ull << count) - 1); }

INLINE int take_bits(const uint8_t *input, int64_t *position, int count) {
    *position += count;
    return keep_bits(peek_bits(input, *position - count), count);
}

INLINE const Entry *look_up(const Table *table, uint64_t bits) {
    const Link *link = &table->links[keep_bits(bits, LINK_BITS)];
    return &table->entries[link->index + (bits >> LINK_BITS & link->mask)];
}

INLINE int64_t add_extra_bits(const Entry *entry, uint64_t bits) {
    return entry->value + (keep_bits(bits, entry->bits) >> entry->code_bits);
}

void make_fixed_codes(Codes *codes);

/* Reads the codes of a dynamic block. Like zlib, it fails unless they are complete. */
bool read_codes(Codes *codes, const uint8_t *input, int64_t *position);
