//! What a client can reach of an engine, and with which keys.

use std::process::Command;

use http::Method;
use serde_json::json;

use super::sglang;
use crate::support::{Gateway, Reply, Stub, chat, command, eventually, fleet};

#[tokio::test]
async fn under_the_name_smg_the_api_key_guards_the_gateway_and_under_ours_it_warns() {
    let (folder, stub) = (tempfile::tempdir().unwrap(), sglang(&[]).await);
    let smg = folder.path().join("smg");
    std::os::unix::fs::symlink(command().get_program(), &smg).unwrap();
    let mut launch = Command::new(smg);
    launch.envs(command().get_envs().filter_map(|(name, value)| Some((name, value?))));
    let flags = ["launch", "--host", "127.0.0.1", "--api-key", "K", "--worker-urls", &stub.url()];
    let gateway = Gateway::from_command(launch.args(flags)).await;
    gateway.all_healthy().await;
    assert_eq!(Reply::of(gateway.chat(&chat("a"))).await.status, 401);
    assert_eq!(gateway.get("/workers").await.status, 401);
    Reply::of(gateway.chat(&chat("a")).bearer_auth("K")).await.served_by();
    assert_eq!(Reply::of(gateway.request(Method::GET, "/workers").bearer_auth("K")).await.status, 200);

    let ours = Gateway::start(&["--host", "0.0.0.0", "--api-key", "K"]).await;
    assert!(ours.log().contains("--client-api-key"));
}

#[tokio::test]
async fn no_spelling_of_the_servers_description_gives_its_keys_away() {
    let stubs = [sglang(&[]).await];
    let info = json!({"tp_size": 2, "api_key": "sk-user", "admin_api_key": "sk-admin", "internal_states": [{"api_key": "sk-user"}]});
    let paths = ["/server_info", "/get_server_info", "/server_info/", "/%73erver_info", "/get_server_info?x=1"];
    paths.iter().for_each(|path| stubs[0].page(path, 200, info.clone()));
    let gateway = Gateway::over(&stubs, &["--api-key", "sk-user"]).await;
    for path in paths {
        let reply = gateway.get(path).await;
        assert!(reply.json()["tp_size"] == 2 && !reply.json().to_string().contains("sk-"), "{path}: {reply:?}");
    }
}

#[tokio::test]
async fn the_engines_admin_key_goes_with_broadcasts_and_never_with_a_clients_request() {
    let stubs = [sglang(&[]).await, sglang(&[]).await];
    let gateway =
        Gateway::over(&stubs, &["--api-key", "user", "--engine-admin-key", "admin", "--allow-engine-control"]).await;
    gateway.manage_with(&format!("PATCH /workers/{}", stubs[1].url()), json!({"engine_admin_key": "own"})).await;
    let keys = |stub: &Stub| {
        stub.posts().iter().map(|seen| seen.header("authorization").unwrap().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(gateway.manage("POST /flush_cache").await.status, 200);
    assert_eq!([keys(&stubs[0]), keys(&stubs[1])], [["Bearer admin"], ["Bearer own"]]);
    gateway.post("/pause_generation", &json!({})).await.served_by();
    let later: Vec<_> = stubs.iter().flat_map(|stub| keys(stub).split_off(1)).collect();
    assert_eq!(later, ["Bearer user"; 2]);
    assert!(!gateway.manage("GET /workers").await.json().to_string().contains("Bearer"));
}

#[tokio::test]
async fn an_abort_reaches_the_engine_that_has_the_request() {
    let stubs = [sglang(&[]).await, sglang(&[]).await, sglang(&[]).await];
    for stub in &stubs {
        stub.on_post(|mut call| async move {
            if call.seen.target == "/abort_request" {
                return call.complete().await;
            }
            call.start_stream().await;
            call.token("a").await;
            call.abandoned().await
        });
    }
    let gateway = Gateway::over(&stubs, &["--allowed-routes", "/abort_request"]).await;
    let body = json!({"text": "a", "rid": "mine", "stream": true});
    let _stream = gateway.request(Method::POST, "/generate").json(&body).send().await.unwrap();
    let owner = stubs.iter().find(|stub| !stub.posts().is_empty()).unwrap();
    for _ in 0..4 {
        assert_eq!(gateway.post("/abort_request", &json!({"rid": "mine"})).await.served_by(), owner.port);
    }
}

#[tokio::test]
async fn key_files_are_followed_and_an_emptied_one_opens_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, key: &str| std::fs::write(folder.path().join(name), key).unwrap();
    let [clients, workers] = ["clients", "workers"].map(|name| {
        write(name, "old\n");
        folder.path().join(name).display().to_string()
    });
    let (gateway, stubs) = fleet(1, &["--client-api-key-file", &clients, "--api-key-file", &workers]).await;
    let status = async |key| Reply::of(gateway.chat(&chat("a")).bearer_auth(key)).await.status;
    write("workers", "\u{feff}next\r\n");
    write("clients", "new\n");
    let is_sent = || stubs[0].posts().pop().unwrap().header("authorization") == Some("Bearer next");
    eventually("the new keys are in use", async || status("new").await == 200 && is_sent()).await;
    write("clients", "");
    eventually("a warning", async || !gateway.logged("a key cannot be used").is_empty()).await;
    assert_eq!([status("old").await, status("").await, status("new").await], [401, 401, 401]);
}

#[tokio::test]
async fn browsers_get_the_listed_origins_or_else_the_engines_own_rules_on_every_route() {
    const ALLOWED: &str = "access-control-allow-origin";
    let stubs = [sglang(&[]).await];
    // As Starlette's middleware does, before any check of a key.
    stubs[0].on_post(|mut call| async move {
        call.write(format!("HTTP/1.1 200 OK\r\n{ALLOWED}: *\r\ncontent-length: 2\r\n\r\n{{}}")).await;
        call
    });
    let engines = Gateway::over(&stubs, &["--client-api-key", "K"]).await;
    let listed =
        Gateway::over(&stubs, &["--client-api-key", "K", "--cors-allowed-origins", "https://Chat.example/"]).await;
    for (gateway, origin, allowed) in [
        (&engines, "https://any.example", "*"),
        (&listed, "https://chat.example", "https://chat.example"),
        (&listed, "https://other.example", ""),
    ] {
        for path in ["/v1/chat/completions", "/v1/models", "/health"] {
            let from = |method| gateway.request(method, path).header("origin", origin);
            let preflight = Reply::of(from(Method::OPTIONS).header("access-control-request-method", "POST")).await;
            assert_eq!((preflight.status, preflight.header(ALLOWED)), (200, allowed), "{path}");
            for request in [from(Method::GET), from(Method::POST).bearer_auth("K").json(&chat("a"))] {
                assert_eq!(Reply::of(request).await.header(ALLOWED), allowed, "{path}");
            }
        }
    }
}
