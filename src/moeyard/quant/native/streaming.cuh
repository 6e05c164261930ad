// Quantizes to the MX formats and "fp8_row" at the speed of memory: each thread has several 16-byte loads in
// flight before it uses any.
//
// Macros: those of pieces.cuh, and PIECES (loads in flight, for each thread).
#include "pieces.cuh"

static_assert(quant::kTakesMxScale<Out> || quant::kTakesRowScale<Out>, "this format has no encoder");

struct Params {
  const void* x;
  void* data;
  void* scales;
  i64 row_length;  // in pieces
  i64 byte_strides[4];
  u32 sizes[4];  // of the leading axes, innermost first
  int axes;
  u32 blocks_per_row;
  int scale_offset;
};

// The pieces of a span of `length` that fall to this thread, with zeros past its end.
DEVICE void load_span(Piece (&pieces)[PIECES], const Piece* span, int length) {
#pragma unroll
  for (int i = 0; i < PIECES; ++i) {
    const int index = i * blockDim.x + threadIdx.x;
    pieces[i] = {};
    if (index < length) pieces[i] = span[index];
  }
}

DEVICE int span_length(const Params& p, i64 first) {
  return min(p.row_length - first, i64{PIECES} * blockDim.x);
}

// A thread block takes one span of one row. Four neighbouring lanes share an MX block.
extern "C" __global__ void quantize_mx(const __grid_constant__ Params p) {
  const u32 row = blockIdx.x / p.blocks_per_row;
  const i64 first = i64{blockIdx.x % p.blocks_per_row} * PIECES * blockDim.x;
  const int length = span_length(p, first);
  const Piece* span = row_start(p, row) + first;
  const i64 first_out = row * p.row_length + first;
  u8* scales = static_cast<u8*>(p.scales) + first_out / quant::kPiecesInBlock;
  start_after_previous_kernel();

  Piece pieces[PIECES];
  load_span(pieces, span, length);
#pragma unroll
  for (int i = 0; i < PIECES; ++i) {
    float values[kPiece];
    pieces[i].widen(values);
    u32 largest = quant::largest_magnitude(values);
    largest = max(largest, __shfl_xor_sync(~0u, largest, 1));
    largest = max(largest, __shfl_xor_sync(~0u, largest, 2));
    const quant::MxScale scale(largest, p.scale_offset);
    const u64 codes = scale.encode<Out::kElement>(values);

    const u32 index = i * blockDim.x + threadIdx.x;
    if (index >= length) continue;
    if constexpr (kBitsOf<Out::kElement> == 4) {
      (static_cast<u32*>(p.data) + first_out)[index] = codes;
    } else {
      (static_cast<u64*>(p.data) + first_out)[index] = codes;
    }
    if (threadIdx.x % quant::kPiecesInBlock == 0) scales[index / quant::kPiecesInBlock] = scale.byte;
  }
}

// A thread block takes one row. It keeps the last span in registers, and reads any others twice.
extern "C" __global__ void __launch_bounds__(1024) quantize_row(const __grid_constant__ Params p) {
  __shared__ u32 largest_of_warp[32];
  const Piece* row = row_start(p, blockIdx.x);
  u64* data = static_cast<u64*>(p.data) + blockIdx.x * p.row_length;
  const int step = PIECES * blockDim.x, lane = threadIdx.x % 32;
  start_after_previous_kernel();

  // Find the largest magnitude, walking forwards.
  Piece pieces[PIECES];
  float values[kPiece];
  u32 largest = 0;
  i64 first = 0;
  for (;; first += step) {
    load_span(pieces, row + first, span_length(p, first));
#pragma unroll
    for (const Piece& piece : pieces) {
      piece.widen(values);
      largest = max(largest, quant::largest_magnitude(values));
    }
    if (first + step >= p.row_length) break;
  }
  largest = largest_in_warp(largest);
  if (lane == 0) largest_of_warp[threadIdx.x / 32] = largest;
  __syncthreads();  // every warp has posted its maximum
  const quant::RowScale scale(largest_in_warp(lane < blockDim.x / 32 ? largest_of_warp[lane] : 0));
  if (threadIdx.x == 0) static_cast<float*>(p.scales)[blockIdx.x] = scale.value;

  // Encode, walking backwards.
  for (;;) {
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
      const int index = i * blockDim.x + threadIdx.x;
      pieces[i].widen(values);
      if (index < span_length(p, first)) data[first + index] = scale.encode(values);
    }
    if ((first -= step) < 0) break;
    load_span(pieces, row + first, step);
  }
}
