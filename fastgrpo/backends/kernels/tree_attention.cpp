// Attention over a prefix tree, forward and backward, in float32. Keys that no query of a block sees are skipped.
#include "vectors.h"

namespace {

constexpr long BLOCK_TOKENS = 16;

// The first and the last query that sees each key. Both lists are padded to whole panels with keys that none sees.
struct Tree {
    const int32_t *first, *last;
    long queries, keys, heads, key_heads, size;  // `size` is a head's, and is whole panels
    float scale;

    long group() const { return heads / key_heads; }
    long padded_keys() const { return round_up(keys, PANEL); }
    long blocks() const { return (queries + BLOCK_TOKENS - 1) / BLOCK_TOKENS; }

    // One key head's part of a tensor on [key heads, keys, size].
    Matrix<float> head(float* tensor, long key_head) const { return {tensor + key_head * keys * size, size}; }
};

// Lays a tensor on [key heads, keys, size] out as transposed panels of keys. Every thread calls this.
void transpose(const Tree& tree, float* tensor, float* panels) {
#pragma omp for collapse(2)
    for (long key_head = 0; key_head < tree.key_heads; key_head++)
        for (long start = 0; start < tree.keys; start += PANEL) {
            float* panel = panels + (key_head * tree.padded_keys() + start) * tree.size;
            Matrix<float> rows = tree.head(tensor, key_head).from(start, 0);
            for (long key = 0; key < PANEL; key++)
                for (long at = 0; at < tree.size; at++)
                    panel[at * PANEL + key] = start + key < tree.keys ? rows[key][at] : 0;
        }
}

// Some neighbouring tokens' queries for one key head. Its scores have a column for each key of the panels it sees.
class Block {
  public:
    Block(const Tree& tree, long task) : tree(tree), key_head(task / tree.blocks()) {
        top = task % tree.blocks() * BLOCK_TOKENS;
        long end = std::min(top + BLOCK_TOKENS, tree.queries);
        rows = (end - top) * tree.group();
        for (long start = 0; start < tree.keys; start += PANEL) {
            int is_seen = 0;
            for (long key = start; key < start + PANEL; key++)
                is_seen |= (tree.first[key] < end) & (tree.last[key] >= top);
            if (is_seen) starts.push_back(start);
        }
        columns = starts.size() * PANEL;
    }

    // Copies the block's rows out of, or into, a tensor on [queries, heads, size].
    Matrix<float> read(float* tensor, Scratch<float>& room) const {
        Matrix<float> own = room.matrix(rows, tree.size);
        for (long row = 0; row < rows; row++) std::copy_n(tensor + offset(row), tree.size, own[row]);
        return own;
    }
    void write(Matrix<float> own, float* tensor) const {
        for (long row = 0; row < rows; row++) std::copy_n(own[row], tree.size, tensor + offset(row));
    }

    // own @ tensor.T, where `panels` is the transposed tensor.
    Matrix<float> against_keys(Matrix<float> own, float* panels, Scratch<float>& room) const {
        Matrix<float> scores = room.matrix(rows, columns);
        for (long column = 0; column < columns; column += PANEL) {
            float* panel = panels + (key_head * tree.padded_keys() + starts[column / PANEL]) * tree.size;
            multiply(own, Matrix<float>{panel, PANEL}, scores.from(0, column), rows, tree.size, PANEL, false);
        }
        return scores;
    }

    Matrix<float> weights(Matrix<float> queries, float* key_panels, Scratch<float>& room) const {
        Matrix<float> scores = against_keys(queries, key_panels, room);
        for (long row = 0; row < rows; row++) {
            int32_t token = top + row / tree.group();
            for (long column = 0; column < columns; column += LANES) {
                long key = starts[column / PANEL] + column % PANEL;
                Ints is_seen = (load(tree.first + key) <= token) & (load(tree.last + key) >= token);
                store(scores[row] + column, is_seen ? load(scores[row] + column) : Floats{} - INFINITY);
            }
            softmax(scores[row], columns, tree.scale);
        }
        return scores;
    }

    // scores @ tensor.
    Matrix<float> weighted_sum(Matrix<float> scores, float* tensor, Scratch<float>& room) const {
        Matrix<float> sums = room.matrix(rows, tree.size);
        each_span([&](long column, long key, long count) {
            multiply(scores.from(0, column), tree.head(tensor, key_head).from(key, 0), sums, rows, count, tree.size,
                     column > 0);
        });
        return sums;
    }

    // tensor += scores.T @ own.
    void add_to_keys(Matrix<float> scores, Matrix<float> own, float* tensor) const {
        each_span([&](long column, long key, long count) {
            multiply(scores.from(0, column).transposed(), own, tree.head(tensor, key_head).from(key, 0), count, rows,
                     tree.size, true);
        });
    }

    long rows, columns;

  private:
    long offset(long row) const {
        long token = top + row / tree.group(), head = key_head * tree.group() + row % tree.group();
        return (token * tree.heads + head) * tree.size;
    }

    // Visits each run of neighbouring panels, with its first column, its first key, and how many keys it has.
    template <class Visit>
    void each_span(Visit visit) const {
        const size_t LONGEST = 4;  // panels, which then stay in the first-level cache
        for (size_t first = 0, end; first < starts.size(); first = end) {
            end = first + 1;
            while (end < std::min(starts.size(), first + LONGEST) && starts[end] == starts[end - 1] + PANEL) end++;
            visit(first * PANEL, starts[first], std::min(starts[end - 1] + PANEL, tree.keys) - starts[first]);
        }
    }

    const Tree& tree;
    long key_head, top;
    std::vector<long> starts;  // the first key of each panel that it sees
};

thread_local Scratch<float> key_room, value_room, query_room, weight_room, slope_room, incoming_room, sum_room;

}  // namespace

extern "C" void tree_attention(float* query, float* key, float* value, float* output, int32_t* first, int32_t* last,
                               long queries, long keys, long heads, long key_heads, long size, double scale) {
    Tree tree{first, last, queries, keys, heads, key_heads, size, (float)scale};
    float* key_panels = key_room.matrix(1, key_heads * tree.padded_keys() * size).data;
#pragma omp parallel
    {
        transpose(tree, key, key_panels);
#pragma omp for schedule(dynamic)
        for (long task = 0; task < key_heads * tree.blocks(); task++) {
            Block block(tree, task);
            Matrix<float> weights = block.weights(block.read(query, query_room), key_panels, weight_room);
            block.write(block.weighted_sum(weights, value, sum_room), output);
        }
    }
}

// `shares` is zeros on [threads, key or value, key heads, keys, size]. Their sums over threads are the gradients.
extern "C" void tree_attention_backward(float* query, float* key, float* value, float* output_gradient,
                                        float* query_gradient, float* shares, int32_t* first, int32_t* last,
                                        long queries, long keys, long heads, long key_heads, long size, double scale,
                                        long threads) {
    Tree tree{first, last, queries, keys, heads, key_heads, size, (float)scale};
    float* key_panels = key_room.matrix(1, key_heads * tree.padded_keys() * size).data;
    float* value_panels = value_room.matrix(1, key_heads * tree.padded_keys() * size).data;
#pragma omp parallel num_threads(threads)
    {
        transpose(tree, key, key_panels);
        transpose(tree, value, value_panels);
        float* key_gradient = shares + omp_get_thread_num() * 2 * key_heads * keys * size;
        float* value_gradient = key_gradient + key_heads * keys * size;
        // A fixed schedule adds the gradients up in the same order each time.
#pragma omp for schedule(static, 1)
        for (long task = 0; task < key_heads * tree.blocks(); task++) {
            Block block(tree, task);
            Matrix<float> own = block.read(query, query_room);
            Matrix<float> incoming = block.read(output_gradient, incoming_room);
            Matrix<float> weights = block.weights(own, key_panels, weight_room);
            block.add_to_keys(weights, incoming, value_gradient);

            // Through the softmax, a score's gradient is its weight times its slope less the weighted mean slope.
            Matrix<float> slopes = block.against_keys(incoming, value_panels, slope_room);
            for (long row = 0; row < block.rows; row++) {
                float *weight = weights[row], *slope = slopes[row];
                Floats terms = {};
                for (long at = 0; at < block.columns; at += LANES) terms += load(weight + at) * load(slope + at);
                float mean = sum(terms);
                for (long at = 0; at < block.columns; at += LANES)
                    store(slope + at, load(weight + at) * (load(slope + at) - mean) * tree.scale);
            }
            block.add_to_keys(slopes, own, key_gradient);
            block.write(block.weighted_sum(slopes, key, sum_room), query_gradient);
        }
    }
}
