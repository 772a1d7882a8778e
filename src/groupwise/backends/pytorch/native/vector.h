// Vectors as wide as this CPU's, in the extension that GCC and Clang share.

#pragma once

#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

// Rows of a product at once, so that their sums fit in the 32 or the 16 registers.
#if defined(__AVX512F__) || defined(__aarch64__)
#define TILE 8
#else
#define TILE 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))

typedef int64_t count;
typedef float vector __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));

INLINE count least(count a, count b) { return a < b ? a : b; }

// exp(x) for x <= 0, to a relative 2e-7. Unlike expf, a loop over it can be vectorised.
// Below exp(-50) it is 0, which keeps products clear of the slow subnormal numbers.
INLINE float exp_negative(float x) {
    // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer, which the low bits then hold.
    const float rounder = 12582912.0f, shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    const float r = x - n * 0.693145752f - n * 1.42860677e-6f;
    float taylor = 1.0f / 5040;
    taylor = taylor * r + 1.0f / 720;
    taylor = taylor * r + 1.0f / 120;
    taylor = taylor * r + 1.0f / 24;
    taylor = taylor * r + 1.0f / 6;
    taylor = taylor * r + 0.5f;
    taylor = taylor * r + 1.0f;
    taylor = taylor * r + 1.0f;
    union { float value; uint32_t bits; } power = {shifted};
    power.bits = (power.bits + 127) << 23;
    return x < -50.0f ? 0 : taylor * power.value;
}

INLINE float dot(const float *a, const float *b, count length) {
    vector sums = {0};
    float sum = 0;
    count i = 0;
    for (; i + LANES <= length; i += LANES) sums += *(vector *)(a + i) * *(vector *)(b + i);
    for (; i < length; i++) sum += a[i] * b[i];
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sum;
}
