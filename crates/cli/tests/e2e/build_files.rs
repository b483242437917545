//! `COPY` and `ADD`, and the limits of the context.

use crate::bed::{Bed, lacks};

fn with_tree() -> Option<Bed> {
    let bed = Bed::for_builds()?;
    let make = "umask 022; mkdir -p src/sub/deep src/empty; cd src; echo a >a.txt; echo b >b.md
        echo c >sub/c.txt; echo d >sub/deep/d.txt; chmod 700 sub; ln -s a.txt link; ln a.txt twin";
    bed.script(make).ok();
    Some(bed)
}

/// The names under a directory of the image, each with what `stat` says of it in `format`.
fn survey(bed: &Bed, directory: &str, format: &str) -> String {
    let script = format!("cd {directory}; find . -mindepth 1 | sort | xargs stat -c %n{format}");
    bed.in_app(&script).replace("./", "").replace('\n', " ")
}

#[test]
fn sources_land_where_docker_puts_them() {
    let Some(bed) = with_tree() else { return };
    let steps = r#"RUN mkdir -p /o/real; ln -s real /o/alias
        COPY src /tree
        WORKDIR /o
        COPY src/a.txt renamed
        COPY src/link real
        COPY --link src/*.md src/s?b absent* alias/
        COPY ["src/a.txt", "new/a b/"]
        ARG WORD=word
        COPY <<one <<"two" ./
$WORD
one
$WORD
two"#;
    bed.build(steps, "").ok();
    let tree = "a.txt:644 b.md:644 empty:755 link:777 sub:700 sub/c.txt:644 sub/deep:755 sub/deep/d.txt:644 twin:644";
    assert_eq!(survey(&bed, "/tree", ":%a"), tree);
    assert_eq!(survey(&bed, "/o/real", ""), "b.md c.txt deep deep/d.txt link");
    let script =
        "cat renamed real/link new/a?b/a.txt one two; stat -c %h /tree/twin; readlink alias";
    assert_eq!(bed.in_app(script), "a\na\na\nword\n$WORD\n2\nreal");
    bed.build("COPY src/*.* /one", "-q").fails_with("end the destination with `/`");
    bed.build("COPY src /etc/passwd", "-q").fails_with("not a directory");
}

#[test]
fn parents_and_exclusions_work_from_the_context_and_from_a_stage() {
    let Some(bed) = with_tree() else { return };
    let copies = "COPY FROM --parents src/./**/*.txt /o/pivot/
        COPY FROM --parents src/sub/c.txt src/link /o/whole/
        COPY FROM --exclude=a.txt --exclude=sub --exclude=!sub/deep --exclude=*.md src /o/some/
        COPY FROM --exclude=*.md src/?.* /o/named/";
    for from in ["", "--from=base"] {
        bed.build(&format!("COPY src /src\nFROM base\n{}", copies.replace("FROM", from)), "").ok();
        let pivot = "a.txt:644 sub:700 sub/c.txt:644 sub/deep:755 sub/deep/d.txt:644";
        assert_eq!(survey(&bed, "/o/pivot", ":%a"), pivot);
        assert_eq!(survey(&bed, "/o/whole", ""), "src src/link src/sub src/sub/c.txt");
        assert_eq!(survey(&bed, "/o/some", ""), "empty link sub sub/deep sub/deep/d.txt twin");
        assert_eq!(bed.in_app("ls /o/named; cat /o/some/twin"), "a.txt\na");
    }
}

#[test]
fn owners_and_modes_are_set_or_kept() {
    let Some(bed) = with_tree() else { return };
    let steps = "COPY --chown=app --chmod=4750 src/a.txt /o/made/a
        COPY --chown=5:ops --chmod=go-r src/sub /o/b
        COPY --chown=6 src/b.md /o/c
        FROM base
        COPY --from=base /o /kept";
    bed.build(steps, "").ok();
    assert_eq!(bed.in_app("stat -c %a /kept/b/c.txt /kept/b/deep"), "600\n711");
    if bed.has_many_users() {
        assert_eq!(bed.in_app("stat -c %a /kept/made/a"), "4750");
        let owners =
            "b:5:90 b/c.txt:5:90 b/deep:5:90 b/deep/d.txt:5:90 c:6:6 made:70:80 made/a:70:80";
        assert_eq!(survey(&bed, "/kept", ":%u:%g"), owners);
    }
    bed.build("COPY --chown=absent src /", "-q").fails_with("no `absent` in its /etc/passwd");
}

#[test]
fn add_unpacks_archives_and_nothing_else() {
    let Some(bed) = with_tree() else { return };
    let make = "tar -czf packed --owner 0 --group 0 -C src ./a.txt ./twin ./sub/deep; gzip <src/a.txt >plain.gz
        head -c -9 packed >cut; tar -cPf up.tar -C src/sub ../a.txt";
    bed.script(make).ok();
    bed.build("ADD packed plain.gz /o/\nADD --unpack=false packed /o/a\nCOPY packed /o/b", "").ok();
    assert_eq!(survey(&bed, "/o", ""), "a a.txt b plain.gz sub sub/deep sub/deep/d.txt twin");
    assert_eq!(bed.in_app("stat -c %h /o/twin"), "2");
    bed.script("mkdir -p root/proc root/dev/pts root/srv; tar -cf root.tar -C root .").ok();
    bed.build("ADD root.tar /\nRUN test -d /srv", "").ok();
    bed.build("ADD cut /o/", "-q").fails_with("Dockerfile:5: cannot");
    bed.build("ADD up.tar /o/", "-q").fails_with("outside the tree");
}

#[test]
fn add_looks_into_xz_and_bzip2() {
    let Some(bed) = with_tree().filter(|_| !lacks(&["xz", "bzip2"])) else { return };
    for tool in ["xz", "bzip2"] {
        let make = format!(
            "tar -cf whole --owner 0 --group 0 -C src a.txt b.md; {tool} <src/a.txt >plain
            (head -c 700 whole | {tool}; tail -c +701 whole | {tool}) >packed; head -c -4 packed >cut"
        );
        bed.script(&make).ok();
        bed.build("ADD packed plain /o/", "").ok();
        assert_eq!(survey(&bed, "/o", ""), "a.txt b.md plain");
        bed.build("ADD cut /o/", "-q").fails_with("Dockerfile:5: cannot");
    }
    bed.script("xz --lzma2=dict=192MiB,mf=hc3 <whole >greedy").ok();
    bed.build("ADD greedy /o/", "").fails_with("over 128 MiB");
}

#[test]
fn the_files_that_describe_a_build_are_regular_and_inside_the_context() {
    let bed = Bed::new();
    bed.write("outside", "[private");
    bed.write("context/real", "FROM scratch");
    for (name, flags) in [
        ("Dockerfile", ""),
        (".dockerignore", ""),
        ("Dockerfile.dockerignore", ""),
        ("Dockerfile.dockerignore", "-f context/Dockerfile"),
    ] {
        for (make, words) in [
            ("ln -s ../outside", "nothing inside the context"),
            ("ln -s $PWD/../outside", "nothing inside the context"),
            ("mkfifo", "not a regular file"),
        ] {
            let reset = "rm -f Dockerfile* .dockerignore; ln -s real Dockerfile";
            bed.script(&format!("cd context; {reset}; rm -f {name}; {make} {name}")).ok();
            let failed = bed.call(&format!("build {flags} context")).fails_with(words);
            assert!(!failed.stderr.contains("private"), "{failed:?}");
        }
    }
    bed.script("rm context/*.dockerignore").ok();
    bed.call("build context").exits(0);
}

#[test]
fn ignored_files_are_not_in_the_context() {
    let Some(bed) = with_tree() else { return };
    bed.write(".dockerignore", "\u{feff}**/*.txt\r\nsrc/sub\r\n!src/sub/deep/*\r\nsrc/empty/\r\n");
    bed.build("COPY src /o", "").ok();
    assert_eq!(survey(&bed, "/o", ""), "b.md link sub sub/deep sub/deep/d.txt twin");
    for source in ["src/a.txt", "src/link", "src/empty"] {
        bed.build(&format!("COPY {source} /"), "").fails_with(".dockerignore");
    }
    bed.write("Dockerfile.dockerignore", "src/*\n!src/a.txt");
    bed.build("COPY src /o", "").ok();
    assert_eq!(survey(&bed, "/o", ""), "a.txt");
}

#[test]
fn no_source_link_or_wildcard_reads_outside_the_context() {
    let Some(bed) = Bed::for_builds() else { return };
    bed.write("outside/secret", "secret");
    let make = "mkdir context; cp busybox context; cd context; echo own >own; ln -s /own rooted
        ln -s ../outside up; ln -s $PWD/../outside/secret absolute; ln -s loop loop";
    bed.script(make).ok();
    let build = |steps: &str| {
        bed.recipe(steps);
        bed.call("build -q -t app -f Dockerfile context")
    };
    for source in ["../outside/secret", "up/secret", "up", "absolute", "abs*", "loop"] {
        build(&format!("COPY {source} /o")).fails_with("in the context");
        build(&format!("RUN --mount=source={source},target=/o true")).fails_with("in the context");
    }
    build("COPY ../*/sec* up/* rooted /o/\nCOPY --parents **/secret /o/\nCOPY . /all").ok();
    assert_eq!(
        bed.in_app("cat /o/*; readlink /all/up; find /o /all -name secret"),
        "own\n../outside"
    );
}
