//! The cost of tokenizing a first and a follow-up turn.

pub async fn run(_tokenizer: &str) -> anyhow::Result<()> {
    Ok(())
}
