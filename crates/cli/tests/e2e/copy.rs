//! Every form of `cp`.

use crate::bed::Bed;

/// Prints what a copy must keep of the tree in the working directory.
const SURVEY: &str = r#"find . -printf "%p %y %m %l\n" | LC_ALL=C sort; cat sub/*"#;

fn with_tree() -> (Bed, String) {
    let bed = Bed::with_box();
    let make = "mkdir -p tree/empty tree/sub; cd tree; echo secret >sub/key; chmod 600 sub/key
                echo true >'sub/a é'; chmod 755 sub/a*; ln -s sub/key link; ln -s /nowhere dangling";
    let survey = bed.script(&format!("{make}; {SURVEY}")).ok();
    (bed, survey)
}

#[test]
fn a_file_lands_as_it_would_with_cp() {
    let bed = Bed::with_box();
    bed.write("a:b", "text");
    bed.write("out/old", "something longer");
    for (to, lands) in [("/tmp", "/tmp/a:b"), ("/tmp/new", "/tmp/new"), ("", "a:b"), ("c", "c")] {
        bed.ok(&format!("cp ./a:b box:{to}"));
        assert_eq!(bed.ok(&format!("exec box -- cat {lands}")), "text");
    }
    for (to, lands) in [("out", "out/new"), ("out/old", "out/old"), (".", "new"), ("x", "x")] {
        bed.ok(&format!("cp box:/tmp/new {to}"));
        assert_eq!(bed.read(lands), "text");
    }
}

#[test]
fn a_tree_survives_every_direction() {
    let (bed, survey) = with_tree();
    bed.ok("create --name other");
    for (line, sandbox, lands) in [
        ("tree box:/tmp", "box", "/tmp/tree"),
        ("tree box:/renamed", "box", "/renamed"),
        ("tree/. box:/renamed", "box", "/renamed"),
        ("box:/renamed box:/twin", "box", "/twin"),
        ("box:/twin other:/tmp", "other", "/tmp/twin"),
    ] {
        bed.ok(&format!("cp {line}"));
        assert_eq!(bed.ok(&format!("exec {sandbox} -w {lands} -- sh -c '{SURVEY}'")), survey);
    }
    for (line, lands) in [("twin back", "back"), ("twin/. back", "back"), ("twin .", "twin")] {
        bed.ok(&format!("cp other:/tmp/{line}"));
        assert_eq!(bed.script(&format!("cd {lands}; {SURVEY}")).ok(), survey, "{line}");
    }
}

#[test]
fn a_dash_is_standard_input_or_output() {
    let (bed, survey) = with_tree();
    for len in [0, 131_073] {
        bed.write("data", (0..len).map(|index| (index % 251) as u8).collect::<Vec<_>>());
        bed.script("pinfold cp - box:/data <data; pinfold cp box:/data - | cmp - data").ok();
    }
    bed.ok("cp box:/data /dev/null");
    bed.ok("cp tree box:/tree");
    let unpack = format!("mkdir out; cd out; pinfold cp box:/tree - | tar -xp; {SURVEY}");
    assert_eq!(bed.script(&unpack).ok(), survey);
}

#[test]
fn a_closed_output_ends_a_copy_quietly() {
    let bed = Bed::with_box();
    bed.ok("exec box -- sh -c 'yes | head -c 4M >/big'");
    let ended = bed.script("pinfold cp box:/big - | head -n 1").exits(0);
    assert_eq!((&*ended.stdout, &*ended.stderr), ("y\n", ""));
}

#[test]
fn a_bad_copy_gives_one_error_and_writes_nothing() {
    let bed = Bed::with_box();
    bed.script("echo old >file; ln -s file link; mkdir dir").ok();
    for (line, complaint) in [
        ("file other", "must be in a sandbox"),
        ("- -", "must be in a sandbox"),
        ("missing box:/tmp", "missing"),
        ("box:/missing file", "/missing"),
        ("box:/missing new", "/missing"),
        ("box:/missing -", "/missing"),
        ("ghost:/etc/passwd new", "no sandbox `ghost`"),
        ("box:/etc/passwd link", "symbolic link"),
        ("box:/root file", "file"),
        ("file box:/usr/bin", "Read-only"),
        ("dir box:/etc/passwd", "/etc/passwd"),
        ("- box:/tmp", "/tmp"),
    ] {
        bed.call(&format!("cp {line}")).fails_with(complaint);
    }
    assert_eq!(bed.script("ls -A; cat file").ok(), "dir\nfile\nlink\nold");
}

#[test]
fn a_copy_out_follows_no_link_but_the_standard_ones() {
    let bed = Bed::with_box();
    bed.ok("exec box -- sh -c 'echo text >/file'");
    bed.script("mkfifo fifo; ln -s fifo to-fifo; ln -s /dev/null to-null; ln -s new dangling").ok();
    for link in ["to-fifo", "to-null", "dangling"] {
        bed.call(&format!("cp box:/file {link}")).fails_with("symbolic link");
    }
    assert!(!bed.path("new").exists());
    assert_eq!(bed.ok("cp box:/file /dev/null"), "");
    assert_eq!(bed.ok("cp box:/file /dev/stdout"), "text");
    assert_eq!(bed.script("pinfold cp box:/file /dev/stdout | cat").ok(), "text");
}
