// Goes before every kernel file. NVRTC has no headers.
struct bf16 {
  unsigned short bits;
  bf16() = default;
  __device__ bf16(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
};

struct alignas(16) Eight {
  bf16 at[8];
};

__device__ Eight rounded(const float (&values)[8], float scale) {
  Eight out;
  for (int at = 0; at < 8; at++) out.at[at] = values[at] * scale;
  return out;
}

#define INFINITY __int_as_float(0x7f800000)

constexpr struct Add {
  template <class V> __device__ V operator()(V a, V b) const { return a + b; }
} add;
constexpr struct Larger {
  template <class V> __device__ V operator()(V a, V b) const { return b > a ? b : a; }
} larger;

// Every lane gets the result of its group of WIDTH lanes.
template <int WIDTH = 32, class V, class Join> __device__ V warp_reduce(V x, Join join) {
  for (int step = WIDTH / 2; step; step /= 2) x = join(x, __shfl_xor_sync(~0u, x, step));
  return x;
}

// The sum over this lane and those before it.
template <class V> __device__ V warp_scan(V x) {
  for (int step = 1; step < 32; step *= 2) {
    V earlier = __shfl_up_sync(~0u, x, step);
    if (threadIdx.x % 32 >= step) x += earlier;
  }
  return x;
}

// For blocks of 1024 threads. Every thread gets the result.
template <class V, class Join> __device__ V block_reduce(V x, Join join) {
  __shared__ V partial[32];
  x = warp_reduce(x, join);
  __syncthreads();
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = x;
  __syncthreads();
  return warp_reduce(partial[threadIdx.x % 32], join);
}

// From Hopper on, a kernel starts while the one before it still runs. Until this returns it may read only weights,
// and what the host has sent.
__device__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Adds a 16x16 by 16x8 product on the tensor cores. The operands are in the order of PTX's fragments.
__device__ void multiply(float (&sum)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// The same over a depth of 32. Its order does not matter so long as both operands share it, so each lane brings 16
// bytes in a row: of the rows lane / 4 and 8 more, and of the column lane / 4.
__device__ void multiply_run(float (&sum)[4], uint4 low, uint4 high, uint4 column) {
  multiply(sum, low.x, high.x, low.y, high.y, column.x, column.y);
  multiply(sum, low.z, high.z, low.w, high.w, column.z, column.w);
}

// A run of rows that go to one expert.
struct alignas(16) Group {
  int expert, first, count;
};
