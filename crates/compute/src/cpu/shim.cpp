// The parts of libtorch's CPU half that tch does not bind. None of these throws for the arguments that shim.rs passes.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

// A kernel runs for microseconds, so it cannot afford a call through tch for each of these.
struct Description {
  void *data;
  const int64_t *sizes, *strides;
  size_t rank;
  bool dense;
};

extern "C" {

at::Generator *omnistage_generator_new(uint64_t seed) { return new at::Generator(at::detail::createCPUGenerator(seed)); }
void omnistage_generator_free(at::Generator *generator) { delete generator; }
void omnistage_fill_normal(at::Generator *generator, at::Tensor *tensor) { tensor->normal_(0, 1, *generator); }

void omnistage_enter_inference_mode() { static thread_local c10::InferenceMode mode; }

// `data` is null unless the tensor is f32 on the CPU.
Description omnistage_describe(const at::Tensor *tensor) {
  void *data = tensor->is_cpu() && tensor->scalar_type() == at::kFloat ? tensor->data_ptr() : nullptr;
  return {data, tensor->sizes().data(), tensor->strides().data(), size_t(tensor->dim()), tensor->is_non_overlapping_and_dense()};
}

// Null if there is no memory. Each layer of a decode step asks for the same few small shapes, so one that nothing
// refers to any more serves again.
at::Tensor *omnistage_new_matrix(int64_t rows, int64_t width) try {
  static thread_local std::array<at::Tensor, 16> recent;
  static thread_local size_t made = 0;
  for (const at::Tensor &spare : recent)
    if (spare.use_count() == 1 && spare.sizes() == at::IntArrayRef{rows, width} && spare.storage().use_count() == 1 &&
        spare.is_contiguous())
      return new at::Tensor(spare);
  at::Tensor matrix(at::detail::empty_cpu({rows, width}, at::kFloat));
  if (rows * width <= 1 << 16) recent[made++ % recent.size()] = matrix;
  return new at::Tensor(std::move(matrix));
} catch (const std::exception &) {
  return nullptr;
}

at::Tensor *omnistage_hollow(const int64_t *shape, size_t rank) {
  return new at::Tensor(at::empty(at::IntArrayRef(shape, rank), at::kMeta));
}
}
