// From what Python passes to a kernel's fields. abi.h includes this.
//
// The packed argument is a Header, then eight bytes for each field: a scalar, or a tensor's handle.
#pragma once

namespace kl::KL_ISA {

struct About {
  int64_t version, size;
  const char *fields, *more_fields;
};

// torch's stable C functions. Each takes the address of a handle, and returns zero on success.
struct Host {
  decltype(Runtime::gomp_parallel) gomp_parallel;
  decltype(Runtime::torch_parallel_for) torch_parallel_for;
  int32_t (*get_dim)(void*, int64_t*);
  int32_t (*get_sizes)(void*, int64_t**);
  int32_t (*get_strides)(void*, int64_t**);
  int32_t (*get_dtype)(void*, int32_t*);
  int32_t (*get_data_ptr)(void*, void**);
  uint8_t dtypes[64];  // ours, by torch's number
};

struct Header {
  const Host* host;
  const char* letters;  // for each field: T, R, F or M for the kinds of tensor, s for a scalar
  int64_t threads;
};

constexpr Error kRearrange = "rearrange";  // Python mends the layouts, and calls again

inline Error as_matrix(int64_t dims, const int64_t* sizes, const int64_t* strides, Tensor& tensor) {
  uint64_t rows = 1, step = 0;
  bool evenly_spaced = true;
  for (int64_t dim = dims - 1; dim-- > 0; rows *= sizes[dim]) {
    if (rows == 1) step = strides[dim];
    evenly_spaced &= sizes[dim] == 1 || uint64_t(strides[dim]) == step * rows;
  }
  tensor.dims = 2, tensor.size[0] = rows, tensor.stride[0] = step;
  tensor.size[1] = dims ? sizes[dims - 1] : 1, tensor.stride[1] = dims ? strides[dims - 1] : 1;
  return evenly_spaced || !tensor.count() ? nullptr : kRearrange;
}

inline Error describe(const Host& host, void* handle, char letter, Tensor& tensor) {
  int64_t dims, *sizes, *strides;
  int32_t dtype;
  void* data;
  if (host.get_dim(&handle, &dims) || host.get_sizes(&handle, &sizes) ||
      host.get_strides(&handle, &strides) || host.get_dtype(&handle, &dtype) ||
      host.get_data_ptr(&handle, &data)) {
    return "a tensor has no memory";
  }
  tensor.data = static_cast<char*>(data);
  tensor.dtype = Dtype(host.dtypes[dtype & 63]);
  if (!tensor) return "a tensor has a dtype that native kernels cannot take";

  uint64_t count = 1;
  bool contiguous = true;
  for (int64_t dim = dims; dim-- > 0; count *= sizes[dim]) {
    contiguous &= sizes[dim] == 1 || uint64_t(strides[dim]) == count;
  }
  if (!data && count) return "a tensor has no memory";
  if (letter == 'M') return as_matrix(dims, sizes, strides, tensor);
  if (letter == 'F' || (letter == 'R' && !dims)) {
    tensor.dims = 1, tensor.size[0] = count, tensor.stride[0] = 1;
    return contiguous || !count ? nullptr : kRearrange;
  }
  if (dims > 4) return letter == 'R' ? kRearrange : "a tensor has more than four dimensions";
  tensor.dims = dims;
  for (int dim = 0; dim < dims; ++dim) {
    tensor.size[dim] = sizes[dim], tensor.stride[dim] = strides[dim];
  }
  const bool scattered = letter == 'R' && count && sizes[dims - 1] > 1 && strides[dims - 1] != 1;
  return scattered ? kRearrange : nullptr;
}

inline Error unpack(const char* packed, char* fields) {
  const Header header = read<Header>(packed);
  const Host& host = *header.host;
  write(fields, Runtime{host.gomp_parallel, host.torch_parallel_for, header.threads});
  packed += sizeof(Header), fields += sizeof(Runtime);
  for (const char* letter = header.letters; *letter; ++letter, packed += 8) {
    if (*letter == 's') {
      memcpy(fields, packed, 8);
      fields += 8;
      continue;
    }
    Tensor tensor{};
    if (void* handle = read<void*>(packed)) {
      if (const Error error = describe(host, handle, *letter, tensor)) return error;
    }
    write(fields, tensor);
    fields += sizeof tensor;
  }
  return nullptr;
}

}  // namespace kl::KL_ISA
