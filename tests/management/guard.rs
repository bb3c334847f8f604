//! Who may use the admin routes.

use crate::support::{Gateway, OWN_CALLS, Reply, command, fleet};

const MANAGEMENT: [&str; 12] = [
    "GET /workers",
    "POST /workers",
    "GET /workers/",
    "DELETE /workers/a/b",
    "OPTIONS /workers/a",
    "POST /add_worker",
    "GET /add_worker",
    "POST /remove_worker/",
    "GET /list_workers",
    "GET /get_loads",
    "GET /flush_cache",
    "GET /admin/broadcast/pause",
];

async fn on_public_port(gateway: &Gateway, line: &str, key: &str) -> Reply {
    let (method, path) = line.split_once(' ').unwrap();
    Reply::of(gateway.request(method.parse().unwrap(), path).bearer_auth(key)).await
}

#[tokio::test]
async fn on_loopback_without_a_key_a_foreign_host_or_origin_is_refused() {
    let gateway = Gateway::start(&[]).await;
    for line in MANAGEMENT.into_iter().chain(["GET /admin/policy"]) {
        for (name, value) in [("host", "rebound.example"), ("origin", "http://page.example"), ("origin", "null")] {
            let reply = Reply::of(gateway.managing(line).header(name, value)).await;
            assert_eq!(reply.error(), (403, "foreign_origin".into()), "{line}");
        }
    }
    for (name, value) in [("host", "localhost:1".to_owned()), ("origin", format!("http://{}", gateway.admin_address))] {
        assert_eq!(Reply::of(gateway.managing("GET /workers").header(name, value)).await.status, 200);
    }
}

#[tokio::test]
async fn off_loopback_everything_but_metrics_needs_the_key() {
    for (flags, refusal, with_key) in [(&[][..], 403, 403), (&["--admin-api-key", "k"], 401, 200)] {
        let gateway = Gateway::start(&[&["--admin-host", "0.0.0.0"], flags].concat()).await;
        for line in MANAGEMENT.into_iter().chain(["PUT /admin/policy", "GET /admin/decisions/a", "GET /unknown"]) {
            assert_eq!(gateway.manage(line).await.status, refusal, "{line}");
        }
        assert_eq!(gateway.manage("GET /metrics").await.status, 200);
        assert_eq!(Reply::of(gateway.managing("GET /workers").bearer_auth("k")).await.status, with_key);
    }
}

#[tokio::test]
async fn the_public_port_serves_them_only_with_the_admin_key_and_never_passes_them_to_an_engine() {
    for (flags, refusal) in [(&[][..], 403), (&["--admin-api-key", "admin", "--client-api-key", "client"], 401)] {
        let (gateway, stubs) = fleet(1, &[&["--allow-engine-control"], flags].concat()).await;
        for line in MANAGEMENT {
            assert_eq!(on_public_port(&gateway, line, "client").await.status, refusal, "{line}");
            assert!(on_public_port(&gateway, line, "admin").await.json().is_object());
        }
        let listed = on_public_port(&gateway, "GET /list_workers", "admin").await;
        assert_eq!(listed.json()["urls"][0] == stubs[0].url(), refusal == 401);
        assert!(stubs[0].seen().iter().all(|seen| seen.method == "GET" && OWN_CALLS.contains(&&*seen.target)));
    }
}

#[tokio::test]
async fn admin_keys_come_from_a_file_or_the_environment() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}old\r\n\r\n# rotated\r\nnew \r\n").unwrap();
    for (name, value, keys) in [
        ("POINTSMAN_ADMIN_API_KEY_FILE", file.path().to_str().unwrap(), &["old", "new"][..]),
        ("POINTSMAN_ADMIN_API_KEY", "variable\n", &["variable"]),
    ] {
        let gateway = Gateway::from_command(command().env(name, value)).await;
        for key in ["old", "new", "variable", "# rotated", ""] {
            let status = Reply::of(gateway.managing("GET /workers").bearer_auth(key)).await.status;
            assert_eq!(status, if keys.contains(&key) { 200 } else { 401 }, "{key}");
        }
    }
}
