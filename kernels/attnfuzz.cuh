// What a kernel file is written against. docs/kernels.md is the manual.
//
// A file is compiled once for each dtype, as T, by NVRTC. The few intrinsics
// that attention needs are here, so that the toolkit's headers are optional.
#pragma once

// ---- Elements

#if defined(ATTNFUZZ_F32)
typedef float T;
__device__ inline float to_float(T x) { return x; }
__device__ inline T from_float(float x) { return x; }
#else
struct T { unsigned short bits; };
#endif

#if defined(ATTNFUZZ_BF16)
__device__ inline float to_float(T x) { return __uint_as_float((unsigned)x.bits << 16); }
__device__ inline T from_float(float x) {
  unsigned bits = __float_as_uint(x);
  if (x != x) return T{0x7fff};
  return T{(unsigned short)((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
#elif defined(ATTNFUZZ_F16)
__device__ inline float to_float(T x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
__device__ inline T from_float(float x) {
  T narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
  return narrow;
}
#endif

#ifndef INFINITY
#define INFINITY __uint_as_float(0x7f800000u)
#endif

// ---- Arguments

// Strides count elements. In a paged cache `batch` steps from page to page.
struct View {
  T* data;
  long long batch, head, row, column;
};

struct Launch {
  unsigned grid[3], block[3], shared_bytes, unused;
};

// Filled in by the file's `plan` kernel, which runs first, on one thread.
struct Plan {
  long long workspace_floats;
  Launch launches[8];

  // `kernel` is a position in the file's list of kernels. One that is not planned is skipped.
  __device__ void launch(int kernel, dim3 grid, dim3 block, unsigned shared_bytes = 0) {
    launches[kernel] = Launch{{grid.x, grid.y, grid.z}, {block.x, block.y, block.z}, shared_bytes, 0};
  }
};

// What K and V hold.
enum Cache : int { PLAIN, E4M3, E5M2, INT8 };

struct Params {
  View q, k, v, out;
  View bias;                       // read it through bias_at
  View d_out, dq, dk, dv;          // their `data` is null unless gradients are asked for
  View lse;                        // write it through store_lse
  View k_descale, v_descale;       // read them through descale_at
  View q_descale;                  // its `data` is null unless Q is codes too; read it through q_descale_at
  Plan* plan;
  float* workspace;                // starts as NaN, like `out`
  const int* q_offset;             // [batch]: row i stands at key column i + q_offset
  const int* kv_start;             // [batch]
  const int* kv_end;               // [batch], exclusive
  const int* cu_seqlens_q;         // [batch + 1]
  const int* cu_seqlens_k;         // [batch + 1]
  const int* block_table;          // [batch, pages_per_sequence]
  const unsigned char* mask;       // [batch, q_len, kv_len], 0 hides; null if there is none
  const float* alibi_slopes;       // [q_heads], or null
  const float* sinks;              // [q_heads], or null
  const int* spans;                // [batch, span_count, 2], inclusive
  const int* causal_per_sequence;  // [batch], or null
  const int* kv_indices;           // [batch, q_len, index_count], -1 is no key; or null
  const int* q_end;                // [batch], or null; read it through rows
  int batch, q_heads, kv_heads, q_len, kv_len, head_dim, value_dim;
  int causal;
  int window_left, window_right;   // inclusive; -1 is an open side
  int packed_q, packed_kv;
  int page_size;                   // 0 unless the cache is paged
  int pages_per_sequence;
  float scale;
  float softcap;                   // 0 is none
  int bias_is_f32;
  int chunk;                       // 0 is none
  Cache kv_dtype;
  int span_count, index_count;
  int packed_tokens;               // the rows of a packed Q, with those that belong to no sequence

  __device__ int rows(int b) const { return q_end ? q_end[b] : cu_seqlens_q[b + 1] - cu_seqlens_q[b]; }

  // The start of a row, in any layout. Its elements lie `view.column` apart.
  __device__ T* query_row(const View& view, int b, int head, int row) const {
    if (packed_q) return view.data + head * view.head + (cu_seqlens_q[b] + row) * view.row;
    return view.data + b * view.batch + head * view.head + row * view.row;
  }

  __device__ T* key_row(const View& view, int b, int kv_head, int key) const {
    T* base = view.data + kv_head * view.head;
    if (packed_kv) return base + (cu_seqlens_k[b] + key) * view.row;
    if (page_size == 0) return base + b * view.batch + key * view.row;
    int page = block_table[b * pages_per_sequence + key / page_size];
    return base + page * view.batch + (key % page_size) * view.row;
  }

  // Where a row that key_row has found really lies, if the view's elements are not T.
  template <typename Element>
  __device__ const Element* row_of(const View& view, const T* row) const {
    return reinterpret_cast<const Element*>(view.data) + (row - view.data);
  }

  // An element of a quantised tensor, before its descale. `row` comes from key_row or query_row.
  __device__ float code_at(const View& view, const T* row, int column) const {
    const unsigned char byte = row_of<unsigned char>(view, row)[column * view.column];
    if (kv_dtype == INT8) return (signed char)byte;
    if (kv_dtype == E4M3 && (byte & 0x7f) == 0x7f) return __uint_as_float(0x7fc00000u);
    // Both kinds of fp8 are cut from f16.
    const unsigned short half = kv_dtype == E5M2 ? byte << 8 : (byte & 0x80) << 8 | (byte & 0x7f) << 7;
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(half));
    return kv_dtype == E5M2 ? wide : 256.0f * wide;
  }

  __device__ float descale_at(const View& descale, int b, int kv_head, int key) const {
    if (descale.data == nullptr) return 1.0f;
    if (descale.row != 0) return *row_of<float>(descale, key_row(descale, b, kv_head, key));
    return reinterpret_cast<const float*>(descale.data)[b * descale.batch + kv_head * descale.head];
  }

  __device__ float q_descale_at(int b, int head, int row) const {
    if (q_descale.data == nullptr) return 1.0f;
    if (q_descale.row != 0) return *row_of<float>(q_descale, query_row(q_descale, b, head, row));
    return descale_at(q_descale, b, head / (q_heads / kv_heads), 0);
  }

  __device__ bool mask_shows(int b, int row, int key) const {
    return mask == nullptr || mask[((long long)b * q_len + row) * kv_len + key];
  }

  __device__ float bias_at(int b, int head, int row, int key) const {
    if (bias.data == nullptr) return 0.0f;
    const long long at = b * bias.batch + head * bias.head + row * bias.row + key * bias.column;
    return bias_is_f32 ? reinterpret_cast<const float*>(bias.data)[at] : to_float(bias.data[at]);
  }

  // The bias and ALiBi, which come after the softcap.
  __device__ float added_to_score(int b, int head, int row, int key) const {
    return bias_at(b, head, row, key) - (alibi_slopes ? alibi_slopes[head] * fabsf((float)(row + q_offset[b] - key)) : 0.0f);
  }

  // Does nothing unless the log-sum-exp is asked for.
  __device__ void store_lse(int b, int head, int row, float value) const {
    const long long start = packed_q ? cu_seqlens_q[b] : b * lse.batch;
    if (lse.data) reinterpret_cast<float*>(lse.data)[start + head * lse.head + row] = value;
  }
};

// Where a block stands in a grid of `blocks` x q_heads x batch along its first axis. The other axes end at 65,535.
struct Place {
  int block, head, kv_head, b;

  __device__ Place(const Params& p, int blocks) {
    block = blockIdx.x % blocks;
    head = blockIdx.x / blocks % p.q_heads;
    kv_head = head / (p.q_heads / p.kv_heads);
    b = blockIdx.x / blocks / p.q_heads;
  }
};

// ---- Helpers

__device__ inline int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Of two rows whose elements lie `a_step` and `b_step` apart, summed in order.
__device__ inline float dot_product(const T* a, long long a_step, const T* b, long long b_step, int length) {
  float sum = 0.0f;
  int d = 0;
  constexpr int WIDE = 16 / sizeof(T);
  struct alignas(16) Chunk { T at[WIDE]; };
  if (a_step == 1 && b_step == 1 && ((size_t)a | (size_t)b) % 16 == 0)
    for (; d + WIDE <= length; d += WIDE, a += WIDE, b += WIDE) {
      const Chunk x = *reinterpret_cast<const Chunk*>(a), y = *reinterpret_cast<const Chunk*>(b);
#pragma unroll
      for (int i = 0; i < WIDE; i++) sum += to_float(x.at[i]) * to_float(y.at[i]);
    }
  for (; d < length; d++, a += a_step, b += b_step) sum += to_float(*a) * to_float(*b);
  return sum;
}

// The launch's dynamic shared memory. The virtual GPU fills it with NaN before each block.
template <typename Layout>
__device__ inline Layout& shared_memory() {
  extern __shared__ __align__(16) unsigned char attnfuzz_shared[];
  return *reinterpret_cast<Layout*>(attnfuzz_shared);
}

// Copies a float from global to shared memory, in the background from sm_80 on.
__device__ inline void start_copy(float* to, const float* from) {
#if __CUDA_ARCH__ < 800
  *to = *from;
#else
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"((unsigned)__cvta_generic_to_shared(to)), "l"(from) : "memory");
#endif
}

// Waits for this thread's own copies.
__device__ inline void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Over each aligned group of `lanes` threads. The whole warp must call them.
__device__ inline float warp_max(float x, int lanes = 32) {
  for (int step = 1; step < lanes; step *= 2) x = fmaxf(x, __shfl_xor_sync(0xffffffffu, x, step));
  return x;
}

__device__ inline float warp_sum(float x, int lanes = 32) {
  for (int step = 1; step < lanes; step *= 2) x += __shfl_xor_sync(0xffffffffu, x, step);
  return x;
}

#ifndef ATTNFUZZ_F32
// Two elements in one register, the first in the low half.
__device__ inline unsigned pack(T low, T high) { return low.bits | (unsigned)high.bits << 16; }

// c[16x8] += a[16x16] b[16x8] on the tensor cores, by a whole warp: PTX's
// mma.m16n8k16. With g = lane / 4 and t = 2 * (lane % 4), a lane holds
//   a: (g, t..t+1), (g+8, t..t+1), (g, t+8..t+9), (g+8, t+8..t+9)
//   b: (t..t+1, g), (t+8..t+9, g)
//   c: (g, t), (g, t+1), (g+8, t), (g+8, t+1)
__device__ inline void mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
#if __CUDA_ARCH__ < 800
  // An older card lacks the instruction, so each lane fetches its two lines and two columns from their owners.
  unsigned lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  for (int half = 0; half < 2; half++)
    for (int owner = 0; owner < 4; owner++)
      for (int i = 0; i < 4; i++) {
        const unsigned x = __shfl_sync(0xffffffffu, a[2 * half + i / 2], lane / 4 * 4 + owner);
        const unsigned y = __shfl_sync(0xffffffffu, b[half], (lane % 4 * 2 + i % 2) * 4 + owner);
        for (int shift = 0; shift < 32; shift += 16)
          c[i] += to_float(T{(unsigned short)(x >> shift)}) * to_float(T{(unsigned short)(y >> shift)});
      }
#else
  asm volatile(
#ifdef ATTNFUZZ_F16
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
#else
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
#endif
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#endif
}
#endif
