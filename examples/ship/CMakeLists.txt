# cmake -S examples/ship -B build/ship -DTORCH_ROOT=<torch's package folder, or an unpacked libtorch> [-DWITH_CUDA=ON]
cmake_minimum_required(VERSION 3.24)
project(run_package CXX)

set(TORCH_ROOT "" CACHE PATH "The folder that holds torch's include/ and lib/")
option(WITH_CUDA "Replay a GPU package as a CUDA graph" OFF)

# find_package(Torch) is not used: with a CUDA build of torch it demands the toolkit, even for a CPU package.
if(NOT EXISTS "${TORCH_ROOT}/lib/libtorch.so")
  message(FATAL_ERROR "There is no lib/libtorch.so in TORCH_ROOT ('${TORCH_ROOT}'). Set it to what this prints:\n"
                      "  python -c 'import torch; print(torch.__path__[0])'")
endif()

add_executable(run_package main.cpp)
target_compile_features(run_package PRIVATE cxx_std_17)
target_include_directories(run_package SYSTEM PRIVATE "${TORCH_ROOT}/include")
target_link_directories(run_package PRIVATE "${TORCH_ROOT}/lib")
# The package needs libtorch.so. This program names nothing in it, so the linker would drop it.
target_link_options(run_package PRIVATE "LINKER:--no-as-needed")
target_link_libraries(run_package PRIVATE torch torch_cpu c10 ${CMAKE_DL_LIBS})

if(WITH_CUDA)
  find_package(CUDAToolkit REQUIRED)
  target_compile_definitions(run_package PRIVATE WITH_CUDA)
  target_link_libraries(run_package PRIVATE torch_cuda c10_cuda CUDA::cudart)
endif()
