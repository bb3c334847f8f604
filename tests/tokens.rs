//! Exact tokens from a tokenizer and a chat template.
