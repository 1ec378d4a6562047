//! Jobs on hosts that are network namespaces, started by hand. Without root, they are ignored.

mod data;
mod faults;
mod job;
#[path = "../namespaces/mod.rs"]
mod namespaces;
mod rank;
mod set_up;

use std::process::ExitCode;

use anyhow::{Context, Result};
use libtest_mimic::{Arguments, Trial};
use namespaces::Cluster;

const BOTH: &[&str] = &["tcp", "ucx"];
const TCP: &[&str] = &["tcp"];

fn main() -> ExitCode {
    if let Ok(role) = std::env::var(rank::ROLE) {
        return rank::play(&role)
            .map_or_else(|error| (println!("{error:#}"), ExitCode::FAILURE).1, |()| ExitCode::SUCCESS);
    }
    let reason = |outcome: Result<String>| outcome.err().map(|why| format!("{why:#}"));
    let fails = |script| {
        reason(Cluster::new(1).and_then(|cluster| cluster.run(0, script).context("a host lacks a means")))
    };
    let (no_root, no_ucx, mut trials) = (fails(""), tutti_check::lacks_ucx(), Vec::new());
    // The last argument is a script that must work on a host.
    macro_rules! add {
        ($scenario:path, $networks:expr $(, $script:expr)?) => {
            for &network in $networks {
                let name = format!("{network}::{}", stringify!($scenario));
                let obstacle = no_root.clone().or(no_ucx.clone().filter(|_| network == "ucx"))$(.or_else(|| fails($script)))?;
                obstacle.iter().for_each(|why| eprintln!("{name} is ignored: {why}"));
                trials.push(Trial::test(name, move || Ok($scenario(network)?)).with_ignored_flag(obstacle.is_some()));
            }
        };
    }
    add!(data::lost_packets_change_nothing, BOTH, data::LOSE);
    add!(data::the_matrix_passes, BOTH);
    add!(data::a_host_keeps_its_own_data_off_the_network, BOTH);
    add!(data::it_takes_the_chosen_interface, BOTH);
    add!(data::a_last_message_outlives_its_sender, BOTH, data::SLOW_DOWN);
    add!(data::an_error_points_at_the_mtu, TCP);
    add!(set_up::ipv6_serves_too, BOTH);
    add!(set_up::a_name_may_differ_between_hosts, BOTH);
    add!(set_up::a_name_may_resolve_late, TCP);
    add!(set_up::the_first_address_may_be_forwarded, TCP, set_up::FORWARD);
    add!(set_up::an_id_is_carried_to_other_hosts_with_no_launcher, TCP);
    add!(set_up::slurm_needs_no_token, TCP);
    add!(set_up::two_users_do_not_meet, TCP);
    add!(set_up::a_host_that_is_lost_in_set_up_is_named, TCP);
    add!(set_up::a_host_that_came_early_names_the_absent_rank, TCP);
    add!(set_up::ucx_is_no_default_without_rdma, &["ucx"], "! ls /dev/infiniband/uverbs*");
    add!(faults::a_killed_rank_is_survived, BOTH);
    add!(faults::a_kill_amid_new_connections_ends_no_survivor, &["ucx"]);
    add!(faults::a_dead_host_is_survived, BOTH);
    add!(faults::a_minority_goes_on_only_if_it_asks, BOTH);
    add!(faults::of_two_equal_hosts_the_first_goes_on, TCP);
    add!(faults::ranks_that_are_stopped_beside_a_survivor_do_not_count, TCP);
    add!(faults::one_of_a_broken_pair_is_left_out, TCP);
    add!(faults::a_pair_that_only_times_out_is_left_out_too, TCP);
    add!(faults::all_go_on_once_the_network_is_back, TCP);
    add!(faults::a_partition_during_a_shrink_makes_no_second_job, TCP);
    add!(faults::ranks_that_die_during_a_shrink_do_not_count, TCP);
    add!(faults::a_majority_that_has_ended_since_its_shrink_still_counts, TCP);
    add!(faults::a_host_that_is_back_takes_part_in_a_shrink, TCP);
    add!(faults::trying_a_shrink_again_takes_no_more_descriptors, TCP);
    add!(faults::a_route_that_refuses_is_no_death, TCP);
    add!(faults::a_firewall_that_rejects_is_no_death, TCP);
    add!(faults::a_firewall_that_resets_is_no_death, TCP);
    add!(faults::a_firewall_after_a_death_makes_no_second_job, TCP);
    add!(faults::an_outage_that_no_call_has_met_makes_no_second_job, TCP);
    add!(faults::the_last_rank_outlives_the_other_hosts, TCP);
    add!(faults::an_outage_below_the_host_timeout_is_outlasted, BOTH);
    // Most of them only wait.
    let arguments = Arguments::from_args();
    libtest_mimic::run(&Arguments { test_threads: arguments.test_threads.or(Some(4)), ..arguments }, trials)
        .exit_code()
}
