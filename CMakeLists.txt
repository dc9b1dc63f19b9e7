cmake_minimum_required(VERSION 3.18)
project(jumar LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

file(GLOB SOURCES CONFIGURE_DEPENDS csrc/kernels/*.cpp csrc/runtime/*.cpp)

# One library an instruction set. Linked together, they would share one body for each template.
function(add_kernels isa)
  add_library(jumar_${isa} MODULE ${SOURCES})
  set_target_properties(jumar_${isa} PROPERTIES PREFIX "lib" SUFFIX ".so")
  target_include_directories(jumar_${isa} PRIVATE csrc)
  target_compile_definitions(jumar_${isa} PRIVATE JUMAR_ISA_HEADER="simd/${isa}.h")
  # Left to itself the compiler fuses a multiply and an add in one tile shape and not in another,
  # and answers then depend on the batch.
  target_compile_options(jumar_${isa} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra ${ARGN})
  target_link_libraries(jumar_${isa} PRIVATE Threads::Threads)
  install(TARGETS jumar_${isa} LIBRARY DESTINATION jumar/backends/cpu)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
endif()
