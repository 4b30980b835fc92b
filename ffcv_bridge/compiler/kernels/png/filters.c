/* A filter predicts each byte from its neighbours to the left, above, and in the corner between.
 *
 * So the bytes of a row cannot be restored together, but those on a diagonal can. A vector holds a
 * byte from each row of a strip, and each row runs one pixel behind the row above it.
 */
#include "filters.h"

enum { NONE, SUB, UP, AVERAGE, PAETH };
enum { MAX_STEP = 4 };

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Bytes){__VA_ARGS__})
#endif

INLINE Bytes choose(Bytes mask, Bytes a, Bytes b) { return (a & mask) | (b & ~mask); }

#ifdef HAS_X86_INTRINSICS
INLINE Bytes lesser(Bytes a, Bytes b) { return (Bytes)_mm_min_epu8((__m128i)a, (__m128i)b); }
INLINE Bytes greater(Bytes a, Bytes b) { return (Bytes)_mm_max_epu8((__m128i)a, (__m128i)b); }
INLINE Bytes excess(Bytes a, Bytes b) { return (Bytes)_mm_subs_epu8((__m128i)a, (__m128i)b); }
#else
INLINE Bytes lesser(Bytes a, Bytes b) { return choose((Bytes)(a < b), a, b); }
INLINE Bytes greater(Bytes a, Bytes b) { return choose((Bytes)(a < b), b, a); }
INLINE Bytes excess(Bytes a, Bytes b) { return (a - b) & (Bytes)(a > b); }
#endif

/* The neighbour nearest to `left + above - corner`, found with no value of more than 8 bits.
 * The corner wins only if it lies in the middle third between the other two.
 */
INLINE Bytes predict_paeth(Bytes left, Bytes above, Bytes corner) {
    Bytes low = lesser(left, above);
    Bytes high = greater(left, above);
    Bytes to_low = excess(corner, low);
    Bytes to_high = excess(high, corner);
    Bytes takes_high = (Bytes)(to_low <= excess(to_high, to_low));
    Bytes takes_low = (Bytes)(to_high <= excess(to_low, to_high));
    return choose(takes_high, high, choose(takes_low, low, corner));
}

INLINE Bytes predict_average(Bytes left, Bytes above) {
    return (left & above) + ((left ^ above) >> 1);
}

/* Transposes 16 x 16 bytes. The strides are the distances between vectors. */
INLINE void transpose(uint8_t *to, int64_t to_stride, const uint8_t *from, int64_t from_stride) {
    Bytes vectors[16], zipped[16];
    UNROLLED for (int i = 0; i < 16; i++) vectors[i] = load_bytes(from + i * from_stride);
    UNROLLED for (int pass = 0; pass < 4; pass++) {
        UNROLLED for (int i = 0; i < 8; i++) {
            Bytes a = vectors[i], b = vectors[i + 8];
            zipped[2 * i] = SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            zipped[2 * i + 1] =
                SHUFFLE(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
        }
        UNROLLED for (int i = 0; i < 16; i++) vectors[i] = zipped[i];
    }
    UNROLLED for (int i = 0; i < 16; i++) store_bytes(to + i * to_stride, vectors[i]);
}

/* Moves each row's byte to the row below. The first row gets `top`. */
INLINE Bytes shift_down(Bytes column, uint8_t top) {
    Bytes zero = {0};
    return SHUFFLE(column, zero, 16, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14) |
           (Bytes){top};
}

/* `hardest` is the costliest filter in the strip: SUB, then PAETH, then AVERAGE. */
INLINE void undo_diagonals(const Strip *strip, const uint8_t *filtered, Bytes filters, int step,
                           int hardest) {
    const Bytes ROWS = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    /* With the unused neighbours set to 0, Paeth's predictor also serves NONE, SUB and UP. */
    Bytes uses_left = (Bytes)((filters != NONE) & (filters != UP));
    Bytes uses_above = (Bytes)(filters >= UP);
    Bytes is_average = (Bytes)(filters == AVERAGE);
    Bytes previous[MAX_STEP] = {0}, corners[MAX_STEP] = {0};
    const int64_t size = strip->row_size, pitch = strip->pitch;
    uint8_t *rows = strip->rows;
    const uint8_t *top = rows + (STRIP_ROWS - 1) * pitch; /* It is read before it is replaced. */
    for (int64_t x = 0; x < size + (STRIP_ROWS - 1) * step; x += 16 * step) {
        Bytes columns[16 * MAX_STEP];
        for (int i = 0; i < 16 * step; i += 16)
            transpose((uint8_t *)&columns[i], 16, filtered + 1 + x + i, size + 1 - step);
        if (!x) /* Whatever is left of the image counts as 0. */
            for (int i = 0; i < 16 * step; i++) columns[i] &= (Bytes)(ROWS <= (uint8_t)(i / step));
        for (int i = 0; i < 16 * step; i += step) {
            UNROLLED for (int channel = 0; channel < step; channel++) {
                Bytes left = previous[channel] & uses_left;
                Bytes above = shift_down(previous[channel], top[x + i + channel]) & uses_above;
                Bytes prediction = left | above;
                if (hardest != SUB) prediction = predict_paeth(left, above, corners[channel]);
                if (hardest == AVERAGE)
                    prediction = choose(is_average, predict_average(left, above), prediction);
                previous[channel] = columns[i + channel] += prediction;
                corners[channel] = above & uses_left;
            }
        }
        for (int i = 0; i < 16 * step; i += 16)
            transpose(rows + x + i, pitch - step, (uint8_t *)&columns[i], 16);
    }
}

/* For strips whose filters are all NONE or UP. */
INLINE void undo_rows(const Strip *strip, const uint8_t *filtered, int count) {
    const int64_t size = strip->row_size;
    const uint8_t *above = strip->rows + (STRIP_ROWS - 1) * strip->pitch;
    for (int y = 0; y < count; y++, filtered += size + 1) {
        uint8_t *row = strip->rows + y * strip->pitch;
        uint8_t mask = filtered[0] == UP ? 255 : 0;
        for (int64_t x = 0; x < size; x += 16)
            store_bytes(row + x, load_bytes(filtered + 1 + x) + (load_bytes(above + x) & mask));
        above = row;
    }
}

INLINE void undo_with_step(const Strip *strip, const uint8_t *filtered, Bytes filters,
                           unsigned used, int step) {
    if (used & 1 << AVERAGE) undo_diagonals(strip, filtered, filters, step, AVERAGE);
    else if (used & 1 << PAETH) undo_diagonals(strip, filtered, filters, step, PAETH);
    else undo_diagonals(strip, filtered, filters, step, SUB);
}

ALSO_FOR("avx2") static bool undo(const Strip *strip, const uint8_t *filtered, int count) {
    Bytes filters = {0};
    unsigned used = 0;
    for (int y = 0; y < count; y++) {
        uint8_t filter = filtered[y * (strip->row_size + 1)];
        if (filter > PAETH) return false;
        filters[y] = filter;
        used |= 1 << filter;
    }
    if (!(used & ~(1 << NONE | 1 << UP))) undo_rows(strip, filtered, count);
    else if (strip->step == 1) undo_with_step(strip, filtered, filters, used, 1);
    else if (strip->step == 2) undo_with_step(strip, filtered, filters, used, 2);
    else if (strip->step == 3) undo_with_step(strip, filtered, filters, used, 3);
    else undo_with_step(strip, filtered, filters, used, 4);
    return true;
}

bool undo_filters(const Strip *strip, const uint8_t *filtered, int count) {
    return undo(strip, filtered, count);
}
