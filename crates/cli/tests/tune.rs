//! `tutti tune`, and how jobs take up its table.

#[expect(dead_code, reason = "other tests use the rest")]
mod common;

use std::fs;
use std::path::{Path, PathBuf};

use common::{Outcome, TUTTI, assert_refused, finish, tutti};

const BENCH: &str = "bench all-reduce --device cpu -n 2 --sizes 8,300K --format csv";

fn folder() -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(std::thread::current().name().unwrap());
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// The protocol of each size, in a run whose every result must be right.
#[track_caller]
fn protocols(outcome: Outcome) -> Vec<String> {
    assert_eq!(outcome.status, Some(0), "{outcome:?}");
    outcome.stdout.lines().skip(1).map(|row| row.rsplit(',').nth(1).unwrap().to_owned()).collect()
}

fn table(hardware: &str, values: &str) -> String {
    format!(
        "version = 1\n[[row]]\nhardware = '{hardware}'\nplacement = 'host'\nlayout = 'processes'\nranks = 2\n{values}\n"
    )
}

#[test]
fn it_saves_rows_that_the_library_finds_and_keeps_the_rest() {
    let home = folder();
    let path = home.join(".config/tutti/table.toml");
    let tune = |layout| finish(tutti("tune --device cpu -e 4K -n 2 --layout").arg(layout).env("HOME", &home));
    assert!(tune("threads").stdout.starts_with("2 threads on "));
    let first = format!("# Mine.\n{}", fs::read_to_string(&path).unwrap());
    fs::write(&path, &first).unwrap();
    assert_eq!(tune("processes").status, Some(0));
    let both = fs::read_to_string(&path).unwrap();
    assert!(both.starts_with(&first) && both.matches("[[row]]").count() == 2, "{both}");

    for layout in ["threads", "processes"] {
        let run = finish(tutti(BENCH).args(["--layout", layout]).env("HOME", &home).env("TUTTI_LOG", "info"));
        assert!(run.status == Some(0) && run.stderr.contains(&format!("` for 2 {layout} on ")), "{run:?}");
    }
}

#[test]
fn a_row_applies_on_its_own_hardware_and_a_variable_wins() {
    let (path, model) = (folder().join("table.toml"), tutti::table::cpu_model());
    let run = |hardware: &str, variables: &[(&str, &str)]| {
        fs::write(&path, table(hardware, "inline = '512 KiB'\nscratch = '64K'")).unwrap();
        protocols(finish(
            tutti(BENCH).args(["--layout", "processes"]).env("TUTTI_TABLE", &path).envs(variables.to_vec()),
        ))
    };
    assert_eq!(run(&model, &[]), ["inline", "inline"]);
    assert_eq!(run("another CPU", &[]), ["inline", "staged"]);
    assert_eq!(run(&model, &[("TUTTI_TABLE", "off")]), ["inline", "staged"]);
    assert_eq!(run(&model, &[("TUTTI_TUNING", "inline=0")]), ["staged", "staged"]);
}

#[test]
fn ranks_whose_files_differ_use_one_row() {
    let (folder, model) = (folder(), tutti::table::cpu_model());
    fs::write(folder.join("0"), table(&model, "inline = 0\nscratch = '64K'")).unwrap();
    fs::write(folder.join("1"), table(&model, "inline = '1M'")).unwrap();
    let script = format!("TUTTI_TABLE=$RANK exec {TUTTI} {BENCH}");
    let taken = protocols(finish(tutti("run -n 2 -- sh -c").arg(script).current_dir(folder)));
    assert!(taken == ["staged", "staged"] || taken == ["inline", "inline"], "{taken:?}");
}

#[test]
fn a_broken_table_stops_a_job_and_is_not_overwritten() {
    let (path, broken) = (folder().join("table.toml"), table("any", "lanes = 'many'"));
    fs::write(&path, &broken).unwrap();
    for command in [BENCH, "tune --device cpu"] {
        let outcome = finish(tutti(command).env("TUTTI_TABLE", &path));
        assert!(
            outcome.status == Some(1) && outcome.stderr.contains("table.toml: line 7: `many`"),
            "{outcome:?}"
        );
    }
    assert_eq!(fs::read_to_string(path).unwrap(), broken);
    let missing = finish(tutti(BENCH).env("TUTTI_TABLE", "/no/table.toml"));
    assert!(
        missing.status == Some(1) && missing.stderr.contains("/no/table.toml: No such file"),
        "{missing:?}"
    );

    assert_refused("tune", "name the table with --output");
    assert_refused("tune -o /proc/self/table.toml", "cannot be written");
    assert_refused("tune -o /proc/self/table.toml --ranks 1", "nothing to tune");
    assert_refused("tune --layout group", "the row for threads");
}

#[test]
fn a_long_table_is_read_and_a_huge_one_refused() {
    let (path, row) = (folder().join("table"), |at| {
        format!("[[row]]\nhardware = 'cpu {at}'\nplacement = 'host'\nlayout = 'threads'\nranks = 2\n")
    });
    let rows = (0..10_000).map(row).collect::<String>();
    for (text, words) in [
        (rows.clone(), ""),
        (rows + &row(5000), "this is a second row for 2 threads on cpu 5000"),
        (format!("a = [{}]", "1,".repeat(2 << 20)), "larger than the 2 MiB"),
    ] {
        std::fs::write(&path, format!("version = 1\n{text}")).unwrap();
        let outcome = finish(tutti("bench barrier --device cpu -n 1").env("TUTTI_TABLE", &path));
        assert!(
            outcome.stderr.contains(words) && (outcome.status == Some(0)) == words.is_empty(),
            "{outcome:?}"
        );
    }
}

#[test]
fn an_operator_is_not_taken_for_the_tables_name() {
    common::assert_refused("tune -o sum", "names the table's file, not an operator");
}
