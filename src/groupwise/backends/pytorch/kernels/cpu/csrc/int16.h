// Products in 16-bit integers, for CPUs that multiply those faster than float32 and lack bfloat16.
//
// Each of a product's two vectors is rounded to whole multiples of its own `unit`, which is chosen
// to make its Euclidean length just under 2^15. So every element fits in 16 bits and, by the
// Cauchy-Schwarz inequality, the sum fits in 32. Like bfloat16s, the integers are kept in pairs.

#pragma once

#include <math.h>

#include "bfloat16.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif
#if defined(__AVX512VNNI__) && LANES == 16
#define INT16_INSTRUCTION(sums, a, b) _mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b)
#elif defined(__AVX2__) && LANES == 8
#define INT16_INSTRUCTION(sums, a, b) (words)sums + (words)_mm256_madd_epi16((__m256i)a, (__m256i)b)
#endif

typedef int32_t integers __attribute__((vector_size(sizeof(vector))));

// The unit of a vector whose squares add up to this. The small constant outweighs all the squares
// that underflow. A vector that is not finite has a unit that is not, and so has its product.
INLINE float unit_of(float squares) { return sqrtf(squares + 1e-30f) / 32700; }

// Adding 1.5 * 2^23 rounds a number to the nearest integer, which the low bits then hold.
INLINE uint32_t int16_pair(float first, float second, float per_unit) {
    const Number a = {first * per_unit + 12582912.0f}, b = {second * per_unit + 12582912.0f};
    return (a.bits & 0xffff) | b.bits << 16;
}

// The same for a pair of bfloat16.
INLINE uint32_t int16_pair_from(uint32_t pair, float per_unit) {
    return int16_pair(widened(pair), widened(pair >> 16), per_unit);
}

INLINE vector add_squares(vector sums, vector pairs) {
    return sums + (firsts(pairs) * firsts(pairs) + seconds(pairs) * seconds(pairs));
}

// Adds a.first * b.first + a.second * b.second to each lane's sum, which is a 32-bit integer.
INLINE void multiply_add_int16(vector *sums, vector a, vector b) {
#ifdef INT16_INSTRUCTION
    vector sum = (vector)(INT16_INSTRUCTION(*sums, a, b));
#else  // Never chosen for its speed, but a run may resume on another CPU.
    const integers first = ((integers)firsts(a) >> 16) * ((integers)firsts(b) >> 16);
    vector sum = (vector)((integers)*sums + first + ((integers)a >> 16) * ((integers)b >> 16));
#endif
    PIN(sum);
    *sums = sum;
}
