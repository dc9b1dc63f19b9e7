# tests/backends/cpu/test_builds.py builds and runs these, each by name.

add_executable(check_kernels EXCLUDE_FROM_ALL main.cpp matrices.cpp attention.cpp rows.cpp packed.cpp
               recurrent.cpp low_rank.cpp)
target_include_directories(check_kernels PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
target_compile_definitions(check_kernels PRIVATE JUMAR_ISA_HEADER="simd/portable.h")
target_compile_options(check_kernels PRIVATE -O1 -ffp-contract=off -Wall -Wextra)
target_link_libraries(check_kernels PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# Optimizing vectors that are twice as wide as the registers takes the compiler many minutes.
add_kernels(avx512_emulated tests/avx512_emulated.h ${AVX2_FLAGS} -O1 -Wno-psabi)
add_kernels(avx512bf16_emulated tests/avx512bf16_emulated.h ${AVX2_FLAGS} -O1 -Wno-psabi)
add_kernels(avxvnni_emulated tests/avxvnni_emulated.h ${AVX2_FLAGS} -O1 -Wno-psabi)
add_kernels(wrong tests/wrong.h -O0)
set_target_properties(check_kernels PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set_target_properties(jumar_avx512_emulated jumar_avx512bf16_emulated jumar_avxvnni_emulated jumar_wrong
                      PROPERTIES EXCLUDE_FROM_ALL ON LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
