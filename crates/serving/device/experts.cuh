// The one kernel of all steps. It mirrors the types in src/experts/gpu.rs.

enum class Step : u32 { SendTokens, SortRows, GatherRows, SendResults, PlaceResults, SumResults };

struct Arguments {
  Exchange exchange;
  Step step;
};

constexpr u32 RESIDENT_BLOCKS = 2;

TUTTI_INLINE void run_after_failure(const Arguments& arguments, u32 block, u32 blocks) {
  if (arguments.step == Step::GatherRows) clear_routing(arguments.exchange, block, blocks);
}

template <class Caller>
TUTTI_INLINE void run_step(Caller caller, const Arguments& arguments, u32 block, u32 blocks) {
  const Exchange& exchange = arguments.exchange;
  switch (arguments.step) {
    case Step::SendTokens: return send_tokens(caller, exchange, block, blocks);
    case Step::SortRows: return sort_rows(caller, exchange, block);
    case Step::GatherRows: return gather_rows(exchange, block, blocks);
    case Step::SendResults: return send_results(caller, exchange, block, blocks);
    case Step::PlaceResults: return place_results(exchange, block, blocks);
    case Step::SumResults: return sum_results(caller, exchange, block);
  }
}

template <class Caller>
TUTTI_INLINE void count_turn(Caller caller, const Layout& layout, Step step) {
  const u32 sent = layout.sent_turn(), received = layout.received_turn();
  if (step == Step::SendTokens || step == Step::SendResults) {
    layout.sent_turn() = received + 1;
    if (sent != received) report_error(caller, SENT_TWICE);
  } else if (step == Step::GatherRows || step == Step::SumResults) {
    layout.received_turn() = sent;
    if (sent == received) report_error(caller, NOT_SENT);
  }
}

template <class Caller>
TUTTI_INLINE void run(Caller caller, const Arguments& arguments, u32 block, u32 blocks) {
  // The last thread has the least other work.
  if (block == 0 && threadIdx.x == THREADS - 1) count_turn(caller, arguments.exchange.layout, arguments.step);
  run_step(caller, arguments, block, blocks);
}
