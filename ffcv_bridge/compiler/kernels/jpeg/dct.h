/* The definition of libjpeg's accurate integer inverse DCT ("islow"), which Pillow uses.
 *
 * It transforms the columns of a block and then its rows. A pass rounds only once, at its end, so
 * it equals a product with an integer matrix, however the sums are arranged.
 */
#pragma once

#include <stdint.h>

enum { COLUMN_SHIFT = 11, ROW_SHIFT = 18 };
/* libjpeg-turbo's vectorized code adds pairs of the columns' results in 16 bits. If any result is
 * outside [-COLUMN_LIMIT, COLUMN_LIMIT), its pixels may differ from ours. No encoder causes that.
 */
enum { COLUMN_LIMIT = 1 << 14 };
/* The forward DCT's results are 8 times the coefficients. */
enum { FORWARD_ROW_SHIFT = 11, FORWARD_COLUMN_SHIFT = 15 };

/* The weight of each frequency in samples 0 to 3. Samples 7 to 4 negate the odd frequencies. */
static const int16_t BASIS[4][8] = {
    {8192, 11363, 10703, 9633, 8192, 6437, 4433, 2260},
    {8192, 9633, 4433, -2259, -8192, -11362, -10704, -6436},
    {8192, 6437, -4433, -11362, -8192, 2261, 10704, 9633},
    {8192, 2260, -10703, -6436, 8192, 9633, -4433, -11363},
};

/* 8 * row + column of each coefficient, in the order of the file. */
static const uint8_t ZIGZAG[64] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63,
};

/* Returns where a block keeps coefficient `k` of the zigzag order. The vectorized transform takes
 * frequencies in the pairs (0, 4), (2, 6), (1, 3) and (5, 7), and four columns at a time.
 */
static inline int place_coefficient(int k) {
    static const uint8_t RANK[8] = {0, 4, 2, 5, 1, 6, 3, 7};
    unsigned row = RANK[ZIGZAG[k] / 8], column = RANK[ZIGZAG[k] % 8];
    return column / 4 * 32 + row / 2 * 8 + column % 4 * 2 + row % 2;
}
