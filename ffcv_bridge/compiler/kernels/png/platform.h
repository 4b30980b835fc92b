/* Chooses instruction sets. Defining PORTABLE leaves only the code that every processor runs. */
#pragma once

#include <stdbool.h>

#include "../jpeg/integers.h"

#if defined(__x86_64__) && !defined(PORTABLE)
#define HAS_X86_INTRINSICS
#include <immintrin.h>
#endif

/* Compiles a function a second time, for processors with `feature`. glibc's loader chooses one. */
#if defined(HAS_X86_INTRINSICS) && defined(__GLIBC__)
#define ALSO_FOR(feature) __attribute__((target_clones(feature, "default")))
#else
#define ALSO_FOR(feature)
#endif

#define RARELY(condition) __builtin_expect(!!(condition), 0)

typedef uint8_t Bytes __attribute__((vector_size(16)));

INLINE Bytes load_bytes(const uint8_t *at) {
    Bytes vector;
    memcpy(&vector, at, sizeof vector);
    return vector;
}

INLINE void store_bytes(uint8_t *at, Bytes vector) { memcpy(at, &vector, sizeof vector); }

INLINE uint32_t load_be32(const void *at) { return __builtin_bswap32(load_le32(at)); }
