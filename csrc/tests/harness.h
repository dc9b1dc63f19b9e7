// Checks one build of the kernels against scalar loops, through the C interface that Python uses. It needs
// neither Python nor torch, so it also runs under an emulator.
//
// Buffers have their exact sizes, so that a sanitizer sees any overrun.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <string>
#include <type_traits>
#include <vector>

using Index = int64_t;
using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;
using Bytes = std::vector<uint8_t>;

// One fp32 operation is off by at most this share of its result, and a sum of n terms by at most n times this
// share of the terms' magnitudes.
constexpr double ROUNDING = 0x1p-24;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// One word of a tape, and its letter in a kernel's signature.
struct Argument {
  char letter;
  uint64_t word = 0;

  Argument(int value) : Argument(Index(value)) {}
  Argument(Index value) : letter('q'), word(value) {}
  Argument(double value) : letter('d') { std::memcpy(&word, &value, sizeof word); }
  Argument(const void* pointer) : letter('Q'), word(reinterpret_cast<uintptr_t>(pointer)) {}
  template <class Value>
  Argument(const std::vector<Value>& values) : Argument(values.data()) {}
};

// The library under test, with a thread pool.
class Kernels {
 public:
  explicit Kernels(int threads);
  Kernels(const Kernels&) = delete;
  ~Kernels();

  void run(const char* name, Index rows, std::initializer_list<Argument> arguments) const;

  const Index panel, int8_depths, bfloat16_depths;

 private:
  void* pool_;
};

enum Storage { FLOAT32, FLOAT16, BFLOAT16 };
constexpr Storage STORAGES[] = {FLOAT32, FLOAT16, BFLOAT16};

constexpr Index bytes_of(Storage storage) { return storage == FLOAT32 ? 4 : 2; }

// To the nearest value that the type holds, with ties to even.
float rounded(float value, Storage storage);

// Each row times Sylvester's matrix, in the largest blocks that divide it, of 16 to `most` values. The
// butterflies come in the order that the kernels promise.
inline Floats hadamard(Floats rows, Index width, Index most) {
  const Index size = std::gcd(width, most);
  if (size < 16) return rows;
  for (Index half = 1; half < size; half *= 2) {
    for (size_t i = 0; i < rows.size(); ++i) {
      if (i & half) continue;
      const float a = rows[i], b = rows[i + half];
      rows[i] = a + b;
      rows[i + half] = a - b;
    }
  }
  for (float& value : rows) value *= float(1 / std::sqrt(double(size)));
  return rows;
}

// The type to which a product with this storage type rounds its inputs.
inline Storage input_type(const Kernels& kernels, Storage storage) {
  return storage == BFLOAT16 && kernels.bfloat16_depths == 2 ? BFLOAT16 : FLOAT32;
}

// The same sequences on every machine.
Floats random_floats(Index count, float bound = 1);
Ints random_ints(Index count, int32_t least, int32_t most);

// Each ends the program if it does not hold, naming the last kernel that ran.
void expect(bool holds, const std::string& what);
void expect_near(double actual, double expected, double bound);
void expect_same_bits(const float* a, const float* b, Index count);

void check_matrices(const Kernels& kernels);
void check_attention(const Kernels& kernels);
void check_packed(const Kernels& kernels);
void check_rows(const Kernels& kernels);
void check_low_rank(const Kernels& kernels);
void check_recurrent(const Kernels& kernels);
