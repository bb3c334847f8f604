//! How fast the index takes blocks from KV events.

pub fn run() -> anyhow::Result<()> {
    Ok(())
}
