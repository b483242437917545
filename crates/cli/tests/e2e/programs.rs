//! Real programs work in the default image.

use crate::bed::{Bed, lacks};

fn in_project(bed: &Bed, script: &str) -> String {
    bed.write("project/job", script);
    bed.ok("run --rm --mount project:/work:cow -w /work -- sh -e job")
}

#[test]
fn python_runs_a_script() {
    if lacks(&["python3"]) {
        return;
    }
    let bed = Bed::new();
    let script = "import multiprocessing, socket\n\
                  server = socket.create_server(('localhost', 0))\n\
                  socket.create_connection(server.getsockname())\n\
                  if __name__ == '__main__':\n    \
                      print(sum(multiprocessing.Pool(2).map(abs, [-40, 2])), 'é')\n";
    bed.write("project/main.py", script);
    assert_eq!(in_project(&bed, "python3 main.py"), "42 é");
}

#[test]
fn c_compiles_and_runs() {
    if lacks(&["cc"]) {
        return;
    }
    let bed = Bed::new();
    bed.write("project/a.c", "#include <stdio.h>\nint main(void) { puts(\"compiled\"); }\n");
    assert_eq!(in_project(&bed, "cc a.c; ./a.out"), "compiled");
    assert!(!bed.path("project/a.out").exists());
}

#[test]
fn git_commits_into_a_writable_mount() {
    if lacks(&["git"]) {
        return;
    }
    let bed = Bed::new();
    bed.write("project/file", "text");
    bed.script("git init -q project").ok();
    let commit = "git add .; git -c user.name=T -c user.email=t@example.com commit -qm inside";
    bed.ok(&format!("run --mount project:/work:rw -w /work -- sh -ec '{commit}'"));
    assert_eq!(bed.script("cd project; git status -s; git log --format=%s").ok(), "inside");
}

#[test]
fn pip_installs_a_local_package() {
    if lacks(&["python3", "pip3"]) {
        return;
    }
    let bed = Bed::new();
    bed.write("project/greet.py", "def main():\n    print('from pip')\n");
    for (name, content) in [
        ("METADATA", "Metadata-Version: 2.1\nName: greet\nVersion: 1\n"),
        ("WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"),
        ("entry_points.txt", "[console_scripts]\ngreet = greet:main\n"),
        ("RECORD", ""),
    ] {
        bed.write(&format!("project/greet-1.dist-info/{name}"), content);
    }
    let script = "python3 -m zipfile -c /tmp/greet-1-py3-none-any.whl greet.py greet-1.dist-info
                  cd /; pip3 install -q --no-index /tmp/*.whl; greet";
    assert_eq!(in_project(&bed, script), "from pip");
}

#[test]
fn npm_installs_a_local_package() {
    if lacks(&["node", "npm"]) {
        return;
    }
    let bed = Bed::new();
    bed.write("project/package.json", r#"{"name": "greet", "version": "1.0.0", "bin": "a.js"}"#);
    bed.write("project/a.js", "#!/usr/bin/env node\nconsole.log('from npm')\n");
    let script = "npm pack --offline >&2; npm install --offline -g ./greet-1.0.0.tgz >&2; greet";
    assert_eq!(in_project(&bed, script), "from npm");
}

#[test]
fn a_directory_serves_as_the_root_and_is_not_changed() {
    if lacks(&["busybox"]) {
        return;
    }
    let bed = Bed::new();
    bed.script("mkdir -p root/bin; cp \"$(command -v busybox)\" root/bin/sh").ok();
    assert_eq!(bed.ok("run --rootfs root -- sh -c 'echo text >/new; cat /new'"), "text");
    assert_eq!(bed.script("find root | sort").ok(), "root\nroot/bin\nroot/bin/sh");
}

#[test]
fn the_mount_that_an_error_suggests_brings_the_missing_program() {
    let bed = Bed::new();
    bed.write_program("tools/greet", "#!/bin/sh\necho found\n");
    let ended = bed.script("PATH=$PWD/tools:$PATH pinfold run -- greet").exits(127);
    let hint = ended.complains("--mount").stderr;
    let quoted: Vec<&str> = hint.lines().last().unwrap().split('`').collect();
    assert_eq!(bed.ok(&format!("run {} -- {}", quoted[1], quoted[3])), "found");
}
