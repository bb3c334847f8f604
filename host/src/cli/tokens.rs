//! The flags for tokenizers, and loading them.

use std::sync::Arc;

use clap::Args;

use crate::routing::Router;
use crate::tokenize::Tokenizers;

#[derive(Args, Clone)]
#[command(next_help_heading = "Tokens")]
pub struct TokenOptions {
    /// A folder or a Hugging Face id with the model's tokenizer and chat template
    #[arg(long, value_name = "DIR|ID")]
    pub tokenizer_path: Option<String>,
    /// A chat template to use in place of that one
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub chat_template: Option<std::path::PathBuf>,
}

impl TokenOptions {
    pub async fn load(&self, _router: &Arc<Router>) -> anyhow::Result<Tokenizers> {
        Ok(Tokenizers)
    }
}
