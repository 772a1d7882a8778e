// One token of the gated delta rule. Each head's state comes from memory once, and goes back once.

#include "kernels.h"

// states is [heads, key_dim, value_dim], where `heads` counts those of all rows. query and key are
// [heads, key_dim], value and out [heads, value_dim], and decay and beta [heads].
void delta_step(float *out, float *states, const float *query, const float *key, const float *value,
                const float *decay, const float *beta, count heads, count key_dim, count value_dim,
                count threads) {
#pragma omp parallel for num_threads(threads)
    for (count head = 0; head < heads; head++) {
        float *state = states + head * key_dim * value_dim, *result = out + head * value_dim;
        const float *q = query + head * key_dim, *k = key + head * key_dim, kept = decay[head];
        float change[value_dim];
        for (count j = 0; j < value_dim; j++) change[j] = result[j] = 0;
        for (count i = 0; i < key_dim; i++)
#pragma omp simd
            for (count j = 0; j < value_dim; j++) change[j] += k[i] * state[i * value_dim + j];
        for (count j = 0; j < value_dim; j++)
            change[j] = (value[head * value_dim + j] - kept * change[j]) * beta[head];
        for (count i = 0; i < key_dim; i++)
#pragma omp simd
            for (count j = 0; j < value_dim; j++) {
                const float next = kept * state[i * value_dim + j] + k[i] * change[j];
                state[i * value_dim + j] = next;
                result[j] += q[i] * next;
            }
    }
}
