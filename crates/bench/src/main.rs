//! Times pinfold against its peers, and prints the ratios. `scripts/bench` sets it up and runs it.

mod bed;
mod boundaries;
mod egress;
mod exec;
mod images;
mod memory;
mod race;
mod start;
mod streams;

use std::path::PathBuf;

use crate::bed::Bed;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

type Benchmark = fn(&Bed) -> Result;

const BENCHMARKS: [(&str, Benchmark); 16] = [
    ("run", start::cold),
    ("user", start::cold_as_user),
    ("pool", start::warm),
    ("exec", exec::library),
    ("cli-exec", exec::command_line),
    ("rate", start::sustained),
    ("memory", memory::idle),
    ("many", memory::many),
    ("streams", streams::gibibyte),
    ("files", images::small_files),
    ("load", images::load),
    ("snapshot", images::snapshot),
    ("restore", images::restore),
    ("egress", egress::race),
    ("gvisor", boundaries::gvisor),
    ("vm", boundaries::vm),
];

fn main() -> Result {
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [role] if role == "serve" => return egress::serve(),
        [role, job, server] if role == "fetch" => return egress::fetch(job, server),
        _ => {}
    }
    let mut args = std::env::args().skip(1);
    let names = BENCHMARKS.map(|(name, _)| name).join("|");
    let usage = format!("usage: pinfold-bench DIR [{names}]...");
    let bed = Bed::new(PathBuf::from(args.next().ok_or(usage.as_str())?))?;
    for wanted in args {
        let (_, benchmark) =
            BENCHMARKS.iter().find(|(name, _)| *name == wanted).ok_or(usage.as_str())?;
        benchmark(&bed)?;
    }
    Ok(())
}
