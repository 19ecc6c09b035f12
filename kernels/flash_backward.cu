// The backward pass of flash.cu, which it is appended to.
//
// It recomputes each tile of weights from the saved log-sum-exp. A block takes
// ROWS query rows of one head, and adds its share of each gradient to f32 sums
// with atomics, in whatever order the blocks run.

struct BackwardTiles {
  Tiles tiles;
  float lse[ROWS];
  T weights[ROWS][KEYS];
  T slopes[ROWS][KEYS];  // the gradients of the scores
};

// The f32 sums, which follow the saved log-sum-exp in the workspace. Each is [batch, heads, length, width].
struct Sums {
  float *row_sums, *dq, *dk, *dv, *end;

  __device__ explicit Sums(const Params& p) {
    const long long rows = (long long)p.batch * p.q_heads * p.q_len, keys = (long long)p.batch * p.kv_heads * p.kv_len;
    row_sums = p.workspace + rows;
    dq = row_sums + rows;
    dk = dq + rows * p.head_dim;
    dv = dk + keys * p.head_dim;
    end = dv + keys * p.value_dim;
  }
};

constexpr int SWEEPERS = 64;  // the threads in a block of `prepare` and of `finish`

__device__ void plan_backward(const Params& p) {
  const Sums sums(p);
  p.plan->workspace_floats = sums.end - p.workspace;
  const int sweep = min(ceil_div(p.batch * p.q_heads * max(p.q_len, p.kv_len), 8 * SWEEPERS), 4096);
  p.plan->launch(1, sweep, SWEEPERS);
  p.plan->launch(2, ceil_div(p.q_len, ROWS) * p.q_heads * p.batch, 32 * WARPS, sizeof(BackwardTiles));
  p.plan->launch(3, sweep, SWEEPERS);
}

// Calls visit(index, b, head, row) for this thread's share of [batch, heads, length].
template <typename Visit>
__device__ void sweep(const Params& p, int heads, int length, Visit visit) {
  const long long count = (long long)p.batch * heads * length;
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    visit(i, (int)(i / length / heads), (int)(i / length % heads), (int)(i % length));
}

// row_sums = rowsum(dO * O), and every other sum = 0
extern "C" __global__ void prepare(Params p) {
  const Sums sums(p);
  sweep(p, p.q_heads, p.q_len, [&](long long i, int b, int head, int row) {
    for (int d = 0; d < p.head_dim; d++) sums.dq[i * p.head_dim + d] = 0.0f;
    if (row >= p.rows(b)) return;
    const T *out = p.query_row(p.out, b, head, row), *d_out = p.query_row(p.d_out, b, head, row);
    float row_sum = 0.0f;
    for (int c = 0; c < p.value_dim; c++) row_sum += to_float(out[c * p.out.column]) * to_float(d_out[c * p.d_out.column]);
    sums.row_sums[i] = row_sum;
  });
  sweep(p, p.kv_heads, p.kv_len, [&](long long i, int, int, int) {
    for (int d = 0; d < p.head_dim; d++) sums.dk[i * p.head_dim + d] = 0.0f;
    for (int c = 0; c < p.value_dim; c++) sums.dv[i * p.value_dim + c] = 0.0f;
  });
}

// sums += left[height][depth] * right[width][depth]'
__device__ __forceinline__ void product(Fragments& sums, Tiles& tiles, int height, int width, int depth, Matrix left, Matrix right) {
  const int warp = threadIdx.x / 32, padded = ceil_div(depth, 16) * 16;
  __syncthreads();  // the operands are ready, and the last product is done with the tiles
  load(tiles.left, ceil_div(height, 16) * 16, padded, left, {0, height}, {0, depth});
  load(tiles.right, ceil_div(width, 8) * 8, padded, right, {0, width}, {0, depth});
  __syncthreads();  // the tiles are loaded
  if (16 * warp < height) multiply(sums, tiles.left + 16 * warp, tiles.right, width, depth);
}

// Calls visit(element, r, n) for this lane's part of a product.
template <typename Visit>
__device__ __forceinline__ void each_element(Fragments& sums, int height, int width, Visit visit) {
  const int first = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  if (first >= height) return;
#pragma unroll
  for (int j = 0; j < 32; j++) {
    if (j % 4 == 0 && 2 * j >= width) break;
    const int r = first + j % 4 / 2 * 8, n = j / 4 * 8 + threadIdx.x % 4 * 2 + j % 2;
    if (r < height && n < width) visit(sums[j / 4][j % 4], r, n);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) backward(Params p) {
  BackwardTiles& shared = shared_memory<BackwardTiles>();
  const Sums sums(p);
  const Place place(p, ceil_div(p.q_len, ROWS));
  const int b = place.b, head = place.head, row0 = place.block * ROWS, height = min(ROWS, p.rows(b) - row0);
  if (height <= 0) return;
  const long long first_query = ((long long)b * p.q_heads + head) * p.q_len + row0;
  if (threadIdx.x < height) start_copy(&shared.lse[threadIdx.x], &p.workspace[first_query + threadIdx.x]);
  const Matrix q(p.query_row(p.q, b, head, row0), p.q), d_out(p.query_row(p.d_out, b, head, row0), p.d_out);
  const Matrix weights(&shared.weights[0][0], KEYS, 1), slopes(&shared.slopes[0][0], KEYS, 1);
  // Each lane follows two rows, eight apart.
  const int upper = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const Span upper_keys = visible_keys(p, b, row0 + upper), lower_keys = visible_keys(p, b, row0 + upper + 8);
  const float row_sums[2] = {sums.row_sums[first_query + min(upper, height - 1)], sums.row_sums[first_query + min(upper + 8, height - 1)]};
  wait_for_copies();  // the first product has the barrier that must follow

  // Tiles start at the first key that is seen, so no padding is ever loaded.
  const int stop = visible_keys(p, b, row0 + height - 1).end;
  for (int key0 = visible_keys(p, b, row0).begin; key0 < stop; key0 += KEYS) {
    const int width = min(KEYS, stop - key0);
    const long long first_key = ((long long)b * p.kv_heads + place.kv_head) * p.kv_len + key0;
    const Matrix k(p.key_row(p.k, b, place.kv_head, key0), p.k), v(p.key_row(p.v, b, place.kv_head, key0), p.v);

    // 1. dots = q k' and pulls = dO v'
    Fragments dots = {}, pulls = {};
    for (int d0 = 0; d0 < p.head_dim; d0 += 64)
      product(dots, shared.tiles, height, width, min(64, p.head_dim - d0), q.from_column(d0), k.from_column(d0));
    for (int c0 = 0; c0 < p.value_dim; c0 += 64)
      product(pulls, shared.tiles, height, width, min(64, p.value_dim - c0), d_out.from_column(c0), v.from_column(c0));

    // 2. weights = exp(score - lse), and slopes = weights * (pulls - row_sums) through the softcap
    each_element(dots, height, width, [&](float& dot, int r, int n) {
      const Span span = r == upper ? upper_keys : lower_keys;
      const bool shown = key0 + n >= span.begin && key0 + n < span.end && p.mask_shows(b, row0 + r, key0 + n);
      const float capped = score_of(p, dot), lse = shared.lse[r];
      const float weight = shown && lse != -INFINITY ? expf(capped + p.added_to_score(b, head, row0 + r, key0 + n) - lse) : 0.0f;
      const float bent = p.softcap != 0.0f ? capped / p.softcap : 0.0f;
      shared.weights[r][n] = from_float(weight);
      dot = weight * (1.0f - bent * bent);
    });
#pragma unroll
    for (int j = 0; j < 32; j++) dots[j / 4][j % 4] *= pulls[j / 4][j % 4] - row_sums[j % 4 / 2];
    each_element(dots, height, width, [&](float slope, int r, int n) { shared.slopes[r][n] = from_float(slope); });

    // 3. dQ += slopes k
    for (int d0 = 0; d0 < p.head_dim; d0 += 64) {
      Fragments dq = {};
      const int columns = min(64, p.head_dim - d0);
      product(dq, shared.tiles, height, columns, width, slopes, k.from_column(d0).transposed());
      each_element(dq, height, columns, [&](float x, int r, int d) { atomicAdd(&sums.dq[(first_query + r) * p.head_dim + d0 + d], x); });
    }

    // 4. dK' += q' slopes and dV' += dO' weights, ROWS columns at a time
    for (int d0 = 0; d0 < p.head_dim; d0 += ROWS) {
      Fragments dk = {};
      const int columns = min(ROWS, p.head_dim - d0);
      product(dk, shared.tiles, columns, width, height, q.from_column(d0).transposed(), slopes.transposed());
      each_element(dk, columns, width, [&](float x, int d, int n) { atomicAdd(&sums.dk[(first_key + n) * p.head_dim + d0 + d], x); });
    }
    for (int c0 = 0; c0 < p.value_dim; c0 += ROWS) {
      Fragments dv = {};
      const int columns = min(ROWS, p.value_dim - c0);
      product(dv, shared.tiles, columns, width, height, d_out.from_column(c0).transposed(), weights.transposed());
      each_element(dv, columns, width, [&](float x, int c, int n) { atomicAdd(&sums.dv[(first_key + n) * p.value_dim + c0 + c], x); });
    }
  }
}

// Scales the sums and rounds them to the dtype.
extern "C" __global__ void finish(Params p) {
  const Sums sums(p);
  const auto store = [](T* to, long long stride, const float* from, int count, float factor) {
    for (int c = 0; c < count; c++) to[c * stride] = from_float(from[c] * factor);
  };
  sweep(p, p.q_heads, p.q_len, [&](long long i, int b, int head, int row) {
    if (row < p.rows(b)) store(p.query_row(p.dq, b, head, row), p.dq.column, sums.dq + i * p.head_dim, p.head_dim, p.scale);
  });
  sweep(p, p.kv_heads, p.kv_len, [&](long long i, int b, int kv_head, int key) {
    if (p.packed_kv && key >= p.kv_end[b]) return;
    store(p.key_row(p.dk, b, kv_head, key), p.dk.column, sums.dk + i * p.head_dim, p.head_dim, p.scale);
    store(p.key_row(p.dv, b, kv_head, key), p.dv.column, sums.dv + i * p.value_dim, p.value_dim, 1.0f);
  });
}
