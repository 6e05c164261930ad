// Dispatch: count, exchange the counts, and write each row straight to its final place on its ranks.
//
// A rank's rows follow those of the lower ranks, so a send needs only their counts. That is why ranks on
// one stream can send in turn. Blocks never wait for each other: each counts for itself the tokens that
// come before its share.
#include "platform.cuh"

#include "copy.cuh"
#include "handover.cuh"
#include "protocol.cuh"
#include "quantize_row.cuh"

struct DispatchParams {
  u8* peers[32];
  u8* status;
  u64 timeout_ns;
  u64 patience_ns;
  int rank;
  int blocks;
  const u8* x;
  const u8* x_scales;
  const void* ids;
  const float* weights;
  const int* placement;  // its table, or null if the ids are slots already
  int* own_ids;
  float* own_weights;
  i64 x_stride;
  i64 x_scales_stride;
  int tokens;
  int data_bytes;   // of a row on the wire
  int scale_bytes;  // likewise
  int kind;
  int ids_are_int64;
  int quantizes;
  int sends;
  int receives;
};

using DispatchLink = Link<DispatchParams>;

constexpr int kSlots = WORLD * LOCAL_EXPERTS;
constexpr int kTile = 32;  // tokens routed at a time, one in each lane of the last wave

// A token's ids or weights, moved as widely as their size allows.
template <class T>
struct alignas(TOP_K % 4 == 0 ? 16 : 4) Choices {
  T of[TOP_K];
};

struct Route {
  Choices<int> ids;  // slots, and -1 where skipped
  u32 ranks = 0;
  bool has_bad_id = false;
};

// Where an expert's slots are listed. A placement's table has one for each expert, and then the list.
struct alignas(8) Span {
  u32 first;
  u32 copies;
};

// Turns a token's experts into slots, as `slots_of` in placement.py does. No load sits behind a branch, so
// those of all the choices are on their way together.
DEVICE void pick_slots(const DispatchParams& p, int token, Choices<int>& ids) {
  const u64 phase = static_cast<u32>(token + p.rank) * static_cast<u32>(GOLDEN_STEP);
#pragma unroll
  for (int k = 0; k < TOP_K; ++k) {
    const Span span = reinterpret_cast<const Span*>(p.placement)[larger(ids.of[k], 0)];
    const int slot = p.placement[2 * EXPERTS + span.first + (phase * span.copies >> 32)];
    ids.of[k] = ids.of[k] < 0 ? -1 : slot;
  }
}

DEVICE Route read_route(const DispatchParams& p, int token, bool exists) {
  i64 given[TOP_K];
#pragma unroll
  for (int k = 0; k < TOP_K; ++k) {
    given[k] = exists ? load_index(p.ids, p.ids_are_int64, static_cast<i64>(token) * TOP_K + k) : -1;
  }
  Route route;
#pragma unroll
  for (int k = 0; k < TOP_K; ++k) {
    const bool is_valid = static_cast<u64>(given[k]) < (p.placement ? EXPERTS : kSlots);
    route.ids.of[k] = is_valid ? given[k] : -1;
    route.has_bad_id |= !is_valid && given[k] != -1;
  }
  if (p.placement) pick_slots(p, token, route.ids);
#pragma unroll
  for (int k = 0; k < TOP_K; ++k) {
    if (route.ids.of[k] >= 0) route.ranks |= 1u << static_cast<u32>(route.ids.of[k]) / LOCAL_EXPERTS;
  }
  return route;
}

// Adds to `counts[r]` the number of tokens before `end` that go to rank r.
DEVICE void count_tokens(const DispatchParams& p, int end, int* counts) {
  int mine = 0;
  for (int first = wave_id() * kWave; first < end; first += THREADS) {
    const u32 ranks = read_route(p, first + lane_id(), first + lane_id() < end).ranks;
#pragma unroll
    for (int rank = 0; rank < WORLD; ++rank) {
      const int count = count_bits(wave_votes(ranks >> rank & 1));
      if (lane_id() == rank) mine += count;
    }
  }
  if (mine) atomic_add(&counts[lane_id()], mine);
}

// Keeps the token's routing for combine, and sends it with the token. `rows[r]` is its row on rank r.
DEVICE void send_routing(const DispatchParams& p, const DispatchLink& link, int token, const Route& route,
                         const int* rows) {
  Choices<float> given, weights;
  Choices<int> ids;
#pragma unroll
  for (int k = 0; k < TOP_K; ++k) given.of[k] = p.weights[static_cast<i64>(token) * TOP_K + k];
#pragma unroll
  for (int k = 0; k < TOP_K; ++k) {
    bool is_first = route.ids.of[k] >= 0;
    float sum = 0;
#pragma unroll
    for (int other = 0; other < TOP_K; ++other) {
      const bool is_same = route.ids.of[other] == route.ids.of[k];
      if (other < k) is_first &= !is_same;
      if (other >= k && is_same) sum += given.of[other];
    }
    ids.of[k] = is_first ? route.ids.of[k] : -1;
    weights.of[k] = is_first ? sum : 0;
  }
  reinterpret_cast<Choices<int>*>(p.own_ids)[token] = ids;
  reinterpret_cast<Choices<float>*>(p.own_weights)[token] = weights;
  if (route.has_bad_id) store_relaxed(&link.status()->bad_id, 1);

  const int origin = p.rank * MAX_TOKENS + token;
  for (int rank = 0; rank < WORLD; ++rank) {
    const int row = rows[rank];
    if (!EXPANDS) link.own<int>(AT_TERM_ROWS)[token * WORLD + rank] = row;
    if (row < 0) continue;
    link.on<Choices<int>>(rank, AT_IDS)[row] = ids;
    link.on<Choices<float>>(rank, AT_WEIGHTS)[row] = weights;
    link.on<int>(rank, AT_ORIGINS)[row] = origin;
    if (SCATTERS && !EXPANDS) link.on<int>(rank, AT_HOMES)[row] = origin * WORLD + rank;
  }
}

// The route of this lane's token in the share's tile that begins at `first`. Only the last wave has any.
DEVICE Route route_in_tile(const DispatchParams& p, const Share& share, int first) {
  if (wave_id() != kWaves - 1) return {};
  return read_route(p, first + lane_id(), lane_id() < kTile && first + lane_id() < share.end_row());
}

// On rank r the share's rows follow `lower[r]` of the lower ranks, and `earlier[r]` of the earlier shares.
// `route` is that in the first tile.
DEVICE void send_share(const DispatchParams& p, const DispatchLink& link, Copier& copier, const Share& share,
                       Route route, const int* lower, const int* earlier) {
  __shared__ int tile_rows[kTile][WORLD];
  const bool is_router = wave_id() == kWaves - 1;
  const int lane = lane_id(), end = share.end_row();
  int cursors[WORLD];
#pragma unroll
  for (int rank = 0; rank < WORLD; ++rank) cursors[rank] = lower[rank] + earlier[rank];

  for (int first = share.first_row(); first < end; first += kTile) {
    if (is_router) {
#pragma unroll
      for (int rank = 0; rank < WORLD; ++rank) {
        const bool goes = route.ranks >> rank & 1;
        const u64 going = wave_votes(goes);
        const int row = cursors[rank] + count_bits(going & ((1ull << lane) - 1));
        if (lane < kTile) tile_rows[lane][rank] = goes ? row : -1;
        cursors[rank] += count_bits(going);
      }
    }
    sync_block();  // the tile's rows are known
    if (is_router && lane < kTile && share.owns(first + lane)) {
      send_routing(p, link, first + lane, route, tile_rows[lane]);
    }

    for (int item = share.begin_from(first) + wave_id(); item < share.end_from(first, kTile);
         item += kWaves) {
      const int token = item / share.width, piece = item % share.width;
      const u8* x = p.x + (first + token) * p.x_stride;
      const auto place = [&](int rank, bool is_scales) {
        const i64 row = tile_rows[token][rank];
        const i64 offset = is_scales ? AT_SCALES + row * p.scale_bytes : AT_DATA + row * p.data_bytes;
        return row < 0 ? nullptr : link.on<u8>(rank, offset);
      };
      if (kCanQuantize && p.quantizes) {
        quantize_row_piece<WORLD>(x, piece, place);
      } else {
        const u8* scales = p.x_scales + (first + token) * p.x_scales_stride;
        copy_row_piece<WORLD>(copier, x, p.data_bytes, scales, p.scale_bytes, piece, place);
      }
    }
    if (first + kTile < end) {
      route = route_in_tile(p, share, first + kTile);
      sync_block();  // the next tile overwrites these rows
    }
  }
}

// Counts are kept by the epoch's parity, since a peer may be one dispatch ahead.
DEVICE u64* count_signals(const DispatchLink& link, int rank, u64 epoch) {
  return link.on<u64>(rank, AT_COUNT_SIGNALS) + epoch % 2 * WORLD * WORLD;
}

// Brings what the send reads first into the cache, while the link's state and the counts travel.
DEVICE void prefetch_inputs(const DispatchParams& p, const Share& share, int source_bytes) {
  const i64 item = share.begin + wave_id();
  const int byte = item % share.width * kPiece + lane_id() * (kPiece / kWave);
  if (item < share.end && byte < source_bytes) prefetch(p.x + item / share.width * p.x_stride + byte);
  if (thread_id() < p.tokens) {
    prefetch(static_cast<const int*>(p.ids) + (thread_id() * TOP_K << p.ids_are_int64));
    prefetch(p.weights + thread_id() * TOP_K);
  }
  const int word = 8 * thread_id();  // one in each 32 bytes
  if (p.placement && word < 2 * EXPERTS + kSlots) prefetch(p.placement + word);
}

DEVICE void tell_counts(const DispatchParams& p, const DispatchLink& link, u64 epoch, const int* counts) {
  sync_block();  // the counts are whole
  for (int index = thread_id(); index < WORLD * WORLD; index += THREADS) {
    const int peer = index / WORLD, rank = index % WORLD;
    link.signal(count_signals(link, peer, epoch) + p.rank * WORLD + rank, epoch, counts[rank]);
  }
}

// Marks the rows from `count` on as unused.
DEVICE void pad(const DispatchLink& link, int count, int block, int blocks) {
  fill_ones(link.own<int>(AT_IDS), count * TOP_K, kCapacity * TOP_K, block, blocks);
  if (SCATTERS && !EXPANDS) fill_ones(link.own<int>(AT_HOMES), count, kCapacity, block, blocks);
}

KERNEL dispatch(const GRID_CONSTANT DispatchParams p) {
  __shared__ int sent[WORLD], lower[WORLD], earlier[WORLD], received;
  const DispatchLink link(p);
  Handover<DispatchParams> handover(p, link, true);
  const int source_bytes = p.quantizes ? HIDDEN * kElementBytes<X_TYPE> : p.data_bytes;
  const auto share_at = [&](int index) {
    return Share(p.tokens, ceil_div(source_bytes, kPiece), index, p.blocks);
  };
  const Share own = share_at(block_id());
  if (p.sends) prefetch_inputs(p, own, source_bytes);
  if (thread_id() < WORLD) sent[thread_id()] = lower[thread_id()] = earlier[thread_id()] = 0;
  if (thread_id() == 0) received = 0;
  link.sync_with_state();  // the counts are zero too
  const u64 epoch = link.state_at_launch().dispatch_epoch + p.sends;

  // Count. Block 0 has no tokens before its share, so it counts them all, for the peers.
  const bool tells = p.sends && block_id() == 0;
  if (p.sends) count_tokens(p, tells ? p.tokens : own.first_row(), tells ? sent : earlier);
  if (tells) tell_counts(p, link, epoch, sent);

  // Get ready to send while the counts travel.
  const Route first_route = p.sends ? route_in_tile(p, own, own.first_row()) : Route{};
  Copier copier;

  // Counts are awaited before rows, so a rank that is only held up by a dead one is never blamed.
  // A combine proves that every peer is done with its last rows. Without one, their new counts do.
  const int peers = p.receives || link.state_at_launch().uncombined ? WORLD : p.rank;
  const auto add_count = [&](int i, int count) {
    if (i / WORLD < p.rank) atomic_add(&lower[i % WORLD], count);
    if (i % WORLD == p.rank) atomic_add(&received, count);
  };
  bool is_sound = link.wait(count_signals(link, p.rank, epoch), peers, WORLD, epoch, handover, add_count);
  const bool keeps_share = handover.keeps_share();
  const bool pads = p.receives && is_sound;

  // Send this block's share, and any that others have handed over.
  bool is_receiver = keeps_share && block_id() == 0;
  if (p.sends) {
    int shares = keeps_share;
    if (keeps_share && is_sound) send_share(p, link, copier, own, first_route, lower, earlier);
    handover.for_adopted_shares([&](int index) {
      const Share share = share_at(index);
      if (thread_id() < WORLD) earlier[thread_id()] = 0;
      sync_block();  // the counts are zero
      count_tokens(p, share.first_row(), earlier);
      const Route route = route_in_tile(p, share, share.first_row());
      sync_block();  // the counts are whole
      if (is_sound) send_share(p, link, copier, share, route, lower, earlier);
      if (pads) pad(link, received, index, p.blocks);
      ++shares;
    });
    if (shares == 0) return;
    copier.finish();
    is_receiver = link.finish_send(AT_ARRIVAL_SIGNALS, epoch, p.kind, shares, kAtPeers, [&](State& state) {
      state.dispatch_epoch = epoch;
      state.uncombined = 1;
    });
  } else {
    handover.for_adopted_shares([&](int index) {
      if (pads) pad(link, received, index, p.blocks);
      is_receiver |= index == 0;
    });
  }

  // Receive. This block's own padding has waited until now, so as not to hold up the signal.
  if (pads && keeps_share) pad(link, received, block_id(), p.blocks);
  if (p.receives && is_receiver) {
    is_sound = is_sound && link.wait_for_all(AT_ARRIVAL_SIGNALS, epoch, p.kind, Stays{});
    if (thread_id() == 0) *link.own<int>(AT_COUNT) = is_sound ? received : -1;
    if (!is_sound) {
      pad(link, 0, 0, 1);
      fill_ones(link.own<int>(AT_WEIGHTS), 0, (AT_COUNTS - AT_WEIGHTS) / 4);  // and the rows, which follow
    }
  }
}
