/* Vectors of VECTOR_SIZE bytes, and the few operations that C's operators cannot express.
 *
 * A vector is one or more lanes of 16 bytes. Nothing but a load or a store crosses between lanes,
 * so the same code serves every width.
 */
#include "integers.h"

enum { LANES = VECTOR_SIZE / 16 };

typedef uint8_t Bytes __attribute__((vector_size(VECTOR_SIZE)));
typedef int16_t Shorts __attribute__((vector_size(VECTOR_SIZE)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(VECTOR_SIZE)));
typedef int32_t Ints __attribute__((vector_size(VECTOR_SIZE)));
typedef uint64_t Lane __attribute__((vector_size(16)));

#if defined(__x86_64__)
#include <immintrin.h>
#if VECTOR_SIZE == 16
#define NATIVE(x86, arm, a, b) _mm_##x86((__m128i)(a), (__m128i)(b))
#elif VECTOR_SIZE == 32
#define NATIVE(x86, arm, a, b) _mm256_##x86((__m256i)(a), (__m256i)(b))
#else
#define NATIVE(x86, arm, a, b) _mm512_##x86((__m512i)(a), (__m512i)(b))
#endif
#else
#include <arm_neon.h>
#define NATIVE(x86, arm, a, b) (arm)
#endif

/* a[2i] * b[2i] + a[2i + 1] * b[2i + 1] */
INLINE Ints multiply_pairs(Shorts a, Shorts b) {
    return (Ints)NATIVE(
        madd_epi16, vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)),
        a, b);
}

/* a * b / 32768, rounded half up. */
INLINE Shorts multiply_fraction(Shorts a, Shorts b) {
    return (Shorts)NATIVE(mulhrs_epi16, vqrdmulhq_s16(a, b), a, b);
}

/* Each lane gets the elements of `a` and then those of `b`, saturated. */
INLINE Shorts pack_shorts(Ints a, Ints b) {
    return (Shorts)NATIVE(packs_epi32, vqmovn_high_s32(vqmovn_s32(a), b), a, b);
}

INLINE Bytes pack_bytes(Shorts a, Shorts b) {
    return (Bytes)NATIVE(packus_epi16, vqmovun_high_s16(vqmovun_s16(a), b), a, b);
}

/* Each lane gets the elements from the low or the high halves of `a` and `b`, in turn. */
INLINE Shorts zip_low_bytes(Bytes a, Bytes b) {
    return (Shorts)NATIVE(unpacklo_epi8, vzip1q_u8(a, b), a, b);
}

INLINE Shorts zip_high_bytes(Bytes a, Bytes b) {
    return (Shorts)NATIVE(unpackhi_epi8, vzip2q_u8(a, b), a, b);
}

INLINE Shorts zip_low_shorts(Shorts a, Shorts b) {
    return (Shorts)NATIVE(unpacklo_epi16, vzip1q_s16(a, b), a, b);
}

INLINE Shorts zip_high_shorts(Shorts a, Shorts b) {
    return (Shorts)NATIVE(unpackhi_epi16, vzip2q_s16(a, b), a, b);
}

INLINE Ints zip_low_ints(Ints a, Ints b) {
    return (Ints)NATIVE(unpacklo_epi32, vzip1q_s32(a, b), a, b);
}

INLINE Ints zip_high_ints(Ints a, Ints b) {
    return (Ints)NATIVE(unpackhi_epi32, vzip2q_s32(a, b), a, b);
}

/* Picks bytes within each lane. An index of 128 gives 0. */
INLINE Bytes shuffle(Bytes a, Bytes indices) {
    return (Bytes)NATIVE(shuffle_epi8, vqtbl1q_u8(a, indices), a, indices);
}

INLINE Shorts load_shorts(const void *at) {
    Shorts vector;
    memcpy(&vector, at, sizeof vector);
    return vector;
}

INLINE Lane load_lane(const void *at) {
    Lane lane;
    memcpy(&lane, at, sizeof lane);
    return lane;
}

/* EACH_LANE repeats an initializer, `load_widened` turns bytes into shorts, `join_lanes` makes a
 * vector from its lanes, and `split_lanes` does the reverse.
 */
#if VECTOR_SIZE == 16
#define EACH_LANE(...) \
    { __VA_ARGS__ }
INLINE Shorts load_widened(const uint8_t *at) {
    return (Shorts)NATIVE(unpacklo_epi8, vmovl_u8(vld1_u8(at)), (Lane){load_le64(at)}, (Lane){0});
}
INLINE Shorts join_lanes(const Lane *lanes) { return (Shorts)lanes[0]; }
INLINE void split_lanes(Bytes vector, Lane *lanes) { lanes[0] = (Lane)vector; }
#elif VECTOR_SIZE == 32
#define EACH_LANE(...) \
    { __VA_ARGS__, __VA_ARGS__ }
INLINE Shorts load_widened(const uint8_t *at) {
    return (Shorts)_mm256_cvtepu8_epi16((__m128i)load_lane(at));
}
INLINE Shorts join_lanes(const Lane *lanes) {
    return (Shorts)_mm256_set_m128i((__m128i)lanes[1], (__m128i)lanes[0]);
}
INLINE void split_lanes(Bytes vector, Lane *lanes) {
    lanes[0] = (Lane)_mm256_castsi256_si128((__m256i)vector);
    lanes[1] = (Lane)_mm256_extracti128_si256((__m256i)vector, 1);
}
#else
#define EACH_LANE(...) \
    { __VA_ARGS__, __VA_ARGS__, __VA_ARGS__, __VA_ARGS__ }
INLINE Shorts load_widened(const uint8_t *at) {
    return (Shorts)_mm512_cvtepu8_epi16(_mm256_loadu_si256((const void *)at));
}
INLINE Shorts join_lanes(const Lane *lanes) {
    __m512i vector = _mm512_castsi128_si512((__m128i)lanes[0]);
    vector = _mm512_inserti32x4(vector, (__m128i)lanes[1], 1);
    vector = _mm512_inserti32x4(vector, (__m128i)lanes[2], 2);
    return (Shorts)_mm512_inserti32x4(vector, (__m128i)lanes[3], 3);
}
INLINE void split_lanes(Bytes vector, Lane *lanes) {
    lanes[0] = (Lane)_mm512_castsi512_si128((__m512i)vector);
    lanes[1] = (Lane)_mm512_extracti32x4_epi32((__m512i)vector, 1);
    lanes[2] = (Lane)_mm512_extracti32x4_epi32((__m512i)vector, 2);
    lanes[3] = (Lane)_mm512_extracti32x4_epi32((__m512i)vector, 3);
}
#endif

INLINE Shorts repeat_pair(int16_t a, int16_t b) {
    return (Shorts)EACH_LANE(a, b, a, b, a, b, a, b);
}
