//! What each kind of rule opens and closes.

use std::net::TcpListener;

use crate::site::Site;

#[test]
#[ignore = "needs tests/internet/run"]
fn the_default_is_no_network() {
    let site = Site::with_box("");
    site.denied("get http://$WEB", "pinfold net box --allow HOST");
    site.denied("get http://203.0.113.10/$MARK", "its sandbox has none");
    site.assert_unseen(&site.mark);
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_wildcard_opens_the_names_below_it_and_a_denial_wins() {
    let site = Site::with_box("--allow '*.web.test' --deny no-$WEB");
    site.inside("get https://$WEB; get http://a.b.$WEB; get http://$MARK.WEB.test.").ok();
    site.denied("get https://no-$WEB", &format!("--deny no-{}", site.name("web")));
    site.denied("get --connect-to ::$WEB: https://no-$WEB", "it matches `--deny");
    site.denied("get http://${MARK}web.test", "no rule allows it");
    site.denied("get http://$WEB.other.test", "no rule allows it");
    site.assert_unseen(&format!("no-{}", site.mark));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_port_rule_opens_that_port() {
    let site = Site::with_box("--allow $WEB:443 --allow $FAR --deny '*:25'");
    site.inside("get https://$WEB; get http://$FAR:8000").ok();
    site.denied("get http://$WEB/$MARK-plain", &format!("--allow {}:80", site.name("web")));
    site.denied("probe talk $FAR 25 ''", "--deny *:25");
    site.assert_unseen(&format!("{}-plain", site.mark));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_range_opens_its_addresses() {
    let flags = "--allow 198.51.100.0/28 --allow 2001:db8:2::/120 --allow 10.9.0.10:80";
    let site = Site::with_box(&format!("{flags} --deny 198.51.100.9"));
    site.inside("get http://198.51.100.10; get http://[2001:db8:2::10]; get http://10.9.0.10").ok();
    site.denied("get http://198.51.100.16/$MARK", "no rule allows this address");
    site.denied("get http://198.51.100.9/$MARK", "--deny 198.51.100.9");
    site.denied("get http://10.9.0.10:8000/$MARK", "private address");
    site.denied("get http://$FAR", "no rule allows it");
    site.assert_unseen(&site.mark);
}

#[test]
#[ignore = "needs tests/internet/run"]
fn public_reaches_the_world_by_its_real_addresses() {
    let site = Site::with_box("--net public");
    assert_eq!(site.inside("getent ahostsv4 $FAR | cut -d' ' -f1 | uniq").ok(), "198.51.100.10");
    let script = "get https://$FAR; get https://203.0.113.10; get http://[2001:db8:2::10]";
    let expected = format!("{}\nhello 203.0.113.10\nhello [2001:db8:2::10]", site.hello("far"));
    assert_eq!(site.inside(script).ok(), expected);
    assert_eq!(site.inside("get https://$SIX").ok(), site.hello("six"));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn public_is_never_the_host_or_a_private_address() {
    let (site, listener) = (Site::with_box("--net public"), TcpListener::bind("[::]:0").unwrap());
    listener.set_nonblocking(true).unwrap();
    let port = listener.local_addr().unwrap().port();
    let own = "203.0.113.1 [2001:db8:1::1] [::ffff:203.0.113.1] [64:ff9b::203.0.113.1] \
        $MARK.self.test $MARK.loopback.test";
    for host in own.split(' ') {
        site.denied(&format!("get http://{host}:{port}"), "is this machine");
    }
    for host in ["10.9.0.10", "[::ffff:10.9.0.10]", "$MARK.private.test", "$MARK.mapped.test"] {
        site.denied(&format!("get http://{host}/$MARK-private"), "is a private address");
    }
    site.inside(&format!("get http://127.0.0.1:{port}")).exits(7);
    assert!(listener.accept().is_err());
    site.assert_unseen(&format!("{}-private", site.mark));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn public_less_a_name_or_a_range() {
    let site = Site::with_box("--net public --deny $OTHER --deny 198.51.100.0/24");
    assert_eq!(site.inside("get https://$WEB").ok(), site.hello("web"));
    for get in [
        "https://$OTHER",
        "--connect-to ::203.0.113.10: https://$OTHER",
        "-H \"Host: $OTHER\" http://$WEB",
        "http://$FAR",
        "http://198.51.100.10",
    ] {
        site.denied(&format!("get {get}"), "it matches `--deny");
    }
    site.assert_unseen(&site.name("other"));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn services_are_looked_up_for_allowed_names() {
    let site = Site::with_box("--allow '*.web.test'");
    let ask = |transport, name, kind| {
        site.inside(&format!("probe dns {transport} 203.0.113.53 {name} {kind}")).ok()
    };
    for (name, kind, text) in
        [("$WEB", 16, "some-policy"), ("$WEB", 15, "mail"), ("_smtp._tcp.$WEB", 33, "mail")]
    {
        let reply = ask("udp", name, kind);
        assert!(reply.starts_with("code=0 truncated=0") && reply.contains(text), "{reply}");
    }
    assert!(ask("udp", "long.$WEB", 16).starts_with("code=0 truncated=1"));
    assert!(ask("tcp", "long.$WEB", 16).contains(&"f".repeat(200)));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_flood_gets_refusals_and_its_neighbour_is_served() {
    let site = Site::with_box("--allow $FAR");
    site.create("neighbour", "--allow $WEB");
    let flood = site.start_in("box", "probe flood $FAR").until("holding");
    let served = site.start_in("neighbour", "get \"https://$WEB/[1-100]\" -H 'Connection: close'");
    assert_eq!(served.wait().ok(), vec![site.hello("web"); 100].join("\n"));
    site.inside("touch stop").ok();
    let held: usize = flood.wait().ok().strip_prefix("holding ").unwrap().parse().unwrap();
    assert!((100..=1024).contains(&held), "{held}");
    assert!(site.ok("audit box --denied").contains("its share of open connections"));
    crate::bed::wait_until("it is served again", || site.inside("get http://$FAR").status == 0);
}
