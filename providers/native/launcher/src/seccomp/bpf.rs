//! Compiling rules into a seccomp program.
//!
//! The program is a binary search over ranges of system call numbers. The kernel runs it once for
//! every number when it is installed, so a linear list would cost each sandbox most of a millisecond.

use std::ffi::c_long;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter,
};

/// Offsets in `struct seccomp_data`, on a little-endian machine.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

#[cfg(target_arch = "x86_64")]
pub(super) const NATIVE: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
pub(super) const NATIVE: u32 = 0xc000_00b7;

/// Numbers from here on are newer than the policy. x32 calls lie far above it.
const FIRST_UNKNOWN: u32 = 470;

/// What happens to a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Allow,
    /// It is skipped and returns this error, or success for 0.
    Fail(i32),
    /// It waits for the guest's verdict.
    Ask,
}

impl Action {
    pub(super) fn code(self) -> u32 {
        match self {
            Self::Allow => libc::SECCOMP_RET_ALLOW,
            Self::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno as u32,
            Self::Ask => libc::SECCOMP_RET_USER_NOTIF,
        }
    }
}

/// A condition on 32 bits of one argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Test {
    offset: u32,
    mask: u32,
    value: u32,
    equal: bool,
}

impl Test {
    /// The low half, which is all that the kernel reads of an `int`, is `value` under `mask`.
    pub(super) fn masked(argument: u32, mask: u32, value: u32) -> Self {
        Self { offset: ARGUMENTS + 8 * argument, mask, value, equal: true }
    }

    pub(super) fn is(argument: u32, value: u32) -> Self {
        Self::masked(argument, u32::MAX, value)
    }

    pub(super) fn has_any(argument: u32, bits: u32) -> Self {
        Self { equal: false, ..Self::masked(argument, bits, 0) }
    }

    pub(super) fn is_wide(argument: u32, value: u64) -> Vec<Self> {
        let (low, high) =
            (Self::is(argument, value as u32), Self::is(argument, (value >> 32) as u32));
        vec![low, Self { offset: high.offset + 4, ..high }]
    }
}

/// The first case whose tests all hold decides.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Rule {
    cases: Vec<(Vec<Test>, Action)>,
    otherwise: Action,
}

impl Rule {
    pub(super) const fn by_default(otherwise: Action) -> Self {
        Self { cases: Vec::new(), otherwise }
    }

    pub(super) fn when(mut self, tests: impl Into<Vec<Test>>, action: Action) -> Self {
        self.cases.push((tests.into(), action));
        self
    }

    fn emit(&self, program: &mut Vec<sock_filter>) {
        for (tests, action) in &self.cases {
            let mut exits = Vec::new();
            for test in tests {
                program.push(statement(BPF_LD | BPF_W | BPF_ABS, test.offset));
                if test.mask != u32::MAX {
                    program.push(statement(BPF_ALU | BPF_AND, test.mask));
                }
                exits.push((program.len(), test.equal));
                program.push(statement(BPF_JMP | BPF_JEQ, test.value));
            }
            program.push(statement(BPF_RET, action.code()));
            // A failed test leaves the case.
            exits.into_iter().for_each(|(jump, equal)| land(program, jump, !equal));
        }
        program.push(statement(BPF_RET, self.otherwise.code()));
    }
}

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

/// Aims one `branch` of the instruction at `jump` at whatever is added next.
fn land(program: &mut [sock_filter], jump: usize, branch: bool) {
    let distance = u8::try_from(program.len() - jump - 1).expect("the policy fits short jumps");
    *if branch { &mut program[jump].jt } else { &mut program[jump].jf } = distance;
}

/// Allows `allowed`, applies `rules`, and refuses all else.
pub(super) fn compile(
    allowed: impl Iterator<Item = c_long>,
    rules: &[(c_long, Rule)],
) -> Vec<sock_filter> {
    let [allow, deny, unknown] =
        [Action::Allow, Action::Fail(libc::EPERM), Action::Fail(libc::ENOSYS)]
            .map(Rule::by_default);
    let mut table = [&deny; FIRST_UNKNOWN as usize];
    allowed.for_each(|number| table[number as usize] = &allow);
    rules.iter().for_each(|(number, rule)| table[*number as usize] = rule);
    // ENOSYS makes a newer libc fall back to an older call.
    let mut ranges: Vec<(u32, &Rule)> =
        (0..).zip(table).chain([(FIRST_UNKNOWN, &unknown)]).collect();
    ranges.dedup_by(|next, kept| next.1 == kept.1);

    let mut program = vec![
        statement(BPF_LD | BPF_W | BPF_ABS, ARCHITECTURE),
        sock_filter { jt: 1, ..statement(BPF_JMP | BPF_JEQ, NATIVE) },
        // Another architecture numbers its calls differently.
        statement(BPF_RET, libc::SECCOMP_RET_KILL_PROCESS),
        statement(BPF_LD | BPF_W | BPF_ABS, NUMBER),
    ];
    // Installing takes time for every instruction, so ranges that share a rule share its code.
    let mut jumps = Vec::new();
    search(&ranges, &mut program, &mut jumps);
    while let Some(&(_, _, rule)) = jumps.first() {
        for (jump, branch, _) in jumps.extract_if(.., |(_, _, other)| *other == rule) {
            land(&mut program, jump, branch);
        }
        rule.emit(&mut program);
    }
    program
}

/// Applies a few `rules`, and allows all else. It is no boundary: another architecture's calls pass.
pub(super) fn compile_exceptions(rules: &[(c_long, Rule)]) -> Vec<sock_filter> {
    let allow = statement(BPF_RET, Action::Allow.code());
    let mut program = vec![
        statement(BPF_LD | BPF_W | BPF_ABS, ARCHITECTURE),
        sock_filter { jt: 1, ..statement(BPF_JMP | BPF_JEQ, NATIVE) },
        allow,
        statement(BPF_LD | BPF_W | BPF_ABS, NUMBER),
    ];
    for (number, rule) in rules {
        let jump = program.len();
        program.push(statement(BPF_JMP | BPF_JEQ, *number as u32));
        rule.emit(&mut program);
        land(&mut program, jump, false);
    }
    program.push(allow);
    program
}

/// Adds the search among two or more `ranges`, and notes the `jumps` that must lead to a rule.
fn search<'a>(
    ranges: &[(u32, &'a Rule)],
    program: &mut Vec<sock_filter>,
    jumps: &mut Vec<(usize, bool, &'a Rule)>,
) {
    let (below, above) = ranges.split_at(ranges.len() / 2);
    let jump = program.len();
    program.push(statement(BPF_JMP | BPF_JGE, above[0].0));
    for (branch, half) in [(false, below), (true, above)] {
        if let [(_, rule)] = half {
            jumps.push((jump, branch, rule));
        } else {
            land(program, jump, branch);
            search(half, program, jumps);
        }
    }
}

/// What the kernel would decide.
#[cfg(test)]
pub(super) fn interpret(
    program: &[sock_filter],
    architecture: u32,
    number: c_long,
    args: [u64; 6],
) -> u32 {
    let halves = args.iter().flat_map(|arg| [*arg as u32, (arg >> 32) as u32]);
    let data: Vec<u32> = [number as u32, architecture, 0, 0].into_iter().chain(halves).collect();
    let (mut at, mut value) = (0, 0);
    loop {
        let sock_filter { code, jt, jf, k } = program[at];
        let branch = |taken| usize::from(if taken { jt } else { jf });
        at += 1;
        match u32::from(code) {
            BPF_RET => return k,
            code if code == BPF_LD | BPF_W | BPF_ABS => value = data[k as usize / 4],
            code if code == BPF_ALU | BPF_AND => value &= k,
            code if code == BPF_JMP | BPF_JEQ => at += branch(value == k),
            code if code == BPF_JMP | BPF_JGE => at += branch(value >= k),
            code => panic!("unknown instruction {code}"),
        }
    }
}
