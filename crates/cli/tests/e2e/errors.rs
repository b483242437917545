//! Bad input gives one clear error and leaves nothing behind.

use crate::bed::{Bed, lacks, skip};

#[test]
fn a_bad_spec_is_refused() {
    let bed = Bed::new();
    bed.write("file", "");
    for (flags, complaint) in [
        ("--memroy 1g", "--memory"),
        ("--memory lots", "lots"),
        ("--memory -1", "-1"),
        ("--memory 512", "too small"),
        ("--memory 99999999999999999999G", "99999999999999999999G"),
        ("--disk 1k", "too small"),
        ("--cpus 0", "CPUs"),
        ("--cpus -1", "CPUs"),
        ("--cpus nan", "CPUs"),
        ("--pids 0", "process limit"),
        ("--pids many", "many"),
        ("--name ../up", "../up"),
        ("--name ''", "name"),
        ("--provider nativ", "`native`"),
        ("--need isolation=vm", "isolation=vm"),
        ("--need flight", "flight"),
        ("--net maybe", "maybe"),
        ("--gpu h100", "gpu"),
        ("--option colour=red", "colour"),
        ("--option disk-reserve=lots", "lots"),
        ("--label bare", "KEY=VALUE"),
        ("-e =value", "KEY=VALUE"),
        ("-e NOT_SET", "NOT_SET"),
        ("-u ghost", "ghost"),
        ("-w relative", "relative"),
        ("--rootfs missing", "missing"),
        ("--rootfs file", "not a directory"),
        ("--rootfs . --image host", "--image"),
        ("--mount missing:/m", "missing"),
        ("--mount .", "HOST:GUEST"),
        ("--mount .:relative", "relative"),
        ("--mount .:/", "--rootfs"),
        ("--mount .:/m:wr", "wr"),
        ("--mount .:/m --mount .:/m", "twice"),
        ("--mount file:/m:cow", "not a directory"),
        ("--mount .:/etc/passwd/m", "/etc/passwd/m"),
        ("--mount ../home/native:/m", "pinfold's own state"),
    ] {
        bed.call(&format!("run {flags} -- true")).fails_with(complaint);
        bed.call(&format!("create {flags}")).fails_with(complaint);
    }
    bed.traces.assert_none();
}

#[test]
fn a_bad_command_line_is_refused() {
    let bed = Bed::with_box();
    for (line, complaint) in [
        ("inspcet", "'inspect'"),
        ("run", "<CMD>"),
        ("run --timeout soon -- true", "soon"),
        ("run --timeout 0 -- true", "longer than 0"),
        ("create --id a/b", "a/b"),
        ("attach box ghost", "ghost"),
        ("kill box ghost", "ghost"),
        ("kill box ghost -s LOUD", "LOUD"),
        ("rm ../box", "../box"),
        ("doctor --provider ghost", "ghost"),
        ("completions ghost", "ghost"),
        ("exec ghost -- true", "no sandbox `ghost`"),
    ] {
        bed.call(line).fails_with(complaint);
    }
    for verb in ["shell", "ps", "inspect", "stats", "pause", "resume", "stop", "start"] {
        bed.call(&format!("{verb} ghost")).fails_with("no sandbox `ghost`");
    }
    bed.ok("rm box");
    bed.traces.assert_none();
}

#[test]
fn an_unusable_home_is_named() {
    let bed = Bed::new();
    bed.script("touch file; mkdir -p open/native; chmod 777 open/native").ok();
    for home in ["file", "open"] {
        let ended = bed.script(&format!("PINFOLD_HOME={home} pinfold run -- true"));
        ended.fails_with(home).complains("PINFOLD_HOME");
    }
    assert_eq!(bed.script("ls -A open/native").ok(), "");
}

#[test]
fn a_masked_proc_is_blamed_on_the_outer_container() {
    if !rustix::process::geteuid().is_root() {
        return skip("only root can mask a file in /proc");
    }
    if lacks(&["unshare", "mount"]) {
        return;
    }
    let bed = Bed::new();
    let masked = "mount --bind /dev/null /proc/uptime && exec pinfold run -- true";
    bed.script(&format!("unshare -m sh -c '{masked}'")).fails_with("systempaths=unconfined");
    bed.traces.assert_none();
}
