/* Vectors of 16 bytes, for any processor. x86 has a few faster ways, which PORTABLE turns off. */
#pragma once

#include "../jpeg/integers.h"

#if defined(__x86_64__) && !defined(PORTABLE)
#define HAS_X86_INTRINSICS
#include <immintrin.h>
#endif

typedef uint8_t Bytes __attribute__((vector_size(16)));

INLINE Bytes load_bytes(const uint8_t *at) {
    Bytes vector;
    memcpy(&vector, at, sizeof vector);
    return vector;
}

INLINE void store_bytes(uint8_t *at, Bytes vector) { memcpy(at, &vector, sizeof vector); }
