// Short integer names. No toolkit header is included anywhere: users may have none.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ inline __attribute__((always_inline))

template <class T>
DEVICE constexpr T ceil_div(T value, T step) {
  return (value + step - 1) / step;
}

template <class T>
DEVICE constexpr T clamp(T value, T least, T most) {
  return value < least ? least : value > most ? most : value;
}

// Index tensors come as int32 or int64.
DEVICE i64 load_index(const void* indices, bool is_int64, i64 position) {
  return is_int64 ? static_cast<const i64*>(indices)[position] : static_cast<const int*>(indices)[position];
}
