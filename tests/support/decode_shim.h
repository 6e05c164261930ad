// Stands in for decode.cuh on a CPU. The real schedule divides the work and says where results go, and one
// thread does the pipeline's arithmetic, for bf16.
#include "schedule.cuh"

constexpr int kWidth = kLatent + kRope;

void read_row(float (&row)[kWidth], const u8* latent, const u8* rope) {
  for (int i = 0; i < kWidth; ++i) {
    const u8* element = i < kLatent ? latent + 2 * i : rope + 2 * (i - kLatent);
    row[i] = half_to_float(*reinterpret_cast<const u16*>(element), kBf16);
  }
}

void read_key(float (&key)[kWidth], const Params& p, const Segment& segment, int position) {
  const i64 entry = segment.request * p.table_stride + segment.table_start + position / kPageSize;
  const i64 page = load_index(p.table, p.table_is_int64, entry), row = position % kPageSize;
  read_row(key, p.kv_latent + page * p.kv_latent_strides[0] + row * p.kv_latent_strides[1],
           p.kv_rope + page * p.kv_rope_strides[0] + row * p.kv_rope_strides[1]);
}

void attend(const Params& p, const Segment& segment, int row) {
  const QueryRow place(p, first_row() + row);
  float query[kWidth], key[kWidth], sums[kLatent] = {}, reference = kLowest, total = 0;
  read_row(query, p.q_latent + place.offset(segment.first_token, p.q_latent_strides),
           p.q_rope + place.offset(segment.first_token, p.q_rope_strides));
  for (int tile = segment.first_tile; tile < segment.first_tile + segment.tiles; ++tile) {
    const bool masked = segment.needs_mask(p, tile);
    // In the query-major scorer, too, a masked tile's bits differ.
    const float scale = segment.logit_scale(p) * (QUERY_MAJOR && masked ? 1 + 0x1p-16f : 1);
    for (int position = segment.tile_start(tile); position < segment.tile_start(tile) + kTile; ++position) {
      if (masked && (position < tile * kTile || position >= segment.keys_seen(p, place.query))) continue;
      read_key(key, p, segment, position);
      float logit = 0;
      for (int i = 0; i < kWidth; ++i) logit += query[i] * key[i];
      const float raised = fmaxf(reference, logit * scale), rescale = exp2f(reference - raised);
      const float weight = exp2f(logit * scale - raised);
      for (int i = 0; i < kLatent; ++i) sums[i] = sums[i] * rescale + weight * key[i];
      total = total * rescale + weight, reference = raised;
    }
  }
  segment.store_lse(p, row, reference + log2f(total));
  const float factor = inverse_or_zero(total) * segment.value_scale(p);
  u32* pairs = reinterpret_cast<u32*>(segment.result_row(p, row));
  for (int i = 0; i < kLatent / 2; ++i)
    pairs[i] =
        round_pair(p.out_is_fp16 || !segment.is_whole(), sums[2 * i] * factor, sums[2 * i + 1] * factor);
  for (int group = 0; !segment.is_whole() && group < kValueGroups; ++group)
    segment.store_partial_scale(p, row, group, 1);
}

extern "C" void mla_decode(const Params p) {
  static Scan scan;
  if (!find_share(p, own_units(p), scan) || threadIdx.x > 0) return;
  for (Segment segment; (segment = take_segment(p, scan.share, blockIdx.x == 0)).tiles;) {
    for (int row = 0; row < min(kRows, segment.live_rows(p)); ++row) attend(p, segment, row);
  }
}
