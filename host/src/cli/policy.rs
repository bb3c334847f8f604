//! `pointsman policy`.

#[derive(clap::Subcommand)]
pub enum PolicyCommand {
    List,
}

pub fn run(_command: PolicyCommand) -> anyhow::Result<()> {
    anyhow::bail!("not built yet")
}
