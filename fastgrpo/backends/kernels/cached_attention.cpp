// Attention for one new token in each row. It reads the row's keys and values where they lie in the cache.
#include "kernels.h"
#include "vectors.h"

namespace {

// Returns each vector's sum, in the lane of its own number.
Floats sums(Floats* vectors) {
    Ints evens;
    for (long lane = 0; lane < LANES; lane++) evens[lane] = 2 * lane;
#pragma GCC unroll 4
    for (long count = LANES / 2; count; count /= 2)
#pragma GCC unroll 8
        for (long at = 0; at < count; at++) {
            Floats first = vectors[2 * at], second = vectors[2 * at + 1];
            vectors[at] = __builtin_shuffle(first, second, evens) + __builtin_shuffle(first, second, evens + 1);
        }
    return vectors[0];
}

// One key head of one row. A row of `nodes` holds a key and then a value, and `path` lists the row's nodes.
// `Size` is a long, or a constant for which the loops are unrolled.
template <class Number, class Size>
void attend(Matrix<float> queries, Matrix<Number> nodes, const int32_t* path, long length, Matrix<float> output,
            long group, Size size, float scale) {
    static thread_local Scratch<float> score_room, key_room, value_room;
    const long BLOCK = 32;  // values at a time
    long padded = round_up(length, LANES);
    Matrix<float> scores = score_room.matrix(group, padded);
    Matrix<float> keys{key_room.flat(LANES * size), size}, values = value_room.matrix(BLOCK, size);
    auto node = [&](long token) { return nodes[path[std::min(token, length - 1)]]; };

    for (long start = 0; start < length; start += LANES) {
        for (long lane = 0; lane < LANES; lane++) {
            // Nodes lie anywhere, so the processor cannot guess the next. Its value is fetched along with its key.
            const char* later = (const char*)node(start + lane + 2 * LANES);
            for (size_t at = 0; at < 2 * size * sizeof(Number); at += 64) __builtin_prefetch(later + at, 0, 2);
            const Number* key = node(start + lane);
            for (long at = 0; at < size; at += LANES) store(keys[lane] + at, load(key + at));
        }
        for (long head = 0; head < group; head++) {
            Floats products[LANES] = {};
            for (long at = 0; at < size; at += LANES)
#pragma GCC unroll 16
                for (long lane = 0; lane < LANES; lane++)
                    products[lane] += load(queries[head] + at) * load(keys[lane] + at);
            store(scores[head] + start, sums(products));
        }
    }
    for (long head = 0; head < group; head++) {
        std::fill(scores[head] + length, scores[head] + padded, -INFINITY);
        softmax(scores[head], padded, scale);
    }
    for (long start = 0; start < length; start += BLOCK) {
        long count = std::min(BLOCK, length - start);
        for (long token = 0; token < count; token++) {
            const char* later = (const char*)(node(start + token + LANES) + size);
            for (size_t at = 0; at < size * sizeof(Number); at += 64) __builtin_prefetch(later + at);
            const Number* value = node(start + token) + size;
            for (long at = 0; at < size; at += LANES) store(values[token] + at, load(value + at));
        }
        multiply(scores.from(0, start), values, output, group, count, size, start > 0);
    }
}

// `query` and `output` are on [rows, heads, size], and `key` and `value` on [rows, key heads, size]. Those two are
// written to the last node of each row's path. `cache` is on [key heads, capacity, key or value, size].
template <class Number>
void attend_all(float* query, float* key, float* value, float* output, Number* cache, int32_t* paths, int32_t* lengths,
                long rows, long width, long capacity, long heads, long key_heads, long size, float scale) {
    long group = heads / key_heads;
    // Neighbouring rows of one head go to one thread, whose cache then holds the prompt that they share.
#pragma omp parallel for collapse(2) schedule(guided)
    for (long key_head = 0; key_head < key_heads; key_head++)
        for (long row = 0; row < rows; row++) {
            Matrix<Number> nodes{cache + key_head * capacity * 2 * size, 2 * size};
            const int32_t* path = paths + row * width;
            long own = (row * key_heads + key_head) * size;
            Number* newest = nodes[path[lengths[row] - 1]];
            for (long at = 0; at < size; at += LANES) {
                store(newest + at, load(key + own + at));
                store(newest + size + at, load(value + own + at));
            }
            Matrix<float> queries{query + own * group, size}, outputs{output + own * group, size};
            if (size == 64)
                attend(queries, nodes, path, lengths[row], outputs, group, std::integral_constant<long, 64>(), scale);
            else
                attend(queries, nodes, path, lengths[row], outputs, group, size, scale);
        }
}

}  // namespace

extern "C" void cached_attention(float* query, float* key, float* value, float* output, void* cache, int32_t* paths,
                                 int32_t* lengths, long rows, long width, long capacity, long heads, long key_heads,
                                 long size, double scale, long is_bfloat16) {
    auto run = [&](auto* numbers) {
        attend_all(query, key, value, output, numbers, paths, lengths, rows, width, capacity, heads, key_heads, size,
                   scale);
    };
    is_bfloat16 ? run((Bfloat*)cache) : run((float*)cache);
}
