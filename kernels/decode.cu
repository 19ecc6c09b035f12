// Split-KV decoding over a paged cache. A few queries cannot fill a GPU, so
// the keys are cut into splits: one warp attends to each, and a second kernel
// merges their partial results.
//
//! kernels = ["attend", "merge"]
//! q_lens = "1-16"
//! gqa = true
//! nan_padding = true
//! empty_rows = "zero"
//! precision = "f32-throughout"
//! lse = "natural"
//! empty_lse = "-inf"
//! [routes.paged]
//! keywords = ["scale", "causal", "q_offset", "window", "kv_start", "kv_end", "softcap", "block_table"]
//! [routes.packed-queries]
//! keywords = ["scale", "causal", "q_offset", "window", "kv_end", "softcap", "block_table", "cu_seqlens_q", "sinks"]
//! [routes.quantised]
//! keywords = ["scale", "causal", "q_offset", "kv_start", "kv_end", "softcap", "block_table", "chunk", "k_descale", "v_descale"]
//! kv_dtypes = ["e4m3", "e5m2"]
//! descales = "head"
//! deterministic = true
//! batch_invariant = true
//! [routes.quantised-tokens]
//! keywords = ["scale", "causal_per_sequence", "q_offset", "window", "spans", "kv_end", "softcap", "block_table", "cu_seqlens_q", "k_descale", "v_descale"]
//! kv_dtypes = ["e4m3", "int8"]
//! descales = "token"
//! [routes.sparse-latent]
//! keywords = ["scale", "causal", "q_offset", "kv_end", "block_table", "kv_indices", "sinks"]
//! shared_kv = true
//! nan_padding = false
//! nan_pages = true
//! [routes.padded-fp8]
//! keywords = ["scale", "causal", "q_offset", "kv_end", "block_table", "cu_seqlens_q", "q_end", "out", "q_descale", "k_descale", "v_descale"]
//! kv_dtypes = ["e4m3"]
//! descales = "head"
//! graph_padding = true
#include "attnfuzz.cuh"

constexpr int SPLIT = 128;

struct Keys {
  float weights[SPLIT];
  const T* values[SPLIT];
  int listed[SPLIT];
};

// One split's result for one row, in the workspace.
struct Partial {
  float* at;
  __device__ float& top() const { return at[0]; }    // its largest score, or -inf if it saw no key
  __device__ float& total() const { return at[1]; }  // sum of exp(score - top)
  __device__ float* sums() const { return at + 2; }  // [value_dim]: sum of exp(score - top) v
};

__device__ int split_count(const Params& p) { return ceil_div(p.kv_indices ? p.index_count : p.kv_len, SPLIT); }

__device__ Partial partial(const Params& p, int b, int head, int row, int split) {
  long long index = (((long long)b * p.q_heads + head) * p.q_len + row) * split_count(p) + split;
  return Partial{p.workspace + index * (p.value_dim + 2)};
}

__device__ float dot_with_codes(const Params& p, const T* q, const T* k) {
  float sum = 0.0f;
  for (int d = 0; d < p.head_dim; d++) sum += (p.q_descale.data ? p.code_at(p.q, q, d) : to_float(q[d * p.q.column])) * p.code_at(p.k, k, d);
  return sum;
}

extern "C" __global__ void plan(Params p) {
  p.plan->workspace_floats = (long long)p.batch * p.q_heads * p.q_len * split_count(p) * (p.value_dim + 2);
  p.plan->launch(0, p.q_len * split_count(p) * p.q_heads * p.batch, 32, sizeof(Keys));
  p.plan->launch(1, p.q_len * p.q_heads * p.batch, 32);
}

extern "C" __global__ void attend(Params p) {
  Keys& keys = shared_memory<Keys>();
  const Place place(p, p.q_len * split_count(p));
  const int b = place.b, head = place.head, kv_head = place.kv_head, lane = threadIdx.x;
  const int row = place.block / split_count(p), split = place.block % split_count(p);
  if (row >= p.rows(b)) return;
  const int position = row + p.q_offset[b];

  // With an index list, a split is a part of the list, and may name any key.
  const int* list = p.kv_indices ? p.kv_indices + ((long long)b * p.q_len + row) * p.index_count + split * SPLIT : nullptr;
  const int lowest = max(list ? 0 : split * SPLIT, p.kv_start[b]);
  const int highest = min(list ? p.kv_len : (split + 1) * SPLIT, p.kv_end[b]);
  int begin = lowest, end = highest;
  if (p.causal_per_sequence ? p.causal_per_sequence[b] : p.causal) end = min(end, position + 1);
  if (p.window_left >= 0) begin = max(begin, position - p.window_left);
  if (p.window_right >= 0) end = min(end, position + p.window_right + 1);
  if (p.chunk > 0) {
    const int first = position - (position % p.chunk + p.chunk) % p.chunk;
    begin = max(begin, first);
    end = min(end, first + p.chunk);
  }
  for (int i = 0; i < p.span_count; i++) {
    const int* span = p.spans + 2 * (b * p.span_count + i);
    const int first = span[0], last = span[1];
    if (position < first || position > last) continue;
    begin = min(begin, max(lowest, first));
    end = max(end, min(highest, last + 1));
  }
  int count = end - begin;
  if (list) {
    count = 0;
    for (int i = 0; i < min(SPLIT, p.index_count - split * SPLIT); i++) {
      const int key = list[i];
      if (key < begin || key >= end) continue;
      if (count % 32 == lane) keys.listed[count] = key;
      count++;
    }
  }

  const T* q = p.query_row(p.q, b, head, row);
  const float q_descale = p.q_descale_at(b, head, row);
  float top = -INFINITY;
  for (int j = lane; j < count; j += 32) {
    const int key = list ? keys.listed[j] : begin + j;
    const T* k = p.key_row(p.k, b, kv_head, key);
    const float dot = p.kv_dtype == PLAIN ? dot_product(q, p.q.column, k, p.k.column, p.head_dim) : q_descale * dot_with_codes(p, q, k);
    const float k_descale = p.descale_at(p.k_descale, b, kv_head, key);
    float score = dot * k_descale * p.scale;
    if (p.softcap > 0.0f) score = p.softcap * tanhf(score / p.softcap);
    keys.weights[j] = score;
    keys.values[j] = p.key_row(p.v, b, kv_head, key);
    top = fmaxf(top, score);
  }
  top = warp_max(top);

  float total = 0.0f;
  for (int j = lane; j < count; j += 32) {
    keys.weights[j] = expf(keys.weights[j] - top);
    total += keys.weights[j];
    keys.weights[j] *= p.descale_at(p.v_descale, b, kv_head, list ? keys.listed[j] : begin + j);
  }
  total = warp_sum(total);
  __syncthreads();

  const Partial mine = partial(p, b, head, row, split);
  if (lane == 0) {
    mine.top() = top;
    mine.total() = total;
  }
  for (int c = lane; c < p.value_dim; c += 32) {
    float sum = 0.0f;
    if (p.kv_dtype == PLAIN) {
#pragma unroll 8
      for (int j = 0; j < count; j++) sum += keys.weights[j] * to_float(keys.values[j][c * p.v.column]);
    } else {
      for (int j = 0; j < count; j++) sum += keys.weights[j] * p.code_at(p.v, keys.values[j], c);
    }
    mine.sums()[c] = sum;
  }
}

extern "C" __global__ void merge(Params p) {
  const Place place(p, p.q_len);
  const int b = place.b, head = place.head, row = place.block, splits = split_count(p);
  if (row >= p.rows(b)) return;

  float top = p.sinks ? p.sinks[head] : -INFINITY;
  for (int split = 0; split < splits; split++) top = fmaxf(top, partial(p, b, head, row, split).top());
  if (top == -INFINITY) top = 0.0f;

  T* out = p.query_row(p.out, b, head, row);
  for (int c = threadIdx.x; c < p.value_dim; c += 32) {
    float sum = 0.0f, total = p.sinks ? expf(p.sinks[head] - top) : 0.0f;
    for (int split = 0; split < splits; split++) {
      const Partial part = partial(p, b, head, row, split);
      const float rescale = expf(part.top() - top);
      sum += rescale * part.sums()[c];
      total += rescale * part.total();
    }
    out[c * p.out.column] = from_float(total == 0.0f ? 0.0f : sum / total);
    if (c == 0) p.store_lse(b, head, row, top + logf(total));
  }
}
