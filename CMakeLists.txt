cmake_minimum_required(VERSION 3.18)

string(COMPARE EQUAL "$ENV{LOWP_BUILD_ASCEND_MODEL}" "1" wants_model)
option(LOWP_BUILD_PYTHON "Build the Python modules" ON)
set(LOWP_ASCEND_CHIP "" CACHE STRING "Build the Ascend C kernels with CANN, for 950 or 910b")
option(LOWP_BUILD_ASCEND_MODEL "Build the Ascend C kernels on their host model" ${wants_model})
option(LOWP_BUILD_SELF_TEST "Build the kernels' stand-alone programs, for emulated processors" OFF)
option(LOWP_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(LOWP_BUILD_PYTHON AND LOWP_ASCEND_CHIP)
  set(architecture_950 dav-3510)
  set(architecture_910b dav-2201)
  set(CMAKE_ASC_ARCHITECTURES ${architecture_${LOWP_ASCEND_CHIP}} CACHE STRING "" FORCE)
  find_package(ASC REQUIRED HINTS "$ENV{ASCEND_HOME_PATH}/lib64/cmake")
  unset(CMAKE_CXX_FLAGS_RELEASE)  # that package blanks it, which hides the default in the cache
  project(lowp_ops LANGUAGES ASC CXX)
else()
  project(lowp_ops LANGUAGES CXX)
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# No -ffast-math and no -march=native: results must be exact, and one binary serves all processors.
# Contraction only reaches the matmuls: the codec has nothing to fuse, and AdamW prevents it.
set(plain_options "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=fast;-fno-strict-aliasing>")
add_compile_options("${plain_options}")
if(LOWP_SANITIZE)
  file(READ /proc/cpuinfo processor)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(lowp_cpu STATIC
  csrc/cpu/adamw.cpp
  csrc/cpu/blocked.cpp
  csrc/cpu/cast.cpp
  csrc/cpu/codec.cpp
  csrc/cpu/epilogue.cpp
  csrc/cpu/matmul.cpp
  csrc/cpu/memory.cpp
  csrc/cpu/plan.cpp
  csrc/cpu/scales.cpp
  csrc/cpu/streamed.cpp
  csrc/cpu/thin.cpp
  csrc/cpu/threads.cpp
  csrc/cpu/tiers.cpp
  csrc/cpu/tiling.cpp
  csrc/cpu/kernels/portable.cpp)
target_include_directories(lowp_cpu PUBLIC csrc)
# Or its square roots would stay scalar.
set_source_files_properties(csrc/cpu/kernels/portable.cpp PROPERTIES COMPILE_OPTIONS -fno-math-errno)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512bw_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC 12's own AVX-512 headers trip these warnings.
    list(APPEND avx512bw_flags -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  set(avx512_flags ${avx512bw_flags} -mavx512vbmi -mavx512bf16)
  set(tiers avx512 avx512bw avx2)
  set(features avx512_bf16 avx512bw avx2)
  foreach(tier feature IN ZIP_LISTS tiers features)
    add_library(${tier} OBJECT csrc/cpu/kernels/${tier}.cpp)
    # Sanitizing a tier takes minutes, which are lost if this processor cannot run it.
    if(LOWP_SANITIZE AND NOT processor MATCHES " ${feature}")
      set_target_properties(${tier} PROPERTIES COMPILE_OPTIONS "${plain_options}")
    endif()
    target_compile_options(${tier} PRIVATE ${${tier}_flags})
    target_include_directories(${tier} PRIVATE csrc)
    target_sources(lowp_cpu PRIVATE $<TARGET_OBJECTS:${tier}>)
  endforeach()
  set_source_files_properties(csrc/cpu/tiers.cpp PROPERTIES COMPILE_DEFINITIONS LOWP_X86_TIERS)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  target_sources(lowp_cpu PRIVATE csrc/cpu/kernels/neon.cpp)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # Its early scheduling spills the tables and the tile's sums.
    set_source_files_properties(csrc/cpu/kernels/neon.cpp PROPERTIES COMPILE_OPTIONS -fno-schedule-insns)
  endif()
  set_source_files_properties(csrc/cpu/tiers.cpp PROPERTIES COMPILE_DEFINITIONS LOWP_NEON_TIER)
endif()

if(LOWP_BUILD_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_cpu NO_EXTRAS
    csrc/cpu/arguments.cpp
    csrc/cpu/binding.cpp
    csrc/cpu/linear.cpp
    csrc/cpu/native_ops.cpp
    csrc/cpu/stable_abi.cpp)
  set_target_properties(_cpu PROPERTIES UNITY_BUILD ON)  # pybind11 is then compiled once
  target_link_libraries(_cpu PRIVATE lowp_cpu)
  add_subdirectory(csrc/ascend)
endif()

if(LOWP_BUILD_SELF_TEST)
  add_executable(self_test tests/native/self_test.cpp)
  target_link_libraries(self_test PRIVATE lowp_cpu)
  add_executable(instructions EXCLUDE_FROM_ALL perf/instructions.cpp)
  target_link_libraries(instructions PRIVATE lowp_cpu)
endif()
