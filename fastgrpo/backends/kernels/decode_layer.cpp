// A whole decoder layer for one new token in each row. With few rows, a dozen calls from Python are a large cost.
#include "kernels.h"
#include "vectors.h"

// decode_layer.py declares these two again, field by field.
struct Linear {
    void *weight, *down, *up;
    float* bias;
    long inputs, outputs, rank, rounds;
};

struct Layer {
    Linear qkv, out, gate_up, down;
    float *first_norm, *second_norm, *query_norm, *key_norm;
    long heads, key_heads, size;
    double epsilon, attention_scale, residual_scale;
};

namespace {

// The result holds until the next product.
float* project(const Linear& of, float* inputs, long rows) {
    static thread_local Scratch<float> inner_room, output_room;
    float* inner = inner_room.flat(rows * round_up(of.rank, PANEL));
    float* outputs = output_room.flat(rows * of.outputs);
    linear(inputs, of.weight, of.down, of.up, inner, outputs, rows, of.inputs, of.outputs, of.rank, of.rounds);
    if (of.bias)
        for (long row = 0; row < rows; row++)
            for (long at = 0; at < of.outputs; at++) outputs[row * of.outputs + at] += of.bias[at];
    return outputs;
}

// Copies `width` columns into rows of their own.
float* columns(Matrix<float> from, long rows, long width, Scratch<float>& room) {
    float* to = room.flat(rows * width);
    for (long row = 0; row < rows; row++) std::copy_n(from[row], width, to + row * width);
    return to;
}

void add(float* to, const float* from, long count, float scale) {
    for (long at = 0; at < count; at++) to[at] += scale * from[at];
}

}  // namespace

// Adds the layer's two results to `hidden`. Every width is whole panels. The cache is as `cached_attention` takes it.
extern "C" void decode_layer(const Layer& layer, float* hidden, float* cos, float* sin, void* cache, int32_t* paths,
                             int32_t* lengths, long rows, long path_width, long capacity, long is_bfloat16) {
    static thread_local Scratch<float> input_room, query_room, key_room, value_room;
    long width = layer.qkv.inputs, size = layer.size;
    long query_width = layer.heads * size, key_width = layer.key_heads * size;
    float* inputs = input_room.flat(rows * std::max({width, query_width, layer.down.inputs}));

    rms_norm(hidden, layer.first_norm, inputs, rows, width, layer.epsilon);
    Matrix<float> qkv{project(layer.qkv, inputs, rows), layer.qkv.outputs};
    float* query = columns(qkv, rows, query_width, query_room);
    float* key = columns(qkv.from(0, query_width), rows, key_width, key_room);
    float* value = columns(qkv.from(0, query_width + key_width), rows, key_width, value_room);
    if (layer.query_norm) {
        rms_norm(query, layer.query_norm, query, rows * layer.heads, size, layer.epsilon);
        rms_norm(key, layer.key_norm, key, rows * layer.key_heads, size, layer.epsilon);
    }
    rotate(query, cos, sin, query, rows, layer.heads, size, query_width, 1);
    rotate(key, cos, sin, key, rows, layer.key_heads, size, key_width, 1);
    cached_attention(query, key, value, inputs, cache, paths, lengths, rows, path_width, capacity, layer.heads,
                     layer.key_heads, size, layer.attention_scale, is_bfloat16);
    add(hidden, project(layer.out, inputs, rows), rows * width, layer.residual_scale);

    rms_norm(hidden, layer.second_norm, inputs, rows, width, layer.epsilon);
    swiglu(project(layer.gate_up, inputs, rows), inputs, rows, layer.down.inputs);
    add(hidden, project(layer.down, inputs, rows), rows * width, layer.residual_scale);
}
