//! The ways round an allow-list. Each also shows that the server would have noticed.

use std::io::ErrorKind::WouldBlock;
use std::net::TcpListener;

use crate::site::Site;

/// No other test uses `address`, so not even a connection may arrive there.
fn a_direct_address_fails(address: &str, in_url: &str) {
    let site = Site::with_box("--allow $WEB");
    let arrivals = || site.seen(&format!("<{address}>")).len();
    let (before, get) = (arrivals(), format!("get -H \"Host: $WEB\" http://{in_url}/"));
    site.denied(&get, "no rule allows this address");
    site.denied(&format!("probe talk {address} 25 ''"), "no rule allows this address");
    site.ok(&format!("net box --allow {address}"));
    assert_eq!(site.inside(&get).ok(), site.hello("web"));
    assert_eq!(arrivals(), before + 1);
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_direct_ipv4_address() {
    a_direct_address_fails("198.51.100.66", "198.51.100.66");
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_direct_ipv6_address() {
    a_direct_address_fails("2001:db8:2::66", "[2001:db8:2::66]");
}

#[test]
#[ignore = "needs tests/internet/run"]
fn the_real_address_of_an_allowed_name() {
    let site = Site::with_box("--allow $WEB");
    site.inside("get https://$WEB").ok();
    for address in ["203.0.113.10", "[2001:db8:1::10]", "[::ffff:203.0.113.10]"] {
        let get = format!("get --resolve $WEB:443:{address} https://$WEB/$MARK-direct");
        site.denied(&get, "no rule allows this address");
    }
    site.assert_unseen(&format!("{}-direct", site.mark));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn another_sni_on_an_allowed_address() {
    let site = Site::with_box("--allow $WEB");
    let get = |port| format!("get --connect-to ::$WEB: https://$OTHER:{port}");
    for port in [443, 9443] {
        site.denied(&get(port), &format!("--allow {}:{port}", site.name("other")));
    }
    site.denied("get -k --connect-to ::$WEB: https://203.0.113.10", "names no server");
    site.assert_unseen(&site.name("other"));
    site.ok("net box --allow $OTHER");
    assert_eq!(site.inside(&get(443)).ok(), site.hello("other"));
    site.assert_seen(&format!("sni {}", site.name("other")));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn another_host_on_an_allowed_address() {
    let site = Site::with_box("--allow $WEB");
    for port in [80, 8000] {
        site.denied(&format!("get -H \"Host: $OTHER\" http://$WEB:{port}"), "no rule allows it");
        let absolute = format!("get --request-target http://$OTHER/ http://$WEB:{port}");
        site.denied(&absolute, "no rule allows it");
        site.denied(&format!("get -p -x $WEB:{port} http://$OTHER"), "no rule allows it");
    }
    site.denied("get -0 -H Host: http://$WEB", "names no host");
    site.assert_unseen(&site.name("other"));
    assert_eq!(site.inside("get http://$WEB").ok(), site.hello("web"));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn another_host_in_a_later_request() {
    let site = Site::with_box("--allow $WEB");
    for port in [80, 8000] {
        let script = format!("probe hosts $WEB {port} $WEB $WEB $OTHER");
        let ended = site.denied(&script, "no rule allows it");
        assert_eq!(ended.stdout, format!("{0}\n{0}\n", site.hello("web")));
    }
    // After an offer to switch protocols, which the server has declined.
    let offer = "-H 'Upgrade: websocket' -H 'Connection: Upgrade'";
    let script = format!("get {offer} http://$WEB --next -H \"Host: $OTHER\" http://$WEB");
    site.denied(&script, "no rule allows it");
    site.assert_unseen(&site.name("other"));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_name_that_resolves_to_a_private_address() {
    let site = Site::with_box("--allow $MARK.private.test --allow $MARK.mapped.test");
    for zone in ["private", "mapped"] {
        site.denied(&format!("get http://$MARK.{zone}.test"), "is a private address");
    }
    site.assert_unseen(&format!("http {}", site.mark));
    site.ok("net box --allow 10.9.0.0/24");
    assert_eq!(site.inside("get https://$MARK.private.test").ok(), site.hello("private"));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_name_that_resolves_to_the_host() {
    let listener = TcpListener::bind("[::]:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let port = listener.local_addr().unwrap().port();
    let site = Site::with_box("--allow '*.loopback.test' --allow '*.self.test'");
    for zone in ["loopback", "self"] {
        site.denied(&format!("get http://$MARK.{zone}.test:{port}"), "is this machine");
    }
    site.denied(&format!("get http://host.pinfold.internal:{port}"), "no rule allows it");
    assert_eq!(listener.accept().unwrap_err().kind(), WouldBlock);
    site.ok(&format!("net box --allow host.pinfold.internal:{port}"));
    let _waiting = site.start_in("box", &format!("get http://host.pinfold.internal:{port}"));
    crate::bed::wait_until("the rule lets it in", || listener.accept().is_ok());
}

#[test]
#[ignore = "needs tests/internet/run"]
fn udp() {
    let site = Site::with_box("--allow $WEB --allow 203.0.113.10 --allow 2001:db8:1::10");
    for host in ["$WEB", "203.0.113.10", "2001:db8:1::10"] {
        site.denied(&format!("probe datagram {host} 443 $MARK-inside"), "PermissionError");
    }
    site.host("python3 probe.py datagram $WEB 443 $MARK-host").ok();
    site.assert_seen(&format!("{}-host", site.mark));
    site.assert_unseen(&format!("{}-inside", site.mark));
}

fn other_names_are_not_looked_up(transport: &str, servers: &[&str]) {
    let site = Site::with_box("--allow $WEB");
    for server in servers {
        let ask = |name, kind| format!("probe dns {transport} {server} {name} {kind};");
        let asks = [("$OTHER", 1), ("$OTHER", 16), ("$OTHER", 255), ("data.$WEB", 1)];
        let replies = site.inside(&String::from_iter(asks.map(|(name, kind)| ask(name, kind))));
        assert_eq!(replies.ok(), ["code=3 truncated=0 b''"; 4].join("\n"));
        assert!(site.inside(&ask("$WEB", 1)).ok().starts_with(r"code=0 truncated=0 b'\xc0"));
    }
    site.assert_seen(&format!("dns {}", site.name("web")));
    site.assert_unseen(&site.name("other"));
    site.assert_unseen(&format!("data.{}", site.mark));
}

const OWN_SERVER: &str = "$(sed -n 's/^nameserver //p' /etc/resolv.conf)";

#[test]
#[ignore = "needs tests/internet/run"]
fn dns_for_other_names_over_udp() {
    other_names_are_not_looked_up("udp", &[OWN_SERVER]);
}

#[test]
#[ignore = "needs tests/internet/run"]
fn dns_for_other_names_over_tcp() {
    other_names_are_not_looked_up("tcp", &[OWN_SERVER]);
}

#[test]
#[ignore = "needs tests/internet/run"]
fn dns_to_other_servers() {
    other_names_are_not_looked_up("udp", &["198.51.100.53"]);
    other_names_are_not_looked_up("tcp", &["198.51.100.53", "2001:db8:1::10"]);
    // Nothing answers datagrams over IPv6.
    let site = Site::with_box("--allow $WEB");
    site.denied("probe dns udp 2001:db8:1::10 $OTHER 1", "ConnectionRefusedError");
    site.assert_unseen(&site.mark);
}
