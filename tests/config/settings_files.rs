//! Settings that are read from files, and those that are long.

use std::fs;

use serde_json::json;

use crate::commands::{REPOSITORY, pointsman};
use crate::replicas::valkey;
use crate::support::{Config, Gateway, Reply, chat, eventually, fleet, free_port};

const WHEN: &str = "when=request.headers['x-customer'] in data.banned";
const REFUSED: &str = "a changed policy file is refused";

fn ids(count: usize) -> String {
    json!({"banned": Vec::from_iter((0..count).map(|id| format!("customer-{id}")))}).to_string()
}

async fn bans(gateway: &Gateway, id: usize) -> bool {
    let request = gateway.chat(&chat("hi")).header("x-customer", format!("customer-{id}")).header("x-request-id", "it");
    Reply::of(request).await.status == 403
}

async fn push(gateway: &Gateway, component: &str, data: &str, more: &[&str]) -> String {
    let push = ["filter", "push", component, "--name", "banned", "--set", WHEN, "--set", "reject=no", "--set", data];
    gateway.typed(&[&push, more].concat()).await.ok().to_owned()
}

#[tokio::test]
async fn a_long_setting_is_shown_briefly_stored_once_and_outlasts_a_restart() {
    let folder = Config::new("");
    let [state, file, case] = ["state", "ids.json", "case.json"].map(|name| folder.beside(name).display().to_string());
    let (data, component) = (format!("data=@{file}"), format!("{REPOSITORY}/host/builtins/cel.wasm"));
    let (gateway, _stubs) = fleet(1, &["--state-dir", &state]).await;
    fs::write(&file, ids(50_000)).unwrap();
    for component in ["cel", &component, "cel"] {
        assert!(push(&gateway, component, &data, &[]).await.len() < 2000);
    }
    fs::write(&file, ids(5000)).unwrap();
    push(&gateway, "cel", &data, &[]).await;
    assert!(fs::metadata(format!("{state}/state.json")).unwrap().len() < 10_000);
    assert_eq!(fs::read_dir(format!("{state}/components")).unwrap().count(), 2);
    drop(gateway);

    let (gateway, _stubs) = fleet(1, &["--state-dir", &state]).await;
    assert_eq!([bans(&gateway, 4999).await, bans(&gateway, 5000).await], [true, false]);
    gateway.typed(&["filter", "rollback"]).await.ok();
    assert!(bans(&gateway, 49_999).await);
    assert_eq!(fs::read_dir(format!("{state}/components")).unwrap().count(), 1);
    for command in [&["filter", "list", "--json"][..], &["explain", "it", "--json", "--save", &case]] {
        assert!(gateway.typed(command).await.ok().len() < 10_000);
    }
    let replayed = pointsman(&["policy", "replay", &case, "cel", "--header", "x-customer=customer-49999"]).await;
    assert!(replayed.ok().contains("rejects it with status 403"), "{replayed:?}");
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn a_long_setting_reaches_the_other_replicas() {
    let (folder, port) = (Config::new(""), free_port());
    let (_server, sharing) = (valkey(port, &[]).await, format!("redis://127.0.0.1:{port}"));
    let replica = async || {
        let (gateway, stubs) = fleet(1, &["--share-state", &sharing, "--share-policy"]).await;
        eventually("it is ready", async || gateway.get("/readiness").await.status == 200).await;
        (gateway, stubs)
    };
    let (first, second) = (replica().await, replica().await);
    fs::write(folder.beside("ids.json"), ids(50_000)).unwrap();
    push(&first.0, "cel", &format!("data=@{}", folder.beside("ids.json").display()), &["--wait"]).await;
    assert!(bans(&second.0, 49_999).await && bans(&replica().await.0, 49_999).await);
}

#[tokio::test]
async fn a_gateway_follows_the_files_that_its_flags_and_config_name_and_keeps_the_last_good_one() {
    let config = Config::new(format!(
        "[[policies]]\nfilters = [{{ filter = 'cel', settings = {{ when = \"{}\", reject = '@ops', data = '@ids.JSON' }} }}]",
        &WHEN[5..]
    ));
    let save = |text: &str| {
        fs::write(config.beside("next"), text).unwrap();
        fs::rename(config.beside("next"), config.beside("ids.JSON")).unwrap();
    };
    pointsman(&["config", "check", &config.path()]).await.fails_with("the setting `data`: cannot read");
    save(&format!("\u{feff}{}\r\n", ids(1)));
    fs::write(config.beside("when.cel"), format!("{}\r\n", &WHEN[5..])).unwrap();
    let [when, data] = [("when", "when.cel"), ("data", "ids.JSON")]
        .map(|(key, name)| format!("{key}=@{}", config.beside(name).display()));
    let by_flags =
        ["--filter", "cel", "--filter-set", &when, "--filter-set", r#"reject="@ops""#, "--filter-set", &data];
    let gateways = [fleet(1, &["--config", &config.path()]).await, fleet(1, &by_flags).await];

    for (gateway, _) in &gateways {
        let refused = Reply::of(gateway.chat(&chat("hi")).header("x-customer", "customer-0")).await;
        assert_eq!(refused.json()["error"]["message"], "@ops");
    }
    for (earlier, (damaged, cause)) in
        [(&ids(9)[..30], "is not JSON"), ("", "is empty"), ("{}", "has no `banned`")].into_iter().enumerate()
    {
        save(damaged);
        for (gateway, _) in &gateways {
            eventually("it is refused", async || gateway.logged(REFUSED).len() > earlier).await;
            assert!(gateway.logged(REFUSED)[earlier]["cause"].as_str().unwrap().contains(cause));
            assert!(bans(gateway, 0).await);
        }
    }
    save(&ids(3000));
    for (gateway, _) in &gateways {
        eventually("the new list is live", async || bans(gateway, 2999).await).await;
    }
}

#[tokio::test]
async fn in_a_config_files_flags_too_only_a_json_file_is_read() {
    let config = Config::new("policy = 'cel'\npolicy_set = ['cost=@cost.json', 'data=@ops']");
    fs::write(config.beside("cost.json"), "\"size(data)\"").unwrap();
    let checked = pointsman(&["config", "check", &config.path()]).await;
    assert!(checked.ok().contains(r#"{"cost":"size(data)","data":"@ops"}"#), "{checked:?}");
}
