//! The host is behind a company's proxy, which alone can resolve `$HIDDEN`.

use crate::bed::wait_until;
use crate::keeper::kill_keeper;
use crate::secrets::AUTH;
use crate::site::Site;

const TUNNELS: u16 = 3128;
const RESIGNS: u16 = 3129;
const SPEAKS_TLS: u16 = 3130;

fn behind(port: u16) -> Site {
    let mut site = Site::new();
    let scheme = if port == SPEAKS_TLS { "https" } else { "http" };
    let url = format!("{scheme}://ann:p%40ss-{}@proxy.corp.test:{port}", site.mark);
    site.set("HTTPS_PROXY", &url);
    site.set("http_proxy", &url);
    site
}

#[test]
#[ignore = "needs tests/internet/run"]
fn egress_goes_through_it_after_the_policy() {
    let mut site = behind(TUNNELS);
    site.set("NO_PROXY", "far.test");
    site.create("box", "--allow $HIDDEN --allow $FAR --allow '*.private.test'");
    let script = "env | grep -i proxy || true; get https://$HIDDEN; get http://$HIDDEN/plain
        probe talk $HIDDEN 25 ''; get https://$FAR";
    let (hidden, far) = (site.hello("hidden"), site.hello("far"));
    assert_eq!(site.inside(script).ok(), format!("{hidden}\n{hidden}\n220 ready\n{far}"));
    site.assert_seen(&format!("proxy CONNECT {}:443", site.name("hidden")));
    site.assert_seen(&format!("proxy GET http://{}/plain", site.name("hidden")));
    site.assert_unseen(&format!("CONNECT {}", site.name("far")));

    site.denied("get https://no-$HIDDEN", "no rule allows it");
    site.denied("get -H \"Host: no-$HIDDEN\" http://$HIDDEN", "no rule allows it");
    site.denied("get --connect-to ::$HIDDEN: https://no-$HIDDEN", "no rule allows it");
    site.denied("get -x 10.9.0.10:3128 https://no-$HIDDEN", "is a private address");
    site.assert_unseen(&format!("no-{}", site.mark));

    // A name that the host is slow to resolve is left to the proxy, so a busy machine needs more tries.
    let mut name = site.name("private");
    wait_until("a private name is denied", || {
        name = format!("{}-{}", fastrand::u32(..), site.name("private"));
        site.inside(&format!("get https://{name}")).stderr.contains("is a private address")
    });
    site.assert_unseen(&format!("CONNECT {name}"));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn its_authority_is_trusted_only_when_named() {
    let mut site = behind(RESIGNS);
    let flags = "--allow $HIDDEN --secret TOKEN@api-$HIDDEN";
    let with_secret = format!("get {AUTH} https://api-$HIDDEN/private");
    site.create("box", flags);
    site.inside("get https://$HIDDEN").exits(60);
    site.denied(&with_secret, "cannot verify");
    site.assert_unseen(&site.token());

    site.host("cp $INTERNET/company.pem .; pinfold rm box").ok();
    site.set("PINFOLD_CA_FILE", "company.pem");
    site.create("box", flags);
    site.inside(&format!("get https://$HIDDEN; probe fetch https://$HIDDEN; {with_secret}")).ok();
    assert_eq!(site.ok("run --net public -- curl -fsS https://$HIDDEN"), site.hello("hidden"));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn an_image_is_pulled_through_it() {
    let site = behind(RESIGNS);
    site.host("pinfold image pull $HIDDEN/greet").exits(125);
    site.ok("image pull $HIDDEN/greet --ca-file $INTERNET/company.pem");
    site.ok("create --name box --image $HIDDEN/greet");
    assert_eq!(site.ok("cp box:/greeting -"), "from a registry");
    site.assert_seen(&format!("proxy CONNECT {}:443", site.name("hidden")));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn its_password_is_not_stored_and_comes_back_with_the_next_call() {
    let site = behind(TUNNELS);
    site.create("box", "--allow $HIDDEN");
    site.inside("get https://$HIDDEN").ok();
    let password = format!("ss-{}", site.mark);
    site.assert_not_on_host(&password);
    assert!(!site.ok("inspect box --json").contains(&password));
    kill_keeper(&site);
    site.inside("get https://$HIDDEN").ok();

    kill_keeper(&site);
    site.host("unset HTTPS_PROXY http_proxy; pinfold ls").ok();
    let exec = "unset HTTPS_PROXY http_proxy; pinfold exec box -- curl -fsS https://$HIDDEN";
    assert!(site.host(exec).stderr.contains("repeat a rule with `pinfold net`"));
    site.ok("net box --allow $HIDDEN");
    site.inside("get https://$HIDDEN").ok();
}

#[test]
#[ignore = "needs tests/internet/run"]
fn it_can_be_reached_over_tls() {
    let site = behind(SPEAKS_TLS);
    site.create("box", "--allow $HIDDEN --secret TOKEN@api-$HIDDEN");
    let script = format!(
        "yes 0123456 | head -c 3000001 >want
        for origin in http://$HIDDEN https://$HIDDEN https://api-$HIDDEN/private; do
            get {AUTH} $origin/bytes/3000001 >got; cmp want got
        done; probe talk $HIDDEN 25 ''"
    );
    assert_eq!(site.inside(&script).ok(), "220 ready");
    site.inside(
        "for i in $(seq 20); do get http://$HIDDEN/closing/3000001 >got; cmp want got; done",
    )
    .ok();
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_call_from_another_shell_does_not_lead_round_it() {
    let site = behind(TUNNELS);
    site.create("box", "");
    let bare = |line: &str| site.host(&format!("unset HTTPS_PROXY http_proxy; {line}"));
    bare("pinfold net box --allow $HIDDEN --allow $WEB").ok();
    site.inside("get https://$HIDDEN").ok();
    // A fork has the proxy and not its password, so it fails where going direct would work.
    let forked = bare("pinfold exec $(pinfold fork box) -- curl -fsS https://$WEB");
    assert!(forked.stderr.contains("it wants a login"), "{forked:?}");
}
