// check_kernels LIBRARY            runs all checks, then prints the kernels that they launched
// check_kernels LIBRARY BUILD...   prints those of the builds that the library finds this CPU can run
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <random>
#include <set>

#include "harness.h"

namespace {

void* library;
std::mt19937 generator;

std::mutex launches_mutex;
std::set<std::string> launched;
thread_local const char* last_kernel = "start";
thread_local Index last_rows = 0;

template <class Result, class... Args>
Result call(const char* name, Args... arguments) {
  void* function = dlsym(library, name);
  expect(function, name);
  return reinterpret_cast<Result (*)(Args...)>(function)(arguments...);
}

}  // namespace

Kernels::Kernels(int threads)
    : panel(call<Index>("jumar_panel_width")),
      int8_depths(call<Index>("jumar_int8_depths")),
      bfloat16_depths(call<Index>("jumar_bfloat16_depths")),
      pool_(call<void*>("jumar_start_pool", threads)) {}

Kernels::~Kernels() { call<void>("jumar_stop_pool", pool_); }

void Kernels::run(const char* name, Index rows, std::initializer_list<Argument> arguments) const {
  last_kernel = name;
  last_rows = rows;
  const void* kernel = call<const void*>("jumar_find_kernel", name);
  expect(kernel, "no such kernel");
  std::vector<uint64_t> tape{Argument(kernel).word, 0, uint64_t(rows)};
  std::string signature;
  for (const Argument& argument : arguments) {
    tape.push_back(argument.word);
    signature += argument.letter;
  }
  expect(signature == call<const char*>("jumar_kernel_signature", kernel),
         "its signature is not " + signature);
  const char* failure =
      call<const char*>("jumar_run", pool_, tape.data(), Index(tape.size() * sizeof tape[0]));
  if (failure) expect(false, failure);
  const std::lock_guard lock(launches_mutex);
  launched.insert(name);
}

float rounded(float value, Storage storage) {
  if (storage == FLOAT32 || value == 0) return value;
  const int last_place = storage == FLOAT16 ? std::max(std::ilogb(value), -14) - 10 : std::ilogb(value) - 7;
  return std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
}

Floats random_floats(Index count, float bound) {
  Floats values(count);
  for (float& value : values) value = int32_t(generator()) * 0x1p-31f * bound;
  return values;
}

Ints random_ints(Index count, int32_t least, int32_t most) {
  Ints values(count);
  for (int32_t& value : values) value = least + int32_t(generator() % (most - least + 1));
  return values;
}

void expect(bool holds, const std::string& what) {
  if (holds) return;
  std::fprintf(stderr, "%s, %lld rows: %s\n", last_kernel, static_cast<long long>(last_rows), what.c_str());
  std::_Exit(1);
}

void expect_near(double actual, double expected, double bound) {
  if (std::abs(actual - expected) <= bound) return;
  char text[128];
  std::snprintf(text, sizeof text, "%.9g is not within %.3g of %.9g", actual, bound, expected);
  expect(false, text);
}

void expect_same_bits(const float* a, const float* b, Index count) {
  expect(std::memcmp(a, b, count * sizeof(float)) == 0, "a result depends on its batch");
}

int main(int count, char** arguments) {
  expect(count >= 2, "usage: check_kernels LIBRARY [BUILD...]");
  library = dlopen(arguments[1], RTLD_NOW);
  if (!library) expect(false, dlerror());
  if (count > 2) {
    for (int i = 2; i < count; ++i) {
      if (call<int>("jumar_can_run", static_cast<const char*>(arguments[i]))) std::puts(arguments[i]);
    }
    return 0;
  }
  for (int threads : {1, 3}) {
    const Kernels kernels(threads);
    check_matrices(kernels);
    check_packed(kernels);
    check_attention(kernels);
    check_rows(kernels);
    check_recurrent(kernels);
    check_low_rank(kernels);
  }
  for (const std::string& name : launched) std::puts(name.c_str());
}
