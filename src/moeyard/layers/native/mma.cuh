// A warp's product on the tensor cores: [16, 16] by [16, 8] of the 16-bit type TYPE, added into fp32.
#pragma once

#include "elements.cuh"

// With g = lane / 4 and t = lane % 4: `a` is rows g, g + 8, g, g + 8 and `b` is column g, each at a pair of k
// that t picks from the first 8 and then from the last. `sums` are columns 2t and 2t + 1 of rows g and g + 8.
DEVICE void multiply_add(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#define MMA(type)                                                                     \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (TYPE == elements::kBf16) {
    MMA("bf16");
  } else {
    MMA("f16");
  }
#undef MMA
}
