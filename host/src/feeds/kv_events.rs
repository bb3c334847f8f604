//! Subscribes to the engines' KV cache events.
