// Tiled attention with an online softmax. Scores never leave the registers,
// f16 and bf16 products run on the tensor cores, and tiles that no row of a
// block sees are skipped.
//
// A block computes ROWS query rows and COLUMNS output columns of one head.
// Wider heads are walked in chunks, so any head size fits in shared memory.
//
//! kernels = ["flash", "prepare", "backward", "finish"]
//! gqa = true
//! nan_padding = true
//! empty_rows = "zero"
//! precision = "f32-scores"
//! bias_dtypes = "any"
//! lse = "natural"
//! empty_lse = "-inf"
//! [routes.dense]
//! keywords = ["scale", "causal", "q_offset", "window", "kv_start", "kv_end", "softcap", "mask"]
//! [routes.packed]
//! keywords = ["scale", "causal", "q_offset", "window", "softcap", "cu_seqlens_q", "cu_seqlens_k"]
//! [routes.training]
//! keywords = ["scale", "causal", "q_offset", "window", "kv_start", "kv_end", "softcap", "mask", "bias", "alibi_slopes", "sinks", "d_out"]
//! [routes.training-packed]
//! keywords = ["scale", "causal", "q_offset", "window", "softcap", "cu_seqlens_q", "cu_seqlens_k", "alibi_slopes", "sinks", "d_out"]

#include "attnfuzz.cuh"

constexpr int WARPS = 2;
constexpr int ROWS = 16 * WARPS;
constexpr int KEYS = 64;
constexpr int COLUMNS = 64;
constexpr int PITCH = 64 + 8;  // the extra elements spread rows over the banks

// The operands of one product, left * right'. First Q and K, then the weights and V transposed.
struct alignas(16) Tiles {
  T left[ROWS][PITCH];
  T right[64][PITCH];
};

// A warp's 16 x 64 result, as mma lays it out: element [n][i] of a lane is in
// row `lane / 4 + 8 * (i / 2)` and column `8 * n + 2 * (lane % 4) + i % 2`.
typedef float Fragments[8][4];

// sums += left[16][depth] * right[width][depth]'. Both are zero-filled to a depth that is a multiple of 16.
__device__ __forceinline__ void multiply(Fragments& sums, const T (*left)[PITCH], const T (*right)[PITCH], int width, int depth) {
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4 * 2;
#ifdef ATTNFUZZ_F32
  for (int d = 0; d < depth; d++) {
    const float a[2] = {left[g][d], left[g + 8][d]};
#pragma unroll
    for (int n = 0; n < 8; n++) {
      if (8 * n >= width) break;
#pragma unroll
      for (int i = 0; i < 4; i++) sums[n][i] += a[i / 2] * right[8 * n + t + i % 2][d];
    }
  }
#else
  auto pair = [](const T* at) { return *reinterpret_cast<const unsigned*>(at); };
  for (int d = 0; d < depth; d += 16) {
    unsigned a[4] = {pair(&left[g][d + t]), pair(&left[g + 8][d + t]), pair(&left[g][d + t + 8]), pair(&left[g + 8][d + t + 8])};
#pragma unroll
    for (int n = 0; n < 8; n++) {
      if (8 * n >= width) break;
      unsigned b[2] = {pair(&right[8 * n + g][d + t]), pair(&right[8 * n + g][d + t + 8])};
      mma(sums[n], a, b);
    }
  }
#endif
}

struct Span {
  int begin, end;
};

// Part of a tensor or of a tile, from its first element on.
struct Matrix {
  const T* data;
  long long row, column;

  __device__ Matrix(const T* data, long long row, long long column) : data(data), row(row), column(column) {}
  __device__ Matrix(const T* data, const View& view) : Matrix(data, view.row, view.column) {}
  __device__ Matrix from_column(int first) const { return Matrix(data + first * column, row, column); }
  __device__ Matrix transposed() const { return Matrix(data, column, row); }
};

// Fills `height` x `width` elements of a tile: from the matrix in these rows and columns, and elsewhere with zeros.
__device__ __forceinline__ void load(T (*tile)[PITCH], int height, int width, Matrix from, Span rows, Span columns) {
  constexpr int AT_ONCE = 2 * WARPS;
  const int first = threadIdx.x / 16;
  for (int c = threadIdx.x % 16; c < width; c += 16) {
    const unsigned count = c >= columns.begin && c < columns.end ? max(rows.end - rows.begin, 0) : 0;
    const T* at = from.data + first * from.row + c * from.column;
#pragma unroll 2
    for (int r = first; r < height; r += AT_ONCE, at += AT_ONCE * from.row) tile[r][c] = (unsigned)(r - rows.begin) < count ? *at : T{};
  }
}

// The keys that padding, causality and the window leave to a row. Both ends rise with the row.
__device__ Span visible_keys(const Params& p, int b, int row) {
  int position = row + p.q_offset[b];
  Span span = {p.kv_start[b], p.kv_end[b]};
  if (p.causal) span.end = min(span.end, position + 1);
  if (p.window_left >= 0) span.begin = max(span.begin, position - p.window_left);
  if (p.window_right >= 0) span.end = min(span.end, position + p.window_right + 1);
  return span;
}

__device__ float score_of(const Params& p, float dot) {
  float score = dot * p.scale;
  if (p.softcap > 0.0f) score = p.softcap * tanhf(score / p.softcap);
  return score;
}

__device__ void plan_backward(const Params& p);

extern "C" __global__ void plan(Params p) {
  int blocks = ceil_div(p.q_len, ROWS) * ceil_div(p.value_dim, COLUMNS);
  p.plan->launch(0, blocks * p.q_heads * p.batch, 32 * WARPS, sizeof(Tiles));
  if (p.d_out.data) plan_backward(p);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) flash(Params p) {
  Tiles& tiles = shared_memory<Tiles>();
  const int chunks = ceil_div(p.value_dim, COLUMNS);
  const Place place(p, ceil_div(p.q_len, ROWS) * chunks);
  const int b = place.b, head = place.head, kv_head = place.kv_head, rows = p.rows(b);
  const int first_row = place.block / chunks * ROWS, first_column = place.block % chunks * COLUMNS;
  if (first_row >= rows) return;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4 * 2;
  const int columns = min(COLUMNS, p.value_dim - first_column);
  const bool warp_has_rows = first_row + 16 * warp < rows;

  // Each lane follows two rows, eight apart.
  const int own_rows[2] = {first_row + 16 * warp + g, first_row + 16 * warp + g + 8};
  const Span own_keys[2] = {visible_keys(p, b, own_rows[0]), visible_keys(p, b, own_rows[1])};
  float top[2] = {-INFINITY, -INFINITY}, total[2] = {0.0f, 0.0f};
  Fragments result = {};
  if (p.sinks) {
    top[0] = top[1] = p.sinks[head];
    total[0] = total[1] = t == 0;  // four lanes share a row's total
  }

  const int height = min(ROWS, rows - first_row), last_row = first_row + height - 1;
  const Span block_keys = {visible_keys(p, b, first_row).begin, visible_keys(p, b, last_row).end};
  for (int tile = block_keys.begin / KEYS * KEYS; tile < block_keys.end; tile += KEYS) {
    // Padding may hold NaN, which even a weight of 0 would let through, so it is never loaded.
    const Span stored = {p.kv_start[b] - tile, p.kv_end[b] - tile};
    const int keys = min(KEYS, ceil_div(stored.end, 16) * 16);

    // 1. scores = q k'
    Fragments scores = {};
    for (int first = 0; first < p.head_dim; first += 64) {
      const int depth = min(64, p.head_dim - first), padded_depth = ceil_div(depth, 16) * 16;
      __syncthreads();  // the last product has read its tiles
      const Matrix q(p.query_row(p.q, b, head, first_row), p.q), k(p.key_row(p.k, b, kv_head, tile), p.k);
      load(tiles.left, ceil_div(height, 16) * 16, padded_depth, q.from_column(first), {0, height}, {0, depth});
      load(tiles.right, keys, padded_depth, k.from_column(first), stored, {0, depth});
      __syncthreads();  // Q and K are in place
      if (warp_has_rows) multiply(scores, tiles.left + 16 * warp, tiles.right, keys, depth);
    }
    __syncthreads();  // every warp has finished with K

    // 2. Weights, relative to the largest score so far
#pragma unroll
    for (int half = 0; half < 2; half++) {
      if (!warp_has_rows) break;
      const int row = own_rows[half];
      float new_top = top[half];
#pragma unroll
      for (int j = 0; j < 16; j++) {
        if (j % 4 == 0 && 4 * j >= keys) break;
        float& score = scores[j / 2][2 * half + j % 2];
        const int key = tile + 8 * (j / 2) + t + j % 2;
        const bool seen = key >= own_keys[half].begin && key < own_keys[half].end && row < rows && p.mask_shows(b, row, key);
        score = seen ? score_of(p, score) + p.added_to_score(b, head, row, key) : -INFINITY;
        new_top = fmaxf(new_top, score);
      }
      new_top = warp_max(new_top, 4);
      // While a row has seen nothing its maximum is -inf, and -inf - -inf is NaN.
      const float base = new_top == -INFINITY ? 0.0f : new_top;
      const float rescale = expf(top[half] - base);
      top[half] = new_top;
      total[half] *= rescale;
#pragma unroll
      for (int j = 0; j < 16; j++) {
        if (j % 4 == 0 && 4 * j >= keys) break;
        const float weight = expf(scores[j / 2][2 * half + j % 2] - base);
        total[half] += weight;
        tiles.left[row - first_row][8 * (j / 2) + t + j % 2] = from_float(weight);
      }
#pragma unroll
      for (int j = 0; j < 16; j++) result[j / 2][2 * half + j % 2] *= rescale;
    }

    // 3. result += weights v
    const Matrix v(p.key_row(p.v, b, kv_head, tile), p.v);
    load(tiles.right, ceil_div(columns, 8) * 8, keys, v.from_column(first_column).transposed(), {0, columns}, stored);
    __syncthreads();  // the weights and V are in place
    if (warp_has_rows) multiply(result, tiles.left + 16 * warp, tiles.right, columns, keys);
  }

#pragma unroll
  for (int half = 0; half < 2; half++) {
    const float sum = warp_sum(total[half], 4);
    if (own_rows[half] >= rows) continue;
    const float lse = top[half] + logf(sum);
    if (t == 0 && first_column == 0) {
      p.store_lse(b, head, own_rows[half], lse);
      if (p.d_out.data) p.workspace[((long long)b * p.q_heads + head) * p.q_len + own_rows[half]] = lse;
    }
    const float inverse = sum == 0.0f ? 0.0f : 1.0f / sum;
    T* out = p.query_row(p.out, b, head, own_rows[half]);
#pragma unroll
    for (int j = 0; j < 16; j++) {
      if (j % 2 == 0 && 4 * j >= columns) break;
      const int c = 8 * (j / 2) + t + j % 2;
      if (c < columns) out[(first_column + c) * p.out.column] = from_float(result[j / 2][2 * half + j % 2] * inverse);
    }
  }
}
