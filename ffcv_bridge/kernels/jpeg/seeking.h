/* The decoder that seeks: it decodes only the MCUs that a crop needs, several runs at once. */
#pragma once

#include <stdint.h>

/* Returns the widest vectors that this processor can decode with, in bits. 0 means none. */
int64_t find_vector_bits(void);

/* Like `decode`, with vectors of 128, 256 or 512 bits, and with no fallback: returns -1 if the
 * table and the data disagree. It is memory-safe whatever their bytes are.
 */
int64_t decode_seeking(const uint8_t *data, int64_t size, int64_t height, int64_t width,
                       int64_t top, int64_t bottom, int64_t left, int64_t right,
                       int64_t vector_bits, uint8_t *out, const uint8_t *table, int64_t table_size);
