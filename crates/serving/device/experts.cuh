// The one kernel of all steps. It mirrors the types in src/experts/gpu.rs, which documents the fields.

enum class Step : u32 {
  None,
  SendTokens,
  SortRows,
  GatherRows,
  SortAndGatherRows,
  SendResults,
  PlaceResults,
  SumResults
};

struct Arguments {
  Exchange outgoing, incoming;
  u64 format;
  Step send, receive;
  bool meets;

  TUTTI_INLINE bool sorts() const { return receive == Step::SortRows || receive == Step::SortAndGatherRows; }
  TUTTI_INLINE bool gathers() const { return receive == Step::GatherRows || receive == Step::SortAndGatherRows; }
};

constexpr u32 RESIDENT_BLOCKS = 2;

TUTTI_INLINE void run_after_failure(const Arguments& arguments, u32 block, u32) {
  if (arguments.gathers()) clear_routing(arguments.incoming, block);
}

template <class Caller>
TUTTI_INLINE void run(Caller caller, const Arguments& arguments, u32 block, u32 blocks) {
  const auto& [outgoing, incoming, format, send, receive, meets] = arguments;
  const Layout& layout = incoming.layout;
  const u32 turn = send == Step::None ? layout.sent_turn() : layout.received_turn() + 1;
  // The last thread has the least other work.
  const bool counts_turns = block == 0 && threadIdx.x == THREADS - 1;

  if (counts_turns && send == Step::None && layout.received_turn() == turn) report_error(caller, NOT_SENT);
  if (counts_turns && send != Step::None) {
    if (layout.sent_turn() != turn - 1) report_error(caller, SENT_TWICE);
    layout.sent_turn() = turn;
  }
  if (send == Step::SendTokens) send_tokens(caller, outgoing, turn, block, blocks);
  if (send == Step::SendResults) send_results(caller, outgoing, turn, block, blocks);

  if (meets && !meet(caller, layout, turn, format, block, blocks)) return run_after_failure(arguments, block, blocks);

  if (counts_turns && (arguments.gathers() || receive == Step::SumResults)) layout.received_turn() = turn;
  u32 rows = receive == Step::GatherRows ? incoming.rows() : 0;
  if (arguments.sorts()) rows = sort_rows(caller, incoming, turn, block, blocks);
  if (rows == NONE) return run_after_failure(arguments, block, blocks);
  if (arguments.gathers()) gather_rows(incoming, turn, rows, block, blocks);
  if (receive == Step::PlaceResults) place_results(incoming, turn, block, blocks);
  if (receive == Step::SumResults) sum_results(caller, incoming, turn, block, blocks);
}
