//! The engines' KV cache events.
