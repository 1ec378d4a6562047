//! `tutti kernels`: compiles the built-in kernels ahead, for machines that have no NVRTC.

use std::path::PathBuf;

use anyhow::Result;
use tutti_check::matrix::Names;

use crate::placing::parse_rank_counts;
use crate::process::progress_bar;

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// Where to put them. The library looks in share/tutti/kernels of the prefix that it is installed in
    folder: PathBuf,
    /// The GPU generations: 90 is sm_90, and 80 also serves sm_86 and sm_89. AMD's are named as gfx942
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "80,90,100,120")]
    arch: Vec<tutti::Arch>,
    /// The numbers of ranks on a host, such as 4, 2,8 or 1..8
    #[arg(long, value_name = "LIST", default_value = "1..128", value_parser = parse_rank_counts)]
    ranks: Names<usize>,
}

pub(crate) fn run(flags: &Flags) -> Result<u8> {
    let bar = progress_bar("compiling, minutes for each".to_owned(), flags.arch.len());
    bar.tick();
    let done = bar
        .wrap_iter(flags.arch.iter())
        .try_for_each(|arch| tutti::ship_kernels(&flags.folder, *arch, &flags.ranks));
    bar.finish_and_clear();
    Ok(done.map(|()| 0)?)
}
