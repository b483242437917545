//! What an image's name may be, what it leads to, and what it vouches for.

use crate::bed::{Bed, lacks};
use crate::fake::Fake;
use crate::fixture::{Fixture, docker_layout, oci_layout, tar};

#[test]
fn no_name_can_pass_for_an_id_or_a_built_in_image() {
    let (bed, image) = (Bed::new(), Fixture::noisy(1));
    bed.write("good.tar", tar(&oci_layout(&[("good:1", &image)])));
    bed.ok("image load good.tar");
    let id = &image.id()[7..19];
    for name in [&format!("{id}:latest"), &format!("sha256:{id}"), "docker.io/library/host"] {
        bed.write("bad.tar", tar(&docker_layout(&[(&["fine:1", name], &Fixture::noisy(1))])));
        bed.call("image load bad.tar").fails_with("cannot be named").complains("--tag");
        bed.call(&format!("image tag good:1 {name}")).fails_with("cannot be named");
    }
    assert_eq!(bed.ok("image ls -q"), "good:1");
    bed.ok("image load bad.tar --tag other");

    // A store may hold such a name already.
    let store = pinfold_image::Store::new(bed.path("../home").join(pinfold_image::Store::NAME));
    let other = store.find("other").unwrap().unwrap();
    store.keep(Some(&id.parse().unwrap()), &other, pinfold::Source::Loaded).unwrap();
    assert_eq!(store.find(id).unwrap().unwrap().id().to_string(), image.id());
}

#[test]
fn what_is_local_is_not_looked_for_on_docker_hub() {
    let (bed, image) = (Bed::new(), Fixture::noisy(1));
    bed.write("images/app.tar", tar(&oci_layout(&[("app:1", &image)])));
    bed.ok("image load images/app.tar");
    let hub = Fake::serving(&image, |_, _| None);
    let call = |line| bed.script(&format!("PINFOLD_MIRRORS={} pinfold {line}", hub.host));
    for (name, hint) in [
        ("images/app.tar", "pinfold image load images/app.tar"),
        ("./images", "--rootfs ./images"),
        (&image.id()[7..12], &image.id()[7..19]),
        ("host:latest", "built in"),
    ] {
        call(format!("run --image {name} -- true")).fails_with(hint);
        call(format!("image pull {name}")).fails_with(hint);
    }
    assert!(hub.requests().is_empty());
    assert_eq!(call("image pull images".into()).ok(), image.id());
}

#[test]
fn only_an_image_made_here_lies_over_the_host_unasked() {
    if lacks(&["busybox"]) {
        return;
    }
    let bed = Bed::with_box();
    let [asking, plain] = ["true", "false"].map(|value| Fixture::saying("hi").on_host(value));
    bed.write("in.tar", tar(&oci_layout(&[("asking:1", &asking), ("plain:1", &plain)])));
    bed.ok("image load in.tar");
    bed.ok("image tag asking:1 renamed");
    let registry = Fake::serving(&asking, |_, _| None);
    let remote = format!("{}/app", registry.host);
    for name in ["asking:1", "renamed", &asking.id(), &remote, &remote] {
        let refused = bed.call(&format!("run --image {name}")).exits(125);
        assert!(refused.stderr.contains(&format!("--from {name}")), "{refused:?}");
    }
    bed.write("Dockerfile", format!("FROM {remote}"));
    for line in ["build -t out .", "build --pull -t out ."] {
        assert!(bed.call(line).exits(125).stderr.contains("not made here"));
    }
    bed.ok("run --from asking:1 -- /bin/busybox test -e /usr/bin/env");
    bed.ok("run --image plain:1 -- /bin/busybox test ! -e /usr/bin/env");

    bed.write("Dockerfile", "FROM host\nENV A=1");
    bed.ok("build -t built .");
    bed.ok("snapshot box --name saved");
    for name in ["built", "saved"] {
        bed.ok(&format!("image tag {name} copy"));
        bed.script("pinfold image save copy - | pinfold image load -").ok();
        bed.ok("run --image copy -- true");
    }
}

#[test]
fn a_snapshot_outlives_a_load_and_a_pull_of_its_name() {
    let bed = Bed::with_box();
    let registry = Fake::serving(&Fixture::noisy(1), |_, _| None);
    let name = format!("{}/state", registry.host);
    let snapshot = |word| {
        bed.ok(&format!("exec box -- sh -c 'echo {word} > /note'"));
        let info = bed.json(&format!("snapshot box --name {name} --json"));
        info["id"].as_str().unwrap()[7..19].to_owned()
    };
    let older = snapshot("older");
    bed.script(&format!("pinfold image save {name} - | pinfold image load -")).ok();
    let newer = snapshot("newer");
    let pulled = bed.call(&format!("image pull {name}")).exits(0);
    assert!(pulled.stderr.contains(&format!("stays as {newer}")), "{pulled:?}");
    let notes = [older, newer].map(|id| bed.ok(&format!("run --from {id} -- cat /note")));
    assert_eq!(notes, ["older", "newer"]);
}
