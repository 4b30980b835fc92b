/* XXH64 with seed 0. It detects changed bytes at about the speed of reading them. */
#include "integers.h"
#include "jpeg.h"

static const uint64_t PRIME_1 = 0x9E3779B185EBCA87, PRIME_2 = 0xC2B2AE3D27D4EB4F,
                      PRIME_3 = 0x165667B19E3779F9, PRIME_4 = 0x85EBCA77C2B2AE63,
                      PRIME_5 = 0x27D4EB2F165667C5;

INLINE uint64_t rotate(uint64_t value, int bits) { return value << bits | value >> (64 - bits); }

INLINE uint64_t mix(uint64_t accumulator, uint64_t input) {
    return rotate(accumulator + input * PRIME_2, 31) * PRIME_1;
}

INLINE uint64_t merge(uint64_t hash, uint64_t accumulator) {
    return (hash ^ mix(0, accumulator)) * PRIME_1 + PRIME_4;
}

static uint64_t checksum(const uint8_t *at, int64_t size) {
    int64_t left = size;
    uint64_t hash = PRIME_5;
    if (left >= 32) {
        uint64_t a = PRIME_1 + PRIME_2, b = PRIME_2, c = 0, d = -PRIME_1;
        for (; left >= 32; at += 32, left -= 32) {
            a = mix(a, load_le64(at));
            b = mix(b, load_le64(at + 8));
            c = mix(c, load_le64(at + 16));
            d = mix(d, load_le64(at + 24));
        }
        hash = rotate(a, 1) + rotate(b, 7) + rotate(c, 12) + rotate(d, 18);
        hash = merge(merge(merge(merge(hash, a), b), c), d);
    }
    hash += size;
    for (; left >= 8; at += 8, left -= 8)
        hash = rotate(hash ^ mix(0, load_le64(at)), 27) * PRIME_1 + PRIME_4;
    for (; left >= 4; at += 4, left -= 4)
        hash = rotate(hash ^ load_le32(at) * PRIME_1, 23) * PRIME_2 + PRIME_3;
    for (; left >= 1; at++, left--) hash = rotate(hash ^ *at * PRIME_5, 11) * PRIME_1;
    hash = (hash ^ hash >> 33) * PRIME_2;
    hash = (hash ^ hash >> 29) * PRIME_3;
    return hash ^ hash >> 32;
}

void checksum_each(const int64_t *addresses, const int64_t *sizes, int64_t count, uint64_t *out) {
    for (int64_t i = 0; i < count; i++)
        out[i] = checksum((const uint8_t *)(intptr_t)addresses[i], sizes[i]);
}
