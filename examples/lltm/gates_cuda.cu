// The CUDA kernels. The dispatcher picks them when a tensor is on a GPU.
#include "gates.h"

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

namespace lltm {

template <typename Body>
__global__ void lltm_kernel(Body body, int64_t count) {
  const int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index < count) body(index);
}

struct Cuda {
  template <typename Body>
  static void for_each(const at::Tensor& cell, const Body& body) {
    constexpr int threads = 256;
    const int64_t count = cell.numel();
    if (count == 0) return;
    const c10::cuda::CUDAGuard guard(cell.device());
    // On torch's current stream, or the kernel would race with its neighbours and be missing from a CUDA graph.
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    lltm_kernel<<<(count + threads - 1) / threads, threads, 0, stream>>>(body, count);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }
};

}  // namespace lltm

TORCH_LIBRARY_IMPL(lltm, CUDA, m) {
  m.impl("gates", lltm::forward<lltm::Cuda>);
  m.impl("gates_backward", lltm::backward<lltm::Cuda>);
}
