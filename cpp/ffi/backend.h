// What an op's header needs to declare its two entry points:
//
//   void RunOnCpu(const Workers&, const Params&);
//   void LaunchOnCuda(Stream, const Params&);
//
// Either reports a failure by throwing, and the handler turns that into an XLA error.
#pragma once

#include <cstdint>

#include "ffi/dtype.h"

struct CUstream_st;

namespace jaxkern {

using Stream = CUstream_st*;
class Workers;

// An array seen as [rows, width, inner], for an op that reduces along `width`.
struct RowShape {
  int64_t rows;
  int64_t width;
  int64_t inner;
};

// An operand whose batch axes are a prefix of the call's, so that consecutive batch elements
// share one of its entries. An absent operand has no data.
template <typename T>
struct Shared {
  const T* data;
  int64_t entry_size;          // in units of T; 0 when one entry serves the whole batch
  int64_t elements_per_entry;  // how many batch elements share an entry

  JAXKERN_HD const T* For(int64_t element) const {
    if (entry_size == 0) return data;
    return data + (elements_per_entry == 1 ? element : element / elements_per_entry) * entry_size;
  }
};

}  // namespace jaxkern
