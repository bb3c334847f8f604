//! Tests of management.
