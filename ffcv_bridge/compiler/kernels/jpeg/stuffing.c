/* Byte stuffing: in a scan, a zero follows each 0xFF that is not part of a marker. */
#include "scanning.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

enum {
    CHUNK = 64,
    AHEAD = 1024, /* A file is seldom in the cache, so bytes are fetched this far ahead. */
};

/* Returns a bit for each of a chunk's bytes, which is set if it is 0xFF. */
INLINE uint64_t find_all_ones(const uint8_t *chunk) {
    uint64_t found = 0;
    UNROLLED for (int i = 0; i < CHUNK; i += 16) {
#if defined(__x86_64__)
        __m128i bytes = _mm_loadu_si128((const void *)(chunk + i));
        found |= (uint64_t)_mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_set1_epi8(-1))) << i;
#elif defined(__aarch64__)
        uint8x16_t bits = vceqq_u8(vld1q_u8(chunk + i), vdupq_n_u8(0xFF)) &
                          vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
        found |= (uint64_t)(vaddv_u8(vget_low_u8(bits)) | vaddv_u8(vget_high_u8(bits)) << 8) << i;
#else
        for (int j = i; j < i + 16; j++) found |= (uint64_t)(chunk[j] == 0xFF) << j;
#endif
    }
    return found;
}

int64_t unstuff(const uint8_t *data, int64_t size, int64_t *offset, int64_t stop, uint8_t *out,
                uint32_t **zeros) {
    uint32_t unused;
    uint32_t *zero = zeros ? *zeros : &unused;
    int64_t at = *offset;
    int64_t is_listing = zeros != NULL;
    uint8_t *first = out;
    /* A chunk is the bytes after data[at], which is already at *out. Few have more than one zero,
     * so the first costs no branch: without one, the last byte is just copied again.
     */
    if (at + 2 * CHUNK + 1 < stop) {
        for (*out = data[at]; at + 2 * CHUNK + 1 < stop; at += CHUNK, out += CHUNK) {
            uint64_t found = find_all_ones(data + at);
            __builtin_prefetch((const void *)((uintptr_t)data + at + AHEAD));
            memcpy(out + 1, data + at + 1, CHUNK);
            do {
                int64_t is_found = found != 0;
                int64_t i = __builtin_ctzll(found | 1ull << 63) + 1;
                if (RARELY(data[at + i] & -is_found)) {
                    at += i - 1;
                    out += i - 1;
                    goto finish;
                }
                memcpy(out + i, data + at + i + is_found, CHUNK);
                *zero = at + i;
                zero += is_found & is_listing;
                out -= is_found;
            } while (found &= found - 1);
        }
        bool is_at_zero = data[at - 1] == 0xFF;
        at += is_at_zero;
        out += is_at_zero;
    }
    while (at < stop) {
        const uint8_t *found = memchr(data + at, 0xFF, stop - at);
        int64_t count = (found ? found - data : stop) - at;
        memcpy(out, data + at, count);
        at += count;
        out += count;
        if (!found || at + 1 == size || data[at + 1]) break;
        *out++ = 0xFF;
        *zero = at + 1;
        zero += is_listing;
        at += 2;
    }
finish:
    if (zeros) *zeros = zero;
    *offset = at;
    return out - first;
}
