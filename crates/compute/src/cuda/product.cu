// A bf16 product with a few rows, which is bound by reading the weights once. A block of 8 warps splits the depth of
// 16 rows of weights, and each tensor-core product takes 8 rows of input. The caller defines:
//   TILES   runs of 8 input rows
//   NORMED  whether the input goes through an RMS norm first
//   GATED   whether the weights are a gate's rows and then as many more, joined by SwiGLU
//   ROUTED  whether blockIdx.y is one of the groups that route.cu made: an expert, and the pairs that it takes
constexpr int WARPS = 8, LOADS = 4, PASS = WARPS * LOADS * 32;

// The order of the depth does not matter so long as both operands share it, so each lane takes 16 bytes in a row.
__device__ void multiply(float (&sum)[4], unsigned low0, unsigned high0, unsigned low1, unsigned high1, unsigned x0, unsigned x1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(low0), "r"(high0), "r"(low1), "r"(high1), "r"(x0), "r"(x1));
}

// Scales a pair of values by the norm's weights. The norm's own factor is applied to the sums.
__device__ void weigh(unsigned &pair, unsigned weights, float &squares) {
  float low = __uint_as_float(pair << 16), high = __uint_as_float(pair & 0xffff0000);
  squares += low * low + high * high;
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(weights), "r"(0x80008000));
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, TILES == 1 ? 3 : 2)
    product(const bf16 *weights, long long outputs, long long depth, const bf16 *x, long long x_stride, long long rows,
            const bf16 *norm, double epsilon, const bf16 *bias, const bf16 *residual, long long residual_stride,
            const int *groups, long long pairs_per_row, bf16 *out) {
  __shared__ float partial[WARPS][8 * TILES][17];
  int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  int first = blockIdx.x * (GATED ? 8 : 16);
  if (ROUTED) {
    await_inputs();
    if (blockIdx.y >= groups[0]) return;
    groups += 1 + 9 * blockIdx.y;
    weights += groups[0] * (GATED ? 2 : 1) * outputs * depth;
  }
  auto row_of = [&](int column) { return ROUTED ? groups[1 + column] : column < rows ? column : -1; };
  const bf16 *low = weights + min(first + line + 0LL, outputs - 1) * depth;
  const bf16 *high = GATED ? low + outputs * depth : weights + min(first + line + 8LL, outputs - 1) * depth;
  const bf16 *inputs[TILES];
  // A column with no row takes the first, and its sums are dropped.
  for (int tile = 0; tile < TILES; tile++) inputs[tile] = x + max(row_of(8 * tile + line), 0) / int(pairs_per_row) * x_stride;

  float sums[TILES][4] = {}, squares[TILES] = {};
  for (int start = 0; start < depth; start += PASS) {
    auto place = [&](int load) { return start + (load / 2 * WARPS + warp) * 64 + load % 2 * 32 + quarter * 8; };
    uint4 lows[LOADS] = {}, highs[LOADS] = {};
#pragma unroll
    for (int load = 0; load < LOADS; load++) {
      if (place(load) < depth)
        lows[load] = __ldcg((const uint4 *)(low + place(load))), highs[load] = __ldcg((const uint4 *)(high + place(load)));
    }
    if (!ROUTED && start == 0) await_inputs();
    // With no branch between them, these loads are all in flight at once.
    uint4 values[TILES][LOADS], scales[LOADS];
#pragma unroll
    for (int load = 0; load < LOADS; load++) {
      int at = place(load) < depth ? place(load) : 0;
      for (int tile = 0; tile < TILES; tile++) values[tile][load] = *(const uint4 *)(inputs[tile] + at);
      if (NORMED) scales[load] = *(const uint4 *)(norm + at);
    }
#pragma unroll
    for (int load = 0; load < LOADS; load++) {
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) {
        uint4 v = place(load) < depth ? values[tile][load] : uint4{};
        if (NORMED) {
          weigh(v.x, scales[load].x, squares[tile]), weigh(v.y, scales[load].y, squares[tile]);
          weigh(v.z, scales[load].z, squares[tile]), weigh(v.w, scales[load].w, squares[tile]);
        }
        multiply(sums[tile], lows[load].x, highs[load].x, lows[load].y, highs[load].y, v.x, v.y);
        multiply(sums[tile], lows[load].z, highs[load].z, lows[load].w, highs[load].w, v.z, v.w);
      }
    }
  }
#pragma unroll
  for (int tile = 0; tile < TILES; tile++) {
    for (int at = 0; at < 4; at++) partial[warp][8 * tile + 2 * quarter + at % 2][line + at / 2 * 8] = sums[tile][at];
    partial[warp][8 * tile + line][16] = warp_reduce<4>(squares[tile], add);
  }
  __syncthreads();

  int column = threadIdx.x / 16, own = threadIdx.x % 16, output = first + own;
  if (column >= 8 * TILES || row_of(column) < 0 || output >= outputs || (GATED && own >= 8)) return;
  auto total = [&](int at) {
    float sum = 0;
    for (int other = 0; other < WARPS; other++) sum += partial[other][column][at];
    return sum;
  };
  float scale = NORMED ? rsqrtf(total(16) / depth + float(epsilon)) : 1;
  float value = total(own) * scale + (bias ? float(bias[output]) : 0);
  if (GATED) value = value / (1 + __expf(-value)) * (total(own + 8) * scale + (bias ? float(bias[outputs + output]) : 0));
  if (residual) value += residual[row_of(column) * residual_stride + output];
  out[row_of(column) * outputs + output] = value;
}
