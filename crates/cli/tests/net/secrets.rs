//! A secret reaches its host, and nothing else.

use crate::bed::{lacks, skip};
use crate::site::Site;

pub(crate) const AUTH: &str = "-H \"Authorization: Bearer $TOKEN\"";

fn site() -> Site {
    Site::with_box("--secret TOKEN@$WEB")
}

fn stars(site: &Site) -> String {
    "*".repeat(site.token().len())
}

#[test]
#[ignore = "needs tests/internet/run"]
fn curl_and_strict_python_use_it() {
    let site = site();
    let script = format!(
        "get {AUTH} https://$WEB/private; get -u me:$TOKEN https://$WEB/private
        probe fetch https://$WEB/private; ! get https://$WEB/private"
    );
    assert_eq!(site.inside(&script).ok(), vec![site.hello("web"); 3].join("\n"));
    assert_eq!(site.seen(&format!("credential={} ", site.token())).len(), 3);
    let run = "run --secret TOKEN@$WEB -e WEB=$WEB -- sh -c";
    let got = site.ok(&format!("{run} 'curl -fsS {AUTH} https://$WEB/private'"));
    assert_eq!(got, site.hello("web"));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn pip_uses_it() {
    if lacks(&["pip3"]) {
        return;
    }
    let script = "pip3 install -q -i https://me:$TOKEN@$WEB/private/pypi greet; python3 -m greet";
    assert_eq!(site().inside(script).ok(), "from pip");
}

#[test]
#[ignore = "needs tests/internet/run"]
fn npm_and_nodes_fetch_use_it() {
    if lacks(&["npm"]) {
        return;
    }
    let site = site();
    let script = r#"echo "//$WEB/private/npm/:_authToken=$TOKEN" >~/.npmrc
        npm install -s --registry https://$WEB/private/npm/ greet
        node -r greet -e 0
        node -e 'const { WEB, TOKEN } = process.env, headers = { authorization: `Bearer ${TOKEN}` }
            fetch(`https://${WEB}/private`, { headers }).then(r => r.text()).then(console.log)'"#;
    assert_eq!(site.inside(script).ok(), format!("from npm\n{}", site.hello("web")));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn git_clones_and_pushes_with_it() {
    if lacks(&["git"]) {
        return;
    }
    let script = "git clone -q https://me:$TOKEN@$WEB/private/git/greet; cd greet; cat greeting
        head -c 3000000 /dev/urandom >large; git add .
        git -c user.name=T -c user.email=t@web.test commit -qm Large
        git push -q origin HEAD:$MARK; git ls-remote origin $MARK | grep -c $(git rev-parse HEAD)";
    assert_eq!(site().inside(script).ok(), "from git\n1");
}

#[test]
#[ignore = "needs tests/internet/run"]
fn it_goes_only_into_authentication_headers() {
    let site = site();
    let elsewhere = "-A $TOKEN -H \"X-Note: $TOKEN\" -b a=$TOKEN -d $TOKEN";
    site.inside(&format!("get {elsewhere} \"https://$WEB/$TOKEN?$TOKEN\"")).ok();
    site.assert_seen(&format!("body {}", site.name("web")));
    site.assert_unseen(&site.token());
    site.inside("get -H \"X-Api-Key: $TOKEN\" https://$WEB").ok();
    site.assert_seen(&format!("('X-Api-Key', '{}')", site.token()));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn it_goes_only_to_its_host() {
    let mut site = Site::new();
    site.set("SECOND", "real-second");
    site.create("box", "--secret TOKEN@$WEB:443 --secret SECOND@$FAR --allow $OTHER --allow $WEB");
    for request in [
        "https://$OTHER/private",
        "https://$FAR/private",
        "https://$WEB:9443/private",
        "--connect-to ::$WEB: https://$OTHER/private",
        "--connect-to ::$OTHER: https://$WEB/private",
    ] {
        site.denied(&format!("get {AUTH} {request}"), "error: 401");
    }
    for request in ["-H \"Host: $OTHER\"", "--request-target https://$OTHER/", "-X TRACE"] {
        site.denied(&format!("get {AUTH} {request} https://$WEB"), "error: 403");
    }
    site.assert_unseen(&site.token());
}

#[test]
#[ignore = "needs tests/internet/run"]
fn it_never_goes_over_plain_http() {
    let site = Site::with_box("--secret TOKEN@$WEB --allow $WEB");
    site.denied(&format!("get {AUTH} http://$WEB/private"), "error: 401");
    site.denied(&format!("get {AUTH} http://$WEB:8000/private"), "error: 401");
    site.assert_unseen(&site.token());
}

#[test]
#[ignore = "needs tests/internet/run"]
fn it_never_goes_to_a_server_that_is_not_verified() {
    let site =
        Site::with_box("--secret TOKEN@$MARK.forged.test --secret TOKEN@$MARK.misnamed.test");
    for zone in ["forged", "misnamed"] {
        site.denied(&format!("get -k {AUTH} https://$MARK.{zone}.test"), "cannot verify");
        site.assert_seen(&format!("sni {}", site.name(zone)));
    }
    site.assert_unseen(&format!("http {}", site.mark));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn it_is_scrubbed_from_headers_and_bodies() {
    let site = site();
    for login in [AUTH, "-u me:$TOKEN"] {
        let reply = site.inside(&format!("get -i --compressed {login} https://$WEB/private/echo"));
        let reply = reply.ok();
        assert!(reply.contains(&format!("X-Seen: {}", stars(&site))), "{reply}");
        // The second is how base64 starts it.
        assert!(!reply.contains("real-key") && !reply.contains("cmVhbC1r"), "{reply}");
    }
    let compressed = format!("get --compressed {AUTH} https://$WEB/gzip");
    assert_eq!(site.denied(&compressed, "compressed reply").stdout, "");
}

#[test]
#[ignore = "needs tests/internet/run"]
fn it_is_scrubbed_from_events_as_they_stream() {
    let site = site();
    let event = format!("data: {}\n\n", stars(&site));
    site.start_in("box", "probe fetch https://$WEB/private/events").until(&event);
}

#[test]
#[ignore = "needs tests/internet/run"]
fn it_is_scrubbed_from_websocket_messages_even_in_fragments() {
    let site = site();
    let messages = site.inside("probe websocket $WEB 443").ok();
    assert_eq!(messages, format!("{0}\n{0}\necho", stars(&site)));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn large_bodies_stream_both_ways() {
    let script = format!(
        "data() {{ yes 0123456 | head -c 20000001; }}; data | sha256sum; data >file
        get {AUTH} https://$WEB/private/bytes/20000001 | sha256sum
        data | get {AUTH} -T - https://$WEB/private/sum
        get {AUTH} -T file https://$WEB/private/sum"
    );
    let sums = site().inside(&script).ok();
    assert_eq!(sums, [sums.lines().next().unwrap(); 4].join("\n"));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_body_that_ends_in_a_close_is_whole_and_one_that_is_cut_fails() {
    let site = site();
    let script = "yes 0123456 | head -c 300001 >want
        for i in 1 2 3 4 5; do get https://$WEB/closing/300001 >got; cmp want got; done
        probe fetch https://$WEB/closing/300001 >got; cmp want got";
    site.inside(script).ok();
    assert_ne!(site.inside("get https://$WEB/cut/300001 >got").status, 0);
}

#[test]
#[ignore = "needs tests/internet/run"]
fn its_value_is_nowhere() {
    let site = site();
    let script = format!(
        "get {AUTH} https://$WEB/private/echo >reply; env; cat reply
        cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline /etc/hosts /dev/shm/.pinfold* || true"
    );
    let mut shown = site.inside(&script).ok();
    assert!(shown.contains("TOKEN=pinfold_TOKEN_") && !shown.contains("PRIVATE KEY"));
    let calls = "pinfold inspect box; pinfold inspect box --json; pinfold ls --json
        pinfold audit box --json; pinfold snapshot box --name saved
        ! pinfold run --secret $TOKEN@$WEB -- true; ! pinfold run --secret $TOKEN -- true
        ! pinfold run --secret TOKEN=$TOKEN@$WEB -- true; ! pinfold secret box $TOKEN
        ! pinfold run --secret 'TOKEN@*' -- true";
    let called = site.host(calls).exits(0);
    shown += &(called.stdout + &called.stderr);
    shown += &site.ok("run --from saved -- sh -c 'env; cat /tmp/reply || true'");
    assert!(!shown.contains(&site.token()), "{shown}");
    site.assert_not_on_host(&site.token());
}

#[test]
#[ignore = "needs tests/internet/run"]
fn it_lasts_through_a_stop_is_shared_by_forks_and_can_be_replaced() {
    let site = site();
    site.host("pinfold stop box; pinfold start box").ok();
    let forks = site.host("unset TOKEN; pinfold fork box --count 2").ok();
    site.host("TOKEN=real-new-$MARK pinfold secret box TOKEN").ok();
    for sandbox in forks.lines().chain(["box"]) {
        site.start_in(sandbox, &format!("get {AUTH} https://$WEB/private")).wait().ok();
    }
    assert_eq!(site.seen(&format!("credential={}", site.token())).len(), 2);
    site.assert_seen(&format!("credential=real-new-{}", site.mark));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn one_connection_carries_many_requests_to_a_host_below_a_wildcard() {
    let site = Site::with_box("--secret 'TOKEN@*.web.test'");
    let count = format!("{AUTH} -o /dev/null -w %{{num_connects}} https://$WEB/private");
    let script = format!("get {count} --next -fI {count} --next -f -d data {count}");
    assert_eq!(site.inside(&script).ok(), "100");
}

#[test]
#[ignore = "needs tests/internet/run"]
fn any_user_inside_can_use_it() {
    let site = site();
    if site.host("pinfold run --need many-users -- true").status != 0 {
        return skip("this user has no subordinate ids");
    }
    let got =
        site.ok(&format!("exec box -u 1234 -- sh -c 'curl -fsS {AUTH} https://$WEB/private'"));
    assert_eq!(got, site.hello("web"));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_bundle_that_cannot_be_read_does_not_keep_a_sandbox_from_starting() {
    let site = site();
    site.inside("ln -sf /dev/ptmx /etc/ssl/certs/ca-certificates.crt").ok();
    site.host("pinfold stop box; pinfold start box").ok();
    assert_eq!(site.inside(&format!("get {AUTH} https://$WEB/private")).ok(), site.hello("web"));
}
