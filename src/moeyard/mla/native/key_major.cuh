// Attention with tokens on the tensor cores' M axis and query rows on N, so that few rows cost little.
// The value warpgroups compute the transposed output.
#pragma once

#if CACHE <= 1
#include "half_values.cuh"
#else
#include "fp8_values.cuh"
#endif

DEVICE void rescale_sums(Sums& sums, const Handover& handover) {
  if (!handover.rescaled) return;
#pragma unroll
  for (int i = 0; i < kLogits; ++i) {
    const float rescale = handover.rescale[query_row(i / 4 * 2 + i % 2)];
#pragma unroll
    for (auto& product : sums) product[i] *= rescale;
  }
}

DEVICE void sum_values(const Params& p) {
  Stage stage;
  for_each_segment([&](const Segment& segment) {
    Sums sums = {};
#pragma unroll 1
    for (int left = segment.tiles; left > 0; --left, stage.advance()) {
      stage.wait_until_scored();
      rescale_sums(sums, workspace().handovers[stage.index()]);
#pragma unroll
      for (auto& product : sums) pin_registers(product);
      add_tile(sums, stage);
#pragma unroll
      for (auto& product : sums) pin_registers(product);
      if (left == 1) store_result(sums, p, Segment(segment), stage);
      stage.release();
    }
  });
}
