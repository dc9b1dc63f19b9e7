cmake_minimum_required(VERSION 3.18)
project(jumar LANGUAGES CXX)

option(JUMAR_TESTS "Add the targets of csrc/tests" OFF)
option(JUMAR_SANITIZE "Build the kernels with the address and undefined-behaviour sanitizers" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)
include(CheckCXXSourceCompiles)

file(GLOB SOURCES CONFIGURE_DEPENDS csrc/kernels/*.cpp csrc/runtime/*.cpp)

# One library an instruction set. Linked together, they would share one body for each template.
function(add_kernels name header)
  add_library(jumar_${name} MODULE ${SOURCES})
  set_target_properties(jumar_${name} PROPERTIES PREFIX "lib" SUFFIX ".so")
  target_include_directories(jumar_${name} PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
  target_compile_definitions(jumar_${name} PRIVATE JUMAR_ISA_HEADER="${header}")
  # Left to itself the compiler fuses a multiply and an add in one tile shape and not in another,
  # and answers then depend on the batch.
  target_compile_options(jumar_${name} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra ${ARGN})
  target_link_libraries(jumar_${name} PRIVATE Threads::Threads)
  if(JUMAR_SANITIZE)
    target_compile_options(jumar_${name} PRIVATE -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_link_options(jumar_${name} PRIVATE -fsanitize=address,undefined)
  endif()
endfunction()

# A compiler that is too old for the header, or that targets another architecture, goes without this build.
function(add_build isa)
  list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
  set(CMAKE_REQUIRED_INCLUDES ${PROJECT_SOURCE_DIR}/csrc)
  # Taking its address makes the compiler and the assembler handle a build's newest instruction.
  check_cxx_source_compiles("#include \"simd/${isa}.h\"
    auto* used = jumar::mul_add_factors;
    #ifdef JUMAR_BFLOAT16_PRODUCTS
    auto* also_used = jumar::mul_add_pairs;
    #endif
    int main() {}" COMPILES_${isa})
  if(COMPILES_${isa} OR isa STREQUAL "portable")
    add_kernels(${isa} simd/${isa}.h ${ARGN})
    install(TARGETS jumar_${isa} LIBRARY DESTINATION jumar/backends/cpu)
  endif()
endfunction()

# jumar_can_run, in csrc/runtime/api.cpp, must ask the CPU for all that these flags allow.
set(AVX2_FLAGS -mavx2 -mfma -mf16c)
set(AVX512_FLAGS ${AVX2_FLAGS} -mavx512f -mavx512bw -mavx512vl -mavx512vnni)
add_build(portable)
add_build(avx2 ${AVX2_FLAGS})
add_build(avxvnni ${AVX2_FLAGS} -mavxvnni)
add_build(avx512 ${AVX512_FLAGS})
add_build(avx512bf16 ${AVX512_FLAGS} -mavx512bf16)
add_build(neon -march=armv8.2-a+dotprod)
if(TARGET jumar_neon AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # On Arm, GCC hoists a tile's loads before it allocates registers, and then spills the sums.
  target_compile_options(jumar_neon PRIVATE -fno-schedule-insns)
endif()

if(JUMAR_TESTS)
  add_subdirectory(csrc/tests)
endif()
