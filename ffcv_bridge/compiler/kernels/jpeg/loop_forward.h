/* The encoder's half of a round trip: libjpeg's conversion to YCbCr, and its accurate forward DCT.
 *
 * The DCT's matrix is the transpose of BASIS. It takes the rows of a block first, and then its
 * columns, with one block in each lane.
 */
#include "dct.h"
#include "loops.h"

static void split_row(const uint8_t *restrict rgb, int width, int16_t *restrict luma,
                      int16_t *restrict cb, int16_t *restrict cr) {
    for (int64_t x = 0; x < width; x++) {
        int red = rgb[3 * x], green = rgb[3 * x + 1], blue = rgb[3 * x + 2];
        luma[x] = ((19595 * red + 38470 * green + 7471 * blue + 32768) >> 16) - 128;
        cb[x] = (32768 * blue - 11059 * red - 21709 * green + 32767) >> 16;
        cr[x] = (32768 * red - 27439 * green - 5329 * blue + 32767) >> 16;
    }
}

/* Each round of interleaving moves one bit of the row index into the column index. */
INLINE void transpose_shorts(Shorts rows[8]) {
    UNROLLED for (int round = 0; round < 3; round++) {
        Shorts zipped[8];
        UNROLLED for (int i = 0; i < 4; i++) {
            zipped[2 * i] = zip_low_shorts(rows[i], rows[i + 4]);
            zipped[2 * i + 1] = zip_high_shorts(rows[i], rows[i + 4]);
        }
        UNROLLED for (int i = 0; i < 8; i++) rows[i] = zipped[i];
    }
}

/* Replaces eight samples by their frequencies, in the order of `place_coefficient`. */
INLINE void analyse(Shorts values[8], int shift) {
    static const int FREQUENCIES[8] = {0, 4, 2, 6, 1, 3, 5, 7};
    Shorts low[2][2], high[2][2]; /* Pairs of sums for even frequencies, of differences for odd. */
    UNROLLED for (int i = 0; i < 2; i++) {
        Shorts a = values[2 * i], b = values[2 * i + 1];
        Shorts mirrored_a = values[7 - 2 * i], mirrored_b = values[6 - 2 * i];
        low[0][i] = zip_low_shorts(a + mirrored_a, b + mirrored_b);
        high[0][i] = zip_high_shorts(a + mirrored_a, b + mirrored_b);
        low[1][i] = zip_low_shorts(a - mirrored_a, b - mirrored_b);
        high[1][i] = zip_high_shorts(a - mirrored_a, b - mirrored_b);
    }
    UNROLLED for (int rank = 0; rank < 8; rank++) {
        int k = FREQUENCIES[rank];
        int half = 1 << (shift - 1);
        Shorts outer = repeat_pair(BASIS[0][k], BASIS[1][k]);
        Shorts inner = repeat_pair(BASIS[2][k], BASIS[3][k]);
        Ints left = multiply_pairs(low[k % 2][0], outer) + multiply_pairs(low[k % 2][1], inner);
        Ints right = multiply_pairs(high[k % 2][0], outer) + multiply_pairs(high[k % 2][1], inner);
        values[rank] = pack_shorts((left + half) >> shift, (right + half) >> shift);
    }
}

static void analyse_blocks(const SourceBlock *blocks, int count, const float *restrict divisors,
                           int64_t stride) {
    for (int first = 0; first < count; first += LANES) {
        SourceBlock group[LANES];
        /* Spare lanes repeat the last block. */
        UNROLLED for (int i = 0; i < LANES; i++) group[i] = blocks[min(first + i, count - 1)];

        Lane lanes[LANES];
        Shorts values[8];
        UNROLLED for (int y = 0; y < 8; y++) {
            UNROLLED for (int i = 0; i < LANES; i++)
                lanes[i] = load_lane(group[i].samples + y * stride);
            values[y] = join_lanes(lanes);
        }
        transpose_shorts(values);
        analyse(values, FORWARD_ROW_SHIFT);
        transpose_shorts(values);
        analyse(values, FORWARD_COLUMN_SHIFT);
        UNROLLED for (int run = 0; run < 8; run++) {
            Shorts a = values[run % 4 * 2], b = values[run % 4 * 2 + 1];
            split_lanes((Bytes)(run < 4 ? zip_low_shorts(a, b) : zip_high_shorts(a, b)), lanes);
            UNROLLED for (int i = 0; i < LANES; i++)
                memcpy(group[i].coefficients + 8 * run, &lanes[i], sizeof(Lane));
        }
    }
    /* Rounds half away from zero. The numbers are small enough for floats to decide every tie. */
    for (int i = 0; i < count; i++) {
        int16_t *restrict block = blocks[i].coefficients;
        for (int k = 0; k < 64; k++)
            block[k] = (int)(block[k] / divisors[k] + __builtin_copysignf(0.5f, block[k]));
    }
}
