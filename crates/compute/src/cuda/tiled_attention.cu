// Paged bf16 attention on the tensor cores, after attention.cu's `prepare_heads`. The caller defines HEADS, KV_HEADS and
// DIM. A warp takes a Layout's tile, whose rows share their keys, with all the query heads of one key head: 16 in all.
// With few tiles, `splits` warps share out the pages of each, and `join` adds up their parts.
constexpr int GROUP = HEADS / KV_HEADS, RUNS = DIM / 32, HALVES = DIM / 64;
static_assert(BLOCK == 16, "a page is one product deep");

struct alignas(16) Part {
  float mixed[DIM], top, total;
};

__device__ unsigned pair_of(float low, float high) { return bf16(low).bits | bf16(high).bits << 16; }

// It replaces the queries in `heads` with their mixed values.
extern "C" __global__ void __launch_bounds__(128, 2)
    attend_tiles(const int *index, long long rows, long long splits, const bf16 *keys, const bf16 *values, bf16 *heads, Part *parts) {
  int tile = (blockIdx.x * blockDim.x + threadIdx.x) / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  int kv_head = blockIdx.y % KV_HEADS, split = blockIdx.y / KV_HEADS, stride = splits;
  if (tile >= rows) return;
  int first = index[2 * rows + tile], count = index[2 * rows + tile + 1] - first;
  if (count == 0) return;
  int position = index[first], length = position + count, pages = (length + 15) / 16, page = split;
  if (page >= pages) return;
  const int *blocks = index + index[rows + first];
  long long block = blocks[page];
  await_inputs();

  // A lane has two of the 16 queries. One past the tile's end repeats its last row, and is dropped.
  int own_rows[2], own_heads[2];
  uint4 queries[2][RUNS], key[2][RUNS], value[4][HALVES];
  for (int half = 0; half < 2; half++) {
    own_rows[half] = (8 * half + line) / GROUP;
    own_heads[half] = (first + min(own_rows[half], count - 1)) * HEADS + kv_head * GROUP + (8 * half + line) % GROUP;
    for (int run = 0; run < RUNS; run++) queries[half][run] = ((const uint4 *)(heads + own_heads[half] * 1LL * DIM))[4 * run + quarter];
  }
  // Past the sequence's end the cache may hold NaN, which a share of zero would not hide.
  auto row = [&](const bf16 *cache, int page, int at) {
    return (const uint4 *)(cache + ((block * KV_HEADS + kv_head) * 16 + min(at, length - 1 - 16 * page)) * DIM);
  };
  auto load_keys = [&](int page) {
#pragma unroll
    for (int at = 0; at < 2 * RUNS; at++) key[at / RUNS][at % RUNS] = row(keys, page, at / RUNS * 8 + line)[at % RUNS * 4 + quarter];
  };
  auto load_values = [&](int page) {
#pragma unroll
    for (int at = 0; at < 4 * HALVES; at++) value[at % 4][at / 4] = row(values, page, at % 4 / 2 * 8 + 2 * quarter + at % 2)[at / 4 * 8 + line];
  };
  load_keys(page), load_values(page);

  float tops[2] = {-1e30f, -1e30f}, totals[2] = {}, mixed[8 * HALVES][4] = {};
  for (int next = page + stride; page < pages; page = next, next += stride) {
    block = blocks[min(next, pages - 1)];
    float scores[2][4] = {};
#pragma unroll
    for (int at = 0; at < 2 * RUNS; at++) multiply_run(scores[at % 2], queries[0][at / 2], queries[1][at / 2], key[at % 2][at / 2]);
    if (next < pages) load_keys(next);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      auto score = [&](int at) -> float & { return scores[at / 2][2 * half + at % 2]; };
      float top = tops[half];
#pragma unroll
      for (int at = 0; at < 4; at++) {
        bool seen = 16 * page + at / 2 * 8 + 2 * quarter + at % 2 <= position + own_rows[half];
        top = fmaxf(top, score(at) = seen ? score(at) * (1.44269504f * rsqrtf(DIM)) : -INFINITY);
      }
      top = warp_reduce<4>(top, larger);
      float fade = exp2f(tops[half] - top);
      tops[half] = top, totals[half] *= fade;
#pragma unroll
      for (int at = 0; at < 4; at++) totals[half] += score(at) = exp2f(score(at) - top);
#pragma unroll
      for (int at = 0; at < 16 * HALVES; at++) mixed[at / 2][2 * half + at % 2] *= fade;
    }
    unsigned shares[4];
    for (int at = 0; at < 4; at++) shares[at] = pair_of(scores[at / 2][at % 2 * 2], scores[at / 2][at % 2 * 2 + 1]);
    // Each product takes one of the eight values that a lane has loaded from each of its four positions.
#pragma unroll
    for (int at = 0; at < 8 * HALVES; at++) {
      auto word = [&](int from) { return ((const unsigned *)&value[from][at / 8])[at % 8 / 2]; };
      auto column = [&](int from) { return __byte_perm(word(from), word(from + 1), at % 2 ? 0x7632 : 0x5410); };
      multiply(mixed[at], shares[0], shares[1], shares[2], shares[3], column(0), column(2));
    }
    if (next < pages) load_values(next);
  }

#pragma unroll
  for (int half = 0; half < 2; half++) {
    float total = warp_reduce<4>(totals[half], add);
    if (own_rows[half] >= count) continue;
    Part *part = parts + own_heads[half] * splits + split;
    if (parts && quarter == 0) part->top = tops[half], part->total = total;
#pragma unroll
    for (int run = 0; run < 2 * HALVES; run++) {
      float sums[8];
      for (int at = 0; at < 8; at++) sums[at] = mixed[run / 2 * 8 + at][2 * half + run % 2];
      int place = run / 2 * 8 + 2 * quarter + run % 2;
      if (parts) {
        ((float4 *)part->mixed)[2 * place] = {sums[0], sums[1], sums[2], sums[3]};
        ((float4 *)part->mixed)[2 * place + 1] = {sums[4], sums[5], sums[6], sums[7]};
      } else {
        ((Eight *)(heads + own_heads[half] * 1LL * DIM))[place] = rounded(sums, 1 / total);
      }
    }
  }
}

// A block of DIM threads for each row and head. `splits` is at most 32.
extern "C" __global__ void join(const int *index, const Part *parts, long long splits, bf16 *heads) {
  int used = min(int(splits), index[blockIdx.x] / 16 + 1), lane = threadIdx.x % 32;
  long long head = blockIdx.x * HEADS + blockIdx.y;
  await_inputs();
  parts += head * splits;
  float top = lane < used ? parts[lane].top : -INFINITY, total = lane < used ? parts[lane].total : 0, mixed[32], sum = 0;
#pragma unroll
  for (int at = 0; at < 32; at++) mixed[at] = at < used ? parts[at].mixed[threadIdx.x] : 0;
  float fade = exp2f(top - warp_reduce(top, larger));
#pragma unroll
  for (int at = 0; at < 32; at++) sum += mixed[at] * __shfl_sync(~0u, fade, at);
  heads[head * DIM + threadIdx.x] = sum / warp_reduce(total * fade, add);
}
