/* Defines LOOPS with vectors of VECTOR_SIZE bytes, using on x86 the extensions in INSTRUCTIONS. */
#define PRAGMA(...) PRAGMA_EXPANDED(__VA_ARGS__)
#define PRAGMA_EXPANDED(...) _Pragma(#__VA_ARGS__)

#if defined(__x86_64__)
#include <immintrin.h>
#if defined(__clang__)
PRAGMA(clang attribute push(__attribute__((target(INSTRUCTIONS))), apply_to = function))
#else
PRAGMA(GCC target(INSTRUCTIONS))
#endif
#endif

#include "vectors.h"

#include "loop_colour.h"
#include "loop_forward.h"
#include "loop_idct.h"
#include "loop_symbols.h"

#if defined(__x86_64__) && defined(__clang__)
#pragma clang attribute pop
#endif

const Loops LOOPS = {decode_symbols, transform_blocks, convert_row, split_row, analyse_blocks};
