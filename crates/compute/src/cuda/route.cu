// Routing for a mixture of experts. The caller defines EXPERTS, PER_ROW and NORMALIZED.
// A pair is a row and one of its choices, numbered row * PER_ROW + choice. Its place is its index once sorted by expert.
// `tally` is a Layout's: the rows that are no padding, and a count of the experts that they have visited.
constexpr int HELD = (EXPERTS + 31) / 32;

// A warp gives each of a row's pairs its share, and for now its expert as its place.
__device__ void choose(const bf16 *logits, int row, float *shares, int *places) {
  // A key orders as its logit does, and then by the lower expert. A taken or absent expert has zero.
  unsigned keys[HELD];
  int lane = threadIdx.x % 32, own_expert = 0;
  float values[HELD], top = -INFINITY, sum = 0, own = 0, chosen = 0;
  for (int at = 0; at < HELD; at++) {
    int expert = 32 * at + lane;
    unsigned bits = expert < EXPERTS ? logits[row * EXPERTS + expert].bits : 0xff80;
    keys[at] = expert < EXPERTS ? (bits ^ (bits & 0x8000 ? 0xffff : 0x8000)) << 16 | (0xffff - expert) : 0;
    top = fmaxf(top, values[at] = __uint_as_float(bits << 16));
  }
  top = warp_reduce(top, larger);
  for (int at = 0; at < HELD; at++) sum += expf(values[at] - top);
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
  if (lane < PER_ROW) shares[row * PER_ROW + lane] = own / (NORMALIZED ? chosen : sum), places[row * PER_ROW + lane] = own_expert;
}

// For more rows than one block should take. Each warp has one.
extern "C" __global__ void choose_all(const bf16 *logits, const int *tally, float *shares, int *places) {
  await_inputs();
  int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  if (row < tally[0]) choose(logits, row, shares, places);
}

// One block, with a thread for each expert at least. Without `logits`, the choices have been made.
// It gives the row at each place, where each expert's places end, and those places in groups of up to `group_size`.
extern "C" __global__ void __launch_bounds__(1024)
    route(const bf16 *logits, int *tally, float *shares, int *places, long long rows, int *sources, int *ends,
          long long group_size, long long most_groups, Group *groups) {
  // Each holds places in its low 20 bits, and groups above them.
  __shared__ unsigned counts[EXPERTS], warps[32];
  int own = threadIdx.x, used = tally[0], size = group_size;
  if (own < EXPERTS) counts[own] = 0;
  await_inputs();
  for (int row = own / 32; logits && row < used; row += blockDim.x / 32) choose(logits, row, shares, places);
  __syncthreads();
  // The order within an expert is arbitrary, and changes no value.
  for (int pair = own; pair < used * PER_ROW; pair += blockDim.x) places[pair] += atomicAdd(&counts[places[pair]], 1) * EXPERTS;
  __syncthreads();
  int count = own < EXPERTS ? counts[own] : 0;
  unsigned mine = count | (most_groups ? (count + size - 1) / size << 20 : 0), before = warp_scan(mine) - mine;
  if (own % 32 == 31) warps[own / 32] = before + mine;
  int visited = __syncthreads_count(count);
  for (int warp = 0; warp < own / 32; warp++) before += warps[warp];
  int first = before & 0xfffff, group = before >> 20;
  if (own < EXPERTS) counts[own] = before, ends[own] = first + count;
  for (int at = 0; most_groups && at < count; at += size) groups[group++] = {own, first + at, min(count - at, size)};
  if (own == blockDim.x - 1) warps[31] = group, atomicAdd(&tally[1], visited);
  __syncthreads();
  for (int unused = warps[31] + own; unused < most_groups; unused += blockDim.x) groups[unused] = {};
  for (int pair = own; pair < rows * PER_ROW; pair += blockDim.x) {
    int place = pair < used * PER_ROW ? (counts[places[pair] % EXPERTS] & 0xfffff) + places[pair] / EXPERTS : pair;
    places[pair] = place, sources[place] = pair / PER_ROW;
  }
}

// Adds each row's weighted pairs to its residual, and any shared expert's output under its gate. blockIdx.x is the row.
extern "C" __global__ void gather(const Eight *parts, const int *tally, const float *shares, const int *places,
                                  const Eight *shared, const bf16 *gates, const Eight *residual, long long width, Eight *out) {
  long long row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
  bool used = row < tally[0];
  await_inputs();
  if (column >= width) return;
  float sums[8] = {};
  auto take = [&](Eight part, float share) {
    for (int at = 0; at < 8; at++) sums[at] += share * part.at[at];
  };
  take(residual[row * width + column], 1);
  if (shared) take(shared[row * width + column], 1 / (1 + __expf(-float(gates[row]))));
  if (used) {
#pragma unroll
    for (int choice = 0; choice < PER_ROW; choice++)
      take(parts[places[row * PER_ROW + choice] * width + column], shares[row * PER_ROW + choice]);
  }
  out[row * width + column] = rounded(sums, 1);
}
