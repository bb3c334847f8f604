//! Tests of disaggregated.
