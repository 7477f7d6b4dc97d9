// The plain C interface between Python (runtime/native.py) and a kernel. No torch, no C++ runtime.
//
// A kernel is `Error run(const Args&)`, where Args declares its fields with KL_FIELDS and Python
// fills them in by name. Our own kernels check, with KL_REQUIRE, whatever their memory accesses
// rely on, because a traced program calls them with no Python check in between.
#pragma once

#include <stdint.h>
#include <string.h>

#include <initializer_list>

#define KL_INLINE inline __attribute__((always_inline))
#define KL_INLINE_LAMBDA __attribute__((always_inline))
#define KL_UNROLL _Pragma("GCC unroll 32")

namespace kl::KL_ISA {  // one namespace per instruction set, so the linker never mixes them

constexpr int64_t kAbiVersion = 2;

using Error = const char*;  // null on success; Python raises anything else
constexpr Error kOutOfMemory = "out of memory";

enum class Dtype : int32_t { kAbsent, kF32, kBf16, kF16, kBool, kI32, kI64, kF64, kI8, kU8 };

struct Bf16 {
  uint16_t bits;
};
struct F16 {
  uint16_t bits;
};

// Tensor memory may have any alignment, so single values go through these too.
template <class T>
KL_INLINE T read(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
KL_INLINE void write(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

struct Tensor {
  char* data;
  Dtype dtype;
  int32_t dims;
  int64_t size[4];    // zero past `dims`
  int64_t stride[4];  // in elements

  explicit operator bool() const { return dtype != Dtype::kAbsent; }
  bool is_float() const { return dtype >= Dtype::kF32 && dtype <= Dtype::kF16; }
  bool is_index() const { return dtype == Dtype::kI32 || dtype == Dtype::kI64; }
  int64_t item_bytes() const { return (0x1188412240 >> 4 * int(dtype)) & 15; }

  int64_t count() const {
    uint64_t product = 1;  // unsigned, since sizes beside a zero may overflow
    for (int dim = 0; dim < dims; ++dim) product *= size[dim];
    return dtype == Dtype::kAbsent ? 0 : product;
  }
  bool is_contiguous() const {
    uint64_t step = 1;
    bool adjacent = true;
    for (int dim = dims; dim-- > 0; step *= size[dim]) {
      adjacent &= size[dim] == 1 || uint64_t(stride[dim]) == step;
    }
    return adjacent || !step;
  }
  template <class T>
  T* values() const {
    return reinterpret_cast<T*>(data);
  }

  bool has_shape(std::initializer_list<int64_t> shape) const {
    return size_t(dims) == shape.size() && !memcmp(size, shape.begin(), 8 * shape.size());
  }
  int64_t offset(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3];
  }
  template <class T = char>
  T* at(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    // As integers, because an empty tensor's data may be null.
    const uintptr_t base = reinterpret_cast<uintptr_t>(data);
    return reinterpret_cast<T*>(base + offset(i, j, k, l) * item_bytes());
  }
  // An element of an int32 or int64 tensor.
  int64_t index(int64_t i, int64_t j = 0) const {
    return dtype == Dtype::kI32 ? read<int32_t>(at(i, j)) : read<int64_t>(at(i, j));
  }
};

// Python copies an input that is not laid out as its field's type says. Outputs are contiguous.
using RowTensor = Tensor;   // one to four dimensions, with adjacent elements in the last
using FlatTensor = Tensor;  // contiguous, and seen as one dimension
using MatrixTensor = Tensor;  // any strides; all dimensions but the last are seen as one
using Stream = void*;       // torch's current CUDA stream, on the tensors' device

// torch's own thread pool, so that kernels link no threading library.
struct Runtime {
  void (*gomp_parallel)(void (*)(void*), void*, unsigned, unsigned);
  int32_t (*torch_parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*),
                                void*);
  int64_t threads;
};

// Calls `body(T{})` with the storage type of a float32, bfloat16 or float16 tensor.
template <class Body>
KL_INLINE auto with_float_type(Dtype dtype, Body body) {
  if (dtype == Dtype::kBf16) return body(Bf16{});
  if (dtype == Dtype::kF16) return body(F16{});
  return body(float{});
}

template <class T>
constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace kl::KL_ISA

#define KL_REQUIRE(condition, message) \
  do {                                 \
    if (!(condition)) return message;  \
  } while (0)

// Declares a kernel's fields, of the four tensor types, int64_t, double and Stream.
// A name that ends in {} may be left out, and is then absent or zero.
#define KL_FIELDS(...)                                         \
  ::kl::KL_ISA::Runtime runtime;                               \
  __VA_ARGS__                                                  \
  static constexpr const char* kFields = KL_TEXT(__VA_ARGS__); \
  static constexpr const char* kMoreFields = "";
// For a struct that derives from one with KL_FIELDS.
#define KL_MORE_FIELDS(...) \
  __VA_ARGS__               \
  static constexpr const char* kMoreFields = KL_TEXT(__VA_ARGS__);
#define KL_TEXT(...) #__VA_ARGS__

#if defined(_WIN32)
#define KL_PUBLIC extern "C" __attribute__((dllexport))
#else
#define KL_PUBLIC extern "C" __attribute__((visibility("default")))
#endif

// Exports `function` as the kernel `name`, with the facts that Python checks before it calls.
#define KL_EXPORT(name, Args, function)                                           \
  KL_PUBLIC const ::kl::KL_ISA::About kl_##name##_about = {                       \
      ::kl::KL_ISA::kAbiVersion, sizeof(Args), Args::kFields, Args::kMoreFields}; \
  KL_PUBLIC const char* kl_##name(const char* packed) {                           \
    char fields[sizeof(Args)];                                                    \
    const char* error = ::kl::KL_ISA::unpack(packed, fields);                     \
    return error ? error : function(::kl::KL_ISA::read<Args>(fields));            \
  }

#include "unpack.h"
