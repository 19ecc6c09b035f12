// Runs CUDA C++ on a CPU: one fiber for each thread, one block at a time.
//
// Each warp runs on to its next block barrier before the next warp starts, and
// each lane to its next warp-wide operation. That is a legal schedule and the
// least forgiving one, so a missing barrier shows on every run.
#include <math.h>
#include <string.h>

#define ATTNFUZZ_EMULATED
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))

// libFuzzer should see the kernel's branches, not the scheduler's.
#ifdef __clang__
#pragma clang attribute push(__attribute__((no_sanitize("coverage"))), apply_to = function)
#endif

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
static dim3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

inline float __uint_as_float(unsigned bits) { float x; memcpy(&x, &bits, 4); return x; }
inline unsigned __float_as_uint(float x) { unsigned bits; memcpy(&bits, &x, 4); return bits; }
inline float __int_as_float(int bits) { return __uint_as_float(bits); }
inline int __float_as_int(float x) { return __float_as_uint(x); }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
#define __logf logf
template <typename A, typename B> auto min(A a, B b) -> decltype(a + b) { return b < a ? b : a; }
template <typename A, typename B> auto max(A a, B b) -> decltype(a + b) { return a < b ? b : a; }
template <typename V> V __ldg(const V* address) { return *address; }
template <typename V> V atomicAdd(V* address, V x) { V old = *address; *address = old + x; return old; }

#if defined(__x86_64__) && !defined(ATTNFUZZ_UCONTEXT)
namespace emulator {
// A hundred times faster than swapcontext, which makes a system call.
typedef void* Context;
static inline void jump(Context* from, Context* to) {
  asm volatile(
      "sub $128, %%rsp; push %%rbp; lea 1f(%%rip), %%rax; push %%rax; mov %%rsp, (%0);"
      "mov (%1), %%rsp; pop %%rax; jmp *%%rax; 1: pop %%rbp; add $128, %%rsp"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2", "xmm3",
        "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
}
static void prepare(Context* context, char* stack, size_t size, void (*entry)()) {
  void** top = (void**)(stack + size) - 2;
  top[0] = (void*)entry;
  *context = top;
}
}  // namespace emulator
#else
#define _XOPEN_SOURCE 700
#include <ucontext.h>
namespace emulator {
typedef ucontext_t Context;
static void jump(Context* from, Context* to) { swapcontext(from, to); }
static void prepare(Context* context, char* stack, size_t size, void (*entry)()) {
  getcontext(context);
  context->uc_stack.ss_sp = stack;
  context->uc_stack.ss_size = size;
  makecontext(context, entry, 0);
}
}  // namespace emulator
#endif

namespace emulator {

inline float half_to_float(unsigned short bits) {
  // Scaling through the bits of a normal number keeps slow subnormal arithmetic out.
  unsigned sign = (bits & 0x8000u) << 16, rest = (bits & 0x7fffu) << 13;
  unsigned normal = rest + (rest >= 0x0f800000u ? 0x70000000u : 0x38000000u);
  unsigned small = __float_as_uint(__uint_as_float(rest + 0x38800000u) - 0x1p-14f);
  return __uint_as_float(sign | (rest < 0x00800000u ? small : normal));
}

inline unsigned short float_to_half(float x) {
  unsigned bits = __float_as_uint(x), sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
  if (rest > 0x7f800000) return 0x7fff;
  if (rest >= 0x477ff000) return sign | 0x7c00;
  // Adding 0.5 rounds to a multiple of 2^-24, the step between f16 subnormals.
  if (rest < 0x38800000) return sign | (__float_as_uint(fabsf(x) + 0.5f) - 0x3f000000);
  return sign | (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;
}

enum State { READY, AT_WARP_OPERATION, AT_BARRIER, DONE };
struct Thread {
  Context context;
  dim3 index;
  State state;
};

// The odd size keeps the tops of the stacks in different cache sets.
constexpr size_t STACK_BYTES = 128 * 1024 + 320;
alignas(64) static char stacks[1024][STACK_BYTES];
alignas(64) static unsigned char shared[49152];
static Thread threads[1024];
static Context scheduler;
static unsigned running;
static void (*body)();
// What the warp does once all its lanes have arrived.
static void (*operation)();

static inline void wait(State state) {
  threads[running].state = state;
  jump(&threads[running].context, &scheduler);
}

static void start_thread() {
  body();
  wait(DONE);
}

// Returns whether any of the warp's threads waits at a block barrier.
static bool run_warp(unsigned first, unsigned end) {
  for (;;) {
    bool at_operation = false, at_barrier = false;
    for (running = first; running < end; running++) {
      Thread& thread = threads[running];
      if (thread.state == READY || thread.state == AT_WARP_OPERATION) {
        threadIdx = thread.index;
        jump(&scheduler, &thread.context);
      }
      at_operation |= thread.state == AT_WARP_OPERATION;
      at_barrier |= thread.state == AT_BARRIER;
    }
    if (!at_operation) return at_barrier;
    operation();
  }
}

static void run_block() {
  unsigned count = 0;
  for (unsigned z = 0; z < blockDim.z; z++)
    for (unsigned y = 0; y < blockDim.y; y++)
      for (unsigned x = 0; x < blockDim.x; x++, count++) {
        threads[count].index = dim3(x, y, z);
        threads[count].state = READY;
        prepare(&threads[count].context, stacks[count], STACK_BYTES, start_thread);
      }
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (unsigned first = 0; first < count; first += 32) waiting |= run_warp(first, min(first + 32, count));
    for (unsigned t = 0; t < count; t++)
      if (threads[t].state == AT_BARRIER) threads[t].state = READY;
  }
}

// The host has checked the launch against CUDA's limits.
static void run_grid(void (*kernel)(), const unsigned* grid, const unsigned* block, unsigned shared_bytes) {
  body = kernel;
  gridDim = dim3(grid[0], grid[1], grid[2]);
  blockDim = dim3(block[0], block[1], block[2]);
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
        memset(shared, 0xff, shared_bytes);
        run_block();
      }
}

static unsigned long long offered[32], published[32];

template <typename V>
inline V shuffle(V value, unsigned source) {
  static_assert(sizeof(V) <= 8, "shuffles move at most 8 bytes");
  memcpy(&offered[running % 32], &value, sizeof value);
  operation = [] { memcpy(published, offered, sizeof offered); };
  wait(AT_WARP_OPERATION);
  memcpy(&value, &published[source % 32], sizeof value);
  return value;
}

#ifndef ATTNFUZZ_F32
static struct { unsigned a[4], b[2]; float c[4]; } fragments[32];

inline float element(const unsigned* registers, int i) {
  unsigned short bits = registers[i / 2] >> 16 * (i % 2);
#ifdef ATTNFUZZ_F16
  return half_to_float(bits);
#else
  return __uint_as_float((unsigned)bits << 16);
#endif
}

// The layout is that of "Matrix Fragments for mma.m16n8k16" in the PTX ISA.
static void multiply_fragments() {
  double a[16][16], b[16][8];
  for (int lane = 0; lane < 32; lane++) {
    int group = lane >> 2, pair = lane % 4 * 2;
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) a[group + (i & 2 ? 8 : 0)][pair + (i & 1) + (i >= 4 ? 8 : 0)] = element(fragments[lane].a, i);
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) b[pair + (i & 1) + (i >= 2 ? 8 : 0)][group] = element(fragments[lane].b, i);
  }
  for (int row = 0; row < 16; row++) {
    double sums[8] = {};
    for (int k = 0; k < 16; k++)
#pragma GCC unroll 8
      for (int column = 0; column < 8; column++) sums[column] += a[row][k] * b[k][column];
    for (int column = 0; column < 8; column++) {
      float& c = fragments[row % 8 * 4 + column / 2].c[row / 8 * 2 + column % 2];
      // Tensor cores truncate where other units round.
      double sum = sums[column] + c;
      unsigned long long bits;
      memcpy(&bits, &sum, 8);
      bits &= ~0x1fffffffull;
      memcpy(&sum, &bits, 8);
      c = (float)sum;
    }
  }
}

inline void mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  auto& mine = fragments[running % 32];
  memcpy(mine.a, a, sizeof a);
  memcpy(mine.b, b, sizeof b);
  memcpy(mine.c, c, sizeof c);
  operation = multiply_fragments;
  wait(AT_WARP_OPERATION);
  memcpy(c, mine.c, sizeof c);
}
#endif

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::AT_BARRIER); }
inline void __syncwarp(unsigned = ~0u) { emulator::shuffle(0, 0); }

template <typename V>
V __shfl_sync(unsigned, V value, int source, int width = 32) {
  return emulator::shuffle(value, emulator::running / width * width + source % width);
}
template <typename V>
V __shfl_xor_sync(unsigned, V value, int flip, int width = 32) {
  unsigned lane = emulator::running % 32, source = lane ^ flip;
  return emulator::shuffle(value, source / width > lane / width ? lane : source);
}
template <typename V>
V __shfl_down_sync(unsigned, V value, unsigned step, int width = 32) {
  return emulator::shuffle(value, emulator::running + (emulator::running % width + step < (unsigned)width ? step : 0));
}
template <typename V>
V __shfl_up_sync(unsigned, V value, unsigned step, int width = 32) {
  return emulator::shuffle(value, emulator::running - (emulator::running % width >= step ? step : 0));
}

#ifdef __clang__
#pragma clang attribute pop
#endif
