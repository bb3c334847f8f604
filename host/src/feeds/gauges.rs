//! Polls the engines for their own view of their load.
