// bf16 activations in one pass, eight values to a thread. `width` counts runs of eight.
struct alignas(16) Eight {
  bf16 at[8];
};

extern "C" __global__ void swiglu(const Eight *x, long long count, long long width, Eight *out) {
  await_inputs();
  long long place = blockIdx.x * 256LL + threadIdx.x;
  if (place >= count) return;
  Eight gate = x[place + place / width * width], up = x[place + place / width * width + width];
  for (int at = 0; at < 8; at++) up.at[at] = gate.at[at] / (1 + __expf(-float(gate.at[at]))) * up.at[at];
  out[place] = up;
}

extern "C" __global__ void snake(const Eight *x, long long count, long long width, const Eight *frequencies, const Eight *gains, Eight *out) {
  await_inputs();
  long long place = blockIdx.x * 256LL + threadIdx.x;
  if (place >= count) return;
  Eight values = x[place], frequency = frequencies[place % width], gain = gains[place % width];
  for (int at = 0; at < 8; at++) {
    float wave = __sinf(float(values.at[at]) * frequency.at[at]);
    values.at[at] = values.at[at] + gain.at[at] * wave * wave;
  }
  out[place] = values;
}
