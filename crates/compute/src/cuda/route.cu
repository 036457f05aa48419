// Routing for a mixture of experts. The caller defines EXPERTS, PER_ROW, NORMALIZED and MAX_ROWS.
// A pair is a row and one of its choices, numbered row * PER_ROW + choice.
constexpr int HELD = (EXPERTS + 31) / 32;

// One block of 1024 threads. `groups` gets their count, then for each an expert and 8 pairs, or -1 for none.
extern "C" __global__ void __launch_bounds__(1024) route(const bf16 *logits, long long rows, float *shares, int *groups) {
  __shared__ int counts[EXPERTS], firsts[EXPERTS], total;
  __shared__ short experts[MAX_ROWS * PER_ROW], ranks[MAX_ROWS * PER_ROW];
  int lane = threadIdx.x % 32;
  if (threadIdx.x < EXPERTS) counts[threadIdx.x] = 0;
  if (threadIdx.x == 0) total = 0;
  __syncthreads();
  await_inputs();
  for (int row = threadIdx.x / 32; row < rows; row += 32) {
    // A key orders as its logit does, and then by the lower expert. A taken or absent expert has zero.
    unsigned keys[HELD];
    float values[HELD], top = -INFINITY, sum = 0, own = 0, chosen = 0;
    for (int at = 0; at < HELD; at++) {
      int expert = 32 * at + lane;
      unsigned bits = expert < EXPERTS ? logits[row * EXPERTS + expert].bits : 0xff80;
      keys[at] = expert < EXPERTS ? (bits ^ (bits & 0x8000 ? 0xffff : 0x8000)) << 16 | (0xffff - expert) : 0;
      top = fmaxf(top, values[at] = __uint_as_float(bits << 16));
    }
    top = warp_reduce(top, larger);
    for (int at = 0; at < HELD; at++) sum += expf(values[at] - top);
    int own_expert = 0;
    for (int choice = 0; choice < PER_ROW; choice++) {
      unsigned best = 0;
      for (int at = 0; at < HELD; at++) best = max(best, keys[at]);
      best = __reduce_max_sync(~0u, best);
      for (int at = 0; at < HELD; at++) keys[at] = keys[at] == best ? 0 : keys[at];
      float share = expf(__uint_as_float((best ^ (best >> 31 ? 0x80000000 : 0xffff0000)) & 0xffff0000) - top);
      chosen += share;
      if (lane == choice) own = share, own_expert = 0xffff - (best & 0xffff);
    }
    sum = warp_reduce(sum, add);
    if (lane < PER_ROW) {
      int pair = row * PER_ROW + lane;
      shares[pair] = own / (NORMALIZED ? chosen : sum);
      experts[pair] = own_expert, ranks[pair] = atomicAdd(&counts[own_expert], 1);
    }
  }
  __syncthreads();
  // The order within a group is arbitrary, and changes no value.
  if (threadIdx.x < EXPERTS && counts[threadIdx.x]) {
    int needed = (counts[threadIdx.x] + 7) / 8, first = firsts[threadIdx.x] = atomicAdd(&total, needed);
    for (int at = 0; at < 9 * needed; at++) groups[1 + 9 * first + at] = at % 9 ? -1 : int(threadIdx.x);
  }
  __syncthreads();
  for (int pair = threadIdx.x; pair < rows * PER_ROW; pair += 1024)
    groups[2 + 9 * (firsts[experts[pair]] + ranks[pair] / 8) + ranks[pair] % 8] = pair;
  if (threadIdx.x == 0) groups[0] = total;
}

// Adds each row's weighted pairs to its residual. blockIdx.x is the row.
extern "C" __global__ void gather(const bf16 *pairs, const float *shares, const bf16 *residual, long long width, bf16 *out) {
  await_inputs();
  long long row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= width) return;
  float sum = residual[row * width + column];
  for (int pair = row * PER_ROW; pair < (row + 1) * PER_ROW; pair++) sum += shares[pair] * pairs[pair * width + column];
  out[row * width + column] = sum;
}
