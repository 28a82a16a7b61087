// Vectors as wide as the processor's, and the one matrix product that every kernel is built on.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <type_traits>
#include <vector>

#include <omp.h>

#if defined(__AVX512F__)
#include <immintrin.h>
constexpr long LANES = 16, TILE_ROWS = 12;  // a tile's sums take 24 of the 32 registers
#elif defined(__AVX__)
constexpr long LANES = 8, TILE_ROWS = 6;
#else
constexpr long LANES = 4, TILE_ROWS = 6;
#endif
constexpr long PANEL = 2 * LANES;  // the columns of a tile

using Bfloat = uint16_t;
using Pair = uint32_t;  // two neighbouring bfloat16 numbers

using Floats = float __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
using Ints = int32_t __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
using Pairs = Pair __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
using Bfloats = Bfloat __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

inline long round_up(long count, long unit) { return (count + unit - 1) / unit * unit; }

inline Floats load(const float* from) { return *(const Floats*)from; }
inline Pairs load(const Pair* from) { return *(const Pairs*)from; }
inline Ints load(const int32_t* from) { return *(const Ints*)from; }
inline void store(float* to, Floats values) { *(Floats*)to = values; }

inline Floats load(const Bfloat* from) {
#if defined(__AVX512F__)
    return (Floats)((Pairs)_mm512_cvtepu16_epi32(*(const __m256i_u*)from) << 16);
#else
    return (Floats)(__builtin_convertvector(*(const Bfloats*)from, Pairs) << 16);
#endif
}

// Rounds to the nearest bfloat16, and ties to the even one.
inline void store(Bfloat* to, Floats values) {
#if defined(__AVX512BF16__)
    *(Bfloats*)to = (Bfloats)_mm512_cvtneps_pbh(values);
#else
    Pairs bits = (Pairs)values;
    bits = values == values ? bits + 0x7fff + (bits >> 16 & 1) : bits;  // a NaN could carry over into 0
    *(Bfloats*)to = __builtin_convertvector(bits >> 16, Bfloats);
#endif
}

inline float sum(Floats values) {
    float total = 0;
    for (long lane = 0; lane < LANES; lane++) total += values[lane];
    return total;
}

// e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2. Results too small for a normal float are 0.
inline Floats exponential(Floats x) {
    const float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
    Floats shifted = x * 1.44269504f + ROUNDER;
    Floats n = shifted - ROUNDER;
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts, the first of them exact
    Floats series = r * (1.f / 5040) + 1.f / 720;
    for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + term;
    Floats power = (Floats)(((Pairs)shifted + 127) << 23);
    return x < -87.f ? Floats{} : series * power;
}

// Turns `count` scores, a multiple of LANES, into the softmax of `scale` times them.
inline void softmax(float* scores, long count, float scale) {
    Floats highest = load(scores), totals = {};
    for (long at = 0; at < count; at += LANES) highest = highest > load(scores + at) ? highest : load(scores + at);
    float top = highest[0];
    for (long lane = 0; lane < LANES; lane++) top = std::max(top, highest[lane]);
    for (long at = 0; at < count; at += LANES) {
        store(scores + at, exponential((load(scores + at) - top) * scale));
        totals += load(scores + at);
    }
    float share = 1 / sum(totals);
    for (long at = 0; at < count; at += LANES) store(scores + at, load(scores + at) * share);
}

inline Floats multiply_add(Floats sums, float left, Floats right) { return sums + left * right; }

inline Floats multiply_add(Floats sums, Pair left, Pairs right) {
    Pairs lefts = Pairs{} + left;
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sums, (__m512bh)lefts, (__m512bh)right);
#else
    sums += (Floats)(lefts & 0xffff0000) * (Floats)(right & 0xffff0000);
    return sums + (Floats)(lefts << 16) * (Floats)(right << 16);
#endif
}

template <class Number>
struct Matrix {
    Number* data;
    long row_stride;
    long column_stride = 1;

    Number* operator[](long row) const { return data + row * row_stride; }
    Matrix from(long row, long column) const {
        return {(*this)[row] + column * column_stride, row_stride, column_stride};
    }
    Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// Memory to fetch while a product runs, `step` bytes for each unit of its depth.
struct Prefetch {
    const char* next = nullptr;
    long step = 0;
};

template <long ROWS, class Left, class Right>
void tile(Matrix<Left> left, Matrix<Right> right, Matrix<float> out, long rows, long depth, bool adds,
          Prefetch ahead) {
    if constexpr (ROWS > 1)
        if (rows < ROWS) return tile<ROWS - 1>(left, right, out, rows, depth, adds, ahead);

    Floats sums[ROWS][2];
#pragma GCC unroll 16
    for (long row = 0; row < ROWS; row++) {
        __builtin_prefetch(out[row], 1);
        __builtin_prefetch(out[row] + LANES, 1);
        sums[row][0] = adds ? load(out[row]) : Floats{};
        sums[row][1] = adds ? load(out[row] + LANES) : Floats{};
    }
    for (long at = 0; at < depth; at++) {
        auto first = load(right[at]), second = load(right[at] + LANES);
        if (ahead.next) {
            __builtin_prefetch(ahead.next, 0, 2);
            __builtin_prefetch(ahead.next + ahead.step / 2, 0, 2);
            ahead.next += ahead.step;
        }
#pragma GCC unroll 16
        for (long row = 0; row < ROWS; row++) {
            Left factor = left[row][at * left.column_stride];
            sums[row][0] = multiply_add(sums[row][0], factor, first);
            sums[row][1] = multiply_add(sums[row][1], factor, second);
        }
    }
#pragma GCC unroll 16
    for (long row = 0; row < ROWS; row++) {
        store(out[row], sums[row][0]);
        store(out[row] + LANES, sums[row][1]);
    }
}

// out = left @ right, or with `adds`, out += left @ right. `columns` is a multiple of PANEL.
// A row's result does not depend on the other rows, so neither does a sample on its batch.
template <class Left, class Right>
void multiply(Matrix<Left> left, Matrix<Right> right, Matrix<float> out, long rows, long depth, long columns,
              bool adds, const Right* next_right = nullptr) {
    long tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
    for (long column = 0; column < columns; column += PANEL)
        for (long number = 0; number < tiles; number++) {
            long first = rows * number / tiles, end = rows * (number + 1) / tiles;
            Prefetch ahead;
            if (next_right)
                ahead = {(const char*)(next_right + depth * PANEL * number / tiles), (long)sizeof(Right) * PANEL / tiles};
            tile<TILE_ROWS>(left.from(first, 0), right.from(0, column), out.from(first, column), end - first, depth,
                            adds, ahead);
        }
}

// A thread's working memory, which it keeps between calls. Its rows start on cache lines.
template <class Number>
class Scratch {
  public:
    Matrix<Number> matrix(long rows, long columns) {
        const long LINE = 64 / sizeof(Number);
        long stride = round_up(columns, 2 * LINE) + LINE;  // an odd number of lines, so that rows share no cache set
        numbers.resize(std::max<size_t>(numbers.size(), rows * stride + LINE));
        return {(Number*)round_up((long)numbers.data(), 64), stride};
    }

    Number* flat(long count) { return matrix(1, count).data; }

  private:
    std::vector<Number> numbers;
};
