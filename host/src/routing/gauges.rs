//! Puts what engines report of their load into the ledger.
