// The parts of libtorch's CPU half that tch does not bind. None of these throws for the arguments that shim.rs passes.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>

extern "C" {

at::Generator *omnistage_generator_new(uint64_t seed) { return new at::Generator(at::detail::createCPUGenerator(seed)); }
void omnistage_generator_free(at::Generator *generator) { delete generator; }
void omnistage_fill_normal(at::Generator *generator, at::Tensor *tensor) { tensor->normal_(0, 1, *generator); }

at::Tensor *omnistage_hollow(const int64_t *shape, size_t rank) {
  return new at::Tensor(at::empty(at::IntArrayRef(shape, rank), at::kMeta));
}
}
