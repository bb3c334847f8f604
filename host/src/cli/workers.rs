//! `pointsman workers`: what a running gateway has found out about each worker.

#[derive(clap::Args)]
pub struct WorkersArgs {}

pub async fn run(_args: WorkersArgs) -> anyhow::Result<()> {
    Ok(())
}
