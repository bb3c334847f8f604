//! Enters the engines' KV cache events in the ledger.
