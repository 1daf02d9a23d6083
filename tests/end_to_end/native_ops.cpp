// Ops as a C++ extension defines them. The kernels are written with ATen, so they serve every device.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

namespace {

int64_t launches = 0;

at::Tensor cube(const at::Tensor& x) {
  ++launches;
  return x.pow(3);
}

void scale_into(at::Tensor& out, const at::Tensor& x, double by) {
  ++launches;
  out.copy_(x.mul(by));
}

struct Cube : torch::autograd::Function<Cube> {
  static at::Tensor forward(torch::autograd::AutogradContext* ctx, const at::Tensor& x) {
    static auto op = c10::Dispatcher::singleton().findSchemaOrThrow("native::cube", "").typed<decltype(cube)>();
    at::AutoDispatchBelowADInplaceOrView below;
    ctx->save_for_backward({x});
    return op.call(x);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* ctx,
                                                 torch::autograd::variable_list grads) {
    // Not the true gradient, so that a test can tell that this one ran.
    return {grads[0].mul(ctx->get_saved_variables()[0]).mul(7)};
  }
};

}  // namespace

TORCH_LIBRARY(native, m) {
  m.def("cube(Tensor x) -> Tensor");
  m.def("scale_into(Tensor! out, Tensor x, float by) -> ()");
  m.def("take_launches() -> int", [] { return std::exchange(launches, 0); });
  for (auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    m.impl("cube", torch::dispatch(key, &cube));
    m.impl("scale_into", torch::dispatch(key, &scale_into));
  }
  m.impl("cube", torch::dispatch(c10::DispatchKey::Meta, [](const at::Tensor& x) { return x.new_empty(x.sizes()); }));
  m.impl("cube", torch::dispatch(c10::DispatchKey::Autograd, [](const at::Tensor& x) { return Cube::apply(x); }));
}
