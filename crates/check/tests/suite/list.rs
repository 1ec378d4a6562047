//! Which scenario runs in which set-up, and on how many ranks.

use tutti::Placement;

use crate::algorithms;
use crate::setups::*;
use crate::{
    amd, arguments, drop_in, drop_in_pytorch, failures, gpu_memory, guest, heap, in_kernels, lateness,
    mapping, messages, operators, ordering, recovery, results, separate_gpus, sequences, serving, start_up,
    transfers,
};

pub(crate) fn all() -> Vec<Test> {
    use {Layout::*, Placement::*};
    let cpu_threads = &setup("cpu::threads", Threads, Host, &[]);
    let cpu_processes = &setup("cpu::processes", Processes, Host, &[]);
    let cpu_group = &setup("cpu::group", Group, Fused, &[]);
    let portable = &setup("cpu::portable", Threads, Host, &[("TUTTI_SIMD", "portable")]);
    let threads = &setup("gpu::threads", Threads, SideBySide, &[QUEUES]);
    let processes = &setup("gpu::processes", Processes, Turns, &[]);
    let group = &setup("gpu::group", Group, Fused, &[QUEUES]);
    // With no queues to spare, threads meet on the host.
    let host_barrier = &setup("gpu::meeting", Threads, Fused, &[]);
    // One GPU runs the code for several: with peer access, without it, and with several ranks on each.
    let peer_link = &setup("gpu::peer_link", Threads, OwnGpu, &[QUEUES, PEER_LINK]);
    let host_link = &setup("gpu::host_link", Threads, OwnGpu, &[QUEUES, HOST_LINK]);
    let host_link_processes = &setup("gpu::host_link_processes", Processes, Turns, &[HOST_LINK]);
    let colocated = &setup("gpu::colocated", Threads, OwnGpu, &[PEER_LINK]);
    let ampere = &setup("gpu::ampere", Threads, SideBySide, &[QUEUES, ("TUTTI_GPU_ARCH", "80")]);
    // Hosts of unequal sizes, whose ranks lie in no order; and hosts of two ranks each.
    let mixed = "export TUTTI_HOST_ID=$(echo 0 1 1 2 0 2 2 3 | cut -d ' ' -f $((RANK % 8 + 1)))";
    let pairs = "export TUTTI_HOST_ID=$((RANK / 2))";
    let tcp = &Setup { prelude: mixed, ..setup("cpu::tcp", Processes, Host, &[("TUTTI_NET", "tcp")]) };
    let ucx = &Setup { prelude: mixed, ..setup("cpu::ucx", Processes, Host, &[UCX]) };
    let tcp_pairs = &Setup { name: "cpu::tcp_pairs", prelude: pairs, ..tcp.clone() };

    let mut tests = Vec::new();
    let mut add = |name: &str, scenario: Scenario, setups: &[&Setup], ranks: &[usize]| {
        for (setup, &ranks) in setups.iter().flat_map(|setup| ranks.iter().map(move |ranks| (*setup, ranks)))
        {
            let name = format!("{}::{name}_{ranks}", setup.name);
            tests.push(Test { name, setup: Setup { ranks, ..setup.clone() }, scenario });
        }
    };
    macro_rules! add {
        (in $module:ident::$scenario:ident, $setups:expr, $ranks:expr) => {
            add(
                concat!(stringify!($module), "::", stringify!($scenario)),
                $module::$scenario,
                &$setups,
                &$ranks,
            )
        };
        ($module:ident::$scenario:ident, $setups:expr, $ranks:expr) => {
            add(stringify!($scenario), $module::$scenario, &$setups, &$ranks)
        };
    }

    let usual = [cpu_threads, cpu_processes, cpu_group, threads, processes, group];
    let one_rank_each = [cpu_threads, cpu_processes, threads, processes];
    let small = |setup: &Setup| Setup { arena: 3 << 20, ..setup.clone() };
    add!(results::every_type_and_operator, [cpu_processes, cpu_group, portable, processes, ampere], [3]);
    add!(results::every_type_and_operator, [cpu_threads, threads, group], [2, 3, 7, 11]);
    add!(results::the_matrix, usual, [1, 2, 3, 8]);
    add!(results::the_matrix, [host_barrier, peer_link, host_link, colocated], [3]);
    add!(results::the_matrix, [cpu_threads, threads], [11]);
    add!(results::every_collective_at_length, usual, [2, 5]);
    add!(results::every_collective_at_length, [peer_link], [3]);
    add!(results::every_variant_at_length, usual, [3]);
    add!(results::every_route, usual, [1, 2, 3, 8]);
    add!(results::every_route, [host_barrier, peer_link, host_link, host_link_processes, colocated], [2, 3]);
    add!(
        results::many_ranks,
        [cpu_threads, cpu_processes, cpu_group, group, host_barrier, colocated].map(small).each_ref(),
        [37, 128]
    );
    add!(results::any_alignment, usual, [3]);
    add!(results::nan_wins_and_zeros_are_ordered, [cpu_threads, threads, group], [4]);
    add!(results::narrow_floats_round_once, [cpu_threads, threads, group], [8]);
    add!(results::bits_combine_and_integers_wrap, [cpu_threads, threads, group], [3]);
    add!(results::a_row_has_the_same_bits_anywhere, usual, [4]);
    add!(
        results::counts_have_64_bits,
        [threads, group].map(|setup| Setup { arena: 4100 << 20, ..setup.clone() }).each_ref(),
        [2]
    );

    add!(sequences::many_small_calls, [cpu_processes, threads, processes, host_barrier], [2, 4, 8]);
    add!(
        sequences::mixed_calls_in_flight,
        [cpu_threads, cpu_processes, threads, processes, peer_link, colocated],
        [2, 3]
    );
    add!(sequences::a_barrier_holds_everybody, [cpu_threads, threads, processes, host_barrier], [3]);
    add!(sequences::collectives_in_flight, one_rank_each, [2, 4]);
    add!(sequences::split_communicators_are_independent, one_rank_each, [5]);
    add!(sequences::rounds_wrap, [threads, processes], [3]);
    add!(sequences::two_streams, [threads, processes, host_barrier], [2]);
    add!(sequences::two_graphs_at_once, [threads], [2]);
    add!(sequences::graphs_replay_among_eager_calls, [threads, processes, group, host_barrier], [2]);

    add!(
        failures::unequal_counts,
        [cpu_threads, cpu_processes, cpu_group, threads, processes, group, host_barrier]
            .map(|setup| Setup { arena: 128 << 20, ..setup.clone() })
            .each_ref(),
        [4]
    );
    add!(failures::unlike_calls, [cpu_threads, cpu_processes, cpu_group, threads, processes, group], [4]);
    add!(
        failures::an_absent_rank_is_named,
        [cpu_threads, cpu_processes, threads, processes, host_barrier],
        [3]
    );
    add!(failures::a_graph_outlives_its_communicator, [threads, processes], [2]);
    add!(failures::only_graphs_of_threads_get_a_timeout, [threads, processes], [2]);
    add!(failures::a_replay_outlives_its_communicator, [threads, processes], [2]);
    add!(
        failures::an_abort_waits_for_nothing,
        [cpu_threads, cpu_processes, threads, processes, host_barrier],
        [2]
    );
    add!(failures::a_drop_waits_for_no_other_communicator, [threads, processes], [2]);
    let blocking = &setup("gpu::blocking", Threads, Fused, &[QUEUES, ("CUDA_LAUNCH_BLOCKING", "1")]);
    add!(failures::a_thread_is_held_up_by_cuda, [threads, host_barrier, blocking], [2]);

    let both =
        |change: &dyn Fn(Setup) -> Setup| [cpu_processes, processes].map(|setup| change(setup.clone()));
    let killing = |victim| both(&|setup| Setup { victim: Some(victim), arena: 129 << 20, ..setup });
    add("rank_0_is_killed", recovery::a_killed_rank_is_survived, &killing(0).each_ref(), &[4]);
    add("rank_2_is_killed", recovery::a_killed_rank_is_survived, &killing(2).each_ref(), &[4]);
    add!(recovery::an_exit_is_survived, killing(1).each_ref(), [4]);
    add!(
        recovery::a_communicator_shrinks_and_grows,
        [cpu_threads, threads, processes, host_barrier, colocated],
        [5]
    );
    add!(lateness::a_late_rank_is_named_and_awaited, [cpu_processes, processes], [8]);
    add!(lateness::waiting_ranks_leave_room_for_a_late_one, [threads, processes], [2, 4]);
    add!(lateness::a_graph_leaves_room_between_its_calls, [threads, processes], [2, 4]);
    add!(
        lateness::blame_follows_the_waits,
        [cpu_threads, cpu_processes, threads, processes, host_barrier],
        [4]
    );

    add!(start_up::one_rank_cannot_allocate, [cpu_processes, processes], [4]);
    add!(start_up::ranks_keep_one_plan, both(&|setup| Setup { arena: 65 << 20, ..setup }).each_ref(), [3]);
    let by_uuid = "[ $RANK = 1 ] && gpu=$(nvidia-smi -i 0 --query-gpu=uuid --format=csv,noheader)\n\
                   export CUDA_VISIBLE_DEVICES=${gpu:-0}";
    add!(start_up::a_gpu_is_known_by_its_uuid, [&Setup { prelude: by_uuid, ..processes.clone() }], [2]);
    let hidden = Setup {
        prelude: "[ $RANK != 1 ] || export CUDA_VISIBLE_DEVICES=",
        starts_on_cpu: true,
        ..processes.clone()
    };
    add!(start_up::a_hidden_gpu_fails_all_ranks, [&hidden], [2]);

    for (name, prelude) in [
        ("small_dev_shm", "mount -t tmpfs -o size=64m tmpfs /dev/shm"),
        (
            "full_dev_shm",
            "mount -t tmpfs -o size=64m tmpfs /dev/shm; head -c 64M /dev/zero > /dev/shm/filler",
        ),
        ("read_only_dev_shm", "mount -t tmpfs -o ro tmpfs /dev/shm"),
    ] {
        add(
            name,
            guest::it_needs_no_files,
            &both(&|setup| Setup { prelude, arena: 257 << 20, ..setup }).each_ref(),
            &[8],
        );
    }
    add!(guest::it_needs_no_ptrace, [cpu_processes], [2]);
    add!(guest::communicators_are_small_and_leave_nothing, [cpu_processes, threads, processes], [4]);
    add!(guest::scratch_keeps_within_its_limit, [cpu_processes, threads, processes], [4]);
    add!(sequences::soak, [cpu_processes, threads, processes], [2, 4]);

    add!(
        transfers::a_group_progresses_together,
        [cpu_threads, cpu_processes, threads, processes, host_barrier, peer_link],
        [3]
    );
    add!(
        transfers::hundreds_in_one_group,
        [cpu_threads, cpu_group, threads, processes, group, host_barrier],
        [2]
    );
    add!(
        transfers::small_calls_in_one_group,
        [cpu_threads, threads, processes, group, host_barrier, colocated],
        [3]
    );
    add!(
        transfers::unequal_ends,
        [cpu_threads, cpu_processes, cpu_group, threads, processes, group, host_barrier],
        [3]
    );
    add!(
        transfers::unequal_lists_of_counts,
        [cpu_threads, cpu_processes, cpu_group, threads, processes, group, host_barrier],
        [3]
    );
    add!(
        transfers::an_absent_peer_is_named,
        [cpu_threads, cpu_processes, threads, processes, host_barrier],
        [3]
    );
    add!(
        transfers::routing_changes_between_replays,
        [cpu_threads, cpu_group, threads, processes, group],
        [4]
    );
    add!(transfers::a_nested_scatter_is_read_on_another_stream, [threads, processes, host_barrier], [3]);
    add!(
        operators::types_of_the_users_own,
        [cpu_threads, cpu_processes, cpu_group, threads, processes, group],
        [4]
    );
    add!(operators::types_of_the_users_own, [cpu_threads, threads], [11]);
    add!(transfers::a_groups_small_calls_are_one_kernel, [threads], [3]);
    add!(transfers::only_some_ranks_wait_behind_an_arrival_barrier, [threads], [4, 6]);
    add!(operators::bad_operators_are_refused, [cpu_threads, threads], [2]);
    add!(arguments::memory_is_freed_and_allocated_again, [threads, processes], [2]);
    add!(arguments::bad_buffers_are_refused, [cpu_threads, cpu_group, threads, group], [2]);
    add!(arguments::an_input_is_not_overwritten_in_flight, [threads, processes], [2]);
    add!(arguments::an_input_of_two_threads_fails_both, [threads], [2]);
    add!(arguments::an_output_is_not_read_in_flight, [processes], [2]);
    add!(arguments::cudarc_slices, [threads, processes], [2]);
    add!(drop_in::nccl_makes_every_call, [threads, processes, group, host_barrier], [3]);
    add!(drop_in::nccl_makes_every_call, [group], [1]);
    add!(drop_in::nccl_windows_go_direct, [processes, group], [3]);
    add!(drop_in::nccl_keeps_to_max_ctas, [threads, processes], [2]);
    add!(drop_in::nccl_keeps_to_max_ctas, [group], [1]);
    add!(drop_in::nccl_graphs_outlive_what_they_used, [processes], [2]);
    add!(drop_in::nccl_aborts_in_any_order, [threads, processes], [2]);
    add!(drop_in::nccl_splits_shrinks_and_grows, [processes], [4]);
    add!(drop_in::nccl_is_lenient_only_where_nccl_is, [threads, processes, host_barrier], [2]);
    add!(guest::calls_allocate_nothing, [cpu_threads, cpu_processes, threads, processes], [2]);

    let hosts = |change: &dyn Fn(Setup) -> Setup| [tcp, ucx].map(|setup| change(setup.clone()));
    add!(results::the_matrix, [tcp, ucx], [2, 3, 4, 8]);
    add!(results::the_matrix, [tcp_pairs], [4, 7]);
    add!(results::every_type_and_operator, [tcp], [5]);
    add!(results::every_collective_at_length, [tcp, ucx], [2, 5]);
    let sockets = |name, count| Setup {
        name,
        variables: vec![("TUTTI_NET", "tcp"), ("TUTTI_SOCKETS", count)],
        ..tcp_pairs.clone()
    };
    add!(
        results::every_collective_at_length,
        [&sockets("cpu::one_socket", "1"), &sockets("cpu::seven_sockets", "7")],
        [4]
    );
    add!(results::every_variant_at_length, [tcp, tcp_pairs], [3]);
    add!(
        results::many_ranks,
        [&small(&Setup { prelude: "export TUTTI_HOST_ID=$((RANK % 35))", ..tcp.clone() })],
        [37]
    );
    add!(results::any_alignment, [tcp], [3]);
    add!(results::nan_wins_and_zeros_are_ordered, [tcp_pairs], [4]);
    add!(results::narrow_floats_round_once, [tcp_pairs], [8]);
    add!(operators::types_of_the_users_own, [tcp, tcp_pairs], [4]);
    add!(sequences::mixed_calls_in_flight, [tcp, ucx], [3]);
    add!(sequences::a_barrier_holds_everybody, [tcp], [3]);
    add!(sequences::collectives_in_flight, [tcp, ucx], [4]);
    add!(sequences::split_communicators_are_independent, [tcp, ucx], [5]);
    add!(failures::unequal_counts, hosts(&|setup| Setup { arena: 128 << 20, ..setup }).each_ref(), [4]);
    add!(failures::unlike_calls, [tcp, ucx], [4]);
    add!(failures::an_absent_rank_is_named, [tcp, ucx], [3]);
    add!(failures::an_abort_waits_for_nothing, [tcp, ucx], [2]);
    let killing_far = |victim| hosts(&|setup| Setup { victim: Some(victim), arena: 129 << 20, ..setup });
    add("rank_0_is_killed", recovery::a_killed_rank_is_survived, &killing_far(0).each_ref(), &[4]);
    add("rank_2_is_killed", recovery::a_killed_rank_is_survived, &killing_far(2).each_ref(), &[4]);
    add!(recovery::an_exit_is_survived, killing_far(1).each_ref(), [4]);
    add!(recovery::a_communicator_shrinks_and_grows, [tcp], [5]);
    add!(lateness::a_late_rank_is_named_and_awaited, [tcp, ucx], [8]);
    add!(lateness::blame_follows_the_waits, [tcp], [4]);
    add!(transfers::a_group_progresses_together, [tcp, ucx], [3]);
    add!(transfers::hundreds_in_one_group, [tcp, ucx], [2]);
    add!(transfers::unequal_ends, [tcp, ucx], [3]);
    add!(transfers::unequal_lists_of_counts, [tcp, ucx], [3]);
    add!(transfers::an_absent_peer_is_named, [tcp, ucx], [3]);
    add!(transfers::routing_changes_between_replays, [tcp], [4]);
    add!(in heap::every_collective_on_every_team, [tcp], [5]);
    add!(in heap::puts_come_before_their_signals, [tcp, ucx], [3]);
    add!(in heap::strides_go_either_way, [tcp, ucx], [3]);
    add!(in heap::atomics_count_once, [tcp, ucx], [3]);
    add!(in heap::it_grows_and_uses_places_again, [tcp], [3]);
    add!(in heap::allocations_are_checked, [tcp], [3]);
    add!(in heap::a_wait_names_the_absent_pe, [tcp], [3]);
    add("heap::a_wait_names_the_dead_pe", heap::a_wait_names_the_absent_pe, &[&killing_far(1)[0]], &[3]);

    let on_gpu = |name, setup: &Setup| Setup { name, gpu: true, placement: OwnGpu, ..setup.clone() };
    let (cpu_tcp, cpu_ucx) = (tcp, ucx);
    let (tcp, ucx) = (&on_gpu("gpu::hosts::tcp", tcp), &on_gpu("gpu::hosts::ucx", ucx));
    let pairs = &on_gpu("gpu::hosts::pairs", tcp_pairs);
    let direct = &Setup {
        name: "gpu::hosts::direct",
        variables: vec![UCX, ("TUTTI_GPU_DIRECT", "on")],
        ..ucx.clone()
    };
    let far_host_link = &Setup { name: "gpu::hosts::host_link", variables: vec![HOST_LINK], ..pairs.clone() };
    add!(results::the_matrix, [tcp, ucx], [2, 5]);
    add!(results::the_matrix, [far_host_link], [3]);
    add!(results::every_type_and_operator, [pairs], [3]);
    add!(results::every_collective_at_length, [pairs, ucx, direct], [3]);
    add!(results::every_variant_at_length, [pairs], [4]);
    add!(results::any_alignment, [tcp], [3]);
    add!(results::narrow_floats_round_once, [pairs], [8]);
    add!(operators::types_of_the_users_own, [pairs], [4]);
    add!(sequences::collectives_in_flight, [tcp], [4]);
    add!(sequences::two_streams, [tcp], [2]);
    add!(sequences::graphs_replay_among_eager_calls, [tcp], [2]);
    add!(sequences::split_communicators_are_independent, [tcp], [5]);
    add!(failures::unlike_calls, [tcp], [4]);
    add!(failures::an_absent_rank_is_named, [tcp], [3]);
    add!(failures::an_abort_waits_for_nothing, [tcp], [2]);
    add!(failures::a_graph_outlives_its_communicator, [tcp], [2]);
    let killing_far = &Setup { victim: Some(1), ..tcp.clone() };
    add!(recovery::an_exit_is_survived, [killing_far], [3]);
    add!(recovery::a_communicator_shrinks_and_grows, [pairs], [5]);
    add!(transfers::a_group_progresses_together, [tcp], [3]);
    add!(transfers::hundreds_in_one_group, [tcp], [2]);
    add!(transfers::unequal_ends, [tcp], [3]);
    add!(transfers::unequal_lists_of_counts, [tcp], [3]);
    add!(transfers::routing_changes_between_replays, [tcp], [4]);
    add!(drop_in::nccl_makes_every_call, [tcp], [3]);
    add!(in heap::puts_come_before_their_signals, [tcp, ucx], [3]);
    add!(in heap::strides_go_either_way, [tcp], [3]);
    add!(in heap::atomics_count_once, [tcp], [3]);
    add!(in heap::a_wait_names_the_absent_pe, [tcp], [3]);
    let held_up =
        &Setup { variables: [&tcp.variables[..], &[(MACHINE, "holds_up=1")]].concat(), ..tcp.clone() };
    add!(in in_kernels::a_free_or_a_load_holds_up_no_other_host, [held_up], [2]);
    add!(in in_kernels::a_host_has_its_own_team, [pairs], [4]);
    add!(in in_kernels::one_sided_calls, [tcp, ucx], [3]);
    add!(in in_kernels::every_collective_scope_and_team, [pairs], [3]);
    add!(in in_kernels::collectives_follow_each_other, [tcp], [4]);
    add!(in in_kernels::a_mistake_reaches_the_host, [tcp], [3]);

    add!(in heap::every_collective_on_every_team, one_rank_each, [2, 3, 4, 8]);
    add!(in heap::puts_come_before_their_signals, one_rank_each, [1, 3]);
    add!(in heap::strides_go_either_way, one_rank_each, [3]);
    add!(in heap::atomics_count_once, one_rank_each, [4]);
    add!(in heap::it_grows_and_uses_places_again, one_rank_each, [3]);
    add!(in heap::allocations_are_checked, one_rank_each, [3]);
    add!(in heap::bad_arguments_write_nothing, [cpu_threads, threads], [2]);
    add!(in heap::a_wait_names_the_absent_pe, one_rank_each, [3]);
    add("heap::a_wait_names_the_dead_pe", heap::a_wait_names_the_absent_pe, &killing(1).each_ref(), &[3]);
    add!(in heap::teams_nest_and_translate, one_rank_each, [7]);
    add!(in heap::teams_nest_and_translate, [&small(cpu_threads)], [128]);
    add!(in in_kernels::every_collective_scope_and_team, [threads], [2, 3, 4, 8]);
    add!(in in_kernels::every_collective_scope_and_team, [processes, peer_link], [2]);
    add!(in in_kernels::signed_integers_reduce, [threads], [2, 11]);
    add!(in in_kernels::unsigned_integers_reduce, [threads], [2, 11]);
    add!(in in_kernels::floats_reduce, [threads], [2, 11]);
    add!(in in_kernels::one_sided_calls, [threads, processes], [3]);
    add!(in in_kernels::collectives_follow_each_other, [threads, processes], [4]);
    add!(in in_kernels::a_mistake_reaches_the_host, [threads, processes], [3]);
    add!(in in_kernels::a_pending_put_keeps_its_place, [threads], [1]);
    add!(in in_kernels::a_grid_must_be_resident, [threads], [3]);
    let posed = |name, layout, machine| Setup {
        has_own_gpus: true,
        needs_stand_in: true,
        ..setup(name, layout, OwnGpu, &[(MACHINE, machine)])
    };
    let switched = &posed("gpu::switch", Threads, "gpus=3");
    let switched_processes = &posed("gpu::switch_processes", Processes, "gpus=3");
    let broken = &posed("gpu::broken_switch", Threads, "gpus=3 bad_switch=bf16");
    add!(in in_kernels::multicast_is_used_only_if_asked_for_and_proven, [threads, switched, switched_processes, broken], [3]);

    let time_sliced = &Setup {
        needs_stand_in: true,
        ..setup("gpu::time_sliced", Processes, Turns, &[(MACHINE, "mps=0 multiprocessors=1")])
    };
    add!(guest::calls_allocate_nothing, [time_sliced], [2]);

    // These take real GPUs too, where there are enough. One multiprocessor each makes the stand-in quicker.
    let separate =
        |name, layout| Setup { needs_stand_in: false, ..posed(name, layout, "gpus=8 multiprocessors=1") };
    let own_threads = &separate("gpu::separate::threads", Threads);
    let own_processes = &separate("gpu::separate::processes", Processes);
    let own_group = &separate("gpu::separate::group", Group);
    add!(separate_gpus::every_collective_is_right, [own_threads, own_processes, own_group], [2]);
    add!(separate_gpus::every_collective_is_right, [own_processes], [4]);
    add!(separate_gpus::every_collective_is_right, [own_threads], [8]);
    add!(results::the_matrix, [own_processes], [2]);
    add!(transfers::a_group_progresses_together, [own_threads], [4]);
    add!(failures::unlike_calls, [own_processes], [4]);
    let several_blocks = &Setup {
        needs_stand_in: false,
        ..posed("gpu::separate::several_blocks", Threads, "gpus=8 multiprocessors=4")
    };

    let on_one_host =
        [cpu_processes, threads, processes, host_barrier, host_link, own_processes, time_sliced];
    for setups in [&on_one_host[..], &[cpu_tcp, cpu_ucx, tcp]] {
        add!(in messages::small_sends_complete_alone, setups, [2]);
        add!(in messages::a_sender_is_held_back_by_a_late_receiver, setups, [2]);
        add!(in messages::a_message_outlives_its_sender, setups, [2]);
        add!(in messages::a_synchronous_send_waits_for_its_receive, setups, [2]);
        add!(in messages::a_sender_hears_of_a_mismatch_later, setups, [2]);
    }
    add!(in messages::small_sends_complete_alone, [cpu_threads, several_blocks, pairs], [3]);
    add!(in messages::small_sends_may_cross_in_graphs, [threads, processes, own_threads, tcp], [2]);
    add!(in messages::a_deadlock_is_named, [cpu_threads, cpu_processes, cpu_tcp, threads, processes, host_barrier, own_threads, tcp], [3]);
    add!(failures::nobody_is_its_own_root, [cpu_threads, threads, processes, own_threads], [2]);
    add!(algorithms::common_reductions_end_anywhere_in_a_tile, [peer_link], [2, 3, 4, 8]);
    add!(algorithms::common_reductions_end_anywhere_in_a_tile, [several_blocks], [2, 5]);
    add!(algorithms::long_transfers_take_wide_blocks, [peer_link, several_blocks], [2]);
    add!(algorithms::an_inline_all_reduce_takes_two_shots, [threads, peer_link], [3, 8]);
    add!(algorithms::an_inline_all_reduce_takes_two_shots, [several_blocks], [4]);
    add!(failures::an_absent_rank_is_named, [own_threads], [3]);
    add!(in_kernels::every_collective_scope_and_team, [own_threads], [2]);
    add!(in_kernels::one_sided_calls, [own_threads], [3]);
    add!(drop_in::nccl_makes_every_call, [own_group, own_processes], [2]);
    add!(ordering::replays_and_eager_calls_follow_each_other, [threads, processes, own_threads], [2]);
    add!(ordering::a_graph_may_allocate_between_calls, [processes, own_threads], [2]);
    add!(ordering::a_graph_may_go_on_after_its_last_call, [threads, host_barrier], [2, 4, 8]);
    add!(ordering::a_group_joins_all_its_streams, [threads, processes, own_threads], [2]);
    add!(ordering::a_pair_is_made_while_a_wider_call_waits, [threads, own_processes], [4]);
    add!(separate_gpus::a_strict_capture_takes_pool_memory, [peer_link, own_threads], [2]);

    let on = |name, layout, machine, has_access: bool| Setup {
        lacks_peer_access: !has_access,
        ..posed(name, layout, machine)
    };
    let with = |variable, mut setup: Setup| (setup.variables.push(variable), setup).1;
    let sees_one =
        |setup| Setup { has_own_gpus: false, prelude: "export CUDA_VISIBLE_DEVICES=$RANK", ..setup };
    let nvlink = &on("gpu::separate::nvlink", Threads, "gpus=2 multiprocessors=1", true);
    let pcie = &on("gpu::separate::pcie", Processes, "gpus=2 multiprocessors=1 link=pcie", true);
    let lying = &on("gpu::separate::lying", Processes, "gpus=2 multiprocessors=1 link=lying", false);
    let pairs_of_gpus = [
        on("gpu::separate::none", Threads, "gpus=2 multiprocessors=1 link=none", false),
        on("gpu::separate::lying_threads", Threads, "gpus=2 multiprocessors=1 link=lying", false),
        on("gpu::separate::two_archs", Threads, "gpus=2 multiprocessors=1 arch1=80", true),
        with(
            ("NCCL_P2P_DISABLE", "1"),
            on("gpu::separate::p2p_disabled", Threads, "gpus=2 multiprocessors=1", false),
        ),
        with(
            ("NCCL_P2P_LEVEL", "PIX"),
            on("gpu::separate::within_level", Threads, "gpus=2 multiprocessors=1 link=pcie", true),
        ),
        with(
            ("NCCL_P2P_LEVEL", "NVL"),
            on("gpu::separate::beyond_level", Threads, "gpus=2 multiprocessors=1 link=pcie", false),
        ),
        sees_one(on("gpu::separate::one_visible", Processes, "gpus=2 multiprocessors=1", true)),
        Setup {
            has_own_gpus: false,
            prelude: "export CUDA_VISIBLE_DEVICES=$RANK,$((1 - RANK))",
            ..on("gpu::separate::other_orders", Processes, "gpus=2 multiprocessors=1", true)
        },
    ];
    let cgroups =
        &sees_one(on("gpu::separate::cgroups", Processes, "gpus=2 multiprocessors=1 cgroups=1", false));
    add!(start_up::a_refused_import_is_logged_once, [cgroups], [2]);
    let bridged = &on(
        "gpu::separate::bridged",
        Threads,
        "gpus=4 multiprocessors=1 link=none 0-1=nvlink 2-3=nvlink",
        false,
    );
    add!(separate_gpus::calls_go_direct_only_where_they_can, [nvlink, pcie, lying, cgroups], [2]);
    add!(separate_gpus::calls_go_direct_only_where_they_can, pairs_of_gpus.each_ref(), [2]);
    add!(separate_gpus::calls_go_direct_only_where_they_can, [bridged], [4]);
    add!(separate_gpus::every_collective_is_right, [pcie, lying], [2]);
    add!(separate_gpus::without_atomics_a_signal_is_set_and_an_add_refused, [pcie], [2]);
    add!(separate_gpus::a_barrier_completes_earlier_stores, [nvlink], [2]);
    add!(heap::puts_come_before_their_signals, [nvlink], [2]);
    add!(separate_gpus::links_carry_what_they_must, [&Setup { layout: Group, ..nvlink.clone() }], [2]);
    let four_on = |name, machine| on(name, Group, machine, true);
    let four_on_nvlink = &four_on("gpu::separate::nvlink", "gpus=4 multiprocessors=1");
    add!(algorithms::four_gpus_send_no_more_than_they_must, [four_on_nvlink], [4]);
    add!(algorithms::a_broadcast_leaves_its_root_once, [four_on_nvlink], [4]);
    add!(
        algorithms::nothing_is_loaded_over_pcie,
        [&with(
            ("NCCL_P2P_LEVEL", "SYS"),
            four_on("gpu::separate::pcie", "gpus=4 multiprocessors=1 link=pcie")
        )],
        [4]
    );
    add!(
        algorithms::calls_avoid_a_host_bridge,
        [&four_on("gpu::separate::pcie", "gpus=4 multiprocessors=1 link=pcie")],
        [4]
    );
    let broken = &posed("gpu::separate::broken_switch", Group, "gpus=4 multiprocessors=1 bad_switch=bf16");
    let switch = &posed("gpu::separate::switch", Processes, "gpus=4 multiprocessors=1 leaks=0");
    add!(algorithms::calls_on_windows_use_the_switch, [switch, broken], [4]);
    let tidy = &on("gpu::separate::tidy", Processes, "gpus=2 multiprocessors=1 leaks=0", true);
    add!(separate_gpus::every_collective_is_right, [tidy], [2]);
    add!(in mapping::a_graphs_buffers_go_direct, [processes, own_processes], [3]);
    add!(in mapping::memory_is_freed_under_a_graph, [processes, tidy], [2]);
    add!(in mapping::a_graph_is_replayed_on_new_memory, [processes, tidy], [2]);
    add!(in mapping::an_allocators_segments_come_and_go, [processes, tidy], [2]);
    add!(in mapping::registered_and_own_memory_goes_direct, [processes, tidy], [2]);
    let killing = &Setup { victim: Some(2), ..own_processes.clone() };
    add("an_owner_is_killed", recovery::a_killed_rank_is_survived, &[killing], &[3]);

    let blocks = |setup: &Setup| {
        with(("CUDA_LAUNCH_BLOCKING", "1"), Setup { name: "gpu::separate::blocking", ..setup.clone() })
    };
    add!(separate_gpus::every_collective_is_right, [&blocks(own_group)], [2]);
    add!(ordering::blocking_launches_refuse_what_would_hang, [&blocks(colocated)], [2]);
    add!(ordering::another_thread_calls_beside_a_capture, [processes, own_processes], [2]);
    add!(ordering::many_communicators_call_at_once, [threads], [2, 4]);

    add!(
        gpu_memory::suspending_frees_scratch_and_keeps_graphs,
        [threads, processes, group, tcp, own_processes],
        [3]
    );
    add!(gpu_memory::a_replay_while_suspended_is_an_error, [threads, processes, tcp, own_threads], [2]);
    let small_gpus = &on("gpu::separate::small", Processes, "gpus=2 multiprocessors=1 mib=256", true);
    add!(gpu_memory::a_resume_without_memory_can_be_repeated, [small_gpus], [2]);
    add!(gpu_memory::memory_is_fit_for_rdma_where_the_gpu_is, [threads, own_threads], [1]);
    let virtual_gpus = &on("gpu::separate::virtual", Processes, "gpus=2 multiprocessors=1 virtual=0", false);
    let virtual_hosts =
        &Setup { name: "gpu::separate::virtual_hosts", prelude: mixed, ..virtual_gpus.clone() };
    add!(gpu_memory::a_gpu_without_virtual_memory_still_works, [virtual_gpus, virtual_hosts], [2]);
    add!(gpu_memory::a_heap_maps_its_users_buffers, [threads, processes, tcp, own_processes], [3]);
    let few_groups = &on("gpu::separate::few_groups", Processes, "gpus=2 multiprocessors=1 groups=2", true);
    add!(gpu_memory::dropped_teams_give_their_multicast_groups_back, [few_groups], [2]);
    add!(drop_in_pytorch::nccl_serves_pytorch, [processes, own_processes], [3]);
    add!(drop_in_pytorch::nccl_spares_a_survivor_that_shrinks_late, [processes, own_processes], [3]);
    add!(drop_in_pytorch::nccl_releases_a_survivor_that_waits_for_its_stream, [processes], [3]);
    add!(drop_in::nccl_sleeps_and_wakes, [processes, group, own_group], [2]);
    let one_visible =
        &sees_one(on("gpu::separate::one_visible", Processes, "gpus=2 multiprocessors=1", true));
    add!(drop_in::nccl_properties_are_true, [processes, one_visible], [2]);

    add!(results::the_matrix, [own_threads], [4]);
    add!(results::the_matrix, [own_group], [8]);
    add!(drop_in::nccl_windows_go_direct, [own_processes], [4]);
    add!(in heap::every_collective_on_every_team, [own_processes], [4]);
    add!(in heap::atomics_count_once, [own_threads], [8]);

    let without_access = &pairs_of_gpus[0];
    add!(in serving::a_sample_of_all_types, [cpu_threads, threads], [1, 2, 5]);
    add!(in serving::a_sample_of_all_types, [cpu_processes, portable, cpu_tcp, processes, ampere], [3]);
    add!(in serving::a_sample, [threads], [8, 11]);
    add!(in serving::a_sample, [host_barrier, peer_link, host_link, colocated, pairs], [3]);
    add!(in serving::a_sample, [own_processes, pcie, without_access, time_sliced], [2]);
    add!(in serving::wide_rows, [cpu_threads, threads, peer_link], [2, 8]);
    add!(in serving::wide_rows, [several_blocks], [4]);
    add!(in serving::a_token_has_the_same_bits_in_any_batch, [cpu_threads, cpu_tcp, threads, peer_link, own_threads], [2]);
    add!(in serving::ranks_may_be_empty_or_have_all_rows, [cpu_threads, cpu_tcp, threads, host_link, own_threads], [4]);
    add!(in serving::a_rank_sorts_many_rows_for_many_experts, [cpu_threads, threads, host_link, own_threads], [2]);
    add!(in serving::a_graph_is_replayed_on_new_data, [threads, processes, host_link, own_threads, tcp], [2]);
    add!(in serving::calls_follow_each_other, [cpu_processes, threads, own_processes], [4]);
    add!(in serving::bad_routing_names_the_rank, [cpu_processes, cpu_tcp, threads, own_threads, tcp], [3]);
    add!(in serving::a_replay_between_two_halves_is_an_error, [threads, own_threads], [2]);
    add!(in serving::a_replay_of_a_second_half_alone_is_an_error, [threads, own_threads], [2]);
    add!(in serving::unlike_calls_are_a_mismatch, [cpu_processes, cpu_tcp, threads, several_blocks], [3]);
    add!(in serving::bad_arguments_write_nothing, [cpu_threads, threads, own_threads], [2]);

    let amd = |name, layout, machine| with(AMD, posed(name, layout, machine));
    let amd_threads = &amd("gpu::amd::threads", Threads, "gpus=2 multiprocessors=1");
    let amd_processes = &amd("gpu::amd::processes", Processes, "gpus=2 multiprocessors=1 leaks=0");
    let amd_group = &amd("gpu::amd::group", Group, "gpus=2 multiprocessors=1");
    let amd_without_access = &amd("gpu::amd::none", Processes, "gpus=2 multiprocessors=1 link=none");
    let amd_hosts = &Setup { name: "gpu::amd::hosts", prelude: mixed, ..amd_processes.clone() };
    let amd_shared =
        &Setup { has_own_gpus: false, ..amd("gpu::amd::shared", Processes, "gpus=2 multiprocessors=2") };
    add!(
        separate_gpus::every_collective_is_right,
        [amd_threads, amd_group, amd_without_access, amd_hosts, amd_shared],
        [2]
    );
    add!(results::the_matrix, [amd_processes], [2]);
    add!(amd::narrow_floats_have_the_references_bits, [amd_threads, amd_hosts], [2]);
    add!(amd::what_stays_with_nvidia_is_refused, [amd_processes], [2]);
    let stale = amd("gpu::amd::stale", Processes, "gpus=2 link=stale");
    add!(
        amd::a_link_that_gives_stale_data_is_refused,
        [&Setup { has_own_gpus: false, starts_on_cpu: true, ..stale }],
        [2]
    );
    add!(in messages::small_sends_complete_alone, [amd_processes], [2]);
    add!(in messages::a_sender_hears_of_a_mismatch_later, [amd_processes], [2]);
    add!(ordering::replays_and_eager_calls_follow_each_other, [amd_threads], [2]);
    add!(in serving::a_sample, [amd_processes], [2]);
    add!(drop_in::nccl_makes_every_call, [amd_group], [2]);
    add!(drop_in::rccl_adds_a_bias, [processes, amd_processes], [2]);
    let four_amd = &amd("gpu::amd::processes", Processes, "gpus=4 multiprocessors=1");
    add!(failures::unlike_calls, [four_amd], [4]);
    add!(failures::an_absent_rank_is_named, [four_amd], [3]);
    add!(recovery::an_exit_is_survived, [&Setup { victim: Some(1), ..four_amd.clone() }], [4]);
    tests
}
