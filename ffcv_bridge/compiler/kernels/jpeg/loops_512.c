/* The hot loops for x86 with AVX-512. */
#include "loops.h"

#if defined(__x86_64__)
#define VECTOR_SIZE 64
#define INSTRUCTIONS "avx512f,avx512bw,avx512vl,bmi,bmi2"
#define LOOPS LOOPS_512
#include "loop_all.h"
#endif
