//! Tests of the whole core on a virtual clock, with policies that are plain closures.

mod filtering;
mod properties;
mod replicas;
mod rig;
mod scheduling;
mod supervising;
mod workers;
