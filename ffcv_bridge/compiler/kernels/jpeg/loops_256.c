/* The hot loops for x86 with AVX2. */
#include "loops.h"

#if defined(__x86_64__)
#define VECTOR_SIZE 32
#define INSTRUCTIONS "avx2,bmi,bmi2"
#define LOOPS LOOPS_256
#include "loop_all.h"
#endif
