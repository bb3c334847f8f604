//! Tests of the whole core on a virtual clock, with policies that are plain closures.

mod caps;
mod evidence;
mod filtering;
mod parallel;
mod properties;
mod replicas;
mod residency;
pub mod rig;
mod scheduling;
mod supervising;
mod waiting;
mod workers;
