// Attention in three plain steps, through a full matrix of f32 scores.
// One warp works on each query row.
//
//! kernels = ["scores", "softmax", "mix"]
//! keywords = ["scale", "causal", "q_offset", "window", "kv_start", "kv_end", "softcap", "mask", "bias", "alibi_slopes"]
//! bias_dtypes = "any"
//! gqa = true
//! nan_padding = true
//! empty_rows = "zero"
//! precision = "f32-throughout"
#include "attnfuzz.cuh"

constexpr int WARPS = 4;

struct Row {
  int b, head, kv_head, row, lane;
  float* weights;  // [kv_len]

  __device__ explicit Row(const Params& p) {
    const Place place(p, ceil_div(p.q_len, WARPS));
    b = place.b;
    head = place.head;
    kv_head = place.kv_head;
    row = place.block * WARPS + threadIdx.x / 32;
    lane = threadIdx.x % 32;
    weights = p.workspace + (((long long)b * p.q_heads + head) * p.q_len + row) * p.kv_len;
  }
};

__device__ bool sees(const Params& p, int b, int row, int key) {
  int position = row + p.q_offset[b];
  if (key < p.kv_start[b] || key >= p.kv_end[b]) return false;
  if (p.causal && key > position) return false;
  if (p.window_left >= 0 && key < position - p.window_left) return false;
  if (p.window_right >= 0 && key > position + p.window_right) return false;
  return p.mask_shows(b, row, key);
}

extern "C" __global__ void plan(Params p) {
  p.plan->workspace_floats = (long long)p.batch * p.q_heads * p.q_len * p.kv_len;
  for (int step = 0; step < 3; step++) p.plan->launch(step, ceil_div(p.q_len, WARPS) * p.q_heads * p.batch, 32 * WARPS);
}

// weights = scale * q k', capped and modified, and -inf where the key is hidden
extern "C" __global__ void scores(Params p) {
  Row r(p);
  if (r.row >= p.q_len) return;
  const T* q = p.query_row(p.q, r.b, r.head, r.row);
  for (int key = r.lane; key < p.kv_len; key += 32) {
    float score = -INFINITY;
    if (sees(p, r.b, r.row, key)) {
      const T* k = p.key_row(p.k, r.b, r.kv_head, key);
      const float dot = dot_product(q, p.q.column, k, p.k.column, p.head_dim);
      score = dot * p.scale;
      if (p.softcap > 0.0f) score = p.softcap * tanhf(score / p.softcap);
      score += p.added_to_score(r.b, r.head, r.row, key);
    }
    r.weights[key] = score;
  }
}

// weights = softmax(weights), or zeros for a row that sees nothing
extern "C" __global__ void softmax(Params p) {
  Row r(p);
  if (r.row >= p.q_len) return;
  float top = -INFINITY;
  for (int key = r.lane; key < p.kv_len; key += 32) top = fmaxf(top, r.weights[key]);
  top = warp_max(top);
  if (top == -INFINITY) top = 0.0f;

  float total = 0.0f;
  for (int key = r.lane; key < p.kv_len; key += 32) {
    r.weights[key] = expf(r.weights[key] - top);
    total += r.weights[key];
  }
  total = warp_sum(total);
  for (int key = r.lane; key < p.kv_len; key += 32) r.weights[key] = total == 0.0f ? 0.0f : r.weights[key] / total;
}

// out = weights v
extern "C" __global__ void mix(Params p) {
  Row r(p);
  if (r.row >= p.q_len) return;
  T* out = p.query_row(p.out, r.b, r.head, r.row);
  // Padding may hold NaN, which even a weight of 0 would let through.
  const int first = p.kv_start[r.b], stop = p.kv_end[r.b];
  int begin = stop, end = first;
  for (int key = first + r.lane; key < stop; key += 32)
    if (r.weights[key] != 0.0f) begin = min(begin, key), end = key + 1;
  // The keys at either end that have no weight are left out too.
  begin = __reduce_min_sync(0xffffffffu, begin), end = __reduce_max_sync(0xffffffffu, end);
  const long long step = p.v.row;
  for (int c = r.lane; c < p.value_dim; c += 32) {
    const T* v = p.key_row(p.v, r.b, r.kv_head, 0) + begin * step + c * p.v.column;
    const float* weight = r.weights + begin;
    float sum = 0.0f;
#pragma unroll 8
    for (int key = begin; key < end; key++, v += step) sum += *weight++ * to_float(*v);
    out[c * p.out.column] = from_float(sum);
  }
}
