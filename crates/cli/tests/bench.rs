//! `tutti bench` on the CPU.

mod common;

use std::{fs, io};

use common::{Running, TUTTI, assert_refused, finish, state_and_parent, tutti};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

const BENCH: &str = "bench all-reduce --device cpu -n 2";

/// The JSON of a run that must succeed with every element right.
#[track_caller]
fn json_of(command: &mut std::process::Command) -> Value {
    let outcome = finish(command.args(["--format", "json"]));
    assert_eq!((outcome.status, outcome.stderr.as_str()), (Some(0), ""), "{command:?}");
    let document: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert!(column(&document, "wrong").as_array().unwrap().iter().all(|wrong| wrong == 0), "{document}");
    document
}

#[track_caller]
fn bench(flags: &str) -> Value {
    json_of(&mut tutti(&format!("{BENCH} {flags}")))
}

fn column(document: &Value, name: &str) -> Value {
    document["results"].as_array().unwrap().iter().map(|row| row[name].clone()).collect()
}

#[test]
fn every_layout_works_with_every_kind_of_buffer() {
    for layout in ["threads", "processes", "group"] {
        for buffers in ["plain", "symmetric"] {
            for more in ["", "--in-place --busy"] {
                let run =
                    bench(&format!("--ranks 3 --layout {layout} --buffers {buffers} --sizes 0,4,1M {more}"));
                assert_eq!(json!([run["ranks"], run["layout"], run["buffers"]]), json!([3, layout, buffers]));
                assert_eq!(run["in_place"], !more.is_empty());
                assert_eq!(column(&run, "bytes"), json!([0, 4, 1 << 20]));
            }
        }
    }
}

#[test]
fn the_uneven_calls_and_the_variants_are_timed_too() {
    let calls = [
        ("all-to-all-v --pattern skewed", 0.75),
        ("all-to-all-counted --pattern ragged", 0.75),
        ("all-gather-v --pattern ragged --in-place", 0.75),
        ("reduce-scatter-v --pattern skewed --variant to-f32 -d bf16", 0.75),
        ("send-receive -r 1", 1.0),
        ("all-reduce --variant custom", 1.5),
    ];
    let run =
        |call| json_of(&mut tutti(&format!("{} --ranks 4 --sizes 1M", BENCH.replace("all-reduce", call))));
    for (call, factor) in calls {
        let row = &run(call)["results"][0];
        let [bus, algorithm] = ["busbw_gbs", "algbw_gbs"].map(|name| row[name].as_f64().unwrap());
        assert!(row["bytes"] == 1 << 20 && (bus - factor * algorithm).abs() < 0.002, "{call}: {row}");
    }
    assert_eq!(column(&run("barrier"), "bytes"), json!([0]));
    assert_refused("bench all-reduce --device cpu --pattern skewed", "drop --pattern");
    assert_refused("bench all-reduce --device cpu --variant to-f32", "does not go with");
}

#[test]
fn puts_and_gets_are_timed_on_a_heap() {
    for (call, layout) in [("put", "threads"), ("get", "processes")] {
        let flags = format!("bench {call} --device cpu -n 2 --ranks 3 --layout {layout} --sizes 4,1M");
        let run = json_of(&mut tutti(&flags));
        assert_eq!(
            json!([run["op"], run["buffers"], column(&run, "bytes")]),
            json!([call, "heap", [4, 1 << 20]])
        );
    }
    assert_refused("bench put --layout group", "a thread or a process for each rank");
    assert_refused("bench get --buffers symmetric", "drop --buffers");
    assert_refused("bench barrier --scope warp", "--scope needs a GPU");
}

#[test]
fn one_rank_is_a_job_too() {
    for layout in ["threads", "processes", "group"] {
        assert_eq!(
            column(&bench(&format!("--ranks 1 --layout {layout} --sizes 1K")), "busbw_gbs"),
            json!([0.0])
        );
    }
}

#[test]
fn types_and_operators_come_by_name_by_list_or_all() {
    let rows = column(&bench("-d all -o all --sizes 20K"), "type");
    assert_eq!(rows.as_array().unwrap().len(), 8 * 8 + 8 * 5 + 7);
    let run = bench("-d half,int64 -o prod,avg --sizes 1K");
    assert_eq!(column(&run, "type"), json!(["f16", "f16", "i64", "i64"]));
    assert_eq!(column(&run, "redop"), json!(["product", "average", "product", "average"]));
}

#[test]
fn sizes_are_read_as_people_type_them() {
    let listed = json_of(tutti(BENCH).args(["--sizes", "8,1k,2K,3KiB,1 MB"]));
    assert_eq!(column(&listed, "bytes"), json!([8, 1024, 2048, 3072, 1 << 20]));
    assert_eq!(column(&bench("-b 1k -e 9K -f 2"), "bytes"), json!([1024, 2048, 4096, 8192]));
    assert_eq!(column(&bench("-b 0 -e 16 -f 2 -d f64"), "count"), json!([0, 1, 2]));
    assert_eq!(column(&bench("-e 128"), "bytes"), json!([8, 32, 128]));
}

#[test]
fn the_figures_agree_with_each_other() {
    let run = json_of(&mut tutti("bench all-reduce --device cpu --ranks 4 --sizes 256K"));
    let figure = |name: &str| run["results"][0][name].as_f64().unwrap();
    assert!((figure("algbw_gbs") - figure("bytes") / figure("time_us") / 1e3).abs() < 0.01, "{run}");
    assert!((figure("busbw_gbs") - 1.5 * figure("algbw_gbs")).abs() < 0.01, "{run}");
    assert!([0.001, figure("p50_us"), figure("p99_us"), figure("max_us")].is_sorted(), "{run}");
    assert!([0.001, figure("min_us"), figure("mean_us"), figure("max_us")].is_sorted(), "{run}");
    assert!(figure("first_us") > 0.0 && figure("calls") >= 2.0, "{run}");
    assert!(run["results"][0]["protocol"].is_string() && run["hardware"].is_string(), "{run}");
}

#[test]
fn the_table_says_why_it_ran_on_the_cpu() {
    let outcome = finish(&mut tutti("bench all-reduce -n 2 --sizes 8,1K"));
    assert_eq!(outcome.status, Some(0));
    assert!(outcome.stdout.contains("2 ranks (threads)") && outcome.stdout.contains("no GPU is usable: "));
    let lines = outcome.stdout.lines().filter(|line| !line.starts_with('#'));
    let first_cells: Vec<_> = lines.filter_map(|line| line.split_whitespace().next()).collect();
    assert_eq!(first_cells, ["bytes", "8", "1024"]);
}

#[test]
fn csv_keeps_its_notes_out_of_the_way() {
    let outcome = finish(&mut tutti("bench all-reduce -n 2 --sizes 8,1K --format csv"));
    assert!(outcome.stderr.contains("no GPU is usable"), "{outcome:?}");
    let rows: Vec<Vec<_>> = outcome.stdout.lines().map(|line| line.split(',').collect()).collect();
    assert!(rows.len() == 3 && rows.iter().all(|row| row.len() == rows[0].len()), "{outcome:?}");
    let cell = |name| rows[2][rows[0].iter().position(|&heading| heading == name).unwrap()];
    assert_eq!(["op", "ranks", "bytes", "wrong"].map(cell), ["all_reduce", "2", "1024", "0"]);
    assert!(cell("time_us").parse::<f64>().unwrap() > 0.0);
}

#[test]
fn under_a_launcher_it_is_one_rank_and_only_rank_0_prints() {
    let launched = |ranks, flags| {
        let mut command = tutti(&format!("run -n {ranks} --"));
        command.arg(TUTTI).args(format!("{BENCH} --sizes 1K {flags}").split_whitespace());
        command
    };
    let run = json_of(&mut launched(3, ""));
    assert_eq!(json!([run["ranks"], run["layout"]]), json!([3, "processes"]));
    assert_eq!(json_of(&mut launched(1, "--ranks 3"))["layout"], "threads");

    for conflict in ["--ranks 2", "--layout threads"] {
        let outcome = finish(&mut launched(3, conflict));
        assert_eq!(outcome.status, Some(1));
        assert!(outcome.stderr.contains(&format!("one of 3 processes; drop {conflict}")), "{outcome:?}");
    }
}

#[test]
fn senseless_flags_are_explained() {
    let refusals = [
        ("--ranks 0", "from 1 to 128 ranks"),
        ("--layout rings", "threads, processes, group"),
        ("-b 1x", "not a size"),
        ("-b 2K -e 1K", "above the last"),
        ("-e 999T", "no memory is that large"),
        ("--sizes 200T", "MiB is available"),
        ("-f 1", "--factor"),
        ("-n 0", "--iters"),
        ("--sizes 1K -b 8", "cannot be used with"),
        ("-d f33", "not an element type"),
        ("-o nand,sum", "not an operator"),
        ("-o xor", "for integers only"),
        ("-r 2", "not one of the 2 ranks"),
        ("--floor --in-place", "cannot be used with"),
        ("--device cpu --graph", "--graph needs a GPU"),
        ("--device cpu --floor", "--floor needs a GPU"),
        ("--device cpu --devices 0", "--devices needs a GPU"),
        ("--device gpu", "--device gpu needs a GPU: "),
        ("--layout processes --graph", "--graph needs a GPU: "),
        ("--against /no/libnccl.so.2", "no such file"),
    ];
    for (flags, reason) in refusals {
        assert_refused(&format!("bench all-reduce {flags}"), reason);
    }
    assert_refused("bench all-reduse", "all-reduce");
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    for layout in ["threads", "processes"] {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let endless = format!("bench all-reduce --device cpu -n 4000000000 --layout {layout}");
        let outcome = Running::start(tutti(&endless).stdout(writer)).finish();
        assert_eq!((outcome.status, outcome.stderr.as_str()), (Some(0), ""));
    }
}

#[test]
fn an_error_on_one_thread_ends_the_others() {
    let full = fs::File::options().write(true).open("/dev/full").unwrap();
    let outcome = Running::start(tutti(&format!("{BENCH} --ranks 3 --sizes 8")).stdout(full)).finish();
    assert_eq!((outcome.status, outcome.stderr.lines().count()), (Some(1), 1), "{outcome:?}");
    assert!(outcome.stderr.contains("rank 0: cannot print the results"), "{outcome:?}");
}

#[test]
fn a_killed_rank_ends_the_job() {
    let endless = "bench all-reduce --device cpu --layout processes --sizes 8 -n 4000000000";
    let mut running = Running::start(&mut tutti(endless));
    let _connected = running.line();

    let launcher = running.pid().as_raw_pid().to_string();
    let is_rank_1 = |pid: &String| {
        let variables = || fs::read_to_string(format!("/proc/{pid}/environ")).unwrap();
        state_and_parent(pid).is_some_and(|(_, parent)| parent == launcher)
            && variables().split('\0').any(|variable| variable == "RANK=1")
    };
    let mut pids =
        fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    kill_process(Pid::from_raw(pids.find(is_rank_1).unwrap().parse().unwrap()).unwrap(), Signal::KILL)
        .unwrap();

    let outcome = running.finish();
    assert_eq!(outcome.status, Some(128 + 9), "{outcome:?}");
    assert!(
        outcome.stderr.contains("rank 1 failed first") && outcome.stderr.contains("rank 0: "),
        "{outcome:?}"
    );
}

#[test]
fn every_collective_is_rated_as_in_nccl_tests() {
    let factors = [("reduce", 1.0), ("broadcast", 1.0), ("reduce-scatter", 0.75), ("all-gather", 0.75)];
    for (name, factor) in
        factors.into_iter().chain(["gather", "scatter", "all-to-all"].map(|name| (name, 0.75)))
    {
        let in_place = if name.len() % 2 == 1 { "--in-place" } else { "" };
        let run = json_of(&mut tutti(&format!(
            "bench {name} --ranks 4 -r 2 --device cpu --sizes 1M -n 2 {in_place}"
        )));
        let row = &run["results"][0];
        let count = if factor == 1.0 { 1 << 18 } else { 1 << 16 };
        assert_eq!(
            json!([run["op"], row["bytes"], row["count"], row["wrong"]]),
            json!([name.replace('-', "_"), 1 << 20, count, 0])
        );
        let [bus, algorithm] = ["busbw_gbs", "algbw_gbs"].map(|column| row[column].as_f64().unwrap());
        assert!((bus - factor * algorithm).abs() < 0.002, "{row}");
    }
}

#[test]
fn one_stall_shows_and_one_flipped_bit_fails_the_run() {
    let flags =
        "bench all-reduce --device cpu --ranks 4 -b 8 -e 256M -f 32 --inject stall,flip --format json";
    let outcome = finish(&mut tutti(flags));
    assert!(
        outcome.status == Some(1) && outcome.stderr.contains("Tutti got 1 elements wrong"),
        "{outcome:?}"
    );
    let run: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(column(&run, "wrong"), json!([1, 0, 0, 0, 0, 0]));
    let (first, last) = (&run["results"][0], &run["results"][5]);
    let figure = |name: &str| first[name].as_f64().unwrap();
    // The last rank stalled, and the first reports it.
    assert!(figure("max_us") >= 50_000.0 && figure("p50_us") < figure("max_us"), "{first}");
    assert!(figure("first_us") > 0.0 && figure("p99_us") >= figure("p50_us"), "{first}");
    assert_eq!(
        json!([last["bytes"], last["protocol"], last["placement"], run["shared_gpu"]]),
        json!([256 << 20, "direct", "host", false])
    );
}

#[test]
fn a_plot_has_a_point_for_each_size_in_each_panel() {
    let path = format!("{}/plot.svg", env!("CARGO_TARGET_TMPDIR"));
    for (flags, points, words) in [
        ("--layout processes --sizes 0,8,1K,1M", 6, "2 ranks (processes)"),
        ("--sizes 1K -d f32,i8", 4, "Tutti, i8 sum"),
        ("--sizes 0", 0, "microseconds"),
    ] {
        bench(&format!("{flags} --plot {path}"));
        let svg = fs::read_to_string(&path).unwrap();
        assert!(
            svg.matches("<circle").count() == points && svg.contains(words) && svg.contains("GB/s"),
            "{svg}"
        );
    }
    assert_refused("bench all-reduce --plot /no/plot.svg", "no such folder");
    assert_refused("bench all-reduce --plot plot.png", "ends in .svg");
}

#[test]
fn only_the_ranks_of_this_host_need_its_memory() {
    let mut command = tutti("bench all-reduce --device cpu --sizes 64M");
    command.envs([
        ("RANK", "0"),
        ("WORLD_SIZE", "4096"),
        ("LOCAL_WORLD_SIZE", "1"),
        ("TUTTI_HOST_ID", "0"),
        ("TUTTI_TIMEOUT", "0.1"),
    ]);
    let outcome = finish(command.env("TUTTI_TOKEN", std::process::id().to_string()));
    assert!(outcome.stderr.contains("ranks 1 to 4095 did not come"), "{outcome:?}");
}

#[test]
fn all_times_each_collective_that_the_flags_suit() {
    let all = "bench all --device cpu -n 2 --sizes 64 --in-place";
    let documents: Value =
        serde_json::from_str(&finish(&mut tutti(&format!("{all} --format json"))).stdout).unwrap();
    let names = Vec::from_iter(documents.as_array().unwrap().iter().map(|run| run["op"].as_str().unwrap()));
    assert!(
        names.contains(&"all_reduce") && names.contains(&"scan") && !names.contains(&"all_to_all"),
        "{names:?}"
    );
    let notes = documents[0]["notes"].to_string();
    assert!(
        notes.contains("left out: all-to-all cannot be in place") && notes.contains("--ranks sets"),
        "{notes}"
    );

    let csv = finish(&mut tutti(&format!("{all} --layout processes --format csv"))).stdout;
    assert_eq!(
        Vec::from_iter(csv.lines().map(|line| line.split(',').next().unwrap())),
        [&["op"], &names[..]].concat()
    );
    assert_refused(&format!("{all} --plot all.svg"), "a plot is of one collective");
}

#[test]
fn a_table_fits_in_100_columns_unless_it_is_wide() {
    let titles = |flags| {
        let table = finish(&mut tutti(&format!("{BENCH} --sizes 8 {flags}"))).stdout;
        table.lines().find(|line| !line.starts_with('#')).unwrap().to_owned()
    };
    // A GPU's may also have floor_us, nccl_us and ratio.
    assert!(titles("").len() + 26 <= 100 && titles("--wide").contains("p99_us"), "{}", titles(""));
}
