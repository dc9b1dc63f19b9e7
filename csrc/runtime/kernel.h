// Registers kernels by name, so that Python can put their launches on a tape.
//
// A kernel is a plain function `void name(ThreadPool&, Index rows, arguments...)`, followed by KERNEL(name).
// A product has FUSING_KERNEL(name) instead: see ThreadPool::defer_rows.
// Each argument is a pointer, an Index or a double, and takes one word of the tape. Python asks for the
// kernel's signature, so neither side keeps a copy of the other's structures.
#pragma once

#include <stdexcept>
#include <utility>

#include "runtime/thread_pool.h"

namespace jumar {

using Word = uint64_t;

struct Kernel {
  const char* name;
  const char* signature;  // one letter an argument, as Python's struct module spells them
  Index arguments;
  void (*run)(ThreadPool& pool, Index rows, const Word* arguments);
  const Kernel* next;
  bool fuses;                  // it finishes the pool's deferred rows by itself
  mutable double seconds = 0;  // spent in it while profiling
};

// Thrown by a kernel's serial part to end the tape. Python raises its text.
struct Failure : std::runtime_error {
  using runtime_error::runtime_error;
};

inline const Kernel* all_kernels = nullptr;

template <auto FUNCTION>
struct Registered;

template <class... Args, void (*FUNCTION)(ThreadPool&, Index, Args...)>
struct Registered<FUNCTION> : Kernel {
  explicit Registered(const char* name, bool fuses = false)
      : Kernel{name, SIGNATURE, sizeof...(Args), unpack, all_kernels, fuses} {
    all_kernels = this;
  }

 private:
  static_assert(((sizeof(Args) == sizeof(Word)) && ...), "each argument must fill one word");
  static constexpr char SIGNATURE[] = {(std::is_pointer_v<Args>          ? 'Q'
                                        : std::is_floating_point_v<Args> ? 'd'
                                                                         : 'q')...,
                                       '\0'};

  template <class Arg>
  static Arg decode(Word word) {
    Arg argument;
    std::memcpy(&argument, &word, sizeof word);
    return argument;
  }

  template <size_t... I>
  static void call(ThreadPool& pool, Index rows, const Word* words, std::index_sequence<I...>) {
    FUNCTION(pool, rows, decode<Args>(words[I])...);
  }

  static void unpack(ThreadPool& pool, Index rows, const Word* words) {
    call(pool, rows, words, std::index_sequence_for<Args...>{});
  }
};

#define KERNEL(name) const Registered<name> name##_kernel(#name)
#define FUSING_KERNEL(name) const Registered<name> name##_kernel(#name, true)

}  // namespace jumar
