//! Builds have the same network, and leave none of it in the image.

use crate::site::Site;

/// apt's own downloader, since the image has no other.
const GET: &str = "/usr/lib/apt/apt-helper -o APT::Sandbox::User=root -o Acquire::Retries=0";

fn build(site: &Site, steps: &str, flags: &str) -> crate::bed::Ended {
    site.bed.write("app/Dockerfile", format!("FROM debian\nARG WEB\n{steps}\n"));
    site.host(&format!("pinfold build -t app --build-arg WEB {flags} app"))
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_step_has_the_network_that_was_allowed() {
    let Some(site) = Site::with_debian() else { return };
    let step = format!("{GET} download-file http://$WEB/ /got");
    let fails = |run: &str, flags, hint: &str| {
        let stderr = build(&site, &format!("{run} {step}"), flags).exits(125).stderr;
        assert!(stderr.contains(hint), "{stderr}");
        stderr
    };
    fails("RUN", "", "add `--allow HOST`");
    fails("RUN", "--allow $OTHER", &format!("add `--allow {}`", site.name("web")));
    assert!(!fails("RUN --network=none", "--allow $WEB", "exited with").contains("--allow"));
    site.assert_unseen(&site.name("web"));
    build(&site, &format!("RUN {step}"), "--allow $WEB --audit log").ok();
    assert!(site.bed.read("log").contains(&site.name("web")));
    assert_eq!(site.ok("run --image app -- cat /got"), site.hello("web"));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_step_uses_a_secret_and_the_image_has_no_trace_of_it() {
    let Some(site) = Site::with_debian() else { return };
    let trust = "-o Acquire::https::CaInfo=$SSL_CERT_FILE";
    let get = format!("{GET} {trust} download-file https://me:$TOKEN@$WEB/private/echo /got");
    let steps = format!("RUN {get}\nRUN --network=none test -z \"$TOKEN\"");
    let built = build(&site, &steps, "--secret TOKEN@$WEB").exits(0);
    site.assert_seen(&format!("credential={}", site.token()));
    assert!(!built.stderr.contains(&site.token()));
    let look = "cat /got; env; ls -A /dev/shm; find / -xdev -name \"*pinfold-ca*\"";
    let found = site.ok(&format!("run --image app -- sh -c '{look}'"));
    assert!(found.contains(&"*".repeat(site.token().len())), "{found}");
    for trace in [&site.token(), "TOKEN=", "pinfold-ca"] {
        assert!(!found.contains(trace), "{found}");
    }
    site.assert_not_on_host(&site.token());
}
