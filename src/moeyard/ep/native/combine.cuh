// Combine: put the experts' output where its home can read it, say so, wait for the peers, and sum.
//
// A gather leaves the rows in this rank's arena, and a scatter writes them to their home's. Either way a
// token is then the sum of up to kTerms rows whose addresses are in a table, added in a fixed order.
#include "platform.cuh"

#include "copy.cuh"
#include "handover.cuh"
#include "protocol.cuh"
#include "vectors.cuh"

struct CombineParams {
  u8* peers[32];
  u8* status;
  u64 timeout_ns;
  u64 patience_ns;
  int rank;
  int blocks;
  const u8* y;  // null if the rows are already in place
  const int* own_ids;
  const float* own_weights;
  u8* out;
  float* out_weights;
  i64 y_stride;
  int tokens;
  int returns_weights;
  int sends;
  int receives;
};

using CombineLink = Link<CombineParams>;

constexpr int kWireBytes = HIDDEN * kElementBytes<WIRE_TYPE>;
constexpr int kOutBytes = HIDDEN * kElementBytes<OUT_TYPE>;
constexpr int kVectors = kWireBytes / 16;  // in a row on the wire
constexpr int kElements = 16 / kElementBytes<WIRE_TYPE>;
constexpr int kWidening = kOutBytes / kWireBytes;
constexpr int kTile = 64;        // tokens whose terms are looked up at a time
constexpr int kTermsAtOnce = 8;  // loads that a thread has on their way for each of its vectors

// Casts one piece of a row of `y` for the wire.
DEVICE void narrow_piece(const u8* y, u8* target, int piece) {
  constexpr int kPerPiece = kPiece / 16 / kWidening;
  const int end = smaller((piece + 1) * kPerPiece, kVectors);
#pragma unroll 2
  for (int vector = piece * kPerPiece + lane_id(); vector < end; vector += kWave) {
    float values[kElements];
#pragma unroll
    for (int part = 0; part < kWidening; ++part) {
      unpack<OUT_TYPE>(load_vector(y + 16 * (vector * kWidening + part)),
                       values + part * kElements / kWidening);
    }
    store_vector(target + 16 * vector, pack<WIRE_TYPE>(values));
  }
}

DEVICE void stage_rows(const CombineParams& p, const CombineLink& link) {
  constexpr int kPieces = ceil_div(kOutBytes, kPiece);
  Copier copier;
  const int used = EXPANDS ? link.own<int>(AT_OFFSETS)[LOCAL_EXPERTS] : *link.own<int>(AT_COUNT);
  const Share share(larger(used, 0), kPieces, block_id(), p.blocks);
  for (i64 item = share.begin + wave_id(); item < share.end; item += kWaves) {
    const int ordinal = item / kPieces, piece = item % kPieces;
    const i64 row = EXPANDS && !SORTED ? link.own<int>(AT_USED_ROWS)[ordinal] : ordinal;
    const auto target = [&](int, bool) {
      if (!SCATTERS) return link.own<u8>(AT_RETURNED + row * kWireBytes);
      const int home = link.own<int>(AT_HOMES)[row];
      const i64 term = home % (MAX_TOKENS * kTerms);
      return link.on<u8>(home / (MAX_TOKENS * kTerms), AT_RETURNED + term * kWireBytes);
    };
    if (kWidening > 1) {
      narrow_piece(p.y + row * p.y_stride, target(0, false), piece);
    } else {
      copy_row_piece<1>(copier, p.y + row * p.y_stride, kWireBytes, nullptr, 0, piece, target);
    }
  }
  copier.finish();
}

// Weights are written home even by a gather: the next dispatch may overwrite them before a peer reads.
DEVICE void send_weights(const CombineParams& p, const CombineLink& link) {
  const int entries = *link.own<int>(AT_COUNT) * TOP_K;
  for (int entry = block_id() * THREADS + thread_id(); entry < entries; entry += p.blocks * THREADS) {
    const int origin = link.own<int>(AT_ORIGINS)[entry / TOP_K];
    float* returned = link.on<float>(origin / MAX_TOKENS, AT_RETURNED_WEIGHTS);
    returned[(origin % MAX_TOKENS * WORLD + p.rank) * TOP_K + entry % TOP_K] =
        link.own<float>(AT_WEIGHTS)[entry];
  }
}

DEVICE void sum_weights(const CombineParams& p, const CombineLink& link, int share) {
  for (int entry = share * THREADS + thread_id(); entry < p.tokens * TOP_K; entry += p.blocks * THREADS) {
    const int token = entry / TOP_K;
    u32 ranks = 0;
    for (int k = 0; k < TOP_K; ++k) {
      const int id = p.own_ids[token * TOP_K + k];
      if (id >= 0) ranks |= 1u << id / LOCAL_EXPERTS;
    }
    const float* returned = link.own<float>(AT_RETURNED_WEIGHTS) + token * WORLD * TOP_K + entry % TOP_K;
    float sum = 0;
    for (int rank = 0; rank < WORLD; ++rank) sum += ranks >> rank & 1 ? returned[rank * TOP_K] : 0;
    p.out_weights[entry] = sum;
  }
}

// Where the row of a term lies, or null if its token has no such term.
DEVICE const u8* term_address(const CombineParams& p, const CombineLink& link, int term) {
  const i64 row = link.own<int>(AT_TERM_ROWS)[term];
  const int id = EXPANDS ? p.own_ids[term] : 0;
  if (EXPANDS ? id < 0 : row < 0) return nullptr;
  if (SCATTERS) return link.own<u8>(AT_RETURNED + static_cast<i64>(term) * kWireBytes);
  return link.on<u8>(EXPANDS ? id / LOCAL_EXPERTS : term % WORLD, AT_RETURNED + row * kWireBytes);
}

// Sums the vectors `first`, `first + THREADS`, ... below `end` of a tile, with all their loads made first.
DEVICE void sum_vectors(const u8* const* addresses, const float* weights, u32 first, u32 end, u8* out) {
  float sums[UNROLL][kElements] = {};
#pragma unroll
  for (int first_term = 0; first_term < kTerms; first_term += kTermsAtOnce) {
    Vector held[UNROLL][kTermsAtOnce] = {};
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const u32 vector = first + u * THREADS, token = smaller(vector, end - 1) / kVectors;
#pragma unroll
      for (int j = 0; j < smaller(kTermsAtOnce, kTerms - first_term); ++j) {
        const u8* row = addresses[token * kTerms + first_term + j];
        if (row && vector < end) held[u][j] = load_vector(row + 16 * (vector % kVectors));
      }
    }
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const u32 token = smaller(first + u * THREADS, end - 1) / kVectors;
#pragma unroll
      for (int j = 0; j < smaller(kTermsAtOnce, kTerms - first_term); ++j) {
        float values[kElements];
        unpack<WIRE_TYPE>(held[u][j], values);
#pragma unroll
        for (int e = 0; e < kElements; ++e) {
          sums[u][e] +=
              EXPANDS ? unfused_product(values[e], weights[token * kTerms + first_term + j]) : values[e];
        }
      }
    }
  }
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    const u32 vector = first + u * THREADS;
#pragma unroll
    for (int part = 0; part < kWidening; ++part) {
      const Vector packed = pack<OUT_TYPE>(sums[u] + part * kElements / kWidening);
      if (vector < end) store_vector(out + 16 * (vector * kWidening + part), packed);
    }
  }
}

// The terms of a tile of tokens.
struct Terms {
  const u8* addresses[kTile * kTerms];
  float weights[EXPANDS ? kTile * kTerms : 1];
};

DEVICE void look_up(const CombineParams& p, const CombineLink& link, int first, int end, Terms& terms) {
  for (int i = thread_id(); i < smaller(kTile, end - first) * kTerms; i += THREADS) {
    terms.addresses[i] = term_address(p, link, first * kTerms + i);
    if (EXPANDS) terms.weights[i] = p.own_weights[first * kTerms + i];
  }
}

// If `has_terms`, those of the share's first tile have been looked up.
DEVICE void sum_share(const CombineParams& p, const CombineLink& link, const Share& share, Terms& terms,
                      bool has_terms) {
  const int begin = share.first_row(), end = share.end_row();
  for (int first = begin; first < end; first += kTile) {
    if (!has_terms || first != begin) {
      sync_block();  // the last tile's terms are no longer needed
      look_up(p, link, first, end, terms);
      sync_block();  // this tile's are known
    }
    const int last = share.end_from(first, kTile);
    for (int vector = share.begin_from(first) + thread_id(); vector < last; vector += UNROLL * THREADS) {
      sum_vectors(terms.addresses, terms.weights, vector, last, p.out + static_cast<i64>(first) * kOutBytes);
    }
  }
}

// After a failure the results are NaN.
DEVICE void receive_share(const CombineParams& p, const CombineLink& link, bool is_sound, int index,
                          const Share& share, Terms& terms, bool has_terms) {
  if (is_sound) {
    if (index == 0 && thread_id() == 0) link.own<State>(AT_STATE)->uncombined = 0;
    sum_share(p, link, share, terms, has_terms);
    if (p.returns_weights) sum_weights(p, link, index);
  } else {
    fill_ones(p.out, share.begin * 4 * kWidening, share.end * 4 * kWidening);
    if (p.returns_weights) fill_ones(p.out_weights, 0, p.tokens * TOP_K, index, p.blocks);
  }
}

DEVICE void receive(const CombineParams& p, const CombineLink& link, Handover<CombineParams>& handover,
                    u64 epoch) {
  __shared__ Terms terms;
  const auto share_at = [&](int index) { return Share(p.tokens, kVectors, index, p.blocks, kWave); };
  const Share own = share_at(block_id());

  // Where this rank placed the rows itself, it can look them up before they are ready.
  if (!EXPANDS) look_up(p, link, own.first_row(), own.end_row(), terms);
  const bool is_sound = link.wait_for_all(AT_READY_SIGNALS, epoch, p.returns_weights, handover);

  // This block's share, and any that others have handed over.
  if (handover.keeps_share()) receive_share(p, link, is_sound, block_id(), own, terms, !EXPANDS);
  handover.for_adopted_shares(
      [&](int index) { receive_share(p, link, is_sound, index, share_at(index), terms, false); });
}

KERNEL combine(const GRID_CONSTANT CombineParams p) {
  const CombineLink link(p);
  Handover<CombineParams> handover(p, link, p.receives);
  if (p.sends && p.y) stage_rows(p, link);
  if (p.sends && p.returns_weights) send_weights(p, link);
  link.sync_with_state();
  const u64 epoch = link.state_at_launch().combine_epoch + p.sends;
  if (p.sends) {
    const auto advance = [&](State& state) { state.combine_epoch = epoch; };
    const Written written = p.returns_weights || (p.y && SCATTERS) ? kAtPeers : p.y ? kInOwnArena : kNowhere;
    link.finish_send(AT_READY_SIGNALS, epoch, p.returns_weights, 1, written, advance);
  }
  if (p.receives) receive(p, link, handover, epoch);
}
