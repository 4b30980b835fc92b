/* The decoder that seeks: it decodes only the MCUs that a crop needs, several runs at once. */
#pragma once

#include <stdint.h>

/* The bytes of a pixel. X is 255. */
typedef enum { RGB, BGR, RGBX } Order;

static inline int count_channels(Order order) { return order == RGBX ? 4 : 3; }

/* Returns the widest vectors that this processor can decode with, in bits. 0 means none. */
int64_t find_vector_bits(void);

/* Like `decode`, with vectors of 128, 256 or 512 bits, and with no fallback: returns -1 if the
 * table and the data disagree, or if a block of the crop overflows the inverse DCT. Given no table,
 * it finds the seek points, which checks the whole scan. It is memory-safe whatever the bytes are.
 * `order` is an `Order`, and the rows of `out` are `width` such pixels apart.
 */
int64_t decode_seeking(const uint8_t *data, int64_t size, int64_t height, int64_t width,
                       int64_t top, int64_t bottom, int64_t left, int64_t right,
                       int64_t vector_bits, int64_t order, uint8_t *out, const uint8_t *table,
                       int64_t table_size);
