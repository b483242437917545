//! `diff` and `apply`.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::bed::{Bed, lacks};

/// With a stopped sandbox named `box` that has run `script` in `project`.
fn after(files: &str, script: &str) -> Bed {
    let bed = Bed::new();
    bed.script(&format!("mkdir project; cd project; {files}")).ok();
    bed.write("script", script);
    bed.ok("run --name box --mount project:/work:cow -w /work -i -- sh -e <script");
    bed
}

#[test]
fn a_kept_run_is_reviewed_and_applied() {
    let script = r#"echo new >file; rm gone; touch "$(printf 'a\033[2J')"; mkfifo pipe"#;
    let bed = after("echo old >file; touch gone", script);
    let listed = "A /work/a\\u{1b}[2J\nM /work/file\nD /work/gone";
    assert_eq!(bed.ok("diff box /work"), format!("{listed}\nA /work/pipe"));
    let gone = &bed.json("diff box /work/gone --json")[0];
    assert_eq!((&gone["change"], &gone["before"]["kind"]), (&json!("deleted"), &json!("file")));
    bed.call("diff box work").fails_with("not an absolute path");
    bed.call("apply box /tmp").fails_with("no `cow` mount");

    let planned = bed.json("apply box --dry-run --json");
    assert_eq!(planned["left_out"], json!([{ "path": "/work/pipe", "reason": "special" }]));
    assert_eq!(bed.read("project/file"), "old\n");
    let applied = bed.call("apply box");
    assert!(applied.stderr.contains("left out /work/pipe"), "{applied:#?}");
    assert_eq!(applied.ok(), listed);
    assert_eq!(bed.read("project/file"), "new\n");
    assert!(bed.call("apply box").exits(0).stderr.contains("nothing to apply"));
}

#[test]
fn a_conflict_names_the_paths_and_the_ways_on() {
    let bed = after("touch file", "echo its | tee file new");
    bed.write("project/file", "mine");
    let refusal = bed.call("apply box").fails_with("project/file").stderr;
    for way in ["--force", "pinfold diff box /work --patch", "pinfold cp box:"] {
        assert!(refusal.contains(way), "{refusal}");
    }
    assert!(!bed.path("project/new").exists());
    assert!(bed.ok("apply box --force").starts_with("M /work/file  (forced: "));
    assert_eq!(bed.read("project/file"), "its\n");
}

#[test]
fn a_patch_is_exact_in_a_pipe_and_escaped_on_a_terminal() {
    if lacks(&["git", "script"]) {
        return;
    }
    let bed = after("git init -q", r"printf '\033[2J\té\377\r\n' >file; touch .git/new");
    let shown = bed.script("script -qec 'pinfold diff box /work --patch' /dev/null").ok();
    assert!(shown.ends_with("+\\u{1b}[2J\té\\xff\\r"), "{shown:?}");
    bed.script("cd project; pinfold diff box /work --patch | git apply").ok();
    assert_eq!(fs::read(bed.path("project/file")).unwrap(), b"\x1b[2J\t\xc3\xa9\xff\r\n");
}

#[test]
fn apply_never_writes_into_pinfolds_home() {
    let bed = Bed::new();
    let script = "mkdir -p project/state; export PINFOLD_HOME=$PWD/project/state/home
        trap 'pinfold rm box' EXIT
        pinfold run --name box --mount project:/w:cow -w /w -- touch new state/home/planted
        pinfold apply box";
    let applied = bed.script(script);
    assert!(applied.stderr.contains("pinfold's own state"), "{applied:#?}");
    assert_eq!(applied.ok(), "A /w/new");
    assert!(!bed.path("project/state/home/planted").exists());
}

#[test]
fn a_killed_apply_is_finished_by_the_next() {
    let files = "mkdir old kept; touch $(seq -f old/%g 300) $(seq -f kept/%g 300); chmod 555 kept";
    let script = "rm -r old; echo x >old; mkdir new
        echo x | tee $(seq -f kept/%g 300) $(seq -f new/%g 300) >/dev/null; chmod 555 new";
    let bed = after(files, script);
    let has_begun: [&dyn Fn() -> bool; 3] = [
        &|| !bed.path("project/old/99").exists(),
        &|| bed.read("project/kept/1") == "x\n",
        &|| bed.path("project/new/1").exists(),
    ];
    for has_begun in has_begun {
        let mut applying = bed.start("apply box");
        while !applying.has_ended() {
            if has_begun() {
                applying.signal(Signal::KILL);
                break;
            }
        }
        assert!([0, -9].contains(&applying.wait().status));
    }
    bed.ok("apply box");
    assert_eq!(bed.ok("diff box /work"), "");
    bed.write("project/kept/1", "mine");
    assert_eq!(bed.ok("apply box"), "");
    bed.script("chmod -R u+w project").ok();
}
