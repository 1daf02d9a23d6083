// Runs a package with no Python, and checks it against what eager gave.
//
//     run_package model.pt2 case.pt [library of a kept op ...]
//
// case.pt is torch.save((inputs, expected)): two lists of CPU tensors. `expected` holds the outputs, then the inputs
// as the model leaves them.
#include <ATen/core/Tensor.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#ifdef WITH_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#endif

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using Package = torch::inductor::AOTIModelPackageLoader;
using Tensors = std::vector<at::Tensor>;

struct Case {
  Tensors inputs, expected;
};

Case read_case(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("Cannot read " + path + ".");
  const c10::IValue saved = torch::jit::pickle_load(std::vector<char>(std::istreambuf_iterator<char>(file), {}));
  const auto tensors = [&](size_t part) {
    Tensors found;
    for (const c10::IValue& value : saved.toTupleRef().elements().at(part).toListRef()) found.push_back(value.toTensor());
    return found;
  };
  return {tensors(0), tensors(1)};
}

Tensors copies_on(c10::Device device, const Tensors& tensors) {
  Tensors copies;
  for (const at::Tensor& tensor : tensors) copies.push_back(tensor.to(device).clone());
  return copies;
}

void check(const std::string& what, Tensors got, const Tensors& inputs, const Tensors& expected) {
  got.insert(got.end(), inputs.begin(), inputs.end());
  if (got.size() != expected.size()) throw std::runtime_error(what + " gives another number of tensors than eager.");
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i].sizes() != expected[i].sizes() || !got[i].cpu().allclose(expected[i], /*rtol=*/1e-4, /*atol=*/1e-4)) {
      throw std::runtime_error(what + " differs from eager in tensor " + std::to_string(i) + ".");
    }
  }
  std::cout << what << " matches eager." << std::endl;
}

#ifdef WITH_CUDA
void replay_as_graph(Package& package, const Case& example) {
  // The default stream cannot be captured.
  const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
  const c10::cuda::CUDAStreamGuard guard(stream);
  // A graph is tied to these addresses.
  const Tensors inputs = copies_on(at::kCUDA, example.inputs);
  // Kernels and cuBLAS's workspace are set up on first use, which must not happen during the capture.
  package.run(inputs, stream.stream());
  stream.synchronize();

  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  const Tensors outputs = package.run(inputs, stream.stream());
  graph.capture_end();

  for (int round = 1; round <= 2; ++round) {
    for (const at::Tensor& output : outputs) output.zero_();  // So that only the replay can make them right.
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i].copy_(example.inputs[i]);
    graph.replay();
    stream.synchronize();
    check("Replay " + std::to_string(round) + " of the CUDA graph", outputs, inputs, example.expected);
  }
}
#endif

void run(const std::string& package_path, const std::string& case_path, const std::vector<std::string>& libraries) {
  // Without this a package trusts its inputs' shapes, strides and dtypes, and misreads any others.
  setenv("AOTI_RUNTIME_CHECK_INPUTS", "1", /*overwrite=*/0);
  // Loading a library registers its ops, which the package then finds by name.
  for (const std::string& library : libraries) {
    if (dlopen(library.c_str(), RTLD_NOW) == nullptr) throw std::runtime_error(dlerror());
  }
  const Case example = read_case(case_path);
  // A package that may be run from several threads waits on CUDA events, which a capture forbids.
  Package package(package_path, "model", /*run_single_threaded=*/true);
  const c10::Device device(package.get_metadata().at("AOTI_DEVICE_KEY"));
  const Tensors inputs = copies_on(device, example.inputs);
  check("The package on " + device.str(), package.run(inputs), inputs, example.expected);
#ifdef WITH_CUDA
  if (device.is_cuda()) replay_as_graph(package, example);
#endif
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: run_package model.pt2 case.pt [library of a kept op ...]\n";
    return 2;
  }
  try {
    run(argv[1], argv[2], {argv + 3, argv + argc});
  } catch (const c10::Error& error) {
    std::cerr << error.what_without_backtrace() << "\n";
    return 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
  return 0;
}
