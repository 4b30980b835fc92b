/* Finds a JPEG's seek points by walking its scan once, and declines anything irregular. */
#include <stdlib.h>

#include "dct.h"
#include "huffman.h"
#include "jpeg.h"
#include "seek_table.h"

enum {
    RST0 = 0xD0,
    EOI = 0xD9,
    /* libjpeg's inverse DCTs agree while samples stay within these bounds. Beyond them its C code
     * wraps around, and its SIMD code saturates or overflows 16 bits.
     */
    MAX_AFTER_COLUMNS = 16383,
    MAX_AFTER_ROWS = 511,
    /* If the magnitudes of a block's dequantized coefficients sum to no more, it keeps to both. */
    SAFE_MAGNITUDE = 2100,
    /* A longer MCU could only be read from invalid data, and then only once. */
    SLACK = 6 * MAX_BLOCK_BYTES + 16,
};

typedef struct {
    Header header;
    Huffman huffman;
    uint16_t quantizers[MAX_COMPONENTS][64];
} Indexer;

/* Transforms the columns of `in` into the rows of `out`. Returns the largest magnitude. */
static int64_t transform_exactly(const int64_t *in, int shift, int64_t *out) {
    int64_t largest = 0;
    for (int column = 0; column < 8; column++, in++, out += 8) {
        for (int i = 0; i < 4; i++) {
            int64_t sums[2] = {1 << (shift - 1), 0};
            for (int f = 0; f < 8; f++) sums[f % 2] += BASIS[i][f] * in[8 * f];
            out[i] = (sums[0] + sums[1]) >> shift;
            out[7 - i] = (sums[0] - sums[1]) >> shift;
            largest = max(largest, max(llabs(out[i]), llabs(out[7 - i])));
        }
    }
    return largest;
}

static bool stays_in_range(const int16_t *coefficients, const uint16_t *quantizers) {
    int64_t block[64], transposed[64];
    for (int k = 0; k < 64; k++) block[ZIGZAG[k]] = coefficients[k] * quantizers[k];
    return transform_exactly(block, COLUMN_SHIFT, transposed) <= MAX_AFTER_COLUMNS &&
           transform_exactly(transposed, ROW_SHIFT, block) <= MAX_AFTER_ROWS;
}

/* Reads one symbol, adds its run to *k, and returns its value. Invalid codes put *k past 63. */
INLINE int read_symbol(const Huffman *huffman, const Codebook *codebook, int lookup_bits,
                       BitReader *reader, int *k) {
    const Entry *entry = &huffman->entries[codebook->lookup] + (reader->bits >> (64 - lookup_bits));
    if (__builtin_expect(entry->shift, 1)) {
        *k = (*k + entry->advance) | entry->skip;
        return take_value(&reader->bits, entry);
    }
    refill(reader);
    Entry rare = decode_slowly(codebook, reader->bits);
    *k = rare.shift ? (*k + rare.advance) | rare.skip : 64;
    int value = take_value(&reader->bits, &rare);
    refill(reader);
    return value;
}

INLINE bool check_block(const Indexer *indexer, int component, BitReader *reader,
                        int16_t *predictor) {
    const Huffman *huffman = &indexer->huffman;
    const uint16_t *quantizers = indexer->quantizers[component];
    int16_t coefficients[64] = {0};
    int k = -1;
    refill(reader);
    /* The value of an invalid code can be any int. */
    int64_t dc = read_symbol(huffman, &huffman->dc[component], DC_LOOKUP_BITS, reader, &k);
    dc += *predictor;
    if (k != 0 || dc != (int16_t)dc) return false;
    coefficients[0] = *predictor = dc;
    int64_t magnitude = llabs(dc) * quantizers[0];
    for (unsigned count = 1; k < 63; count++) {
        if (count % SYMBOLS_PER_REFILL == 0) refill(reader);
        int value = read_symbol(huffman, &huffman->ac[component], AC_LOOKUP_BITS, reader, &k);
        if (k > 63) return false;
        coefficients[k] = value;
        magnitude += (int64_t)abs(value) * quantizers[k];
    }
    return magnitude <= SAFE_MAGNITUDE || stays_in_range(coefficients, quantizers);
}

/* Checks that `size` unstuffed bytes, from `offset` in the file, hold exactly `count` MCUs. */
static bool walk_interval(const Indexer *indexer, const uint8_t *bytes, int64_t size,
                          int64_t offset, int64_t count, SeekPoint *points) {
    const Header *header = &indexer->header;
    BitReader reader = start_reading(bytes, 0);
    SeekPoint point = {0};
    const uint8_t *next_stuffed = memchr(bytes, 0xFF, size);
    int64_t bit = 0;
    for (int64_t mcu = 0; mcu < count; mcu++) {
        for (; next_stuffed && next_stuffed < bytes + bit / 8; offset++)
            next_stuffed = memchr(next_stuffed + 1, 0xFF, bytes + size - next_stuffed - 1);
        point.position = 8 * offset + bit;
        points[mcu] = point;
        for (int c = 0; c < header->component_count; c++)
            for (int i = 0; i < header->components[c].rows * header->components[c].columns; i++)
                if (!check_block(indexer, c, &reader, &point.predictors[c])) return false;
        bit = count_bits_since(&reader, bytes);
        if (bit > 8 * size) return false;
    }
    return divide_up(bit, 8) == size;
}

static bool walk_scan(const Indexer *indexer, const uint8_t *data, int64_t size, uint8_t *buffer,
                      int64_t count, SeekPoint *points) {
    int64_t offset = indexer->header.scan_offset, interval = indexer->header.restart_interval;
    for (int64_t mcu = 0; mcu < count; mcu += interval, offset += 2) {
        int64_t start = offset, length = unstuff(data, size, &offset, size, buffer);
        int marker = mcu + interval < count ? RST0 + mcu / interval % 8 : EOI;
        if (offset + 2 > size || data[offset + 1] != marker) return false;
        memset(buffer + length, 0, SLACK);
        if (!walk_interval(indexer, buffer, length, start, min(interval, count - mcu),
                           points + mcu))
            return false;
    }
    return true;
}

int64_t find_seek_points(const uint8_t *data, int64_t size, int64_t height, int64_t width,
                         uint8_t *table, int64_t capacity) {
    Header header;
    if (!read_header(data, size, height, width, &header)) return 0;
    int64_t count = (int64_t)header.mcu_rows * header.mcu_columns, table_size = 0;
    /* A block takes at least two bits, so a false header cannot cause a huge allocation. */
    if (count * header.blocks_per_mcu > 4 * size) return 0;

    Indexer *indexer = malloc(sizeof *indexer);
    SeekPoint *points = malloc(count * sizeof *points);
    uint8_t *buffer = malloc(size + SLACK);
    if (indexer && points && buffer && build_huffman(&header, &indexer->huffman)) {
        indexer->header = header;
        for (int c = 0; c < header.component_count; c++)
            read_quantizers(&header.components[c], indexer->quantizers[c]);
        if (walk_scan(indexer, data, size, buffer, count, points))
            table_size = write_seek_table(&header, size, points, table, capacity);
    }
    free(indexer);
    free(points);
    free(buffer);
    return table_size;
}
