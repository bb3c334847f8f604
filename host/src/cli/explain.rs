//! `pointsman explain`.

#[derive(clap::Args)]
pub struct ExplainArgs {}

pub async fn run(_args: ExplainArgs) -> anyhow::Result<()> {
    anyhow::bail!("not built yet")
}
