// Hopper's warpgroup matrix instruction: D[64 x N] += A[64 x K] * B[K x N], accumulating in fp32.
//
// Lane l of warp w holds, in d[4j] to d[4j + 3], rows 16w + l/4 and that + 8 (two values each), at
// columns 8j + 2(l%4) and the next.
#pragma once

#include "types.cuh"

// ---- Operand types. The tails transpose nothing: in shared memory, K is the contiguous axis.

struct Untransposed16 {
  static constexpr char kSharedTail[] = ", 0, 0", kRegisterTail[] = ", 0";
};
struct Untransposed8 {
  static constexpr char kSharedTail[] = "", kRegisterTail[] = "";
};
struct Bf16 : Untransposed16 {
  static constexpr char kTypes[] = "k16.f32.bf16.bf16";
};
struct Fp16 : Untransposed16 {
  static constexpr char kTypes[] = "k16.f32.f16.f16";
};
struct E4m3 : Untransposed8 {
  static constexpr char kTypes[] = "k32.f32.e4m3.e4m3";
};
struct E5m2ByE4m3 : Untransposed8 {
  static constexpr char kTypes[] = "k32.f32.e5m2.e4m3";
};

// For 16-bit types only: A is stored with M contiguous, or B with N contiguous.
template <class Types>
struct TransposeA : Types {
  static constexpr char kSharedTail[] = ", 1, 0";
};
template <class Types>
struct TransposeB : Types {
  static constexpr char kSharedTail[] = ", 0, 1", kRegisterTail[] = ", 1";
};

// Describes an operand in shared memory. `stride` is the bytes between groups of 8 rows; `leading`
// matters only for a transposed or unswizzled operand. Adding bytes / 16 moves the start.
template <int kSwizzle = 128>
DEVICE u64 matrix_descriptor(u32 address, u32 stride = 8 * kSwizzle, u32 leading = 16) {
  constexpr u64 kMode = kSwizzle == 128 ? 1 : kSwizzle == 64 ? 2 : kSwizzle == 32 ? 3 : 0;
  return (address & 0x3FFFF) >> 4 | u64(leading >> 4) << 16 | u64(stride >> 4) << 32 | kMode << 62;
}

// Needed before a wgmma whenever other instructions wrote its registers.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of these registers across a fence or a wait.
template <int kCount>
DEVICE void pin_registers(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// ---- wgmma<Types>(d, a, b, accumulate). N is twice the length of d; a is registers or a descriptor.

// clang-format off
#define NAMES_4 "%0, %1, %2, %3"
#define NAMES_8 NAMES_4 ", %4, %5, %6, %7"
#define NAMES_12 NAMES_8 ", %8, %9, %10, %11"
#define NAMES_16 NAMES_12 ", %12, %13, %14, %15"
#define NAMES_24 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_32 NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_40 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_48 NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_52 NAMES_48 ", %48, %49, %50, %51"
#define NAMES_56 NAMES_52 ", %52, %53, %54, %55"
#define NAMES_60 NAMES_56 ", %56, %57, %58, %59"
#define NAMES_64 NAMES_60 ", %60, %61, %62, %63"
#define NAMES_68 NAMES_64 ", %64, %65, %66, %67"
#define NAMES_72 NAMES_68 ", %68, %69, %70, %71"
#define NAMES_76 NAMES_72 ", %72, %73, %74, %75"
#define NAMES_80 NAMES_76 ", %76, %77, %78, %79"
#define NAMES_84 NAMES_80 ", %80, %81, %82, %83"
#define NAMES_88 NAMES_84 ", %84, %85, %86, %87"
#define NAMES_92 NAMES_88 ", %88, %89, %90, %91"
#define NAMES_96 NAMES_92 ", %92, %93, %94, %95"
#define NAMES_100 NAMES_96 ", %96, %97, %98, %99"
#define NAMES_112 NAMES_100 ", %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_128 NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define SLOTS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SLOTS_8(i) SLOTS_4(i), SLOTS_4(i + 4)
#define SLOTS_12(i) SLOTS_8(i), SLOTS_4(i + 8)
#define SLOTS_16(i) SLOTS_8(i), SLOTS_8(i + 8)
#define SLOTS_24(i) SLOTS_16(i), SLOTS_8(i + 16)
#define SLOTS_32(i) SLOTS_16(i), SLOTS_16(i + 16)
#define SLOTS_40(i) SLOTS_32(i), SLOTS_8(i + 32)
#define SLOTS_48(i) SLOTS_32(i), SLOTS_16(i + 32)
#define SLOTS_52(i) SLOTS_48(i), SLOTS_4(i + 48)
#define SLOTS_56(i) SLOTS_52(i), SLOTS_4(i + 52)
#define SLOTS_60(i) SLOTS_56(i), SLOTS_4(i + 56)
#define SLOTS_64(i) SLOTS_60(i), SLOTS_4(i + 60)
#define SLOTS_68(i) SLOTS_64(i), SLOTS_4(i + 64)
#define SLOTS_72(i) SLOTS_68(i), SLOTS_4(i + 68)
#define SLOTS_76(i) SLOTS_72(i), SLOTS_4(i + 72)
#define SLOTS_80(i) SLOTS_76(i), SLOTS_4(i + 76)
#define SLOTS_84(i) SLOTS_80(i), SLOTS_4(i + 80)
#define SLOTS_88(i) SLOTS_84(i), SLOTS_4(i + 84)
#define SLOTS_92(i) SLOTS_88(i), SLOTS_4(i + 88)
#define SLOTS_96(i) SLOTS_92(i), SLOTS_4(i + 92)
#define SLOTS_100(i) SLOTS_96(i), SLOTS_4(i + 96)
#define SLOTS_112(i) SLOTS_100(i), SLOTS_12(i + 100)
#define SLOTS_128(i) SLOTS_112(i), SLOTS_16(i + 112)

// The last eight arguments number the asm operands that follow the accumulators.
#define DEFINE_WGMMA(N, COUNT, TYPES, TAIL, ADD, B, A0, A1, A2, A3)                                   \
  template <class Types>                                                                              \
  DEVICE void wgmma(float (&d)[COUNT], const u32 (&a)[4], u64 b, bool accumulate = true) {            \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ADD ", 0;\n"                                     \
                 "wgmma.mma_async.sync.aligned.m64n" #N "%" #TYPES " {" NAMES_##COUNT "}, "           \
                 "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", p, 1, 1%" #TAIL "; }"            \
                 : SLOTS_##COUNT(0)                                                                   \
                 : "C"(Types::kTypes), "C"(Types::kRegisterTail), "r"(int(accumulate)), "l"(b),       \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                       \
  }                                                                                                   \
  template <class Types>                                                                              \
  DEVICE void wgmma(float (&d)[COUNT], u64 a, u64 b, bool accumulate = true) {                        \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ADD ", 0;\n"                                     \
                 "wgmma.mma_async.sync.aligned.m64n" #N "%" #TYPES " {" NAMES_##COUNT "}, "           \
                 "%" #A0 ", %" #B ", p, 1, 1%" #TAIL "; }"                                            \
                 : SLOTS_##COUNT(0)                                                                   \
                 : "C"(Types::kTypes), "C"(Types::kSharedTail), "r"(int(accumulate)), "l"(b), "l"(a)); \
  }

DEFINE_WGMMA(8, 4, 4, 5, 6, 7, 8, 9, 10, 11)
DEFINE_WGMMA(16, 8, 8, 9, 10, 11, 12, 13, 14, 15)
DEFINE_WGMMA(24, 12, 12, 13, 14, 15, 16, 17, 18, 19)
DEFINE_WGMMA(32, 16, 16, 17, 18, 19, 20, 21, 22, 23)
DEFINE_WGMMA(48, 24, 24, 25, 26, 27, 28, 29, 30, 31)
DEFINE_WGMMA(64, 32, 32, 33, 34, 35, 36, 37, 38, 39)
DEFINE_WGMMA(80, 40, 40, 41, 42, 43, 44, 45, 46, 47)
DEFINE_WGMMA(96, 48, 48, 49, 50, 51, 52, 53, 54, 55)
DEFINE_WGMMA(104, 52, 52, 53, 54, 55, 56, 57, 58, 59)
DEFINE_WGMMA(112, 56, 56, 57, 58, 59, 60, 61, 62, 63)
DEFINE_WGMMA(120, 60, 60, 61, 62, 63, 64, 65, 66, 67)
DEFINE_WGMMA(128, 64, 64, 65, 66, 67, 68, 69, 70, 71)
DEFINE_WGMMA(136, 68, 68, 69, 70, 71, 72, 73, 74, 75)
DEFINE_WGMMA(144, 72, 72, 73, 74, 75, 76, 77, 78, 79)
DEFINE_WGMMA(152, 76, 76, 77, 78, 79, 80, 81, 82, 83)
DEFINE_WGMMA(160, 80, 80, 81, 82, 83, 84, 85, 86, 87)
DEFINE_WGMMA(168, 84, 84, 85, 86, 87, 88, 89, 90, 91)
DEFINE_WGMMA(176, 88, 88, 89, 90, 91, 92, 93, 94, 95)
DEFINE_WGMMA(184, 92, 92, 93, 94, 95, 96, 97, 98, 99)
DEFINE_WGMMA(192, 96, 96, 97, 98, 99, 100, 101, 102, 103)
DEFINE_WGMMA(200, 100, 100, 101, 102, 103, 104, 105, 106, 107)
DEFINE_WGMMA(224, 112, 112, 113, 114, 115, 116, 117, 118, 119)
DEFINE_WGMMA(256, 128, 128, 129, 130, 131, 132, 133, 134, 135)
// clang-format on
