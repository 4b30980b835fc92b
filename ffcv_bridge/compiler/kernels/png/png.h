/* The PNG decoder's interface. It reports no errors: a file that it declines is left to Pillow. */
#pragma once

#include <stdint.h>

enum { GREY = 0, RGB = 2, INDEXED = 3, GREY_ALPHA = 4, RGBA = 6 }; /* The colour types. */

/* What a file holds besides its pixels. */
enum {
    HAS_METADATA = 1,         /* Pillow may have something in `info`. */
    HAS_LATE_METADATA = 2,    /* It may add to `info` when it loads the pixels. */
    HAS_UNKNOWN_METADATA = 4, /* Only opening the file shows what Pillow makes of it. */
    MAY_TROUBLE_LIBPNG = 8,   /* libpng or OpenCV may warn, fail or change the pixels. */
};

/* The options of `decode_files`. */
enum {
    SWAP_RED_AND_BLUE = 1,
    MATCH_LIBPNG = 2, /* Also decline image data that only libpng objects to. */
};

/* `native.py` has the same structure. */
typedef struct {
    const uint8_t *content;
    int64_t size;
    uint8_t *pixels; /* Room for HWC values: uint8, or native uint16 for 16 bits. */
    int64_t is_valid, findings;
    int64_t height, width, channels, depth, colour_type;
    int64_t palette_offset, palette_size;
    int64_t data_offset, data_size; /* The first IDAT chunk, and the contents of all together. */
} PngFile;

/* Fills in each file from its `content` and `size`. This reads no image data. */
void read_headers(PngFile *files, int64_t count, int64_t max_pixels);

/* Writes the `pixels` of each valid file, and clears `is_valid` if its image data is damaged.
 *
 * Grey of 2 or 4 bits is stretched to 0..255, as in Pillow. Palette indices and 1-bit values are
 * kept as they are.
 */
void decode_files(PngFile *files, int64_t count, int64_t options);
