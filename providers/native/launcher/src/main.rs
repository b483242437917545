//! The launcher's entry point.
//!
//! It skips Rust's own start-up, which reads `/proc/self/maps` and installs signal handlers: time
//! that every sandbox would pay, and handlers that would let the workload's signals reach PID 1.
#![no_main]
#![allow(unsafe_code)]

// SAFETY: nothing else in this program defines `main`.
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    pinfold_launcher::main()
}
