// One pass over bf16 rows of WIDTH values. LANES threads hold a row in registers, in runs of eight.
constexpr int RUNS = WIDTH / 8, HELD = (RUNS + LANES - 1) / LANES;

template <class V> struct alignas(sizeof(V) > 1 ? 16 : 8) Run {
  V at[8];
};

#define EACH_RUN _Pragma("unroll") for (int held = 0, run = threadIdx.x % LANES; held < HELD; held++, run += LANES) if (run < RUNS)
#define EACH_VALUE _Pragma("unroll") for (int at = 0; at < 8; at++)

// Spare threads repeat the last row, so that all take part in each reduction.
__device__ long long own_row(long long rows) {
  return min(blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES + 0LL, rows - 1);
}

template <class Join> __device__ float row_reduce(float x, Join join) {
  x = warp_reduce<(LANES < 32 ? LANES : 32)>(x, join);
  if constexpr (LANES > 32) {
    constexpr int WARPS = (LANES + 31) / 32;
    __shared__ float partial[THREADS / 32];
    __syncthreads();
    partial[threadIdx.x / 32] = x;
    __syncthreads();
    x = warp_reduce<WARPS>(partial[threadIdx.x / LANES * WARPS + threadIdx.x % WARPS], join);
  }
  return x;
}

// Norms `base + bias + gate * update`. All but `base`, `scale` and `out` may be null, and `sum` goes with `update`.
// A sequence has `tokens` rows, and its own gate, scale and shift if their stride is not zero.
extern "C" __global__ void __launch_bounds__(THREADS) add_and_norm(
    long long rows, long long tokens, const Run<bf16> *base, long long base_stride, const Run<float> *bias,
    const Run<bf16> *update, const Run<float> *gate, long long gate_stride, Run<bf16> *sum, double epsilon,
    const Run<float> *scale, const Run<float> *shift, long long scale_stride, long long silu, const Run<float> *turns,
    long long head_runs, Run<bf16> *out) {
  await_inputs();
  long long row = own_row(rows);
  unsigned sequence = unsigned(row) / unsigned(tokens), token = unsigned(row) % unsigned(tokens);
  Run<bf16> x[HELD], added[HELD];
  EACH_RUN x[held] = base[row * base_stride + run];
  if (update) EACH_RUN added[held] = update[row * RUNS + run];
  if (update || bias) EACH_RUN {
    Run<float> exact, terms;
    EACH_VALUE exact.at[at] = x[held].at[at];
    if (bias) {
      terms = bias[run];
      EACH_VALUE exact.at[at] += terms.at[at];
    }
    if (gate) terms = gate[sequence * gate_stride + run];
    if (update) EACH_VALUE exact.at[at] += (gate ? terms.at[at] : 1.f) * added[held].at[at];
    EACH_VALUE x[held].at[at] = exact.at[at];
    if (update) sum[row * RUNS + run] = x[held];
  }

  float mean = 0, squares = 0;
  if (shift) {
    EACH_RUN EACH_VALUE mean += x[held].at[at];
    mean = row_reduce(mean, add) / WIDTH;
  }
  EACH_RUN EACH_VALUE squares += (x[held].at[at] - mean) * (x[held].at[at] - mean);
  float factor = rsqrtf(row_reduce(squares, add) / WIDTH + float(epsilon));

  EACH_RUN {
    Run<float> y = scale[sequence * scale_stride + run];
    EACH_VALUE y.at[at] *= (x[held].at[at] - mean) * factor;
    if (shift) {
      Run<float> terms = shift[sequence * scale_stride + run];
      EACH_VALUE y.at[at] += terms.at[at];
    }
    if (silu) EACH_VALUE y.at[at] = __fdividef(y.at[at], 1 + __expf(-y.at[at]));
    if (turns) {
      Run<float> turn = turns[token * head_runs + run % int(head_runs)], z = y;
      EACH_VALUE y.at[at] = z.at[at] * turn.at[at & ~1] + (at & 1 ? 1 : -1) * z.at[at ^ 1] * turn.at[at | 1];
    }
    EACH_VALUE x[held].at[at] = y.at[at];
    out[row * RUNS + run] = x[held];
  }
}

#if __CUDA_ARCH__ >= 900
// Each row, after an optional GELU, as e4m3 values times a scale of its own.
extern "C" __global__ void __launch_bounds__(THREADS) to_fp8(
    long long rows, const Run<bf16> *in, long long gelu, Run<char> *out, float *scales) {
  await_inputs();
  long long row = own_row(rows);
  Run<bf16> x[HELD];
  Run<float> y[HELD];
  float largest = SMALLEST_PEAK;
  EACH_RUN x[held] = in[row * RUNS + run];
  EACH_RUN EACH_VALUE {
    float value = x[held].at[at];
    if (gelu) {
      float curve = value * (0.7978845608f + 0.0356774081f * value * value);
      asm("tanh.approx.f32 %0, %0;" : "+f"(curve));
      value *= 0.5f + 0.5f * curve;
    }
    y[held].at[at] = value;
    largest = fmaxf(largest, fabsf(value));
  }
  float scale = row_reduce(largest, larger) / LARGEST_FP8, factor = 1 / scale;
  if (threadIdx.x % LANES == 0) scales[row] = scale;
  EACH_RUN {
    union {
      Run<char> bytes;
      unsigned short pairs[4];
    } packed;
    EACH_VALUE if (at % 2 == 0) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
          : "=h"(packed.pairs[at / 2])
          : "f"(y[held].at[at + 1] * factor), "f"(y[held].at[at] * factor));
    }
    out[row * RUNS + run] = packed.bytes;
  }
}
#endif
