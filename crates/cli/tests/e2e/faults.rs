//! Pulls from registries that throttle, break off, lie or are not there.

use std::time::{Duration, Instant};

use pinfold_image::{digest_of, oci};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::bed::{Bed, Ended, wait_until};
use crate::fake::{Fake, Reply, Request};
use crate::fixture::{Fixture, index, noise};

fn pull(bed: &Bed, registry: &Fake) -> Ended {
    bed.call(&format!("image pull {}/app", registry.host))
}

/// Asserts that a pull failed for this reason, and named nothing.
#[track_caller]
fn assert_refused(bed: &Bed, registry: &Fake, complaint: &str) {
    let ended = pull(bed, registry).exits(125);
    assert!(ended.stderr.contains(complaint), "expected {complaint:?}: {ended:#?}");
    assert_eq!(bed.ok("image ls -q"), "");
}

#[test]
fn sixteen_pulls_at_once_with_one_killed_make_one_verified_copy() {
    let (bed, image) = (Bed::new(), Fixture::noisy(300_000).with("top", noise(600_000)));
    let registry = Fake::serving(&image, |image, request| {
        let stall = || Reply::Stalled(Reply::serve(image, request).into(), 400_000);
        (request.is_for(image.top()) && request.repeat == 0).then(stall)
    });
    let start = || bed.start(&format!("image pull {}/app", registry.host));
    let victim = start();
    wait_until("only the top layer is missing", || {
        !registry.requests_for(image.top()).is_empty() && bed.stored("blobs").len() == 3
    });
    let others: Vec<_> = (1..16).map(|_| start()).collect();
    let is_manifest = |request: &&Request| request.target.contains("/manifests/");
    wait_until("all have begun", || registry.requests().iter().filter(is_manifest).count() == 16);
    bed.ok("prune");
    assert_eq!(bed.ok("image ls -q"), "");
    bed.call(&format!("image tag {} partial", image.id())).fails_with("there is no image");

    victim.signal(Signal::KILL);
    victim.wait();
    others.into_iter().for_each(|other| assert_eq!(other.wait().ok(), image.id()));
    assert_eq!(registry.requests().len(), 16 + 3 + 1, "{:#?}", registry.requests());
    assert_eq!((bed.stored("blobs").len(), bed.stored("drafts").len()), (4, 0));
    let check = "cd ../home/*/blobs; for blob in *; do echo \"$blob  $blob\"; done | sha256sum -c";
    bed.script(check).ok();
}

#[test]
fn a_throttled_pull_waits_as_long_as_it_is_told() {
    let (bed, image) = (Bed::new(), Fixture::noisy(1));
    let registry = Fake::serving(&image, |image, request| match request.repeat {
        0 if request.target.contains("/manifests/") => Some(Reply::status(429, "Retry-After: 1")),
        0 if request.is_for(image.top()) => Some(Reply::status(429, "")),
        1 if request.is_for(image.top()) => Some(Reply::status(503, "")),
        _ => None,
    });
    let began = Instant::now();
    let ended = pull(&bed, &registry).exits(0);
    assert!(began.elapsed() > Duration::from_secs(1));
    assert_eq!(ended.stderr.matches("trying again").count(), 3, "{ended:?}");

    for wait in ["21600", "Fri, 31 Dec 9999 23:59:59 GMT"] {
        let closed = Fake::start(move |_| Reply::status(429, &format!("Retry-After: {wait}")));
        pull(&bed, &closed).fails_with("429").complains("PINFOLD_MIRRORS");
    }
}

#[test]
fn a_cut_download_resumes_whether_or_not_ranges_are_honoured() {
    for honours in [true, false] {
        let (bed, image) = (Bed::new(), Fixture::noisy(250_000));
        let registry = Fake::serving(&image, move |image, request| {
            request.is_for(image.top()).then(|| match honours {
                true => Reply::Cut(Reply::serve(image, request).into(), 100_000),
                false => Reply::Cut(Reply::ok(image.top()).into(), 100_000 * (request.repeat + 1)),
            })
        });
        assert_eq!(pull(&bed, &registry).ok(), image.id());
        let requests = registry.requests_for(image.top());
        let ranges: Vec<_> = requests.iter().map(|request| request.header("range")).collect();
        assert_eq!(ranges, ["", "bytes=100000-", "bytes=200000-"]);
    }
}

#[test]
fn content_that_does_not_match_its_digest_or_size_is_never_kept() {
    let (bed, image) = (Bed::new(), Fixture::noisy(1000));
    let len = image.top().len();
    for (len, complaint) in [(len, "its digest"), (len + 1, "size"), (len - 1, "size")] {
        let registry = Fake::serving(&image, move |image, request| {
            request.is_for(image.top()).then(|| Reply::ok(noise(len)))
        });
        assert_refused(&bed, &registry, complaint);
    }
    assert_eq!((bed.stored("blobs").len(), bed.stored("drafts").len()), (2, 0));

    let registry = Fake::serving(&image, |_, _| None);
    let pinned = format!("image pull {}/app@{}", registry.host, digest_of("another"));
    bed.call(&pinned).fails_with("does not match");
    let header = format!("Docker-Content-Digest: {}\r\n", digest_of("another"));
    let registry = Fake::start(move |_| Reply::Whole(200, header.clone(), image.manifest()));
    assert_refused(&bed, &registry, "does not match");
    let forged = Fixture::noisy(1).forged();
    assert_refused(&bed, &Fake::serving(&forged, |_, _| None), "does not match");
}

#[test]
fn an_image_past_a_limit_is_refused_before_its_layers_are_fetched() {
    let (bed, image) = (Bed::new(), Fixture::noisy(1));
    let changed = |change: fn(&mut Value)| {
        let mut manifest = serde_json::from_slice(&image.manifest()).unwrap();
        change(&mut manifest);
        oci::encode(&manifest)
    };
    for (manifest, complaint) in [
        (changed(|it| it["layers"][0]["size"] = json!(1u64 << 60)), "the disk is full"),
        (changed(|it| it["layers"] = json!(vec![&it["layers"][0]; 129])), "the limit is 128"),
        (changed(|it| it["config"]["size"] = json!(1 << 30)), "limit of 8 MiB"),
        (changed(|it| it["config"]["mediaType"] = json!("a/chart")), "it is a `a/chart`"),
        (changed(|it| it["schemaVersion"] = json!(1)), "schema 1"),
        (changed(|it| it["manifests"] = json!([])), "both an index and a manifest"),
        (vec![b' '; 9 << 20], "limit of 8 MiB"),
        (b"<html>".into(), "cannot read the image's manifest"),
    ] {
        let registry = Fake::serving(&image, move |_, request| {
            request.target.contains("/manifests/").then(|| Reply::ok(manifest.clone()))
        });
        assert_refused(&bed, &registry, complaint);
        assert!(registry.requests_for(image.top()).is_empty());
    }
    let endless =
        Fake::start(|request| Reply::status(302, &format!("Location: {}", request.target)));
    assert_refused(&bed, &endless, "without end");
}

#[test]
fn mirrors_are_tried_in_order_and_then_the_registry() {
    let (bed, image) = (Bed::new(), Fixture::noisy(1000));
    let empty = Fake::start(|_| Reply::status(404, ""));
    let corrupt = Fake::serving(&image, |image, request| {
        request.is_for(image.top()).then(|| Reply::ok(noise(image.top().len())))
    });
    let registry = Fake::serving(&image, |_, _| None);
    let (host, mirrors) = (&registry.host, ["127.0.0.1:0", &empty.host, &corrupt.host]);
    let mirrors = mirrors.map(|mirror| format!("{host}=http://{mirror}/cache"));
    bed.write("../home/config.toml", format!("mirrors = {mirrors:?}"));
    assert_eq!(pull(&bed, &registry).ok(), image.id());
    assert_eq!(empty.requests()[0].target, "/v2/cache/app/manifests/latest");
    assert_eq!([empty, corrupt].map(|mirror| mirror.requests().len()), [1, 3]);
    assert_eq!((registry.requests().len(), registry.requests_for(image.top()).len()), (1, 1));

    bed.script(&format!("PINFOLD_MIRRORS=far.test={host} pinfold image pull far.test/a/b:2")).ok();
    assert_eq!(registry.requests()[1].target, "/v2/a/b/manifests/2");
}

#[test]
fn an_unreachable_registry_fails_at_the_first_attempt() {
    // Nothing can listen on port 0.
    let ended = Bed::new().call("run --image 127.0.0.1:0/app -- true");
    ended.fails_with("cannot reach `127.0.0.1:0`").complains("HTTPS_PROXY");
}

#[test]
fn dropping_a_pull_stops_it_and_frees_its_blobs() {
    let (bed, image) = (Bed::new(), Fixture::noisy(1000));
    let registry = Fake::serving(&image, |image, request| {
        request.is_for(image.top()).then(|| Reply::Stalled(Reply::ok(image.top()).into(), 10))
    });
    let images = pinfold::Client::builder().home(bed.path("../home")).build().unwrap().images();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let name = format!("{}/app", registry.host);
    runtime.block_on(async {
        let stalled = async {
            while registry.requests_for(image.top()).is_empty() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::select! {
            pulled = images.pull(&name) => panic!("{pulled:?}"),
            () = stalled => {}
        }
    });
    wait_until("its draft is gone", || bed.stored("drafts").is_empty());
    drop(runtime);
    assert_eq!(registry.requests_for(image.top()).len(), 1);
}

#[test]
fn a_forged_layer_is_never_named_or_shipped_though_its_diff_id_is_unpacked() {
    let (bed, good) = (Bed::new(), Fixture::noisy(1));
    let forged = good.clone().forged();
    pull(&bed, &Fake::serving(&good, |_, _| None)).ok();
    assert_eq!(bed.stored("facts").len(), 1);
    let (registry, id) = (Fake::serving(&forged, |_, _| None), forged.id());
    for line in [
        format!("image pull {}/app", registry.host),
        format!("image tag {id} mine"),
        format!("image save {id} out.tar"),
        format!("image push {id} {}/copy", registry.host),
    ] {
        let ended = bed.call(&line).exits(125);
        assert!(ended.stderr.contains("does not match"), "{ended:?}");
    }
}

#[test]
fn a_stalled_pull_does_not_hold_up_one_from_another_registry() {
    let (bed, image) = (Bed::new(), Fixture::noisy(1000));
    let slow = Fake::serving(&image, |image, request| {
        request.is_for(image.top()).then(|| Reply::Stalled(Reply::ok(image.top()).into(), 10))
    });
    let mut stalled = bed.start(&format!("image pull {}/app", slow.host));
    wait_until("it holds the layer", || !slow.requests_for(image.top()).is_empty());
    let fast = Fake::serving(&image, |_, _| None);
    assert!(pull(&bed, &fast).exits(0).stderr.contains("not waiting"));
    assert!(!stalled.has_ended());
    stalled.signal(Signal::KILL);
    stalled.wait();
}

#[test]
fn an_unchanged_tag_is_pulled_again_with_one_head_request() {
    let (bed, image) = (Bed::new(), Fixture::noisy(1));
    for top in [image.manifest(), index([image.listed()])] {
        let registry = Fake::serving(&image, move |_, request| {
            // At the third request the tag seems to have moved.
            let stated = if request.repeat == 2 { digest_of("moved") } else { digest_of(&top) };
            let header = format!("Docker-Content-Digest: {stated}\r\n");
            request.target.ends_with("/latest").then(|| Reply::Whole(200, header, top.clone()))
        });
        (0..3).for_each(|_| assert_eq!(pull(&bed, &registry).ok(), image.id()));
        let requests = registry.requests().into_iter().filter(|it| it.target.ends_with("/latest"));
        assert_eq!(Vec::from_iter(requests.map(|it| it.method)), ["GET", "HEAD", "HEAD", "GET"]);
    }
}

#[test]
fn a_forbidden_pull_and_a_mirror_of_another_registry_are_explained() {
    let (bed, registry) = (Bed::new(), Fake::start(|_| Reply::status(403, "")));
    let host = &registry.host;
    let ended = bed.call(&format!("image pull {host}/app --mirror {host}"));
    ended.fails_with("does not apply").complains(&format!("{host}=URL"));
    assert!(registry.requests().is_empty());
    pull(&bed, &registry).fails_with("expired").complains("docker login");
}
