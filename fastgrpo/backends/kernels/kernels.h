// The kernels that decode_layer.cpp calls. Each is described where it is defined.
#pragma once

#include <cstdint>

extern "C" {
void linear(float* inputs, void* weight, void* down, void* up, float* inner, float* outputs, long rows,
            long in_features, long out_features, long rank, long rounds);
void rms_norm(float* inputs, float* weight, float* outputs, long rows, long width, double epsilon);
void rotate(float* inputs, float* cos, float* sin, float* outputs, long tokens, long heads, long size,
            long token_stride, double direction);
void swiglu(float* inputs, float* outputs, long rows, long width);
void cached_attention(float* query, float* key, float* value, float* output, void* cache, int32_t* paths,
                      int32_t* lengths, long rows, long width, long capacity, long heads, long key_heads, long size,
                      double scale, long is_bfloat16);
}
