// An inner axis that is too short to fill a vector would waste most lanes. Such a call runs on
// transposed copies of its arrays, where the reduced axis is the last.
#pragma once

#include <memory>
#include <vector>

#include "cpu/workers.h"
#include "ffi/backend.h"

namespace jaxkern {

// Holds [rows, inner, width] copies of a call's [rows, width, inner] arrays.
class Transposition {
 public:
  static bool IsWorthwhile(const RowShape& shape) {
    return shape.inner > 1 && shape.inner < std::min<int64_t>(shape.width, 16);
  }

  Transposition(const Workers& workers, const RowShape& shape) : workers_(workers), shape_(shape) {}

  RowShape shape() const { return {shape_.rows * shape_.inner, shape_.width, 1}; }

  Shared<char> Parameter(Shared<char> parameter) const {
    parameter.elements_per_entry *= shape_.inner;
    return parameter;
  }

  // Input and Output return the copy for the kernel to use, or null for a null array.
  const void* Input(const void* array, DType dtype) {
    if (!array) return nullptr;
    void* copy = Allocate(dtype);
    Transpose(array, dtype, shape_.width, shape_.inner, copy);
    return copy;
  }

  void* Output(void* array, DType dtype) {
    return array ? outputs_.emplace_back(Pending{Allocate(dtype), dtype, array}).copy : nullptr;
  }

  // Transposes the outputs back, once the kernel has run.
  void WriteOutputs() const {
    for (const Pending& output : outputs_) {
      Transpose(output.copy, output.dtype, shape_.inner, shape_.width, output.array);
    }
  }

 private:
  struct Pending {
    void* copy;
    DType dtype;
    void* array;
  };

  void* Allocate(DType dtype) {
    const int64_t bytes = shape_.rows * shape_.width * shape_.inner * SizeOf(dtype);
    return memory_.emplace_back(new char[bytes]).get();
  }

  // From [rows, lines, columns] to [rows, columns, lines].
  void Transpose(const void* from, DType dtype, int64_t lines, int64_t columns, void* to) const {
    const int64_t tasks = std::min(
        workers_.threads(), CeilDiv(shape_.rows * lines * columns * SizeOf(dtype), kMinTaskBytes));
    workers_.Run(tasks, [&](int64_t task) {
      VisitFloat(dtype, [&]<typename T>(T) {
        const int64_t end = (task + 1) * shape_.rows / tasks;
        for (int64_t row = task * shape_.rows / tasks; row < end; ++row) {
          const T* source = static_cast<const T*>(from) + row * lines * columns;
          T* target = static_cast<T*>(to) + row * lines * columns;
          for (int64_t i = 0; i < lines; ++i) {
            for (int64_t j = 0; j < columns; ++j) target[j * lines + i] = source[i * columns + j];
          }
        }
      });
    });
  }

  const Workers& workers_;
  const RowShape shape_;
  std::vector<std::unique_ptr<char[]>> memory_;
  std::vector<Pending> outputs_;
};

}  // namespace jaxkern
