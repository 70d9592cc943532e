#pragma once

// Compiles a function for each width of vector, and runs the widest that the processor has.
#ifdef __x86_64__
#define TS_FOR_EACH_VECTOR_WIDTH __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define TS_FOR_EACH_VECTOR_WIDTH
#endif
