/* Integer helpers: loads at any alignment in a stated byte order, and a little arithmetic. */
#pragma once

#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "a little-endian processor is required, as it is for .beton files"
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

INLINE uint32_t load_le32(const void *at) {
    uint32_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

INLINE uint64_t load_le64(const void *at) {
    uint64_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

INLINE uint64_t load_be64(const void *at) { return __builtin_bswap64(load_le64(at)); }

INLINE int load_be16(const uint8_t *at) { return at[0] << 8 | at[1]; }

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
