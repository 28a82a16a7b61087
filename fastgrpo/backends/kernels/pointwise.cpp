// The small steps of a decoder layer, each in one pass over its rows. `slope` is the gradient of a step's output.
#include "kernels.h"
#include "vectors.h"

namespace {

float dot(const float* first, const float* second, long count) {
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (long at = 0; at < count; at++) total += first[at] * second[at];
    return total;
}

Floats sigmoid(Floats x) {
    Floats small = exponential(x < 0 ? x : -x);
    return (x < 0 ? small : Floats{} + 1) / (1 + small);
}

}  // namespace

extern "C" void rms_norm(float* inputs, float* weight, float* outputs, long rows, long width, double epsilon) {
#pragma omp parallel for
    for (long row = 0; row < rows; row++) {
        const float* x = inputs + row * width;
        float scale = 1 / std::sqrt(dot(x, x, width) / width + (float)epsilon);
        for (long at = 0; at < width; at++) outputs[row * width + at] = x[at] * scale * weight[at];
    }
}

extern "C" void rms_norm_backward(float* inputs, float* weight, float* slope, float* gradient, long rows, long width,
                                  double epsilon) {
#pragma omp parallel for
    for (long row = 0; row < rows; row++) {
        const float* x = inputs + row * width;
        float* own = gradient + row * width;
        float scale = 1 / std::sqrt(dot(x, x, width) / width + (float)epsilon);
        for (long at = 0; at < width; at++) own[at] = slope[row * width + at] * weight[at] * scale;
        float along_inputs = dot(own, x, width) * scale * scale / width;  // the part that only rescales the row
        for (long at = 0; at < width; at++) own[at] -= x[at] * along_inputs;
    }
}

// Turns each head's two halves by its token's angles. With a `direction` of -1, this is its own backward pass.
extern "C" void rotate(float* inputs, float* cos, float* sin, float* outputs, long tokens, long heads, long size,
                       long token_stride, double direction) {
    long half = size / 2;
#pragma omp parallel for
    for (long token = 0; token < tokens; token++)
        for (long head = 0; head < heads; head++) {
            const float* x = inputs + token * token_stride + head * size;
            float* turned = outputs + (token * heads + head) * size;
#pragma omp simd
            for (long at = 0; at < half; at++) {
                float along = cos[token * size + at], across = sin[token * size + at] * (float)direction;
                float first = x[at], second = x[half + at];  // `outputs` may be `inputs`
                turned[at] = first * along - second * across;
                turned[half + at] = second * along + first * across;
            }
        }
}

// silu(gate) * up, where a row of `inputs` is the gate's `width` numbers and then the others. `width` is whole panels.
extern "C" void swiglu(float* inputs, float* outputs, long rows, long width) {
#pragma omp parallel for
    for (long row = 0; row < rows; row++)
        for (long at = 0; at < width; at += LANES) {
            Floats gate = load(inputs + 2 * row * width + at), up = load(inputs + (2 * row + 1) * width + at);
            store(outputs + row * width + at, gate * sigmoid(gate) * up);
        }
}

extern "C" void swiglu_backward(float* inputs, float* slope, float* gradient, long rows, long width) {
#pragma omp parallel for
    for (long row = 0; row < rows; row++)
        for (long at = 0; at < width; at += LANES) {
            long of_gate = 2 * row * width + at, of_up = of_gate + width;
            Floats gate = load(inputs + of_gate), share = sigmoid(gate), outer = load(slope + row * width + at) * share;
            store(gradient + of_gate, outer * load(inputs + of_up) * (1 + gate * (1 - share)));
            store(gradient + of_up, outer * gate);
        }
}
