// The steps between a block's products, and their gradients, each in one pass over memory.
//
// Activations are [rows, width]. A forward step may write over its first input.

#include <math.h>

#include "kernels.h"

#define FOR_EACH_ROW \
    _Pragma("omp parallel for num_threads(threads) if (rows * width > 16384)") \
    for (count row = 0; row < rows; row++)

void rms_norm(float *out, const float *x, const float *weight, count rows, count width,
              float epsilon, count threads) {
    FOR_EACH_ROW {
        const float *own = x + row * width;
        const float scale = 1 / sqrtf(dot(own, own, width) / width + epsilon);
#pragma omp simd
        for (count i = 0; i < width; i++) out[row * width + i] = own[i] * scale * weight[i];
    }
}

void rms_norm_backward(float *out, const float *gradient, const float *x, const float *weight,
                       count rows, count width, float epsilon, count threads) {
    FOR_EACH_ROW {
        const float *own = x + row * width;
        float *result = out + row * width;
        for (count i = 0; i < width; i++) result[i] = gradient[row * width + i] * weight[i];
        const float scale = 1 / sqrtf(dot(own, own, width) / width + epsilon);
        const float along = dot(result, own, width) / width * scale * scale;
        for (count i = 0; i < width; i++) result[i] = (result[i] - own[i] * along) * scale;
    }
}

// Turns each head's pairs (i, i + dim / 2) by the angles whose cos and sin are [rows, dim].
// `sign` -1 turns them back, which is also the gradient.
void rotate(float *out, const float *x, const float *cos, const float *sin, count rows, count width,
            count dim, float sign, count threads) {
    const count half = dim / 2;
    FOR_EACH_ROW
        for (count head = row * width; head < (row + 1) * width; head += dim)
#pragma omp simd
            for (count i = 0; i < half; i++) {
                const float c = cos[row * dim + i], s = sin[row * dim + i] * sign;
                const float a = x[head + i], b = x[head + half + i];
                out[head + i] = a * c - b * s;
                out[head + half + i] = b * c + a * s;
            }
}

INLINE float sigmoid(float x) {
    const float small = exp_negative(-fabsf(x));
    return (x < 0 ? small : 1) / (1 + small);
}

// silu(gate) * up
void swiglu(float *out, const float *gate, const float *up, count rows, count width,
            count threads) {
    FOR_EACH_ROW
#pragma omp simd
        for (count i = row * width; i < (row + 1) * width; i++)
            out[i] = gate[i] * sigmoid(gate[i]) * up[i];
}

void swiglu_backward(float *to_gate, float *to_up, const float *gradient, const float *gate,
                     const float *up, count rows, count width, count threads) {
    FOR_EACH_ROW
#pragma omp simd
        for (count i = row * width; i < (row + 1) * width; i++) {
            const float share = sigmoid(gate[i]), flow = gradient[i] * share;
            to_gate[i] = flow * up[i] * (1 + gate[i] * (1 - share));
            to_up[i] = flow * gate[i];
        }
}

// `softmax_slice` in operators.py, in place on logits [rows, width]. The others are [rows].
void softmax_slice(float *decay, float *logits, float *highest, float *total, count rows,
                   count width, float temperature, count threads) {
    const float sharpness = 1 / temperature;
    FOR_EACH_ROW {
        float *own = logits + row * width, most = highest[row], sum = 0;
#pragma omp simd reduction(max : most)
        for (count i = 0; i < width; i++) most = own[i] > most ? own[i] : most;
#pragma omp simd reduction(+ : sum)
        for (count i = 0; i < width; i++) sum += own[i] = exp_negative((own[i] - most) * sharpness);
        decay[row] = exp_negative((highest[row] - most) * sharpness);
        total[row] = total[row] * decay[row] + sum;
        highest[row] = most;
    }
}
