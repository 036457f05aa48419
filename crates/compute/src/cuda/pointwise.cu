// bf16 activations in one pass, eight values to a thread. `width` counts runs of eight.

extern "C" __global__ void swiglu(const Eight *x, long long count, long long width, Eight *out) {
  await_inputs();
  long long place = blockIdx.x * 256LL + threadIdx.x;
  if (place >= count) return;
  Eight gate = x[place + place / width * width], up = x[place + place / width * width + width];
  for (int at = 0; at < 8; at++) up.at[at] = gate.at[at] / (1 + __expf(-float(gate.at[at]))) * up.at[at];
  out[place] = up;
}

__device__ Eight snaked(Eight values, Eight frequency, Eight gain) {
  for (int at = 0; at < 8; at++) {
    float wave = __sinf(float(values.at[at]) * frequency.at[at]);
    values.at[at] = values.at[at] + gain.at[at] * wave * wave;
  }
  return values;
}

extern "C" __global__ void snake(const Eight *x, long long count, long long width, const Eight *frequencies, const Eight *gains, Eight *out) {
  await_inputs();
  long long place = blockIdx.x * 256LL + threadIdx.x;
  if (place < count) out[place] = snaked(x[place], frequencies[place % width], gains[place % width]);
}

// Turns each head of each row. A thread takes a run of a head's first half, and the run that it turns with.
extern "C" __global__ void rotate(const Eight *x, long long stride, long long count, long long heads, long long half,
                                  const float *cos, const float *sin, Eight *out) {
  await_inputs();
  long long place = blockIdx.x * 256LL + threadIdx.x, run = place % half, head = place / half, row = head / heads;
  if (place >= count) return;
  x += row * stride + head % heads * 2 * half + run;
  Eight low = x[0], high = x[half];
  for (int at = 0; at < 8; at++) {
    float c = cos[(row * half + run) * 8 + at], s = sin[(row * half + run) * 8 + at], first = low.at[at];
    low.at[at] = first * c - high.at[at] * s, high.at[at] = high.at[at] * c + first * s;
  }
  out[2 * head * half + run] = low, out[(2 * head + 1) * half + run] = high;
}

// A block of 256 threads for each row.
extern "C" __global__ void rms_norm(const Eight *x, long long stride, long long width, const Eight *weights, double epsilon, Eight *out) {
  __shared__ float warps[8];
  await_inputs();
  x += blockIdx.x * stride;
  float squares = 0;
  for (int run = threadIdx.x; run < width; run += 256) {
    Eight values = x[run];
    for (int at = 0; at < 8; at++) squares += float(values.at[at]) * float(values.at[at]);
  }
  warps[threadIdx.x / 32] = warp_reduce(squares, add);
  __syncthreads();
  float scale = rsqrtf(warp_reduce<8>(warps[threadIdx.x % 8], add) / (8 * width) + float(epsilon));
  for (int run = threadIdx.x; run < width; run += 256) {
    Eight values = x[run], weight = weights[run];
    for (int at = 0; at < 8; at++) values.at[at] = values.at[at] * scale * weight.at[at];
    out[blockIdx.x * width + run] = values;
  }
}

// Lays out a convolution's windows, `[rows, taps, width]`, over a stream's `keep` past rows and then those of `x`. The
// new rows go through any snake, and count as zeros before any start. The last `keep` rows are the next past.
// blockIdx.y is the stream.
extern "C" __global__ void unfold(const Eight *x, long long stride, long long rows, long long width, const Eight *past,
                                  long long past_stride, long long keep, const Eight *frequencies, const Eight *gains,
                                  const long long *starts, long long taps, long long dilation, Eight *out, Eight *next) {
  await_inputs();
  unsigned place = blockIdx.x * 256 + threadIdx.x, stream = blockIdx.y, row = place / unsigned(width), run = place % unsigned(width);
  if (row >= keep + rows) return;
  Eight values = {};
  if (row < keep) {
    values = past[stream * past_stride + place];
  } else if (!starts || row - keep >= starts[stream]) {
    values = x[(stream * rows + row - keep) * stride + run];
    if (frequencies) values = snaked(values, frequencies[run], gains[run]);
  }
  if (row >= rows) next[(stream * keep + row - rows) * width + run] = values;
  long long windows = keep + rows - (taps - 1) * dilation;
  for (int tap = 0; tap < taps; tap++) {
    long long window = row - tap * dilation;
    if (window >= 0 && window < windows) out[((stream * windows + window) * taps + tap) * width + run] = values;
  }
}
