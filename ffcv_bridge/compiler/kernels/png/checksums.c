#include "checksums.h"

static const uint32_t CRC_POLYNOMIAL = 0xEDB88320;

/* By n and byte: the remainder of that byte followed by n zero bytes. */
static uint32_t remainders[8][256];

__attribute__((constructor)) static void tabulate_remainders(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int zeros = 0; zeros < 8; zeros++) {
            for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1) * CRC_POLYNOMIAL;
            remainders[zeros][byte] = crc;
        }
    }
}

static uint32_t update_crc(uint32_t crc, const uint8_t *bytes, int64_t size) {
    for (; size >= 8; bytes += 8, size -= 8) {
        uint64_t word = load_le64(bytes) ^ crc;
        crc = 0;
        UNROLLED for (int i = 0; i < 8; i++) crc ^= remainders[7 - i][word >> 8 * i & 255];
    }
    for (; size; bytes++, size--) crc = crc >> 8 ^ remainders[0][(crc ^ *bytes) & 255];
    return crc;
}

#ifdef HAS_X86_INTRINSICS
/* Folds a positive multiple of 64 bytes into 64 bytes that have the same remainder. */
__attribute__((target("pclmul"))) static uint32_t fold_crc(uint32_t crc, const uint8_t *bytes,
                                                           int64_t size) {
    /* The remainders of x^(512 - 32) and x^(512 + 32), with their 33 bits reversed. */
    const __m128i factors = _mm_set_epi64x(0x1C6E41596, 0x154442BD4);
    __m128i sums[4];
    memcpy(sums, bytes, sizeof sums);
    sums[0] ^= _mm_cvtsi32_si128(crc);
    for (int64_t at = 64; at < size; at += 64) {
        UNROLLED for (int i = 0; i < 4; i++) {
            sums[i] = _mm_clmulepi64_si128(sums[i], factors, 0x00) ^
                      _mm_clmulepi64_si128(sums[i], factors, 0x11) ^
                      (__m128i)load_bytes(bytes + at + 16 * i);
        }
    }
    return update_crc(0, (const uint8_t *)sums, sizeof sums);
}
#endif

uint32_t compute_crc(const uint8_t *bytes, int64_t size) {
    uint32_t crc = ~0u;
    int64_t folded = 0;
#ifdef HAS_X86_INTRINSICS
    if (size >= 64 && __builtin_cpu_supports("pclmul")) {
        folded = size - size % 64;
        crc = fold_crc(crc, bytes, folded);
    }
#endif
    return ~update_crc(crc, bytes + folded, size - folded);
}

enum {
    ADLER_MODULUS = 65521,
    COLUMNS = 32,   /* Each column has its own sums, so that the compiler vectorises them. */
    SHORT_RUN = 16, /* This many rows fit sums of 16 bits, */
    LONG_RUN = 256, /* and this many short runs fit sums of 32 bits. */
};

ALSO_FOR("avx2") static uint32_t sum_adler(uint32_t adler, const uint8_t *bytes, int64_t size) {
    uint64_t low = adler & 0xFFFF;
    uint64_t high = adler >> 16;
    while (size >= SHORT_RUN * COLUMNS) {
        int64_t runs = min(size / (SHORT_RUN * COLUMNS), LONG_RUN);
        uint32_t sums[COLUMNS] = {0}, totals[COLUMNS] = {0};
        for (int64_t run = 0; run < runs; run++, bytes += SHORT_RUN * COLUMNS) {
            for (int x = 0; x < COLUMNS; x++) {
                uint16_t sum = 0, total = 0;
                UNROLLED for (int y = 0; y < SHORT_RUN; y++) {
                    sum += bytes[y * COLUMNS + x];
                    total += sum;
                }
                totals[x] += SHORT_RUN * sums[x] + total;
                sums[x] += sum;
            }
        }
        size -= runs * SHORT_RUN * COLUMNS;
        high += low * runs * SHORT_RUN * COLUMNS;
        for (int x = 0; x < COLUMNS; x++) {
            low += sums[x];
            high += (uint64_t)COLUMNS * totals[x] - (uint64_t)x * sums[x];
        }
        low %= ADLER_MODULUS;
        high %= ADLER_MODULUS;
    }
    for (int64_t i = 0; i < size; i++) {
        low += bytes[i];
        high += low;
    }
    return high % ADLER_MODULUS << 16 | low % ADLER_MODULUS;
}

uint32_t update_adler(uint32_t adler, const uint8_t *bytes, int64_t size) {
    return sum_adler(adler, bytes, size);
}
