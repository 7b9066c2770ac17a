use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::json;

use crate::world::{Running, World, assert_has};

/// A `bop serve`, which ends with the value.
pub struct Site {
    host: String,
    query: String,
    _server: Running,
}

impl Site {
    pub fn start(world: &World) -> Self {
        let server = world.start(&["serve"]);
        world.wait("its address", || server.printed().contains('\n'));
        let printed = server.printed();
        let (host, query) = printed.trim().strip_prefix("http://").unwrap().split_once('/').unwrap();
        Self { host: host.into(), query: query.into(), _server: server }
    }

    fn send(&self, line: &str, headers: &str, form: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.host).unwrap();
        stream.set_read_timeout(Some(std::time::Duration::from_secs(180))).unwrap();
        let kind = "Content-Type: application/x-www-form-urlencoded";
        let request =
            format!("{line} HTTP/1.0\r\n{headers}\r\n{kind}\r\nContent-Length: {}\r\n\r\n{form}", form.len());
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    /// The reply, from its status on.
    fn ask(&self, line: &str, headers: &str, form: &str) -> String {
        let mut reply = String::new();
        self.send(line, headers, form).read_to_string(&mut reply).unwrap();
        reply.split_off("HTTP/1.0 ".len())
    }

    fn post(&self, path: &str, form: &str) -> String {
        self.ask(
            &format!("POST {path}{}", self.query),
            &format!("Host: {0}\r\nOrigin: http://{0}", self.host),
            form,
        )
    }

    pub fn get(&self, path: &str) -> String {
        let reply = self.ask(&format!("GET {path}{}", self.query), &format!("Host: {}", self.host), "");
        assert!(reply.starts_with("200"), "{reply}");
        reply
    }
}

#[test]
fn a_request_with_a_foreign_host_or_origin_or_without_the_token_changes_and_learns_nothing() {
    let world = World::new();
    world.card("secret", json!({}));
    let site = Site::start(&world);
    assert!(site.host.starts_with("127.0.0.1:"));
    let (own, token) = (format!("Host: {}", site.host), site.query.as_str());
    let refused = [
        ("", own.clone()),
        ("?token=", own.clone()),
        ("?token=00000000000000000000000000000000", own.clone()),
        (token, "Host: example.com".into()),
        (token, "Host: localhost.example.com:80".into()),
        (token, "Accept: */*".into()),
        (token, format!("{own}\r\nOrigin: http://example.com")),
        (token, format!("{own}\r\nOrigin: http://127.0.0.1:1")),
        (token, format!("{own}\r\nOrigin: null")),
    ];
    for (query, headers) in refused {
        for target in ["GET /", "GET /card/secret", "GET /changes", "POST /deal", "POST /card/secret/kill"] {
            let reply = site.ask(&format!("{target}{query}"), &headers, "spec=x");
            assert!(
                reply.starts_with("403") && !reply.contains("secret"),
                "{target}{query} {headers}: {reply}"
            );
        }
    }
    assert_eq!(world.sh("ls .cards/pending"), "secret.jobcard");
}

#[test]
fn a_deal_is_announced_to_open_pages_and_one_that_is_refused_says_why() {
    let world = World::new();
    let site = Site::start(&world);
    let changes = BufReader::new(site.send(&format!("GET /changes{}", site.query), "Host: localhost", ""));
    let mut versions = changes.lines().map(Result::unwrap).filter(|line| line.starts_with("data:"));
    let first = versions.next().unwrap();
    assert!(site.post("/deal", "spec=Fix+the+login&check=true").starts_with("303"));
    assert_ne!(versions.next().unwrap(), first);
    assert_eq!(world.meta("fix-the-login")["acceptance_criteria"], json!(["true"]));
    assert_has(&site.get("/"), &["Fix the login"]);
    assert_has(&site.post("/deal", "spec=x&id=../x"), &["422", "may not start with a dot"]);
    assert_has(&site.post("/card/nobody/retry", ""), &["422", "no card has the id"]);
}

#[test]
fn approving_from_a_cards_page_is_for_the_commit_that_it_showed() {
    let world = World::new();
    world.card("a", json!({"decision_required": true}));
    world.ok(&["run"]);
    let mut site = Site::start(&world);
    let token = site.query.clone();
    let shown_query = |site: &Site| {
        let page = site.get("/card/a");
        page.split_once("/card/a/approve").unwrap().1.split_once('"').unwrap().0.replace("&amp;", "&")
    };
    let stale = shown_query(&site);
    world.sh("git branch -f job/a $(git commit-tree -p job/a -m Unseen job/a^{tree})");
    let fresh = shown_query(&site);
    assert!(stale.starts_with(&token) && stale != fresh, "{stale}");

    site.query = stale;
    assert_has(&site.post("/card/a/approve", ""), &["422", "has changed since it was shown"]);
    assert!(world.meta("a")["approved_commit"].is_null());
    site.query = fresh;
    assert!(site.post("/card/a/approve", "").starts_with("303"));
    assert_eq!(world.meta("a")["approved_commit"], world.git(&["rev-parse", "job/a"]));
}
