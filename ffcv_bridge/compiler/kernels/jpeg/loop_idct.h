/* The inverse DCT of dct.h, with one block in each lane. */
#include "dct.h"
#include "loops.h"

INLINE Ints weigh(Shorts pairs, int sample, int first, int second) {
    return multiply_pairs(pairs, repeat_pair(BASIS[sample][first], BASIS[sample][second]));
}

/* Four one-dimensional transforms in each lane, from four pairs of frequencies to eight samples. */
INLINE void transform(const Shorts pairs[4], int offset, int shift, Ints samples[8]) {
    Ints even[4];
    UNROLLED for (int i = 0; i < 2; i++) {
        Ints outer = weigh(pairs[0], i, 0, 4) + ((offset << shift) + (1 << (shift - 1)));
        Ints inner = weigh(pairs[1], i, 2, 6);
        even[i] = outer + inner;
        even[3 - i] = outer - inner;
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        Ints odd = weigh(pairs[2], i, 1, 3) + weigh(pairs[3], i, 5, 7);
        samples[i] = (even[i] + odd) >> shift;
        samples[7 - i] = (even[i] - odd) >> shift;
    }
}

/* Turns four rows of four pairs into four pairs for four rows. */
INLINE void transpose_pairs(const Ints rows[4], Shorts pairs[4]) {
    Ints a = zip_low_ints(rows[0], rows[2]), b = zip_low_ints(rows[1], rows[3]);
    Ints c = zip_high_ints(rows[0], rows[2]), d = zip_high_ints(rows[1], rows[3]);
    pairs[0] = (Shorts)zip_low_ints(a, b);
    pairs[1] = (Shorts)zip_high_ints(a, b);
    pairs[2] = (Shorts)zip_low_ints(c, d);
    pairs[3] = (Shorts)zip_high_ints(c, d);
}

/* Clamps four columns of four samples, and returns them as four rows of four bytes. */
INLINE Ints pack_rows(const Ints columns[4]) {
    Bytes bytes =
        pack_bytes(pack_shorts(columns[0], columns[1]), pack_shorts(columns[2], columns[3]));
    return (Ints)shuffle(bytes,
                         (Bytes)EACH_LANE(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
}

INLINE void store_two_rows(Ints rows, const Block *blocks, int64_t offset, int64_t stride) {
    Lane lanes[LANES];
    split_lanes((Bytes)rows, lanes);
    UNROLLED for (int i = 0; i < LANES; i++) {
        /* As doubles, both halves are stored straight from the vector register. */
        typedef double Halves __attribute__((vector_size(16)));
        double upper = ((Halves)lanes[i])[0], lower = ((Halves)lanes[i])[1];
        memcpy(blocks[i].samples + offset, &upper, 8);
        memcpy(blocks[i].samples + offset + stride, &lower, 8);
    }
}

static bool transform_blocks(const Block *blocks, int count, const int16_t *quantizers,
                             int64_t stride) {
    UnsignedShorts overflows = {0};
    for (int first = 0; first < count; first += LANES) {
        Block group[LANES];
        /* Spare lanes repeat the last block. */
        UNROLLED for (int i = 0; i < LANES; i++) group[i] = blocks[min(first + i, count - 1)];

        Shorts pairs[4];
        Ints halves[2][8], rows[8], columns[8];
        UNROLLED for (int half = 0; half < 2; half++) {
            UNROLLED for (int pair = 0; pair < 4; pair++) {
                int at = 32 * half + 8 * pair;
                Lane lanes[LANES];
                UNROLLED for (int i = 0; i < LANES; i++)
                    lanes[i] = load_lane(group[i].coefficients + at);
                pairs[pair] = (Shorts)((UnsignedShorts)join_lanes(lanes) *
                                       (UnsignedShorts)load_shorts(quantizers + at * 4));
            }
            transform(pairs, 0, COLUMN_SHIFT, halves[half]);
        }
        UNROLLED for (int y = 0; y < 8; y++) {
            rows[y] = (Ints)pack_shorts(halves[0][y], halves[1][y]);
            overflows |= (UnsignedShorts)rows[y] + (uint16_t)COLUMN_LIMIT;
        }
        UNROLLED for (int y = 0; y < 8; y += 4) {
            transpose_pairs(rows + y, pairs);
            transform(pairs, 128, ROW_SHIFT, columns);
            Ints left = pack_rows(columns), right = pack_rows(columns + 4);
            store_two_rows(zip_low_ints(left, right), group, y * stride, stride);
            store_two_rows(zip_high_ints(left, right), group, (y + 2) * stride, stride);
        }
    }
    Lane lanes[LANES];
    split_lanes((Bytes)overflows, lanes);
    UNROLLED for (int i = 1; i < LANES; i++) lanes[0] |= lanes[i];
    return !((lanes[0][0] | lanes[0][1]) & 0x8000800080008000);
}
