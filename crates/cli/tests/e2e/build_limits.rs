//! What a hostile Dockerfile or context can cost the host.

use crate::bed::Bed;

#[test]
fn steps_share_their_variables_and_a_plan_has_a_size() {
    let bed = Bed::new();
    let names = |count| (0..count).map(|it| format!(" A{it}=1")).collect::<String>();
    let (many, long) = (format!("ARG{}", names(5000)), format!("ARG A={}", "a".repeat(100_000)));
    for (start, repeated, words) in [
        (&*many, "RUN a", "no `absent`"),
        (&*many, "ARG B=1\nRUN a", "over 16 MiB"),
        (&*long, "LABEL a=$A$A", "over 16 MiB"),
        (&*long, "WORKDIR $A", "over 4,096 bytes"),
        (&*format!("ENV{}", names(8200)), "", "over 8,192 variables"),
    ] {
        let steps = format!("{repeated}\n").repeat(100);
        bed.write("Dockerfile", format!("FROM scratch\n{start}\n{steps}COPY absent /"));
        bed.call("build .").fails_with(words);
    }
}

#[test]
fn links_cannot_multiply_a_wildcard_without_end() {
    let bed = Bed::new();
    bed.script("for it in $(seq 50); do ln -s . $it; done").ok();
    bed.write("Dockerfile", "FROM scratch\nCOPY */*/*/*/*/*/*/*/x /");
    bed.call("build .").fails_with("again through links");
}

#[test]
fn a_mount_that_would_escape_the_disk_limit_is_refused() {
    let bed = Bed::new();
    if bed.call("run --disk 64m -- true").status != 0 {
        return crate::bed::skip("this user cannot limit a disk");
    }
    for mount in ["type=tmpfs", "type=bind,rw"] {
        bed.write("Dockerfile", format!("FROM host\nRUN --mount={mount},target=/a true"));
        bed.call("build --disk 64m .").fails_with("Dockerfile:2: `--disk` cannot limit");
    }
    bed.write("Dockerfile", "FROM host\nRUN --mount=target=/a --mount=type=cache,target=/b true");
    bed.call("build --disk 64m .").exits(0);
}
