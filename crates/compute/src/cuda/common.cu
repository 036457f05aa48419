// Goes before every kernel file. NVRTC has no headers.
struct bf16 {
  unsigned short bits;
  bf16() = default;
  __device__ bf16(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
};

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

// For blocks of 1024 threads. Every thread gets the result.
template <class V, class Join> __device__ V block_reduce(V x, Join join) {
  __shared__ V partial[32];
  x = warp_reduce(x, join);
  __syncthreads();
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = x;
  __syncthreads();
  return warp_reduce(partial[threadIdx.x % 32], join);
}

// From Hopper on, a kernel starts while the one before it still runs. Until this returns it may read only weights.
__device__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
