#!/usr/bin/env python3
"""Rewrites crates/cli/hot.ld: the functions that `pinfold run` and `pinfold exec` execute.

The linker puts them side by side, so that a call touches a few pages of a large program instead
of most. A stale list costs only speed. It needs x86-64, since it steps through every instruction.
"""

import bisect
import ctypes
import os
import re
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = str(ROOT / "target/release/pinfold")
TRACE_ME, PEEK_USER, SINGLE_STEP, SIGTRAP = 0, 3, 9, 5
RIP = 16 * 8

ptrace = ctypes.CDLL(None).ptrace
ptrace.argtypes, ptrace.restype = [ctypes.c_long] * 4, ctypes.c_long


def executed(*args: str) -> set[int]:
    """The address, within the program, of each instruction that its first thread runs."""
    if not (pid := os.fork()):
        ptrace(TRACE_ME, 0, 0, 0)
        os.execv(PROGRAM, [PROGRAM, *args])
    os.waitpid(pid, 0)
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    base = min(int(line.split("-")[0], 16) for line in maps if line.endswith(PROGRAM))
    addresses, signal = set(), SIGTRAP
    while True:
        addresses.add(ptrace(PEEK_USER, pid, RIP, 0) - base)
        ptrace(SINGLE_STEP, pid, 0, 0 if signal == SIGTRAP else signal)
        if not os.WIFSTOPPED(status := os.waitpid(pid, 0)[1]):
            assert status == 0, f"pinfold {args} failed"
            return addresses
        signal = os.WSTOPSIG(status)


def pattern(symbol: str) -> str:
    """Its section, without the hash that differs from build to build."""
    return ".text*." + re.sub(r"17h[0-9a-f]{16}E.*", "17h*", symbol)


def main() -> None:
    build = "cargo rustc --release --locked -p pinfold-cli --bin pinfold -- -Cstrip=none"
    subprocess.run(build.split(), cwd=ROOT, check=True)
    with tempfile.TemporaryDirectory() as home:
        os.environ["PINFOLD_HOME"] = home
        subprocess.run([PROGRAM, "create", "--name", "box"], check=True)
        addresses = executed("run", "-e", "A=b", "--", "/bin/true")
        addresses |= executed("run", "--", "echo") | executed("exec", "box", "--", "echo")
        subprocess.run([PROGRAM, "rm", "box"], check=True)

    table = subprocess.check_output(["nm", "--defined-only", "-n", PROGRAM], text=True)
    symbols = [(int(row[0], 16), row[2]) for row in map(str.split, table.splitlines())]
    names = {symbols[bisect.bisect(symbols, it, key=lambda row: row[0]) - 1][1] for it in addresses}
    lines = "".join(f"*({it})\n" for it in sorted({pattern(it) for it in names if "17h" in it}))
    (ROOT / "crates/cli/hot.ld").write_text(
        "/* Written by scripts/hot_code.py. */\n"
        f"SECTIONS {{ .text.hot : {{\n{lines}}} }} INSERT BEFORE .text;\n"
    )


if __name__ == "__main__":
    main()
