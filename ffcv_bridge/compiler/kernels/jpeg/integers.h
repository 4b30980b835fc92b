/* What both codecs use: hints to the compiler, loads at any alignment, and a little arithmetic. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "a little-endian processor is required, as it is for .beton files"
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#define RARELY(condition) __builtin_expect(!!(condition), 0)
#define USUALLY(condition) __builtin_expect(!!(condition), 1)

/* Compiles a function a second time, for processors with `feature`. glibc's loader chooses one.
 * The function must be static, because some releases of clang export it under another name.
 */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(PORTABLE)
#define ALSO_FOR(feature) __attribute__((target_clones(feature, "default")))
#else
#define ALSO_FOR(feature)
#endif

enum { CACHE_LINE = 64 };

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

INLINE uint32_t load_be32(const void *at) { return __builtin_bswap32(load_le32(at)); }

INLINE int load_be16(const uint8_t *at) { return at[0] << 8 | at[1]; }

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* Returns the first address in `memory` at which a cache line starts. */
INLINE void *align(void *memory) { return (char *)memory + -(uintptr_t)memory % CACHE_LINE; }

/* Rounds up to an odd number of cache lines, so that rows fall into different cache sets. */
INLINE int64_t pad_row(int64_t size) { return CACHE_LINE * (divide_up(size, CACHE_LINE) | 1); }
