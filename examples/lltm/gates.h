// What the CPU and CUDA kernels share: the arithmetic of one element, and the checks of the arguments.
#pragma once

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <cmath>
#include <tuple>

namespace lltm {

// Each row of `gates` holds the input gates, then the output gates, then the candidates. All memory is contiguous.
template <typename T>
struct Element {
  using Wide = at::opmath_type<T>;

  C10_HOST_DEVICE Element(const T* gates, const T* cell, int64_t width, int64_t index)
      : first(index / width * 3 * width + index % width) {
    const Wide candidate = gates[first + 2 * width];
    admitted = 1 / (1 + std::exp(-Wide(gates[first])));
    emitted = 1 / (1 + std::exp(-Wide(gates[first + width])));
    elu = candidate > 0 ? candidate : std::expm1(candidate);
    elu_slope = candidate > 0 ? Wide(1) : std::exp(candidate);
    new_cell = Wide(cell[index]) + elu * admitted;
    squashed = std::tanh(new_cell);
  }

  int64_t first;
  Wide admitted, emitted, elu, elu_slope, new_cell, squashed;
};

template <typename T>
struct Forward {
  const T *gates, *cell;
  T *new_hidden, *new_cell;
  int64_t width;

  C10_HOST_DEVICE void operator()(int64_t index) const {
    const Element<T> e(gates, cell, width, index);
    new_hidden[index] = T(e.squashed * e.emitted);
    new_cell[index] = T(e.new_cell);
  }
};

// Computes the activations again, which costs less than storing and loading them.
template <typename T>
struct Backward {
  const T *grad_hidden, *grad_new_cell, *gates, *cell;
  T *grad_gates, *grad_cell;
  int64_t width;

  C10_HOST_DEVICE void operator()(int64_t index) const {
    using Wide = at::opmath_type<T>;
    const Element<T> e(gates, cell, width, index);
    const Wide for_squashed = Wide(grad_hidden[index]) * e.emitted;
    const Wide for_cell = Wide(grad_new_cell[index]) + for_squashed * (1 - e.squashed * e.squashed);
    grad_gates[e.first] = T(for_cell * e.elu * e.admitted * (1 - e.admitted));
    grad_gates[e.first + width] = T(for_squashed * e.squashed * (1 - e.emitted));
    grad_gates[e.first + 2 * width] = T(for_cell * e.admitted * e.elu_slope);
    grad_cell[index] = T(for_cell);
  }
};

using Pair = std::tuple<at::Tensor, at::Tensor>;

inline void check_like_cell(const char* name, const at::Tensor& tensor, const at::Tensor& cell, int64_t parts = 1) {
  TORCH_CHECK(tensor.scalar_type() == cell.scalar_type() && tensor.device() == cell.device(), "lltm::gates: `", name,
              "` is ", tensor.scalar_type(), " on ", tensor.device(), " and `cell` is ", cell.scalar_type(), " on ",
              cell.device(), ". Convert one with .to().");
  auto shape = cell.sym_sizes().vec();
  shape.back() *= parts;
  TORCH_CHECK(tensor.sym_sizes() == c10::SymIntArrayRef(shape), "lltm::gates: `", name, "` has shape ",
              tensor.sym_sizes(), ". For this `cell`, give it the shape ", c10::SymIntArrayRef(shape), ".");
}

inline void check(const at::Tensor& gates, const at::Tensor& cell) {
  TORCH_CHECK(cell.dim() > 0 && cell.is_floating_point(),
              "lltm::gates: `cell` has to be a floating-point tensor with at least one dimension.");
  check_like_cell("gates", gates, cell, 3);
}

inline at::Tensor blank_like(const at::Tensor& tensor) {
  return at::empty_symint(tensor.sym_sizes(), tensor.options());
}

// The Meta kernels. The others call them for their outputs, so what a tracer is told cannot differ from what runs.
// Sizes are symbolic (`sym_sizes`), so that a model can be exported with a dynamic batch.
inline Pair forward_outputs(const at::Tensor& gates, const at::Tensor& cell) {
  check(gates, cell);
  return {blank_like(cell), blank_like(cell)};
}

inline Pair backward_outputs(const at::Tensor& grad_hidden, const at::Tensor& grad_new_cell, const at::Tensor& gates,
                             const at::Tensor& cell) {
  check(gates, cell);
  check_like_cell("grad_hidden", grad_hidden, cell);
  check_like_cell("grad_new_cell", grad_new_cell, cell);
  return {blank_like(gates), blank_like(cell)};
}

// `Device::for_each(cell, body)` calls `body(index)` for each element of `cell`.
template <typename Device>
Pair forward(const at::Tensor& gates, const at::Tensor& cell) {
  const Pair out = forward_outputs(gates, cell);
  const at::Tensor g = gates.contiguous(), c = cell.contiguous();
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, c.scalar_type(), "lltm::gates", [&] {
    Device::for_each(c, Forward<scalar_t>{g.const_data_ptr<scalar_t>(), c.const_data_ptr<scalar_t>(),
                                          std::get<0>(out).data_ptr<scalar_t>(), std::get<1>(out).data_ptr<scalar_t>(),
                                          c.size(-1)});
  });
  return out;
}

template <typename Device>
Pair backward(const at::Tensor& grad_hidden, const at::Tensor& grad_new_cell, const at::Tensor& gates,
              const at::Tensor& cell) {
  const Pair out = backward_outputs(grad_hidden, grad_new_cell, gates, cell);
  const at::Tensor dh = grad_hidden.contiguous(), dc = grad_new_cell.contiguous();
  const at::Tensor g = gates.contiguous(), c = cell.contiguous();
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, c.scalar_type(), "lltm::gates_backward", [&] {
    Device::for_each(c, Backward<scalar_t>{dh.const_data_ptr<scalar_t>(), dc.const_data_ptr<scalar_t>(),
                                           g.const_data_ptr<scalar_t>(), c.const_data_ptr<scalar_t>(),
                                           std::get<0>(out).data_ptr<scalar_t>(), std::get<1>(out).data_ptr<scalar_t>(),
                                           c.size(-1)});
  });
  return out;
}

}  // namespace lltm
