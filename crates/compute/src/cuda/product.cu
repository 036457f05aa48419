// A bf16 product with a few rows, which is bound by reading the weights once. A block's warps split the depth, and each
// tensor-core product takes 16 rows of weights and 8 of input. The caller defines:
//   WARPS, LOADS  a block's warps, and how many runs of 32 in depth each has in flight
//   STRIPS, TILES a block's runs of 16 rows of weights, and of 8 rows of input
//   NORMED        whether the input goes through an RMS norm first
//   GATED         whether the weights are a gate's rows and then as many more, joined by SwiGLU
//   ROUTED        whether blockIdx.y is one of the groups that route.cu made, and not simply a run of rows
constexpr int PASS = WARPS * LOADS * 32, COLUMNS = 8 * TILES, OWN = GATED ? 8 : 16;
constexpr int REGISTERS = 4 * LOADS * (2 * STRIPS + TILES + NORMED) + 4 * STRIPS * TILES + 4 * STRIPS + 2 * TILES + 10;

// Scales a pair of values by the norm's weights. The norm's own factor is applied to the sums.
__device__ void weigh(unsigned &pair, unsigned weights, float &squares) {
  float low = __uint_as_float(pair << 16), high = __uint_as_float(pair & 0xffff0000);
  squares += low * low + high * high;
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(weights), "r"(0x80008000));
}

// `sources`, if given, has the row of `x` for each row of the output.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 2048 / WARPS / REGISTERS)
    product(const bf16 *weights, long long outputs, long long depth, const bf16 *x, long long x_stride, long long rows,
            const bf16 *norm, double epsilon, const bf16 *bias, const bf16 *residual, long long residual_stride,
            const Group *groups, const int *sources, bf16 *out) {
  __shared__ float partial[WARPS][COLUMNS][16 * STRIPS + 1];
  int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  int first = blockIdx.x * STRIPS * OWN, last = outputs - 1;
  Group group = {0, int(blockIdx.y * COLUMNS), min(int(rows - blockIdx.y * COLUMNS), COLUMNS)};
  if (ROUTED) {
    await_inputs();
    if ((group = groups[blockIdx.y]).count == 0) return;
    weights += group.expert * (GATED ? 2 : 1) * outputs * depth;
  }
  const bf16 *lows[STRIPS], *highs[STRIPS], *inputs[TILES];
#pragma unroll
  for (int strip = 0; strip < STRIPS; strip++) {
    int row = first + strip * OWN + line;
    lows[strip] = weights + min(row, last) * depth;
    highs[strip] = GATED ? lows[strip] + outputs * depth : weights + min(row + 8, last) * depth;
  }
  // A column with no row takes the last, and its sums are dropped.
#pragma unroll
  for (int tile = 0; tile < TILES; tile++) {
    int row = group.first + min(8 * tile + line, group.count - 1);
    inputs[tile] = x + (ROUTED && sources ? sources[row] : row) * x_stride;
  }

  float sums[STRIPS][TILES][4] = {}, squares[TILES] = {};
  for (int start = 0; start < depth; start += PASS) {
    auto place = [&](int load) { return start + (warp * LOADS + load) * 32 + quarter * 8; };
    uint4 low[STRIPS][LOADS] = {}, high[STRIPS][LOADS] = {};
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++) {
#pragma unroll
      for (int load = 0; load < LOADS; load++) {
        if (place(load) >= depth) continue;
        low[strip][load] = __ldcg((const uint4 *)(lows[strip] + place(load)));
        high[strip][load] = __ldcg((const uint4 *)(highs[strip] + place(load)));
      }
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
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++) multiply_run(sums[strip][tile], low[strip][load], high[strip][load], v);
      }
    }
  }
#pragma unroll
  for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
    for (int at = 0; at < 4 * STRIPS; at++)
      partial[warp][8 * tile + 2 * quarter + at % 2][line + at / 2 * 8] = sums[at / 4][tile][at % 4];
    if (NORMED) partial[warp][8 * tile + line][16 * STRIPS] = warp_reduce<4>(squares[tile], add);
  }
  __syncthreads();

  for (int item = threadIdx.x; item < group.count * STRIPS * OWN; item += 32 * WARPS) {
    int column = item / (STRIPS * OWN), own = item % (STRIPS * OWN), output = first + own, at = own / OWN * 16 + own % OWN;
    if (output > last) continue;
    auto total = [&](int at) {
      float sum = 0;
      for (int other = 0; other < WARPS; other++) sum += partial[other][column][at];
      return sum;
    };
    float scale = NORMED ? rsqrtf(total(16 * STRIPS) / depth + float(epsilon)) : 1;
    float value = total(at) * scale + (bias ? float(bias[output]) : 0);
    if (GATED) value = value / (1 + __expf(-value)) * (total(at + 8) * scale + (bias ? float(bias[outputs + output]) : 0));
    if (residual) value += residual[(group.first + column) * residual_stride + output];
    out[(group.first + column) * outputs + output] = value;
  }
}
