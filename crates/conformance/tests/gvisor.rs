//! Every case on the real gVisor. Run it with `--ignored`.

mod harness;

fn main() -> harness::Outcome {
    harness::run(tokio::runtime::Runtime::new()?, "gvisor", &[], async |_| Ok(()))
}
