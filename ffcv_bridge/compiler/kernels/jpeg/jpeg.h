/* The functions that kernels call through their addresses, without the GIL and from any thread.
 *
 * Every argument is a 64-bit integer or a pointer. No function keeps state between calls.
 */
#pragma once

#include <stdint.h>

enum {
    FAST_DCT = 1,     /* FFCV's inverse DCT instead of Pillow's. */
    VERIFY = 2,       /* Read to the end of the data: much corruption is detected only there. */
    LIBJPEG_ONLY = 4, /* The reference, for tests and benchmarks. */
    MESSAGE_SIZE = 96,
};

/* Decodes rows [top, bottom) and at least columns [left, right) as RGB. `out` holds those rows at
 * full width, 3 * width bytes apart. Returns the image column that each row of `out` starts with,
 * or -1 with the cause in `message`. If no rows are requested, only the header is checked.
 *
 * Without FAST_DCT, only the crop's blocks are decoded. They are found by scanning the data, or
 * from a seek table, with which VERIFY is ignored. If the table turns out not to fit the data,
 * libjpeg-turbo decodes and verifies them instead.
 */
int64_t decode(const uint8_t *data, int64_t size, int64_t height, int64_t width, int64_t top,
               int64_t bottom, int64_t left, int64_t right, int64_t flags, uint8_t *out,
               char *message, const uint8_t *table, int64_t table_size);

/* Writes a seek table of at most `capacity` bytes and returns its size. A table is a promise that
 * `decode` verifies the data without complaint, and gives the same pixels with and without it.
 * Returns 0 if that cannot be promised, or if the capacity is too small.
 */
int64_t find_seek_points(const uint8_t *data, int64_t size, int64_t height, int64_t width,
                         uint8_t *table, int64_t capacity);

/* Writes the RGB image that results from saving `pixels` as a JPEG of `quality`, and decoding it.
 * The rows of `pixels` are `stride` bytes apart, and those of `out` 3 * width. Returns 0, or -1 if
 * memory ran out, a side is not from 1 to 2^24, or the processor lacks vectors of `vector_bits`.
 */
int64_t round_trip(const uint8_t *pixels, int64_t stride, int64_t height, int64_t width,
                   int64_t quality, int64_t vector_bits, uint8_t *out);

/* Writes the XXH64 hash, with seed 0, of each of `count` ranges of memory. */
void checksum_each(const int64_t *addresses, const int64_t *sizes, int64_t count, uint64_t *out);
