/* libjpeg's "fancy" chroma upsampling and its conversion from YCbCr to RGB, to the last bit.
 *
 * Even and odd pixels are held in separate vectors. That is how upsampling produces them, and it
 * widens bytes without a shuffle.
 */
#include "loops.h"

typedef struct {
    Shorts even, odd;
} Samples;

INLINE Samples load_samples(const uint8_t *at, int16_t centre) {
    UnsignedShorts both = (UnsignedShorts)load_shorts(at);
    return (Samples){(Shorts)(both & 255) - centre, (Shorts)(both >> 8) - centre};
}

/* The vertical half of upsampling, for the samples from -1 to count. Results are in quarters. */
INLINE void blend_rows(const uint8_t *near, const uint8_t *far, int count, int16_t *out) {
    for (int x = -1; x <= count; x += VECTOR_SIZE / 2) {
        Shorts blend = 3 * load_widened(near + x) + load_widened(far + x) - 4 * 128;
        memcpy(out + x + 1, &blend, sizeof blend);
    }
}

/* The sums are unsigned because the values past a row's end are arbitrary, and may overflow. */
INLINE Samples upsample(const int16_t *at, int reach, const uint16_t rounding[2]) {
    UnsignedShorts nearest = 3 * (UnsignedShorts)load_shorts(at);
    UnsignedShorts even = nearest + (UnsignedShorts)load_shorts(at - reach) + rounding[0];
    UnsignedShorts odd = nearest + (UnsignedShorts)load_shorts(at + reach) + rounding[1];
    return (Samples){(Shorts)even >> 4, (Shorts)odd >> 4};
}

/* libjpeg's weights are 1.402, -0.34414, -0.71414 and 1.772, rounded to 16 fractional bits. Their
 * whole parts are split off here. For red and blue, 15 bits round every input the same way.
 */
INLINE void convert(Shorts y, Shorts cb, Shorts cr, Shorts rgb[3]) {
    Shorts weights = repeat_pair(-22554, 65536 - 46802);
    Ints low = multiply_pairs(zip_low_shorts(cb, cr), weights) + 32768;
    Ints high = multiply_pairs(zip_high_shorts(cb, cr), weights) + 32768;
    rgb[0] = y + cr + multiply_fraction(cr, repeat_pair(13173, 13173));
    rgb[1] = y - cr + pack_shorts(low >> 16, high >> 16);
    rgb[2] = y + cb + multiply_fraction(cb, repeat_pair(25297, 25297));
}

/* Returns the indices that move a channel's bytes to their places in one third of the pixels. */
INLINE Bytes interleave_indices(uint8_t third, uint8_t channel) {
#define PIXEL(i) ((16 * third + i) / 3)
#define INDEX(i) ((16 * third + i) % 3 == channel ? PIXEL(i) / 2 + PIXEL(i) % 2 * 8 : 128)
    return (Bytes)EACH_LANE(INDEX(0), INDEX(1), INDEX(2), INDEX(3), INDEX(4), INDEX(5), INDEX(6),
                            INDEX(7), INDEX(8), INDEX(9), INDEX(10), INDEX(11), INDEX(12),
                            INDEX(13), INDEX(14), INDEX(15));
}

INLINE void store_triples(const Bytes channels[3], uint8_t *out) {
    Lane lanes[3][LANES];
    UNROLLED for (int third = 0; third < 3; third++) {
        Bytes bytes = {0};
        UNROLLED for (int c = 0; c < 3; c++)
            bytes |= shuffle(channels[c], interleave_indices(third, c));
        split_lanes(bytes, lanes[third]);
    }
    UNROLLED for (int i = 0; i < 3 * LANES; i++) memcpy(out + 16 * i, &lanes[i % 3][i / 3], 16);
}

INLINE void store_padded(const Bytes channels[3], uint8_t *out) {
    Bytes padding = ~(Bytes){0};
    Shorts even_rg = zip_low_bytes(channels[0], channels[1]);
    Shorts odd_rg = zip_high_bytes(channels[0], channels[1]);
    Shorts even_bx = zip_low_bytes(channels[2], padding);
    Shorts odd_bx = zip_high_bytes(channels[2], padding);
    Ints even[2] = {(Ints)zip_low_shorts(even_rg, even_bx),
                    (Ints)zip_high_shorts(even_rg, even_bx)};
    Ints odd[2] = {(Ints)zip_low_shorts(odd_rg, odd_bx), (Ints)zip_high_shorts(odd_rg, odd_bx)};
    Lane lanes[4][LANES];
    UNROLLED for (int half = 0; half < 2; half++) {
        split_lanes((Bytes)zip_low_ints(even[half], odd[half]), lanes[2 * half]);
        split_lanes((Bytes)zip_high_ints(even[half], odd[half]), lanes[2 * half + 1]);
    }
    UNROLLED for (int i = 0; i < 4 * LANES; i++) memcpy(out + 16 * i, &lanes[i % 4][i / 4], 16);
}

INLINE void store_pixels(const Shorts even[3], const Shorts odd[3], Order order, uint8_t *out) {
    Bytes channels[3]; /* Each lane has eight even pixels, and then eight odd ones. */
    UNROLLED for (int c = 0; c < 3; c++)
        channels[order == BGR ? 2 - c : c] = pack_bytes(even[c], odd[c]);
    if (order == RGBX)
        store_padded(channels, out);
    else
        store_triples(channels, out);
}

INLINE void convert_pixels(RowSamples row, bool is_grey, bool is_subsampled, Order order,
                           int width, uint8_t *out, int64_t room) {
    int64_t channels = count_channels(order);
    for (int64_t x = 0; x < width; x += VECTOR_SIZE) {
        Samples y = load_samples(row.luma + x, 0), chroma[2];
        Shorts even[3] = {y.even, y.even, y.even}, odd[3] = {y.odd, y.odd, y.odd};
        if (!is_grey) {
            UNROLLED for (int c = 0; c < 2; c++) {
                const int16_t *blend = row.blend[c] + x / 2 + 1;
                chroma[c] = is_subsampled ? upsample(blend, row.reach, row.rounding)
                                          : load_samples(row.near[c] + x, 128);
            }
            convert(y.even, chroma[0].even, chroma[1].even, even);
            convert(y.odd, chroma[0].odd, chroma[1].odd, odd);
        }
        if (USUALLY(channels * (x + VECTOR_SIZE) <= room)) {
            store_pixels(even, odd, order, out + channels * x);
        } else {
            uint8_t last[4 * VECTOR_SIZE];
            store_pixels(even, odd, order, last);
            memcpy(out + channels * x, last, channels * (width - x));
            return;
        }
    }
}

INLINE void convert_in_order(const RowSamples *row, Order order, int width, uint8_t *out,
                             int64_t room) {
    if (!row->near[0]) {
        convert_pixels(*row, true, false, order, width, out, room);
    } else if (!row->is_subsampled) {
        convert_pixels(*row, false, false, order, width, out, room);
    } else {
        for (int c = 0; c < 2; c++)
            blend_rows(row->near[c], row->far[c], (width + 1) / 2, row->blend[c]);
        convert_pixels(*row, false, true, order, width, out, room);
    }
}

static void convert_row(const RowSamples *row, int width, uint8_t *out, int64_t room) {
    switch (row->order) {
    case RGB: convert_in_order(row, RGB, width, out, room); break;
    case BGR: convert_in_order(row, BGR, width, out, room); break;
    case RGBX: convert_in_order(row, RGBX, width, out, room); break;
    }
}
