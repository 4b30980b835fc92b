/* The hot loops for Arm's NEON, and for x86 without AVX2. */
#include "loops.h"

#if defined(__x86_64__) || defined(__aarch64__)
#define VECTOR_SIZE 16
#define INSTRUCTIONS "ssse3"
#define LOOPS LOOPS_128
#include "loop_all.h"
#endif
