//! Interactive use, on a real terminal emulator.

use crate::bed::{Bed, Running, eventually, lacks, wait_until};

/// A shell on the host, in a tmux server that ends with the bed.
struct Terminal<'a>(&'a Bed);

impl<'a> Terminal<'a> {
    fn open(bed: &'a Bed) -> Self {
        let terminal = Self(bed);
        terminal.tmux(&["new-session", "-d", "-x", "100", "-y", "30", "PS1=host: exec sh"]);
        terminal.shows("host:");
        terminal
    }

    fn tmux(&self, args: &[&str]) -> String {
        let mut tmux = self.0.command("tmux");
        Running::start(tmux.args(["-f", "/dev/null", "-S", "tmux.sock"]).args(args)).wait().ok()
    }

    fn enter(&self, line: &str) {
        self.tmux(&["send-keys", line, "Enter"]);
    }

    fn press(&self, key: &str) {
        self.tmux(&["send-keys", key]);
    }

    /// Waits for the last line to be `text`, or for an earlier one if a prompt follows it.
    #[track_caller]
    fn shows(&self, text: &str) {
        let screen = || self.tmux(&["capture-pane", "-p"]);
        let shown = eventually(|| screen().lines().rev().take(2).any(|line| line.ends_with(text)));
        assert!(shown, "no {text:?} at the end of:\n{}", screen());
    }
}

#[test]
fn a_shell_takes_ctrl_c_and_follows_a_resize() {
    if lacks(&["tmux"]) {
        return;
    }
    let bed = Bed::with_box();
    let terminal = Terminal::open(&bed);
    terminal.enter("stty -g >before; pinfold shell box; s=$?; stty -g >after; echo status=$s");
    terminal.shows("#");
    terminal.enter("echo $(uname -n) $(stty size)");
    terminal.shows("pinfold 30 100");

    terminal.enter("sleep 1000");
    wait_until("sleep runs", || bed.traces.has_process("sleep"));
    terminal.press("C-c");
    wait_until("sleep ends", || !bed.traces.has_process("sleep"));
    terminal.enter("echo interrupted=$?");
    terminal.shows("interrupted=130");

    terminal.tmux(&["resize-window", "-x", "120", "-y", "40"]);
    terminal.enter("until [ \"$(stty size)\" = '40 120' ]; do sleep .1; done; echo resized=$?");
    terminal.shows("resized=0");

    terminal.enter("exit 9");
    terminal.shows("status=9");
    assert_eq!(bed.read("before"), bed.read("after"), "the terminal's modes are restored");
}

#[test]
fn ctrl_bracket_leaves_an_attached_command_running() {
    if lacks(&["tmux"]) {
        return;
    }
    let bed = Bed::with_box();
    bed.ok("exec box --detach -it --id repl -- sh -c 'echo ready; exec sed s/ping/pong/'");
    let terminal = Terminal::open(&bed);
    terminal.enter("pinfold attach box repl -i; echo status=$?");
    terminal.shows("ready");
    terminal.enter("ping");
    terminal.shows("pong");
    terminal.press("C-]");
    terminal.shows("status=0");
    assert_eq!(bed.json("ps box --json")[0]["state"], "running");
}

#[test]
fn a_shell_without_a_terminal_reads_a_script() {
    let bed = Bed::with_box();
    let ended = bed.script("echo 'echo $((6 * 7)); exit 3' | pinfold shell box").exits(3);
    assert_eq!(ended.stdout, "42\n");
}
