// A barrier among all blocks of all ranks, after which each inbox has its records.
//
// A rank has FLAGS flags in each half of every inbox. Its blocks share those out, so ranks need not have as many
// blocks as each other. A flag names the call's format, so that a mismatch ends the wait before any record is read.

// Returns false if the communicator has failed. Mistakes that a rank found while sending have failed it by then.
template <class Caller>
TUTTI_INLINE bool meet(Caller caller, const Layout& layout, u32 turn, u64 format, u32 block, u32 blocks) {
  auto flag = [&](u32 rank, u32 index) { return layout.in_half(rank, layout.flags_at, turn) + index * sizeof(Packet); };
  finish_stores();
  Threads::sync();
  for_each_index(layout.ranks * FLAGS, [&](u32 index) {
    if (index % FLAGS % blocks != block) return;
    release(caller.comm.reach);
    send(flag(index / FLAGS, layout.rank * FLAGS + index % FLAGS), Packet::of(format, turn));
  });
  bool is_well = true;
  for_each_index(layout.ranks * FLAGS, [&](u32 index) {
    is_well = is_well && wait_until(caller, [&] {
                const Packet packet = peek(flag(layout.rank, index));
                return packet.is_of(turn) && packet.data() == format ? NOBODY : int(index / FLAGS);
              });
    acquire(caller.comm.reach);
    is_well &= !has_failed(caller);
  });
  if (!Threads::all(is_well)) {
    if (threadIdx.x == 0) give_up(caller);
    return false;
  }
  // The peers' blocks have been resident by now, so the next kernel cannot take their place.
  admit_next_kernel();
  return true;
}
