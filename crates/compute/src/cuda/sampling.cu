// The CUDA form of Draws::sample: a block of 1024 threads for each row.
struct Settings {
  float temperature, top_k, top_p, repetition, presence, frequency, uniform, seen_start, seen_end;
};

#define EACH(token) for (int token = threadIdx.x; token < size; token += 1024)

// Zeroes all but the fewest largest shares whose count, or sum, reaches `enough`. Ties stay.
__device__ void keep_largest(float *shares, int size, float enough, bool counting) {
  __shared__ uint4 warps[2][32];
  // Positive floats order as their bits do, so the threshold is found by halving, with no sort. Each bound moves on to
  // the nearest share, which ends the search in about ten rounds.
  unsigned threshold = 0, highest = __float_as_uint(1);
  __syncthreads();
  for (int round = 0; threshold < highest; round++) {
    unsigned trial = (threshold + highest + 1) / 2, above = highest, below = threshold;
    float reached = 0;
    EACH(token) {
      unsigned bits = __float_as_uint(shares[token]);
      if (bits < trial) below = max(below, bits);
      else above = min(above, bits), reached += counting ? 1 : shares[token];
    }
    auto reduce = [&] { reached = warp_reduce(reached, add), above = __reduce_min_sync(~0u, above), below = __reduce_max_sync(~0u, below); };
    reduce();
    warps[round % 2][threadIdx.x / 32] = {__float_as_uint(reached), above, below};
    __syncthreads();
    uint4 other = warps[round % 2][threadIdx.x % 32];
    reached = __uint_as_float(other.x), above = other.y, below = other.z;
    reduce();
    if (reached >= enough && reached > 0) threshold = above;
    else highest = below;
  }
  EACH(token) if (shares[token] < __uint_as_float(threshold)) shares[token] = 0;
}

extern "C" __global__ void __launch_bounds__(1024)
    sample(float *logits, long long size, const Settings *settings, const int2 *seen, long long *tokens) {
  await_inputs();
  Settings draw = settings[blockIdx.x];
  logits += blockIdx.x * size;
  bool broken = false;
  for (int at = int(draw.seen_start) + threadIdx.x; at < int(draw.seen_end); at += 1024) {
    int token = seen[at].x, count = seen[at].y;
    if (broken |= token >= size) break;
    float logit = logits[token] > 0 ? logits[token] / draw.repetition : logits[token] * draw.repetition;
    logits[token] = logit - (draw.frequency * count + draw.presence * min(count, 1));
  }
  __syncthreads();
  float top = -INFINITY;
  EACH(token) top = fmaxf(top, logits[token]), broken |= logits[token] != logits[token];
  top = block_reduce(top, larger);
  int chosen = -1;
  if (__syncthreads_or(broken) || fabsf(top) == INFINITY) {
    // The row has no token to give.
  } else if (draw.temperature == 0) {
    int first = size;
    EACH(token) if (logits[token] == top) first = min(first, token);
    chosen = -block_reduce(-first, larger);
  } else {
    EACH(token) logits[token] = expf((logits[token] - top) / draw.temperature);
    if (draw.top_k > 0) keep_largest(logits, size, draw.top_k, true);
    if (draw.top_p < 1) {
      float total = 0;
      EACH(token) total += logits[token];
      keep_largest(logits, size, draw.top_p * block_reduce(total, add), false);
    }
    __syncthreads();
    // Each thread sums a run of tokens, and a scan tells it the sum of the runs before.
    __shared__ float warps[32];
    int run = (size + 1023) / 1024, start = threadIdx.x * run, end = min(start + run, int(size)), lane = threadIdx.x % 32;
    float own = 0;
    for (int token = start; token < end; token++) own += logits[token];
    float through = warp_scan(own);
    if (lane == 31) warps[threadIdx.x / 32] = through;
    float before = __shfl_up_sync(~0u, through, 1);
    __syncthreads();
    before = (lane ? before : 0) + warp_reduce(lane < threadIdx.x / 32 ? warps[lane] : 0, add);
    float target = draw.uniform * warp_reduce(warps[lane], add);
    // The last kept token that starts at or before the target, which rounding cannot make miss.
    for (int token = start; token < end; before += logits[token++])
      if (logits[token] > 0 && before <= target) chosen = token;
    chosen = block_reduce(chosen, larger);
  }
  if (threadIdx.x == 0) tokens[blockIdx.x] = chosen;
}
