// The least that a kernel file needs: attnfuzz run --backend examples/one_thread_a_row.cu
//
//! kernels = ["attention"]
//! keywords = ["scale", "causal"]
//! align = "top-left"
//! precision = "f32-throughout"

#include "attnfuzz.cuh"

constexpr int THREADS = 64;

extern "C" __global__ void plan(Params p) {
  p.plan->workspace_floats = (long long)p.batch * p.q_heads * p.q_len * p.kv_len;
  p.plan->launch(0, ceil_div(p.q_len, THREADS) * p.q_heads * p.batch, THREADS);
}

extern "C" __global__ void attention(Params p) {
  const Place at(p, ceil_div(p.q_len, THREADS));
  const int row = at.block * THREADS + threadIdx.x;
  if (row >= p.q_len) return;
  const int keys = p.causal ? min(p.kv_len, row + 1) : p.kv_len;
  float* weights = p.workspace + (((long long)at.b * p.q_heads + at.head) * p.q_len + row) * p.kv_len;

  const T* q = p.query_row(p.q, at.b, at.head, row);
  float top = -INFINITY, total = 0.0f;
  for (int key = 0; key < keys; key++) {
    const T* k = p.key_row(p.k, at.b, at.kv_head, key);
    float dot = 0.0f;
    for (int d = 0; d < p.head_dim; d++) dot += to_float(q[d * p.q.column]) * to_float(k[d * p.k.column]);
    weights[key] = dot * p.scale;
    top = fmaxf(top, weights[key]);
  }
  for (int key = 0; key < keys; key++) total += weights[key] = expf(weights[key] - top);

  T* out = p.query_row(p.out, at.b, at.head, row);
  for (int c = 0; c < p.value_dim; c++) {
    float sum = 0.0f;
    for (int key = 0; key < keys; key++) sum += weights[key] * to_float(p.key_row(p.v, at.b, at.kv_head, key)[c * p.v.column]);
    out[c * p.out.column] = from_float(sum / total);
  }
}
