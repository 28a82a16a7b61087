// A frozen layer with its LoRA adapter. Inputs, sums and outputs are float32, and the frozen weights are bfloat16.
#include "kernels.h"
#include "vectors.h"

namespace {

// So much of the inputs stays in the second-level cache while the weights pass.
constexpr long BLOCK_ROWS = 192, BLOCK_DEPTH = 512;

// Weights on [panels, depth, PANEL outputs], as `_pack` in linear.py lays them out.
template <class Number>
struct Packed {
    Number* data;
    long depth;

    Matrix<Number> panel(long column) const { return {data + column * depth, PANEL}; }
};

void convert(const float* from, long count, float* to) { std::copy_n(from, count, to); }

void convert(const float* from, long count, Pair* to) {
    long whole = count / LANES * LANES;
    for (long at = 0; at < whole; at += LANES) store((Bfloat*)to + at, load(from + at));
    Floats rest = {};
    std::copy_n(from + whole, count - whole, (float*)&rest);
    store((Bfloat*)to + whole, rest);
}

// The inputs and the adapter are multiplied as Operand: pairs of bfloat16 numbers, or single floats.
template <class Operand, class Weight>
void project(float* inputs, Weight* weight, Operand* down, Operand* up, float* inner, float* outputs, long rows,
             long in_features, long out_features, long rank) {
    static thread_local Scratch<Operand> input_room, inner_room;
    const long PER_OPERAND = std::is_same_v<Operand, Pair> ? 2 : 1;
    long depth = round_up(in_features, PER_OPERAND) / PER_OPERAND, columns = round_up(out_features, PANEL);
    Packed<Weight> frozen{weight, depth};
    Packed<Operand> lora_a{down, depth}, lora_b{up, round_up(rank, PER_OPERAND) / PER_OPERAND};
    Matrix<Operand> operands = input_room.matrix(rows, depth + LANES);
    Matrix<Operand> inner_operands = inner_room.matrix(rows, lora_b.depth + LANES);
    Matrix<float> reduced{inner, round_up(rank, PANEL)}, out{outputs, columns};
    long blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS, panels = columns / PANEL;

#pragma omp parallel
    {
        long thread = omp_get_thread_num(), threads = omp_get_num_threads();
        long first = rows * thread / threads, end = rows * (thread + 1) / threads;
        for (long row = first; row < end; row++) convert(inputs + row * in_features, in_features, operands[row]);
        if (rank) {
            for (long column = 0; column < rank; column += PANEL)
                multiply(operands.from(first, 0), lora_a.panel(column), reduced.from(first, column), end - first, depth,
                         PANEL, false);
            for (long row = first; row < end; row++) convert(reduced[row], rank, inner_operands[row]);
        }
#pragma omp barrier

        // A thread takes a run of panels, and fetches the next one while it multiplies by this one.
        long run = std::clamp(panels / (4 * threads), 2L, 16L) * PANEL;
#pragma omp for collapse(2) schedule(dynamic)
        for (long block = 0; block < blocks; block++)
            for (long left = 0; left < columns; left += run) {
                long top = rows * block / blocks, count = rows * (block + 1) / blocks - top;
                for (long at = 0; at < depth; at += BLOCK_DEPTH)
                    for (long column = left; column < std::min(left + run, columns); column += PANEL) {
                        multiply(operands.from(top, at), frozen.panel(column).from(at, 0), out.from(top, column), count,
                                 std::min(BLOCK_DEPTH, depth - at), PANEL, at > 0, frozen.panel(column + PANEL)[at]);
                        if (rank && at == 0)
                            multiply(inner_operands.from(top, 0), lora_b.panel(column), out.from(top, column), count,
                                     lora_b.depth, PANEL, true);
                    }
            }
    }
}

}  // namespace

// outputs = inputs @ weight + (inputs @ down) @ up, where `inner` receives inputs @ down. Without a rank there is no
// adapter. The rows of `outputs` and `inner` are padded to whole panels. With `rounds`, the products are in bfloat16.
extern "C" void linear(float* inputs, void* weight, void* down, void* up, float* inner, float* outputs, long rows,
                       long in_features, long out_features, long rank, long rounds) {
    if (rounds)
        project(inputs, (Pair*)weight, (Pair*)down, (Pair*)up, inner, outputs, rows, in_features, out_features, rank);
    else
        project(inputs, (Bfloat*)weight, (float*)down, (float*)up, inner, outputs, rows, in_features, out_features, rank);
}

// gradient += inner.T @ wide, in float32: the gradient of one of the adapter's factors. `columns` is whole panels.
extern "C" void factor_gradient(float* inner, float* wide, float* gradient, long rows, long rank, long columns,
                                long inner_stride, long wide_stride) {
    const long BLOCK = 32;  // rows: few enough that the processor sees each as a stream to fetch ahead
    Matrix<float> left = Matrix<float>{inner, inner_stride}.transposed();
    Matrix<float> right{wide, wide_stride}, out{gradient, columns};
#pragma omp parallel
    {
        long thread = omp_get_thread_num(), threads = omp_get_num_threads(), panels = columns / PANEL;
        long first = panels * thread / threads * PANEL, end = panels * (thread + 1) / threads * PANEL;
        for (long top = 0; top < rows; top += BLOCK)
            multiply(left.from(0, top), right.from(top, first), out.from(0, first), rank, std::min(BLOCK, rows - top),
                     end - first, true);
    }
}

extern "C" long panel_width() { return PANEL; }
