// Arguments by name, with every tensor's type and shape checked.
#pragma once

#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/string.h>

#include <initializer_list>
#include <type_traits>

#include "call.h"

namespace laguna {

constexpr int64_t kAnySize = -1;
constexpr DLDataType kUint8{kDLUInt, 8, 1}, kInt32{kDLInt, 32, 1}, kInt64{kDLInt, 64, 1};
constexpr DLDataType kFloat16{kDLFloat, 16, 1}, kBfloat16{kDLBfloat, 16, 1}, kFloat32{kDLFloat, 32, 1};

inline bool has_type(tvm::ffi::TensorView tensor, DLDataType type) {
  return tensor.dtype().code == type.code && tensor.dtype().bits == type.bits;
}

template <class Element>
Element* checked(const char* name, tvm::ffi::TensorView tensor, DLDataType type, std::initializer_list<int64_t> shape) {
  bool fits = has_type(tensor, type) && tensor.ndim() == int(shape.size()) && tensor.IsContiguous();
  int axis = 0;
  for (int64_t size : shape) {
    fits = fits && (size == kAnySize || size == tensor.size(axis));
    ++axis;
  }
  if (!fits) TVM_FFI_THROW(ValueError) << "The kernels cannot take this type, shape or stride of " << name;
  return reinterpret_cast<Element*>(static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset());
}

template <class Choice>
Choice choice_of(const tvm::ffi::String& name, std::initializer_list<std::pair<const char*, Choice>> choices) {
  for (const auto& [spelling, choice] : choices) {
    if (name == spelling) return choice;
  }
  TVM_FFI_THROW(ValueError) << "The kernels do not know " << name;
}

class Fields {
 public:
  using Map = tvm::ffi::Map<tvm::ffi::String, tvm::ffi::Any>;

  explicit Fields(Map map) : map_(std::move(map)) {}

  bool empty() const { return map_.empty(); }

  template <class Value>
  Value get(const char* name) const {
    const auto found = map_.find(name);
    if (found == map_.end()) TVM_FFI_THROW(KeyError) << "The kernels need " << name;
    return (*found).second.template cast<Value>();
  }

  int64_t size(const char* name, int axis) const { return get<tvm::ffi::Tensor>(name).size(axis); }

  template <class Element>
  void point(const Element*& pointer, const char* name, std::initializer_list<int64_t> shape) const {
    const auto tensor = get<tvm::ffi::Tensor>(name);
    pointer = checked<const Element>(name, tensor, type_of<Element>(), shape);
  }

 private:
  template <class Element>
  static constexpr DLDataType type_of() {
    if (std::is_same_v<Element, uint8_t>) return kUint8;
    if (std::is_same_v<Element, Half>) return kFloat16;
    if (std::is_same_v<Element, float>) return kFloat32;
    return std::is_same_v<Element, int64_t> ? kInt64 : kInt32;
  }

  Map map_;
};

}  // namespace laguna
