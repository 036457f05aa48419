// Paged attention. The caller defines T, HEADS, KV_HEADS, DIM and BLOCK. `index` is a Layout's, with a row per blockIdx.x.

__device__ long long slot_of(const int *index, int position, int kv_head) {
  long long block = index[index[gridDim.x + blockIdx.x] + position / BLOCK];
  return ((block * KV_HEADS + kv_head) * BLOCK + position % BLOCK) * DIM;
}

// A warp norms and turns one head. Queries go to `queries`; keys, with their values, to the cache.
extern "C" __global__ void prepare_heads(const T *qkv, const T *query_norm, const T *key_norm, double epsilon,
                                         const float *cos, const float *sin, const int *index, T *keys, T *values,
                                         T *queries) {
  int row = blockIdx.x, head = blockIdx.y * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
  long long slot = head < HEADS ? 0 : slot_of(index, index[row], head - HEADS);
  await_inputs();
  if (head >= HEADS + KV_HEADS) return;
  const T *from = qkv + (row * (HEADS + 2LL * KV_HEADS) + head) * DIM, *norm = head < HEADS ? query_norm : key_norm;
  T *to = queries + (row * HEADS + head) * 1LL * DIM;
  if (head >= HEADS) {
    to = keys + slot;
    for (int d = lane; d < DIM; d += 32) values[slot + d] = from[KV_HEADS * DIM + d];
  }
  float squares = 0;
  for (int d = lane; d < DIM; d += 32) squares += float(from[d]) * float(from[d]);
  float scale = rsqrtf(warp_reduce(squares, add) / DIM + float(epsilon));
  for (int d = lane; d < DIM / 2; d += 32) {
    float low = from[d], high = from[d + DIM / 2], c = cos[row * DIM / 2 + d], s = sin[row * DIM / 2 + d];
    if (norm) low *= scale * norm[d], high *= scale * norm[d + DIM / 2];
    to[d] = low * c - high * s;
    to[d + DIM / 2] = high * c + low * s;
  }
}

// A team of lanes takes a position at a time, each lane a piece of the head.
constexpr int TEAM = DIM % 8 ? 2 : 8, TEAMS = 512 / TEAM, PIECE = DIM / TEAM, PIECE_BYTES = PIECE * sizeof(T);
struct alignas(PIECE_BYTES % 16 ? sizeof(T) : 16) Piece {
  T at[PIECE];
};

// A block of 512 threads replaces one query head with its mixed values.
extern "C" __global__ void __launch_bounds__(512) attend(const int *index, const T *keys, const T *values, T *heads) {
  __shared__ float tops[16], totals[16], sums[16][DIM];
  await_inputs();
  int length = index[blockIdx.x] + 1, kv_head = blockIdx.y / (HEADS / KV_HEADS);
  int team = threadIdx.x / TEAM, piece = threadIdx.x % TEAM, warp = threadIdx.x / 32;
  T *head = heads + (blockIdx.x * HEADS + blockIdx.y) * DIM;
  Piece query = ((const Piece *)head)[piece];
  float top = -1e30f, total = 0, mixed[PIECE] = {};
  for (int start = 0; start < length; start += TEAMS) {
    long long slot = slot_of(index, min(start + team, length - 1), kv_head);
    Piece key = ((const Piece *)(keys + slot))[piece], value = ((const Piece *)(values + slot))[piece];
    float score = 0;
    for (int d = 0; d < PIECE; d++) score += float(query.at[d]) * float(key.at[d]);
    score = warp_reduce<TEAM>(score, add) * rsqrtf(DIM);
    if (start + team >= length) score = -INFINITY;
    // One peak for the whole warp lets its teams add up without rescaling.
    float raised = fmaxf(top, warp_reduce(score, larger)), fade = expf(top - raised), share = expf(score - raised);
    top = raised;
    total = total * fade + share;
    for (int d = 0; d < PIECE; d++) mixed[d] = mixed[d] * fade + share * value.at[d];
  }
  for (int step = TEAM; step < 32; step *= 2) {
    total += __shfl_xor_sync(~0u, total, step);
    for (int d = 0; d < PIECE; d++) mixed[d] += __shfl_xor_sync(~0u, mixed[d], step);
  }
  if (threadIdx.x % 32 < TEAM) {
    if (piece == 0) tops[warp] = top, totals[warp] = total;
    for (int d = 0; d < PIECE; d++) sums[warp][piece * PIECE + d] = mixed[d];
  }
  __syncthreads();
  for (int d = threadIdx.x; d < DIM; d += 512) {
    float sum = 0, weight = 0;
    for (int other = 0; other < 16; other++) top = fmaxf(top, tops[other]);
    for (int other = 0; other < 16; other++) {
      float fade = expf(tops[other] - top);
      sum += sums[other][d] * fade;
      weight += totals[other] * fade;
    }
    head[d] = sum / weight;
  }
}
