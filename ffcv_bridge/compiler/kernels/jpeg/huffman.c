#include "huffman.h"

/* A value whose first bit is 0 is negative, so each code has two entries. */
INLINE Entry make_entry(int symbol, bool is_dc, uint32_t code, int code_length, bool is_positive) {
    int size = symbol & 15;
    int length = code_length + size;
    bool ends_block = !is_dc && symbol == END_OF_BLOCK;
    if (!is_dc && !size && !ends_block && symbol != SIXTEEN_ZEROS) return (Entry){0};
    uint32_t excess = (code << size) + (((1 << size) - 1) & (is_positive - 1));
    return (Entry){length, 64 - length, (symbol >> 4) + 1, ends_block ? 63 : 0, -excess};
}

INLINE Entry *fill(Entry *out, int count, Entry entry) {
    uint64_t word = entry.length <= MAX_FAST_LENGTH ? load_le64(&entry) : 0;
    for (int i = 0; i < count; i++) memcpy(out + i, &word, sizeof word);
    return out + count;
}

/* Puts the lookup table after the first *used entries, and adds its size to *used. */
static bool build_codebook(const uint8_t *table, int ac_bits, Huffman *huffman, int *used,
                           Codebook *codebook) {
    bool is_dc = table[0] >> 4 == 0;
    int lookup_bits = is_dc ? DC_LOOKUP_BITS : ac_bits;
    codebook->lookup = *used + ((-lookup_bits - *used) & 63);
    codebook->is_dc = is_dc;
    codebook->symbols = table + 17;
    *used = codebook->lookup + (1 << lookup_bits);

    Entry *out = huffman->entries + codebook->lookup;
    int code = 0;
    int index = 0;
    for (int length = 1; length <= 16; length++) {
        int end = code + table[length];
        int span = (1 << lookup_bits) >> length;
        if (end >= 1 << length) return false; /* A code of all ones is reserved. */
        codebook->limits[length - 1] = end << (16 - length);
        codebook->offsets[length - 1] = index - code;
        /* A longer code has no entry, but a DC symbol must still be checked. */
        for (int i = 0; i < table[length] && (span || is_dc); i++) {
            int symbol = codebook->symbols[index + i];
            if (is_dc && symbol > 15) return false;
            Entry negative = make_entry(symbol, is_dc, code + i, length, false);
            if (span > 1) {
                out = fill(out, span / 2, negative);
                out = fill(out, span / 2, make_entry(symbol, is_dc, code + i, length, true));
            } else if (span == 1) {
                *out++ = symbol & 15 ? (Entry){0} : negative; /* The sign is out of reach. */
            }
        }
        index += table[length];
        code = 2 * end;
    }
    fill(out, huffman->entries + *used - out, (Entry){0});
    return true;
}

bool build_huffman(const Header *header, int ac_bits, Huffman *huffman) {
    for (int bit = 0; bit < 2; bit++) {
        huffman->entries[STOP_LOOKUP + bit] = (Entry){0};
        huffman->entries[IDLE_LOOKUP + bit] = (Entry){.shift = 63};
    }
    int used = IDLE_LOOKUP + 2;
    for (int i = 0; i < header->code_count; i++)
        if (!build_codebook(header->codes[i], ac_bits, huffman, &used, &huffman->codebooks[i]))
            return false;
    return true;
}

Entry decode_slowly(const Codebook *codebook, uint64_t bits) {
    uint16_t prefix = bits >> 48;
    uint16_t length = 1;
#pragma GCC unroll 1 /* Unrolled, the loop would not be vectorized. */
    for (int i = 0; i < 16; i++) length += prefix >= codebook->limits[i];
    if (length > 16) return (Entry){0};
    int code = prefix >> (16 - length);
    int symbol = codebook->symbols[code + codebook->offsets[length - 1]];
    return make_entry(symbol, codebook->is_dc, code, length, bits << length >> 63);
}
