// A product for each head, with the heads' results side by side in a token's row.
//
// Macros: those of head_product.cuh, and QUANTIZE (not at all, or by group).
#include "head_product.cuh"

static_assert(QUANTIZE == kNotAtAll || (QUANTIZE == kByGroup && kPiecesInRow == quant::kPiecesInGroup));

// Holds a thread to 168 registers, which leaves room on the SM for the kernels ahead and behind.
constexpr int kBlocksPerSm = ceil_div(384, kThreads);

struct ByHeadParams {
  const Vector* a;
  const WeightVector* weights;
  const float* weight_scales;
  void* out;
  void* scales;
  i64 token_stride;
  i64 head_stride;
  int tokens;
  int heads;
  int token_step;
  bool has_final_weights;
};

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    gemm_by_head(const __grid_constant__ ByHeadParams p) {
  const HeadOperands in = HeadOperands::of(p);
  const HeadBlock block(blockIdx.x, p.heads);
  let_next_kernel_start();  // so that it fetches its weights meanwhile
  multiply_head(in, block, [&](i64 token, int column, const Vector& result) {
    const int row_vectors = p.heads * (COLUMNS / 8), place = block.head * (COLUMNS / 8) + column / 8;
    if constexpr (QUANTIZE == kByGroup) {
      const Floats part = result.widened(TYPE);
      const quant::RowScale scale = group_scale(part);
      if (token >= p.tokens) return;
      store_in_group(p.out, p.scales, token, row_vectors, place, scale.encode(part.values), scale.value);
    } else if (token < p.tokens) {
      static_cast<Vector*>(p.out)[token * row_vectors + place] = result;
    }
  });
}
