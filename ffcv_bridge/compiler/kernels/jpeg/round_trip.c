/* The pixels that libjpeg gives if it compresses an image with its defaults, and decodes the file.
 *
 * Entropy coding is lossless and takes most of that time, so it is left out: the quantized
 * coefficients go straight to the seeking decoder's planes, one row of 4:2:0 MCUs at a time.
 */
#include <stdlib.h>

#include "dct.h"
#include "jpeg.h"
#include "planes.h"

enum { MCU_BLOCKS = 6, CHUNK_MCUS = CHUNK_BLOCKS / MCU_BLOCKS, MAX_SIDE = 1 << 24 };

/* Tables K.1 and K.2 of the JPEG standard, for luma and chroma, row by row. */
static const uint8_t QUANTIZERS_AT_50[2][64] = {
    {16, 11, 10, 16, 24, 40,  51,  61,  12, 12, 14, 19, 26,  58,  60,  55,
     14, 13, 16, 24, 40, 57,  69,  56,  14, 17, 22, 29, 51,  87,  80,  62,
     18, 22, 37, 56, 68, 109, 103, 77,  24, 35, 55, 64, 81,  104, 113, 92,
     49, 64, 78, 87, 103, 121, 120, 101, 72, 92, 95, 98, 112, 100, 103, 99},
    {17, 18, 24, 47, 99, 99, 99, 99, 18, 21, 26, 66, 99, 99, 99, 99,
     24, 26, 56, 99, 99, 99, 99, 99, 47, 66, 99, 99, 99, 99, 99, 99,
     99, 99, 99, 99, 99, 99, 99, 99, 99, 99, 99, 99, 99, 99, 99, 99,
     99, 99, 99, 99, 99, 99, 99, 99, 99, 99, 99, 99, 99, 99, 99, 99},
};

/* The samples of one row of MCUs, centred on 0. All rows are `stride` samples apart. */
typedef struct {
    int16_t *luma;      /* 16 rows. */
    int16_t *chroma[2]; /* 8 rows each, of half the width. */
    int16_t *full[2];   /* 2 rows each: chroma before it is downsampled. */
    int64_t stride;
} Strip;

enum { STRIP_ROWS = 16 + 2 * 8 + 2 * 2 };

/* Writes a table as in a DQT segment, and what the forward DCT's results are divided by. */
static void scale_quantizers(const uint8_t *at_50, int quality, uint8_t *table, float *divisors) {
    int percent = quality < 50 ? 5000 / quality : 200 - 2 * quality;
    table[0] = 0;
    for (int k = 0; k < 64; k++) {
        table[1 + k] = min(max((at_50[ZIGZAG[k]] * percent + 50) / 100, 1), 255);
        divisors[place_coefficient(k)] = 8 * table[1 + k];
    }
}

static void downsample(const int16_t *restrict rows, int64_t stride, int16_t *restrict out) {
    const int16_t *below = rows + stride;
    /* libjpeg alternates between rounding halves down and up. */
    for (int64_t x = 0; x < stride; x += 4) {
        out[x / 2] = (rows[x] + rows[x + 1] + below[x] + below[x + 1] + 1) >> 2;
        out[x / 2 + 1] = (rows[x + 2] + rows[x + 3] + below[x + 2] + below[x + 3] + 2) >> 2;
    }
}

/* libjpeg pads to the right before it downsamples, and downwards mostly after. */
static void fill_strip(const Strip *strip, const Planes *planes, const uint8_t *pixels,
                       int64_t pixels_stride, int mcu_row) {
    int64_t stride = strip->stride;
    int64_t height = planes->header->height, width = planes->header->width;
    for (int i = 0; i < 16; i++) {
        int64_t y = 16 * mcu_row + i;
        int16_t *luma = strip->luma + i * stride;
        int16_t *cb = strip->full[0] + i % 2 * stride, *cr = strip->full[1] + i % 2 * stride;
        if (y < height + height % 2) {
            const uint8_t *row = pixels + min(y, height - 1) * pixels_stride;
            planes->loops->split_row(row, width, luma, cb, cr);
            for (int64_t x = width; x < stride; x++) {
                luma[x] = luma[x - 1];
                cb[x] = cb[x - 1];
                cr[x] = cr[x - 1];
            }
        } else {
            memcpy(luma, luma - stride, stride * sizeof *luma);
        }
        for (int c = 0; c < 2 && i % 2; c++)
            downsample(strip->full[c], stride, strip->chroma[c] + i / 2 * stride);
    }
}

/* Takes `count` MCUs of the strip, from `column` on, through both transforms. */
static void pass_mcus(const Strip *strip, const Planes *planes, float divisors[2][64], int row,
                      int column, int count) {
    int16_t coefficients[64 * CHUNK_BLOCKS];
    SourceBlock luma[4 * CHUNK_MCUS], chroma[2 * CHUNK_MCUS];
    for (int i = 0; i < count; i++) {
        int16_t *mcu = coefficients + 64 * MCU_BLOCKS * i;
        int64_t left = 16 * (column + i);
        for (int b = 0; b < 4; b++) {
            const int16_t *samples = strip->luma + b / 2 * 8 * strip->stride + left + b % 2 * 8;
            luma[4 * i + b] = (SourceBlock){samples, mcu + 64 * b};
        }
        for (int c = 0; c < 2; c++)
            chroma[2 * i + c] = (SourceBlock){strip->chroma[c] + left / 2, mcu + 64 * (4 + c)};
    }
    planes->loops->analyse_blocks(luma, 4 * count, divisors[0], strip->stride);
    planes->loops->analyse_blocks(chroma, 2 * count, divisors[1], strip->stride);
    add_mcus(planes, row, column, count, coefficients);
}

int64_t round_trip(const uint8_t *pixels, int64_t stride, int64_t height, int64_t width,
                   int64_t quality, int64_t vector_bits, uint8_t *out) {
    const Loops *loops = choose_loops(vector_bits);
    if (!loops || min(height, width) < 1 || max(height, width) > MAX_SIDE) return -1;
    uint8_t tables[2][65];
    float divisors[2][64];
    for (int i = 0; i < 2; i++)
        scale_quantizers(QUANTIZERS_AT_50[i], min(max(quality, 1), 100), tables[i], divisors[i]);
    Component luma = {.columns = 2, .rows = 2, .quantizers = tables[0]};
    Component chroma = {.columns = 1, .rows = 1, .quantizers = tables[1]};
    Header header = {
        .height = height,
        .width = width,
        .component_count = 3,
        .components = {luma, chroma, chroma},
        .mcu_rows = divide_up(height, 16),
        .mcu_columns = divide_up(width, 16),
        .blocks_per_mcu = MCU_BLOCKS,
    };

    Planes planes;
    if (!open_planes(&header, loops, (Box){0, height, 0, width}, RGB, out, &planes)) return -1;
    int64_t length = 16 * header.mcu_columns;
    void *memory = malloc(CACHE_LINE + STRIP_ROWS * length * sizeof(int16_t));
    if (!memory) {
        free(planes.memory);
        return -1;
    }
    int16_t *rows = align(memory);
    Strip strip = {rows,
                   {rows + 16 * length, rows + 24 * length},
                   {rows + 32 * length, rows + 34 * length},
                   length};

    for (int row = 0; row < header.mcu_rows; row++) {
        fill_strip(&strip, &planes, pixels, stride, row);
        for (int column = 0; column < header.mcu_columns; column += CHUNK_MCUS)
            pass_mcus(&strip, &planes, divisors, row, column,
                      min(CHUNK_MCUS, header.mcu_columns - column));
        write_pixels(&planes, row + 1);
    }
    free(memory);
    free(planes.memory);
    return 0;
}
