// A wave quantizes one piece of a row on its way to several places.
#pragma once

#include "copy.cuh"
#include "quantize.cuh"
#include "vectors.cuh"

using Sent = Format<SENT_ELEMENT, SENT_SCALE, SENT_BLOCK>;
constexpr bool kCanQuantize = Sent::kScale != kNoElement;
constexpr bool kInGroups = quant::kTakesGroupScale<Sent>;
static_assert(!kCanQuantize || quant::kTakesMxScale<Sent> || quant::kTakesRowScale<Sent> || kInGroups,
              "this format has no encoder");

constexpr int kOctetBytes = quant::kPiece * kElementBytes<X_TYPE>;  // a lane takes 8 elements at a time
constexpr int kOctets = HIDDEN / quant::kPiece;

// Zeros past the end of the row.
DEVICE void load_octet(const u8* row, int octet, float (&values)[quant::kPiece]) {
#pragma unroll
  for (int part = 0; part < kOctetBytes / 16; ++part) {
    const Vector* source = reinterpret_cast<const Vector*>(row + octet * kOctetBytes) + part;
    unpack<X_TYPE>(octet < kOctets ? *source : Vector{}, values + 4 * part);
  }
}

DEVICE u32 largest_of_lanes(u32 value, int lanes) {
#pragma unroll
  for (int step = 1; step < lanes; step *= 2) value = larger(value, shuffle_xor(value, step));
  return value;
}

// Every piece finds this for itself, from the cache, so that pieces stay independent.
DEVICE u32 largest_of_row(const u8* row) {
  u32 largest = 0;
#pragma unroll 8
  for (int octet = lane_id(); octet < kOctets; octet += kWave) {
    float values[quant::kPiece];
    load_octet(row, octet, values);
    largest = larger(largest, quant::largest_magnitude(values));
  }
  return largest_of_lanes(largest, kWave);
}

// `place` is as for `copy_row_piece`.
template <int kTargets, class Place>
DEVICE void quantize_row_piece(const u8* row, int piece, Place place) {
  constexpr int kSteps = kPiece / kOctetBytes / kWave;
  static_assert(kSteps * kOctetBytes * kWave == kPiece);
  const int first = piece * kSteps * kWave + lane_id();
  float values[kSteps][quant::kPiece];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) load_octet(row, first + step * kWave, values[step]);

  u64 codes[kSteps];
  u8 block_scales[kSteps];
  float group_scales[kSteps];
  const quant::RowScale row_scale(Sent::kHasRowScale ? largest_of_row(row) : 0);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (Sent::kHasRowScale) {
      codes[step] = row_scale.encode(values[step]);
    } else if (kInGroups) {
      const quant::RowScale scale(
          largest_of_lanes(quant::largest_magnitude(values[step]), quant::kPiecesInGroup));
      codes[step] = scale.encode(values[step]);
      group_scales[step] = scale.value;
    } else {
      const u32 largest = largest_of_lanes(quant::largest_magnitude(values[step]), quant::kPiecesInBlock);
      const quant::MxScale scale(largest, SCALE_OFFSET);
      codes[step] = scale.template encode<Sent::kElement>(values[step]);
      block_scales[step] = scale.byte;
    }
  }

  for (int i = 0; i < kTargets; ++i) {
    u8 *data = place(i, false), *scales = place(i, true);
    if (!data) continue;
    if (Sent::kHasRowScale && first == 0) *reinterpret_cast<float*>(scales) = row_scale.value;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int octet = first + step * kWave;
      if (octet >= kOctets) continue;
      if (kBitsOf<Sent::kElement> == 4) {
        reinterpret_cast<u32*>(data)[octet] = codes[step];
      } else {
        reinterpret_cast<u64*>(data)[octet] = codes[step];
      }
      if (kInGroups && octet % quant::kPiecesInGroup == 0) {
        reinterpret_cast<float*>(scales)[octet / quant::kPiecesInGroup] = group_scales[step];
      }
      if (quant::kTakesMxScale<Sent> && octet % quant::kPiecesInBlock == 0) {
        scales[octet / quant::kPiecesInBlock] = block_scales[step];
      }
    }
  }
}
