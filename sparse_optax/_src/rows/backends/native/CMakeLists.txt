cmake_minimum_required(VERSION 3.18...4.0)
project(sparse_optax_kernels LANGUAGES NONE)

# Without a suitable compiler the package still installs, and runs on XLA.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "No GCC or Clang found: sparse_optax will use its XLA back end.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wno-psabi)

add_library(operations STATIC code_cache.cc huge_pages.cc key_index.cc operations.cc
                              parallel.cc routine.cc step.cc)
target_include_directories(operations PUBLIC .)
find_package(Threads REQUIRED)
target_link_libraries(operations PUBLIC Threads::Threads)

function(add_kernel_set name label lanes)
  add_library(${name} OBJECT grouping.cc)
  target_compile_definitions(
    ${name} PRIVATE KERNEL_SET=${name} INSTRUCTION_SET="${label}" LANES=${lanes})
  # The loops are vectorised by hand; more of it only slows the build.
  target_compile_options(${name} PRIVATE -O2 -fno-tree-vectorize ${ARGN})
  target_sources(operations PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_compile_definitions(operations PRIVATE HAS_X86_KERNELS)
  add_kernel_set(kBaselineKernels SSE2 4)
  add_kernel_set(kAvx2Kernels AVX2 8 -mavx2)
  add_kernel_set(kAvx512Kernels AVX-512 16
                 -mavx512f -mavx512bw -mavx512vl -mavx512dq
                 # GCC 12 warns about its own AVX-512 headers.
                 $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernel_set(kBaselineKernels NEON 4)
else()
  add_kernel_set(kBaselineKernels portable 4)
endif()

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
    OUTPUT_VARIABLE JAXLIB_DIR
    OUTPUT_STRIP_TRAILING_WHITESPACE)
  add_library(_sparse_optax_kernels MODULE handlers.cc)

  # `library.py` computes the same hash, to tell a stale library in a checkout.
  file(GLOB sources CONFIGURE_DEPENDS *.cc *.h)
  foreach(source IN LISTS sources)
    file(SHA256 "${source}" hash)
    string(APPEND hashes "${hash}")
  endforeach()
  string(SHA256 hash "${hashes}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
  target_compile_definitions(_sparse_optax_kernels PRIVATE SOURCE_HASH="${hash}")

  target_include_directories(_sparse_optax_kernels SYSTEM PRIVATE "${JAXLIB_DIR}/include")
  target_link_libraries(_sparse_optax_kernels PRIVATE operations)
  set_target_properties(_sparse_optax_kernels PROPERTIES PREFIX "" SUFFIX ".so")
  install(TARGETS _sparse_optax_kernels LIBRARY DESTINATION .)
endif()
