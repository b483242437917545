//! Every case on the native provider.

mod harness;
#[path = "native/kernel.rs"]
mod kernel;
#[path = "native/recovery.rs"]
mod recovery;

use harness::traces;

fn main() -> harness::Outcome {
    let runtime = tokio::runtime::Runtime::new()?;
    if let Some(order) = std::env::var_os(recovery::OWNER) {
        runtime.block_on(recovery::own_a_sandbox(order.as_ref()))?;
    }
    harness::run(runtime, "native", &[kernel::CASES, recovery::CASES].concat(), async |_| Ok(()))
}
