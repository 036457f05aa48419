// The parts of libtorch that tch does not bind. Each call returns null, or an error message.
#include <ATen/Context.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/_addmm_activation.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

template <class Body> static const char *guarded(Body body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const c10::Error &error) {
    message = error.what_without_backtrace();
  } catch (const std::exception &error) {
    message = error.what();
  }
  return message.c_str();
}

#define CALL(name, parameters, ...) \
  extern "C" const char *name parameters { return guarded([&] { __VA_ARGS__; }); }

using at::cuda::CUDAGraph;

CALL(device_count, (int *count), *count = c10::cuda::device_count())

CALL(claim_stream, (int device), {
  at::globalContext().lazyInitDevice(at::kCUDA);
  // f32 means f32, and cuDNN plans attention anew for every length.
  at::globalContext().setAllowTF32CuDNN(false);
  at::globalContext().setSDPUseCuDNN(false);
  c10::cuda::set_device(device, true);
  c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromPool(false, device));
})

CALL(release_cached_memory, (int), c10::cuda::CUDACachingAllocator::emptyCache())
CALL(prioritize, (int level), c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromPool(-level)))
CALL(current_stream, (void **stream), *stream = c10::cuda::getCurrentCUDAStream().stream())
CALL(copy_without_waiting, (at::Tensor *to, at::Tensor *from), to->copy_(*from, true))
CALL(compute_major, (int *major),
     C10_CUDA_CHECK(cudaDeviceGetAttribute(major, cudaDevAttrComputeCapabilityMajor, c10::cuda::current_device())))
CALL(product_and_gelu, (at::Tensor **in, at::Tensor *out), *out = at::_addmm_activation(*in[0], *in[1], *in[2], 1, 1, true))
CALL(cudnn_attention, (at::Tensor **qkv, at::Tensor *mixed),
     *mixed = std::get<0>(at::_scaled_dot_product_cudnn_attention(*qkv[0], *qkv[1], *qkv[2], {}, false)))

CALL(event_record, (cudaEvent_t *event), {
  C10_CUDA_CHECK(cudaEventCreateWithFlags(event, cudaEventDisableTiming));
  C10_CUDA_CHECK(cudaEventRecord(*event, c10::cuda::getCurrentCUDAStream()));
})
CALL(event_wait, (cudaEvent_t event), C10_CUDA_CHECK(cudaEventSynchronize(event)))
CALL(event_free, (cudaEvent_t event), C10_CUDA_CHECK(cudaEventDestroy(event)))

CALL(graph_new, (CUDAGraph **graph), *graph = new CUDAGraph())
CALL(graph_begin, (CUDAGraph *graph, CUDAGraph *sibling),
     graph->capture_begin(sibling ? sibling->pool() : c10::MempoolId_t{0, 0}, cudaStreamCaptureModeThreadLocal))
CALL(graph_end, (CUDAGraph *graph), graph->capture_end())
CALL(graph_replay, (CUDAGraph *graph), graph->replay())
CALL(graph_free, (CUDAGraph *graph), delete graph)
