// The ops' schemas, and their CPU and Meta kernels. Loading the library registers them; there is no Python binding.
#include "gates.h"

#include <torch/library.h>

namespace {

struct Cpu {
  template <typename Body>
  static void for_each(const at::Tensor& cell, const Body& body) {
    for (int64_t index = 0, count = cell.numel(); index < count; ++index) body(index);
  }
};

}  // namespace

TORCH_LIBRARY(lltm, m) {
  m.def("gates(Tensor gates, Tensor cell) -> (Tensor, Tensor)");
  m.def("gates_backward(Tensor grad_hidden, Tensor grad_new_cell, Tensor gates, Tensor cell) -> (Tensor, Tensor)");
}

TORCH_LIBRARY_IMPL(lltm, CPU, m) {
  m.impl("gates", lltm::forward<Cpu>);
  m.impl("gates_backward", lltm::backward<Cpu>);
}

TORCH_LIBRARY_IMPL(lltm, Meta, m) {
  m.impl("gates", lltm::forward_outputs);
  m.impl("gates_backward", lltm::backward_outputs);
}
