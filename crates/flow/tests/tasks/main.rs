//! Runs each scenario on the host, and on a GPU. Without a usable one, those are ignored, unless SUITE_REQUIRE_GPU is set.

mod collectives;
mod control;
mod failures;
mod kit;
mod launches;
mod loops;
mod memory;
mod ordering;
mod outside;
mod places;
mod programs;
mod random;
mod random_tiles;
mod relaxed;
mod tiles;

use libtest_mimic::{Arguments, Trial};
use tutti_flow::Place;

type Scenario = fn(Place) -> tutti_flow::Result<()>;

macro_rules! named {
    ($($module:ident::{$($name:ident),* $(,)?}),* $(,)?) => {
        [$($((concat!(stringify!($module), "::", stringify!($name)), $module::$name as Scenario)),*),*]
    };
}

fn main() -> std::process::ExitCode {
    let anywhere = named![
        random::{eager_programs_equal_their_serial_runs, recorded_programs_equal_their_serial_runs},
        random_tiles::{eager_programs_equal_their_serial_runs, recorded_programs_equal_their_serial_runs},
        tiles::{a_box_leaves_the_rest_alone, bad_ones_are_refused, a_failure_spoils_only_its_own, together_they_replace_a_spoiled_whole, a_collective_gets_one_end_to_end},
        control::{loops_and_branches_nest_and_replay, bad_ones_are_refused, a_failure_ends_a_loop},
        outside::{frozen_data_is_lent_to_the_host, a_trace_has_a_track_for_each_place},
        programs::{axpy_with_temporary_data, fibonacci, dot_product, monte_carlo, mandelbrot, heat, wave, square_root, page_rank, conjugate_gradient, tiled_product, word_count, triangle_count, logic_gates},
        ordering::{tokens_order_tasks, a_recording_runs_only_when_replayed, the_picture_has_names_and_edges},
        relaxed::{floats_are_merged_in_the_documented_order, built_in_operators_have_the_references_bits},
        loops::{every_index_is_visited_once, they_reduce_to_a_number_and_to_a_histogram},
        failures::{bad_tasks_are_refused_by_name, a_failure_stops_only_its_dependants, a_failed_recording_changes_nothing, a_panic_in_a_drop_is_a_failure_too},
        memory::{a_million_tasks_take_no_more_than_a_few, recordings_reuse_it, a_recording_keeps_its_bodies_until_it_is_done},
        collectives::{they_join_the_flow_of_data, a_stopped_one_frees_its_peers, a_mismatch_surfaces_and_writes_nothing_back, one_context_refuses_two_ranks_at_one_place},
    ];
    let on_the_host = named![
        ordering::{independent_tasks_overlap, a_task_may_run_a_context},
        control::{loops_on_the_host_overlap},
        tiles::{they_overlap, a_replay_leaves_what_is_outside_its_box, an_index_needs_all_dimensions},
        failures::{the_error_names_the_memory_that_is_half_changed},
        loops::{parts_follow_the_order_of_the_indices},
        failures::{a_panicking_submitter_still_waits, a_failure_in_a_replay_stops_its_dependants},
        collectives::{they_overlap_with_work_on_a_pool_of_one},
    ];
    let on_a_gpu = named![
        ordering::{independent_tasks_take_different_streams, a_task_that_waits_for_the_host_holds_up_no_other, threads_record_and_run_at_once},
        control::{on_one_gpu_a_loop_is_one_graph},
        launches::{a_kernel_takes_a_grid_shared_memory_and_structs, a_sum_by_levels, a_histogram_in_shared_memory, a_scan_with_barriers_for_all, a_task_calls_its_team},
        outside::{gpu_memory_is_borrowed_and_frozen},
        places::{only_halos_move, the_least_recent_is_evicted, a_full_gpu_evicts, tasks_follow_their_data_among_own_gpus, the_choice_changes_no_bit_among_own_gpus},
        collectives::{one_context_makes_them_among_its_own_gpus, dropping_a_recording_does_not_wait_for_them, dropping_recordings_between_them_leaks_no_graph},
        memory::{copies_are_made_only_where_needed, it_is_pooled_and_running_out_is_an_error, data_moves_straight_between_own_gpus},
    ];

    // SAFETY: there is no other thread yet. Ranks' streams must not share a hardware queue.
    unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    let gpus = tutti::gpus();
    if let Err(why) = &gpus {
        eprintln!("the GPU tests cannot run: {why}");
        if std::env::var_os("SUITE_REQUIRE_GPU").is_some() {
            return std::process::ExitCode::FAILURE;
        }
    }
    let trial = |side: &str, place, (name, scenario): &(&str, Scenario)| {
        let scenario = *scenario;
        Trial::test(format!("{side}::{name}"), move || Ok(scenario(place)?)).with_ignored_flag(
            place != Place::Host
                && gpus.as_ref().map_or(0, Vec::len) < 1 + usize::from(name.ends_with("own_gpus")),
        )
    };
    let host = anywhere.iter().chain(&on_the_host).map(|test| trial("host", Place::Host, test));
    let gpu = anywhere.iter().chain(&on_a_gpu).map(|test| trial("gpu", Place::Gpu(0), test));
    // One of them counts the process's memory.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, host.chain(gpu).collect()).exit_code()
}
