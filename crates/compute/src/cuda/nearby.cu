// bf16 attention over a few keys, with no cache. The caller defines DIM. A warp takes one head of one row, and a team
// of its lanes takes a key at a time. Strides count runs of eight.
constexpr int TEAM = DIM / 8, TEAMS = 32 / TEAM, AT_ONCE = 4;

// A row sees `span` keys: the first ones, or with `before` those from its own index on that lie within its stream.
extern "C" __global__ void attend_nearby(const Eight *queries, long long query_batch, long long query_row, const Eight *keys,
                                         const Eight *values, long long key_batch, long long key_row, long long rows, long long heads,
                                         long long group, long long span, const long long *before, const float *slopes, Eight *out) {
  await_inputs();
  int row = blockIdx.x % unsigned(rows), batch = blockIdx.x / unsigned(rows), head = blockIdx.y * 4 + threadIdx.x / 32;
  int team = threadIdx.x % 32 / TEAM, piece = threadIdx.x % TEAM;
  if (head >= heads) return;
  int first = before ? max(row + 0LL, span - 1 - before[batch]) : 0, end = before ? row + span : span;
  Eight query = queries[batch * query_batch + row * query_row + head * TEAM + piece];
  float top = -1e30f, total = 0, mixed[8] = {}, slope = slopes ? slopes[head] : 0;
  for (int start = first; start < end; start += AT_ONCE * TEAMS) {
    Eight key[AT_ONCE], value[AT_ONCE];
    for (int turn = 0; turn < AT_ONCE; turn++) {
      long long place = batch * key_batch + min(start + turn * TEAMS + team, end - 1) * key_row + head / int(group) * TEAM + piece;
      key[turn] = keys[place], value[turn] = values[place];
    }
#pragma unroll
    for (int turn = 0; turn < AT_ONCE; turn++) {
      int distance = end - 1 - (start + turn * TEAMS + team);
      float score = 0;
      for (int at = 0; at < 8; at++) score += float(query.at[at]) * float(key[turn].at[at]);
      score = warp_reduce<TEAM>(score, add) * rsqrtf(DIM) - slope * distance;
      if (distance < 0) score = -INFINITY;
      float raised = fmaxf(top, warp_reduce(score, larger)), fade = __expf(top - raised), share = __expf(score - raised);
      top = raised, total = total * fade + share;
      for (int at = 0; at < 8; at++) mixed[at] = mixed[at] * fade + share * value[turn].at[at];
    }
  }
  for (int step = TEAM; step < 32; step *= 2) {
    total += __shfl_xor_sync(~0u, total, step);
    for (int at = 0; at < 8; at++) mixed[at] += __shfl_xor_sync(~0u, mixed[at], step);
  }
  if (team == 0) out[(blockIdx.x * heads + head) * TEAM + piece] = rounded(mixed, 1 / total);
}
