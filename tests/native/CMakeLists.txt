cmake_minimum_required(VERSION 3.18...4.0)
project(stress LANGUAGES CXX)

add_subdirectory(../../sparse_optax/_src/rows/backends/native kernels)
add_executable(stress stress.cc)
target_compile_features(stress PRIVATE cxx_std_17)
target_link_libraries(stress PRIVATE operations)
