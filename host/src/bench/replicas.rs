//! Plays a trace through one gateway and through three, which share their state or do not.

use std::process::Stdio;

use anyhow::Context;

use super::process::{self, Process};
use super::replay::{ReplayArgs, Scene};
use super::subject::{Subject, free_port, is_installed};

pub async fn run(subject: &Subject, args: &ReplayArgs) -> anyhow::Result<()> {
    let scene = Scene::new(args, false)?;
    let subject = subject.for_routing(scene.speed, None).context("the gateway cannot take part")?;
    scene.play("One", &subject, 1, &[]).await?;
    match ["valkey-server", "redis-server"].into_iter().find(|program| is_installed(program)) {
        Some(program) => {
            let port = free_port()?.to_string();
            let mut server = process::tied(program)?;
            server.args(["--bind", "127.0.0.1", "--port", &port, "--save", ""]).stdout(Stdio::null());
            let _server = Process(server.spawn()?);
            let url = format!("redis://127.0.0.1:{port}");
            scene.play("Three, with `--share-state`", &subject, 3, &["--share-state", &url]).await?;
        }
        None => println!("| Three, with `--share-state` | needs valkey-server or redis-server on the PATH |"),
    }
    scene.play("Three, without", &subject, 3, &[]).await
}
